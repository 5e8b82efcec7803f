"""References in NumPy alone, so that a check does not lean on what it checks."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt

import wavefit
from wavefit._format4bit import CODEBOOKS, NESTED_BLOCKS
from wavefit._frameworks import Array

Floats = npt.NDArray[Any]


def on_host(array: Array) -> Floats:
    """As float32, which holds every value of the narrower types."""
    if isinstance(array, np.ndarray):
        return array.astype(np.float32)
    return np.asarray(array.float().cpu().numpy())


def decode(q: wavefit.Weight4bit) -> Floats:
    arrays = {name: on_host(array).reshape(-1) for name, array in q._arrays.items()}
    scales, packed = arrays["absmax"], arrays["packed"].astype(np.uint8)
    if q.nested:
        outer = arrays["nested_absmax"].repeat(NESTED_BLOCKS)[: len(scales)]
        scales = arrays["nested_code"][scales.astype(np.uint8)] * outer + arrays["nested_offset"]
    count = math.prod(q.shape)
    codes = np.stack([packed >> 4, packed & 15], 1).reshape(-1)[:count]
    values = np.array(CODEBOOKS[q.code], np.float32)[codes] * scales.repeat(q.block_size)[:count]
    return np.asarray(values.reshape(q.shape))


def grouped_product(a: Floats, b: Floats, ends: list[int] | None) -> Floats:
    """In any of the four forms, where the groups cover all of the ragged axis."""
    if ends is None:
        return np.asarray(a.astype(np.float64) @ b)
    spans = [slice(*pair) for pair in pairwise([0, *ends])]
    if a.ndim == b.ndim:
        return np.stack([grouped_product(a[:, span], b[span], None) for span in spans])
    if a.ndim == 2:
        return np.vstack([grouped_product(a[s], w, None) for s, w in zip(spans, b, strict=True)])
    return grouped_product(b.T, a.swapaxes(-1, -2), ends).T


def rescale(values: Floats, scales: Floats, scaling: str) -> Floats:
    """Multiplies 8-bit values by their scales."""
    for axis in {"1x128": [-1], "128x128": [-2, -1]}.get(scaling, []):
        scales = scales.take(np.arange(values.shape[axis]) // 128, axis)
    return np.asarray(values * scales)


def relative_error(found: Floats, reference: Floats) -> float:
    return float(np.linalg.norm((found - reference).ravel()) / np.linalg.norm(reference.ravel()))
