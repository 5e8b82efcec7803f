"""References in the operands' own framework, so that a check does not lean on what it checks."""

import math
import sys
from itertools import pairwise
from typing import Any

import numpy as np

import wavefit
from wavefit._format4bit import CODEBOOKS, NESTED_BLOCKS
from wavefit._frameworks import Array


def _module_of(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def _cast(array: Array, dtype: str) -> Array:
    kind = getattr(_module_of(array), dtype)
    return array.astype(kind) if isinstance(array, np.ndarray) else array.to(kind)


def exact(array: Array) -> Array:
    return _cast(array, "float64")


def _repeated(array: Array, times: int, length: int, axis: int = -1) -> Array:
    """Each element along `axis` so many times, and the first `length` of all those."""
    repeat = array.repeat if isinstance(array, np.ndarray) else array.repeat_interleave
    return repeat(times, axis).swapaxes(axis, 0)[:length].swapaxes(axis, 0)


def decode(q: wavefit.Weight4bit) -> Array:
    """In float64, after the roundings to float32 that the format has."""
    arrays = {name: array.reshape(-1) for name, array in q._arrays.items()}
    scales, packed = arrays["absmax"], _cast(arrays["packed"], "int32")
    if q.nested:
        outer = _repeated(arrays["nested_absmax"], NESTED_BLOCKS, len(scales))
        scales = arrays["nested_code"][_cast(scales, "int32")] * outer + arrays["nested_offset"]
    count = math.prod(q.shape)
    codes = _module_of(packed).stack([packed >> 4, packed & 15], 1).reshape(-1)[:count]
    codebook = q._framework.from_values(CODEBOOKS[q.code], "float32", q.device)
    return exact(codebook[codes] * _repeated(scales, q.block_size, count)).reshape(q.shape)


def grouped_product(a: Array, b: Array, ends: list[int] | None) -> Array:
    """In any of the four forms, where the groups cover all of the ragged axis."""
    if ends is None:
        return exact(a) @ exact(b)
    spans, module = [slice(*pair) for pair in pairwise([0, *ends])], _module_of(a)
    if a.ndim == b.ndim:
        return module.stack([grouped_product(a[:, span], b[span], None) for span in spans])
    if a.ndim == 2:
        pairs = zip(spans, b, strict=True)
        return module.vstack([grouped_product(a[span], w, None) for span, w in pairs])
    return grouped_product(b.T, a.swapaxes(-1, -2), ends).T


def rescale(values: Array, scales: Array, scaling: str) -> Array:
    """Multiplies 8-bit values by their scales."""
    for axis in {"1x128": [-1], "128x128": [-2, -1]}.get(scaling, []):
        scales = _repeated(scales, 128, values.shape[axis], axis)
    return exact(values) * scales


def permuted(array: Array, perm: list[int]) -> Array:
    return array.transpose(perm) if isinstance(array, np.ndarray) else array.permute(perm)


def share_unlike(found: Array, expected: Array) -> float:
    unlike = _cast(found, "float32") != _cast(expected, "float32")
    return int(unlike.sum()) / math.prod(found.shape)


def relative_error(found: Array, reference: Array) -> float:
    """Relative L2, unless one element is so far off that the norm of the rest would hide it."""
    reference = exact(reference)
    miss = exact(found) - reference
    overall = ((miss * miss).sum() / (reference * reference).sum()) ** 0.5
    return max(float(overall), float(abs(miss).max() / abs(reference).max()) / 4)
