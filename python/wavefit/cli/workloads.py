"""Builds, checks and times one row of `wavefit bench`."""

import contextlib
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

import wavefit
from wavefit._format4bit import CODEBOOKS, NESTED_BLOCKS
from wavefit._frameworks import Array, Framework, float_dtype_name
from wavefit._numpy_arrays import NUMPY
from wavefit._timing import Calls, cold_copies, median_microseconds, read_memory

Floats = npt.NDArray[Any]

# Relative L2 errors. Quantising may lose this much of normal data, at any block size.
_GEMM_LIMITS = {"bfloat16": 3.5e-3, "float16": 5e-4, "float32": 1e-5}
_ROUNDING_LIMITS = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-24}
_QUANTIZE_LIMITS = {"nf4": 0.15, "fp4": 0.25}


@dataclass(frozen=True)
class Workload:
    op: str
    shape: tuple[int, ...]
    dtype: str
    code: str
    block_size: int
    nested: bool
    device: str

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def dtype_name(self) -> str:
        return float_dtype_name(self.dtype, "--dtype")

    @property
    def framework(self) -> Framework:
        if not self.on_gpu:
            return NUMPY
        from wavefit._torch_arrays import TORCH

        return TORCH

    def random(self, shape: tuple[int, ...]) -> Array:
        array = self.framework.empty(shape, self.dtype_name, self.device)
        if self.on_gpu:
            return array.normal_()
        array[...] = np.random.default_rng(shape).standard_normal(shape, np.float32)
        return array

    def quantize(self, w: Array) -> wavefit.Weight4bit:
        return wavefit.quantize_4bit(
            w, code=self.code, block_size=self.block_size, nested=self.nested
        )

    def buffers(self, nbytes: int, copies: range) -> list[Array]:
        buffers = [self.framework.empty((nbytes,), "uint8", self.device) for _ in copies]
        for buffer in buffers:
            buffer[...] = 1  # or the CPU would read one page of zeros over and over
        return buffers


def measure(work: Workload) -> dict[str, Any]:
    with _selected(work):
        calls, floor, error, limit = (_gemm if work.op == "gemm4" else _codec)(work)
        times = median_microseconds({"wavefit": calls, "floor": floor}, work.on_gpu)
    return {
        "microseconds": times["wavefit"],
        "floor_microseconds": times["floor"],
        "ratio": times["wavefit"] / times["floor"],
        "error": error,
        "result": "ok" if error <= limit else "WRONG",
    }


def _selected(work: Workload) -> contextlib.AbstractContextManager[Any]:
    if not work.on_gpu:
        return contextlib.nullcontext()
    import torch

    return torch.cuda.device(work.device)


def _gemm(work: Workload) -> tuple[Calls, Calls, float, float]:
    """The floor is a plain read of as many bytes as the weight has."""
    m, n, k = work.shape
    a, w = work.random((m, k)), work.random((n, k))
    q = work.quantize(w)
    copies = cold_copies(q.nbytes, work.on_gpu)
    out = wavefit.gemm_4bit(a, q)
    reference = _on_host(a).astype(np.float64) @ _decode(q).T.astype(np.float64)
    # A few outputs can all be rounded badly by chance.
    limit = _GEMM_LIMITS[work.dtype_name] * (1 + 32 / (m * n))
    calls = [partial(wavefit.gemm_4bit, a, work.quantize(w), out=out) for _ in copies]
    floor = [partial(read_memory, buffer) for buffer in work.buffers(q.nbytes, copies)]
    return calls, floor, _error(_on_host(out), reference), limit


def _codec(work: Workload) -> tuple[Calls, Calls, float, float]:
    """The floor is a copy that reads and writes, in all, as many bytes as the operation."""
    w = work.random(work.shape)
    q = work.quantize(w)
    traffic = w.nbytes + q.nbytes
    copies = cold_copies(traffic, work.on_gpu)
    pairs = zip(*(work.buffers(traffic // 2, copies) for _ in range(2)), strict=True)
    floor = [partial(target.__setitem__, ..., source) for source, target in pairs]
    if work.op == "quantize4":
        quantize = [partial(work.quantize, work.framework.copy(w)) for _ in copies]
        return quantize, floor, _error(_decode(q), _on_host(w)), _QUANTIZE_LIMITS[work.code]

    kept: dict[int, Array] = {}  # so that each copy writes to memory of its own

    def dequantize(copy: int, weight: wavefit.Weight4bit) -> None:
        kept[copy] = wavefit.dequantize_4bit(weight)

    calls = [partial(dequantize, copy, work.quantize(w)) for copy in copies]
    error = _error(_on_host(wavefit.dequantize_4bit(q)), _decode(q))
    return calls, floor, error, _ROUNDING_LIMITS[work.dtype_name]


def _on_host(array: Array) -> Floats:
    if isinstance(array, np.ndarray):
        return array if array.dtype == np.uint8 else array.astype(np.float32)
    return np.asarray((array.float() if array.is_floating_point() else array).cpu().numpy())


def _decode(q: wavefit.Weight4bit) -> Floats:
    """Decodes with NumPy alone, so that the check does not lean on what it checks."""
    arrays = {name: _on_host(array).reshape(-1) for name, array in q._arrays.items()}
    scales = arrays["absmax"]
    if q.nested:
        outer = arrays["nested_absmax"].repeat(NESTED_BLOCKS)[: len(scales)]
        scales = arrays["nested_code"][scales] * outer + arrays["nested_offset"]
    count = math.prod(q.shape)
    codes = np.stack([arrays["packed"] >> 4, arrays["packed"] & 15], 1).reshape(-1)[:count]
    values = np.array(CODEBOOKS[q.code], np.float32)[codes] * scales.repeat(q.block_size)[:count]
    return np.asarray(values.reshape(q.shape))


def _error(found: Floats, reference: Floats) -> float:
    return float(np.linalg.norm((found - reference).ravel()) / np.linalg.norm(reference.ravel()))
