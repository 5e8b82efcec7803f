"""The dense, grouped and list products."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from wavefit import _abi
from wavefit._frameworks import Array, Framework, dtype_name, float_dtype_name, framework_of
from wavefit._library import lib
from wavefit._operands import delivered, run_with_workspace
from wavefit._weight4bit import Weight4bit

_UNFIT = (0,)
"""Operands that do not fit together get an empty result, and the library then says why."""


def gemm(
    a: Array,
    b: Array,
    bias: Array | None = None,
    *,
    out: Array | None = None,
    out_dtype: Any = None,
    accumulate: bool = False,
    batch_invariant: bool = False,
    workspace: Array | None = None,
    always_check: bool = False,
) -> Array:
    """`a @ b + bias`, for bfloat16 or float16 operands with any strides.

    Leading axes and `bias` broadcast. The result has the type of `out`, or `out_dtype`, or else
    that of `a`. `accumulate` adds to what `out` holds. `batch_invariant` makes a row's bits
    independent of the other rows. `workspace` is contiguous scratch memory; by default the
    framework lends it. `always_check` keeps bounds checks that the shape does not need, to measure
    what they cost. No gradient is recorded.
    """
    call = _Call(framework_of(a, "a"))
    operands = [call.read(a, "a"), call.read(b, "b"), call.read_optional(bias, "bias")]
    shape = _matmul_shape(a.shape, b.shape) if out is None else _UNFIT
    target = call.result(a, shape, out, out_dtype, accumulate)
    run_with_workspace(
        lib.wavefit_gemm_workspace,
        lib.wavefit_gemm,
        (*operands, call.framework.describe(target, "out")),
        call.framework,
        call.framework.placement(a, "a"),
        (bool(accumulate), bool(batch_invariant), bool(always_check)),
        workspace,
    )
    return delivered(target, out, call.framework)


def grouped_gemm(
    a: Array,
    b: Array | Weight4bit,
    offs: Array | None = None,
    bias: Array | None = None,
    *,
    out: Array | None = None,
    out_dtype: Any = None,
    accumulate: bool = False,
    scale_a: None = None,
    scale_b: None = None,
    transpose: bool = True,
    batch_invariant: bool = False,
    workspace: Array | None = None,
    always_check: bool = False,
) -> Array:
    """A product for each of G groups, in the four forms of `torch._grouped_mm`.

    `offs` is int32 on the operands' device, and holds where each group ends along the ragged axis:
    M for [M, K] x [G, K, N], K for [M, K] x [K, N], and N for [G, M, K] x [K, N]. Two operands of
    three axes take none. What lies past the last offset is zero, unless `accumulate` is set.

    `b` may be a Weight4bit of [G, N, K], or without `transpose` of [G, K, N]. `bias` is [N], or
    [G, N] with one for each group ([G, M] if N is ragged). The rest are as in `gemm`.
    """
    for name, scale in (("scale_a", scale_a), ("scale_b", scale_b)):
        if scale is not None:
            raise ValueError(f"{name} is given, but 16-bit and 4-bit operands take no scales")
    if isinstance(b, Weight4bit):
        call = _Call(b._framework)
        query, run = lib.wavefit_grouped_gemm_4bit_workspace, lib.wavefit_grouped_gemm_4bit
        operands = [call.read(a, "a"), b._describe()]
        b_shape = (*b.shape[:1], *b.shape[:0:-1]) if transpose else b.shape
    else:
        call = _Call(framework_of(a, "a"))
        query, run = lib.wavefit_grouped_gemm_workspace, lib.wavefit_grouped_gemm
        operands = [call.read(a, "a"), call.read(b, "b")]
        b_shape = b.shape
    rest = call.read_offsets(offs), call.read_optional(bias, "bias")
    shape = _grouped_shape(a.shape, b_shape, offs) if out is None else _UNFIT
    target = call.result(a, shape, out, out_dtype, accumulate)
    run_with_workspace(
        query,
        run,
        (*operands, *rest, call.framework.describe(target, "out")),
        call.framework,
        call.framework.placement(a, "a"),
        (bool(accumulate), bool(batch_invariant), bool(always_check), not transpose),
        workspace,
    )
    return delivered(target, out, call.framework)


def gemm_list(
    a: Sequence[Array],
    b: Sequence[Array],
    bias: Sequence[Array | None] | None = None,
    *,
    out: Sequence[Array] | None = None,
    out_dtype: Any = None,
    accumulate: bool = False,
    batch_invariant: bool = False,
    workspace: Array | None = None,
    always_check: bool = False,
) -> list[Array]:
    """`a[i] @ b[i] + bias[i]` for up to 4096 matrices, each with its own M, N and K.

    On a GPU, aligned entries with the same layouts share one launch. The rest are as in `gemm`.
    """
    count = len(_listed(a, "a"))
    biases = [None] * count if bias is None else _listed(bias, "bias", count)
    outs = [None] * count if out is None else _listed(out, "out", count)
    entries = list(zip(a, _listed(b, "b", count), biases, outs, strict=True))
    if not entries:
        return []
    call = _Call(framework_of(a[0], "a[0]"))
    described, targets = [], []
    for index, (left, right, addend, given) in enumerate(entries):
        try:
            operands = call.read(left, "a"), call.read(right, "b")
            shape = _matmul_shape(left.shape, right.shape) if given is None else _UNFIT
            targets.append(call.result(left, shape, given, out_dtype, accumulate))
            rest = call.read_optional(addend, "bias") or _abi.NO_TENSOR
            described.append((*operands, rest, call.framework.describe(targets[-1], "out")))
        except (TypeError, ValueError) as error:
            raise type(error)(f"entry {index}: {error}") from None
    run_with_workspace(
        lib.wavefit_gemm_list_workspace,
        lib.wavefit_gemm_list,
        (count, *map(b"".join, zip(*described, strict=True))),
        call.framework,
        call.framework.placement(a[0], "a"),
        (bool(accumulate), bool(batch_invariant), bool(always_check)),
        workspace,
    )
    return [delivered(*pair, call.framework) for pair in zip(targets, outs, strict=True)]


def _listed(arrays: Sequence[Array], name: str, count: int | None = None) -> Sequence[Array]:
    if not isinstance(arrays, list | tuple):
        raise TypeError(f"{name} is a {type(arrays).__name__}, but must be a list or a tuple")
    if count not in (None, len(arrays)):
        raise ValueError(f"{name} has {len(arrays)} entries, but a has {count}")
    return arrays


class _Call:
    """Describes views as they are. It copies, and keeps, those that the library cannot address."""

    __slots__ = ("_copies", "framework")

    def __init__(self, framework: Framework) -> None:
        self.framework = framework
        self._copies: list[Array] = []

    def read(self, array: Array, name: str) -> bytes:
        framework = self.framework
        framework.require(array, name)
        if not framework.is_addressable(array):
            array = framework.copy(array)
            self._copies.append(array)
        return framework.describe(array, name)

    def read_optional(self, array: Array | None, name: str) -> bytes | None:
        return None if array is None else self.read(array, name)

    def read_offsets(self, offs: Array | None) -> bytes | None:
        if offs is None:
            return None
        self.framework.require(offs, "offs")
        if dtype_name(offs.dtype) != "int32":
            raise TypeError(f"offs is {dtype_name(offs.dtype)}, but must be int32")
        self._copies.append(self.framework.dense(offs, offs.itemsize))
        return self.framework.describe(self._copies[-1], "offs", _abi.INT32)

    def result(
        self, a: Array, shape: Sequence[int], out: Array | None, out_dtype: Any, accumulate: bool
    ) -> Array:
        """The array for the library to write."""
        framework = self.framework
        dtype = None if out_dtype is None else float_dtype_name(out_dtype, "out_dtype")
        if out is None:
            if accumulate:
                raise ValueError("accumulate is set, but there is no out to add to")
            if _is_too_large(shape):
                shape = _UNFIT
            if dtype is None:
                return framework.empty_like(a, shape)
            return framework.empty(shape, dtype, framework.placement(a, "a").device)
        framework.require(out, "out")
        framework.check_writable(out, "out")
        if dtype is not None and dtype != dtype_name(out.dtype):
            raise TypeError(f"out is {dtype_name(out.dtype)}, but out_dtype is {dtype}")
        return out if framework.is_addressable(out) else framework.copy(out)


def _is_too_large(shape: Sequence[int]) -> bool:
    """Whether the library is sure to refuse a result, which is then not worth allocating."""
    count = math.prod(shape)
    return count > 2**31 and (count > 2**35 or max(shape) >= 2**31)


def _matmul_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    if not a or not b or a[-1] != b[-2 if len(b) > 1 else -1]:
        return _UNFIT
    if len(b) <= 2:
        return (*a[:-1], *b[1:])
    pairs = list(zip_longest(a[-3::-1], b[-3::-1], fillvalue=1))[::-1]
    if any(of_a != of_b and 1 not in (of_a, of_b) for of_a, of_b in pairs):
        return _UNFIT
    return (*(of_b if of_a == 1 else of_a for of_a, of_b in pairs), *a[-2:-1], b[-1])


def _grouped_shape(a: Sequence[int], b: Sequence[int], offs: Array | None) -> tuple[int, ...]:
    if len(a) not in (2, 3) or len(b) not in (2, 3) or a[-1] != b[-2]:
        return _UNFIT
    if len(a) != len(b):
        return a[-2], b[-1]
    if len(a) == 3:
        return a[0], a[1], b[2]
    return _UNFIT if offs is None or offs.ndim != 1 else (len(offs), a[0], b[1])
