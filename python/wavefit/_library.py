"""Loads libwavefit, and turns its statuses into exceptions."""

import ctypes
import sys
from pathlib import Path
from typing import Any

from wavefit import _abi


def _find_prefix() -> Path:
    # An editable install keeps the built files in another folder of the package's path.
    folders = [Path(folder) for folder in sys.modules["wavefit"].__path__]
    for folder in folders:
        if (folder / "lib" / "libwavefit.so").exists():
            return folder
    raise ImportError(f"lib/libwavefit.so is not in {folders[0]}; install wavefit with pip")


_PREFIX = _find_prefix()
lib = ctypes.CDLL(str(_PREFIX / "lib" / "libwavefit.so"))


def _declare() -> None:
    packed, pointer = ctypes.c_char_p, ctypes.POINTER
    size = pointer(ctypes.c_size_t)
    lib.wavefit_version.restype = lib.wavefit_last_error.restype = ctypes.c_char_p
    lib.wavefit_device_count.argtypes = [ctypes.c_int, pointer(ctypes.c_int32)]
    lib.wavefit_describe_device.argtypes = [_abi.Device, pointer(_abi.DeviceInfo)]
    lib.wavefit_init.argtypes = [_abi.Device]
    lib.wavefit_read_memory.argtypes = [_abi.Device, _abi.Buffer, ctypes.c_void_p]
    lib.wavefit_quantize_4bit_workspace.argtypes = [packed] * 3 + [size]
    lib.wavefit_quantize_4bit.argtypes = [packed] * 3
    lib.wavefit_dequantize_4bit.argtypes = [packed] * 3
    lib.wavefit_gemm_4bit_workspace.argtypes = [packed] * 5 + [size]
    lib.wavefit_gemm_4bit.argtypes = [packed] * 5
    lib.wavefit_preshuffled_bytes.argtypes = [packed, size]
    lib.wavefit_preshuffle.argtypes = lib.wavefit_unshuffle.argtypes = [packed] * 3
    lib.wavefit_to_fnuz.argtypes = [packed] * 5
    lib.wavefit_fp8_dtype.argtypes = [ctypes.c_char_p, pointer(ctypes.c_int32)]
    products = {"gemm": 4, "grouped_gemm": 5, "grouped_gemm_4bit": 5}
    for name, operands in (products | {"scaled_gemm": 6, "grouped_scaled_gemm": 7}).items():
        getattr(lib, f"wavefit_{name}_workspace").argtypes = [packed] * (operands + 1) + [size]
        getattr(lib, f"wavefit_{name}").argtypes = [packed] * (operands + 1)
    gemm_list: list[Any] = [ctypes.c_size_t, *[packed] * 5]
    lib.wavefit_gemm_list_workspace.argtypes = [*gemm_list, size]
    lib.wavefit_gemm_list.argtypes = gemm_list
    lib.wavefit_plan_create.argtypes = [packed, ctypes.c_char_p, pointer(pointer(_abi.Plan))]
    lib.wavefit_plan_destroy.argtypes = [pointer(_abi.Plan)]
    lib.wavefit_plan_destroy.restype = lib.wavefit_simulation_destroy.restype = None
    lib.wavefit_transpose.argtypes = [packed, pointer(ctypes.c_int32), packed, packed]
    lib.wavefit_cast_transpose.argtypes = [packed] * 6
    quantize_8bit: list[Any] = [packed, ctypes.c_int32, packed, packed, packed]
    lib.wavefit_quantize_8bit_workspace.argtypes = [*quantize_8bit, size]
    lib.wavefit_quantize_8bit.argtypes = quantize_8bit
    handle = lib.wavefit_simulation_select.restype = ctypes.c_void_p
    lib.wavefit_simulation_create.argtypes = [ctypes.c_char_p, pointer(handle)]
    lib.wavefit_simulation_select.argtypes = lib.wavefit_simulation_destroy.argtypes = [handle]
    lib.wavefit_simulation_set_compute_units.argtypes = [handle, ctypes.c_int32]
    texts = [ctypes.c_char_p] * 2
    lib.wavefit_draw_tiles.argtypes = [*texts, ctypes.c_int32, pointer(ctypes.c_char_p)]
    lib.wavefit_simulation_report.argtypes = [handle, pointer(pointer(_abi.Report))]
    table = pointer(_abi.TuningTable)
    lib.wavefit_tuning_table_read.argtypes = [ctypes.c_char_p, pointer(table)]
    lib.wavefit_tuning_table_destroy.argtypes = [table]
    lib.wavefit_trial_create.argtypes = [ctypes.c_char_p, ctypes.c_char_p, pointer(handle)]
    lib.wavefit_trial_select.argtypes = lib.wavefit_trial_destroy.argtypes = [handle]
    lib.wavefit_trial_select.restype = handle
    lib.wavefit_trial_candidates.argtypes = [handle, pointer(table)]
    lib.wavefit_tuning_table_destroy.restype = lib.wavefit_trial_destroy.restype = None


_declare()

_EXCEPTIONS = {
    _abi.INVALID_VALUE: ValueError,
    _abi.INVALID_TYPE: TypeError,
    _abi.SHORT_WORKSPACE: ValueError,
}


def last_error() -> str:
    return bytes(lib.wavefit_last_error()).decode(errors="replace")


def check(status: int) -> None:
    if status:
        raise _EXCEPTIONS.get(status, RuntimeError)(last_error())


def c_text(value: object, name: str) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"{name} is {value!r}, but must be a string")
    return value.encode(errors="replace").replace(b"\0", b"\\0")


def version() -> str:
    return bytes(lib.wavefit_version()).decode()


def cmake_prefix() -> Path:
    """The folder to put on CMAKE_PREFIX_PATH, for `find_package(wavefit)`."""
    return _PREFIX
