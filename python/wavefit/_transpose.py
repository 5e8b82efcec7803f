"""The transpose."""

import ctypes
import operator
from collections.abc import Sequence

from wavefit import _abi
from wavefit._arrays import Array, dtype_name
from wavefit._checks import check_elements, one_of
from wavefit._frameworks import framework_of
from wavefit._library import check, lib
from wavefit._operands import delivered, target_for
from wavefit._tracing import traceable


@traceable
def transpose(
    x: Array,
    perm: Sequence[int] | None = None,
    *,
    out: Array | None = None,
    bits: int | None = None,
    nibble_order: str = "high",
) -> Array:
    """A contiguous copy of `x` whose axis i is axis `perm[i]`. By default the last two swap.

    With `bits=4`, each byte of the last axis is two elements, in the input and in the result.
    `nibble_order` says which comes first: "high", as in 4-bit weights, or "low".
    """
    framework = framework_of(x, "x")
    placement = framework.placement(x, "x")
    axes = checked_perm(perm, x.shape)
    one_of(("high", "low"), nibble_order, "nibble_order")
    width = checked_bits(bits)
    check_elements(x.shape, "x", 37 if width == 4 else 38)
    if not framework.is_addressable(x) or (width == 4 and not framework.is_contiguous(x)):
        x = framework.copy(x)
    described = framework.describe_bits(x, "x")
    if out is None:
        target = framework.empty_like(x, transposed_shape(x.shape, axes, width))
    else:
        target = target_for(out, framework, x=x)
        if out.dtype != x.dtype:
            raise TypeError(
                f"out is {dtype_name(out.dtype)}, but must be {dtype_name(x.dtype)} like x"
            )
    options = _abi.transpose_options(framework.stream(placement.id), width, nibble_order == "low")
    check(
        lib.wavefit_transpose(
            described, c_perm(axes), framework.describe_bits(target, "out"), options
        )
    )
    return delivered(target, out, framework)


def transposed_shape(shape: Sequence[int], axes: Sequence[int], bits: int) -> list[int]:
    if bits != 4 or not shape:
        return [shape[axis] for axis in axes]
    nibbles = [*shape[:-1], 2 * shape[-1]]
    return [*(nibbles[axis] for axis in axes[:-1]), nibbles[axes[-1]] // 2]


def checked_perm(perm: Sequence[int] | None, shape: Sequence[int]) -> list[int]:
    """Negative axes count from the end."""
    rank = len(shape)
    _abi.check_rank(shape, "x")
    if perm is None:
        if rank < 2:
            raise ValueError(
                f"x has shape {list(shape)}, but needs two axes to swap when there is no perm"
            )
        return [*range(rank - 2), rank - 1, rank - 2]
    try:
        given = [operator.index(axis) for axis in perm]
    except TypeError:
        raise TypeError(f"perm is {perm!r}, but must be a sequence of integers") from None
    axes = [axis + rank if axis < 0 else axis for axis in given]
    if sorted(axes) != list(range(rank)):
        raise ValueError(f"perm is {given}, but must name each of the {rank} axes of x once")
    return axes


def checked_bits(bits: int | None) -> int:
    if bits not in (None, 4, 8, 16, 32, 64):
        raise ValueError(f"bits is {bits!r}, but must be 4 or the width of x's elements")
    return int(bits or 0)


def c_perm(axes: Sequence[int]) -> "ctypes.Array[ctypes.c_int32]":
    return (ctypes.c_int32 * _abi.MAX_RANK)(*axes)
