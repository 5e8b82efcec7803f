"""Shared-memory access patterns. Run as a script, it launches each on the GPU, for ncu to watch."""

import ctypes
import sys

LOAD, STORE, LDMATRIX = 0, 100, 200

# Each has bank_probe's argument, and the byte address of each lane.
PATTERNS = {
    "words in a row": (LOAD + 4, lambda i: 4 * i),
    "one word for all": (LOAD + 4, lambda i: 0),
    "every second word": (LOAD + 4, lambda i: 8 * i),
    "every third word": (LOAD + 4, lambda i: 12 * i),
    "a column of words": (LOAD + 4, lambda i: 128 * i),
    "scattered words": (LOAD + 4, lambda i: 4 * (i * i * 37 % 509)),
    "8 bytes in a row": (LOAD + 8, lambda i: 8 * i),
    "8 bytes, 32 apart": (LOAD + 8, lambda i: 32 * i),
    "8 bytes, scattered": (LOAD + 8, lambda i: 8 * (i * i * 37 % 509)),
    "8 bytes in pairs, 64 apart": (LOAD + 8, lambda i: 64 * (i // 2)),
    "16 bytes in a row": (LOAD + 16, lambda i: 16 * i),
    "a column of 16 bytes": (LOAD + 16, lambda i: 128 * i),
    "16 bytes, 160 apart": (LOAD + 16, lambda i: 160 * i),
    "16 bytes in fours, 128 apart": (LOAD + 16, lambda i: 128 * (i // 4)),
    "stored words, 16 apart": (STORE + 4, lambda i: 16 * i),
    "stored 8 bytes, 64 apart": (STORE + 8, lambda i: 64 * i),
    "stored 16 bytes, 32 apart": (STORE + 16, lambda i: 32 * i),
    "ldmatrix on rows of 64": (LDMATRIX, lambda i: 64 * (i % 16) + 16 * (i // 16)),
    "ldmatrix, swizzled": (LDMATRIX, lambda i: 128 * (i % 16) + 16 * (i // 16 ^ i % 8)),
}


class _Params(ctypes.Structure):
    _fields_ = (("data", ctypes.c_uint64), ("out", ctypes.c_uint64), ("argument", ctypes.c_int))


def launch_all(image):
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name, *arguments):
        status = getattr(cuda, name)(*arguments)
        assert status == 0, f"{name} gave {status}"

    context, module, kernel, memory = (ctypes.c_void_p() for _ in range(4))
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoad", ctypes.byref(module), image.encode())
    call("cuModuleGetFunction", ctypes.byref(kernel), module, b"bank_probe")
    call("cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(4096))
    for argument, address in PATTERNS.values():
        call(
            "cuMemcpyHtoD_v2",
            memory,
            (ctypes.c_int * 32)(*map(address, range(32))),
            ctypes.c_size_t(128),
        )
        params = _Params(memory.value, memory.value + 1024, argument)
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(params))
        call("cuLaunchKernel", kernel, 1, 1, 1, 32, 1, 1, 8192, None, pointers, None)
        call("cuCtxSynchronize")


if __name__ == "__main__":
    launch_all(sys.argv[1])
