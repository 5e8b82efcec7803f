"""References in the operands' own framework, so that a check does not lean on what it checks."""

import math
import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

import wavefit
from wavefit._arrays import Array
from wavefit._format4bit import CODEBOOKS, NESTED_BLOCKS

Rows = Callable[[slice], Array]

_SLICE_ELEMENTS = 1 << 22


def module_of(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def cast(array: Array, dtype: str) -> Array:
    kind = getattr(module_of(array), dtype)
    return array.astype(kind) if isinstance(array, np.ndarray) else array.to(kind)


def exact(array: Array) -> Array:
    return cast(array, "float64")


def repeated(array: Array, times: int, length: int, axis: int = -1) -> Array:
    """Each element along `axis` so many times, and the first `length` of all those."""
    repeat = array.repeat if isinstance(array, np.ndarray) else array.repeat_interleave
    return repeat(times, axis).swapaxes(axis, 0)[:length].swapaxes(axis, 0)


def row_slices(rows: int, length: int) -> list[slice]:
    """Runs of rows that take little memory in float64. There is at least one."""
    step = max(_SLICE_ELEMENTS // max(length, 1), 1)
    return [slice(first, min(first + step, rows)) for first in range(0, max(rows, 1), step)]


def _indices(like: Array, first: int, end: int) -> Array:
    options = {} if isinstance(like, np.ndarray) else {"device": like.device}
    return module_of(like).arange(first, end, **options)


def decoded_rows(q: wavefit.Weight4bit, rows: slice) -> Array:
    """In float64, after the roundings to float32 that the format has. Leading axes count as one."""
    arrays = {name: array.reshape(-1) for name, array in q._arrays.items()}
    first, end = rows.start * q.shape[-1], rows.stop * q.shape[-1]
    blocks = _indices(arrays["absmax"], first // q.block_size, -(-end // q.block_size))
    scales = arrays["absmax"][blocks]
    if q.nested:
        outer = arrays["nested_absmax"][blocks // NESTED_BLOCKS]
        scales = arrays["nested_code"][cast(scales, "int32")] * outer + arrays["nested_offset"]
    skipped = first % q.block_size
    packed = cast(arrays["packed"][(first - skipped) // 2 : (end + 1) // 2], "int32")
    codes = module_of(packed).stack([packed >> 4, packed & 15], 1).reshape(-1)
    count = skipped + end - first
    codebook = q._framework.from_values(CODEBOOKS[q.code], "float32", q.device)
    values = codebook[codes[:count]] * repeated(scales, q.block_size, count)
    return exact(values[skipped:]).reshape(rows.stop - rows.start, q.shape[-1])


def weight_matmul(
    a: Array, shape: Sequence[int], rows_of: Rows, ends: list[int] | None, transpose: bool = True
) -> Array:
    """`a @ w.T`, or `a @ w`, for a weight or a stack of them that is never all in float64."""
    module, (*groups, rows, length) = module_of(a), shape

    def matmul(x: Array, group: int) -> Array:
        def w(run: slice) -> Array:
            return rows_of(slice(group * rows + run.start, group * rows + run.stop))

        if transpose:
            return module.hstack([exact(x) @ w(run).T for run in row_slices(rows, length)])
        return sum(exact(x[:, run]) @ w(run) for run in row_slices(rows, length))

    if not groups:
        return matmul(a, 0)
    if ends is None:
        return module.stack([matmul(x, group) for group, x in enumerate(a)])
    spans = enumerate(pairwise([0, *ends]))
    return module.vstack([matmul(a[first:end], group) for group, (first, end) in spans])


def grouped_matmul(a: Array, b: Array, ends: list[int] | None) -> Array:
    """In any of the four forms, where the groups cover all of the ragged axis."""
    if ends is None:
        a64, runs = exact(a), row_slices(b.shape[-1], math.prod(b.shape[:-1]))
        return module_of(a).concatenate([a64 @ exact(b[..., run]) for run in runs], -1)
    spans, module = [slice(*pair) for pair in pairwise([0, *ends])], module_of(a)
    if a.ndim == b.ndim:
        return module.stack([grouped_matmul(a[:, span], b[span], None) for span in spans])
    if a.ndim == 2:
        pairs = zip(spans, b, strict=True)
        return module.vstack([grouped_matmul(a[span], w, None) for span, w in pairs])
    return grouped_matmul(b.T, a.swapaxes(-1, -2), ends).T


def rescale(values: Array, scales: Array, scaling: str) -> Array:
    """Multiplies 8-bit values by their scales."""
    for axis in {"1x128": [-1], "128x128": [-2, -1]}.get(scaling, []):
        scales = repeated(scales, 128, values.shape[axis], axis)
    return exact(values) * scales


def rescaled_rows(values: Array, scales: Array | None, scaling: str, rows: slice) -> Array:
    """Those of `rescale`, with the leading axes counted as one."""
    height, length = math.prod(values.shape[-2:-1]), values.shape[-1]
    index = _indices(values, rows.start, rows.stop)
    matrix, row = index // height, index % height
    part = values.reshape(-1, height, length)[matrix, row]
    if scales is None or scaling == "tensor":
        return exact(part) * (1 if scales is None else scales)
    stacked = scales.reshape(-1, *(1, *scales.shape)[-2:])
    own = stacked[matrix, row // 128 if scaling == "128x128" else row]
    return rescale(part, own, "row" if scaling == "row" else "1x128")


def permuted(array: Array, perm: list[int]) -> Array:
    return array.transpose(perm) if isinstance(array, np.ndarray) else array.permute(perm)


def share_unlike(found: Array, expected: Array) -> float:
    runs = row_slices(len(found), math.prod(found.shape[1:]))
    unlike = (cast(found[run], "float32") != cast(expected[run], "float32") for run in runs)
    return sum(int(each.sum()) for each in unlike) / math.prod(found.shape)


def rows_of(array: Array) -> Rows:
    rows = array.reshape(-1, array.shape[-1])
    return lambda run: rows[run]


def relative_error(found: Array, reference: Array) -> float:
    return error_by_rows(reference.shape, rows_of(found), rows_of(reference))


def error_by_rows(shape: Sequence[int], found: Rows, reference: Rows) -> float:
    """Relative L2, unless one element is so far off that the norm of the rest would hide it."""
    parts = []
    for run in row_slices(math.prod(shape[:-1]), shape[-1]):
        wanted = exact(reference(run))
        both = abs(exact(found(run)) - wanted), abs(wanted)
        parts.append([[float((x * x).sum()), float(x.max())] for x in both])
    (missed, total), (worst, largest) = np.sum(parts, 0)[:, 0], np.max(parts, 0)[:, 1]
    with np.errstate(all="ignore"):
        return float(np.maximum((missed / total) ** 0.5, worst / largest / 4))
