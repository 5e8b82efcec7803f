"""The dense, grouped and list GEMMs."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from wavefit import _abi
from wavefit._arrays import Array
from wavefit._checks import UNCHECKED_ELEMENTS, check_results
from wavefit._frameworks import framework_of
from wavefit._operands import MISMATCH, Call, delivered, run_with_workspace
from wavefit._preshuffled import PreshuffledWeight
from wavefit._scaled import describe_weight
from wavefit._tracing import traceable
from wavefit._weight4bit import Weight4bit


@traceable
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
    what they cost.
    """
    call = Call(framework_of(a, "a"))
    operands = [call.read(a, "a"), call.read(b, "b"), call.read_optional(bias, "bias")]
    shape = matmul_shape(a.shape, b.shape) if out is None else MISMATCH
    target = call.result(a, shape, out, out_dtype, accumulate)
    flags = bool(accumulate), bool(batch_invariant), bool(always_check)
    call.run("gemm", a, operands, target, flags, workspace)
    return delivered(target, out, call.framework)


@traceable
def grouped_gemm(
    a: Array,
    b: Array | Weight4bit | PreshuffledWeight,
    offs: Array | None = None,
    bias: Array | None = None,
    *,
    out: Array | None = None,
    out_dtype: Any = None,
    accumulate: bool = False,
    scale_a: Array | None = None,
    scale_b: Array | None = None,
    transpose: bool = True,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    workspace: Array | None = None,
    always_check: bool = False,
) -> Array:
    """A GEMM for each of G groups, in the four forms of `torch._grouped_mm`.

    `offs` is int32 on the operands' device, and holds where each group ends along the ragged axis:
    M for [M, K] x [G, K, N], K for [M, K] x [K, N], and N for [G, M, K] x [K, N]. Two operands of
    three axes take none. What lies past the last offset is zero, unless `accumulate` is set.

    `b` may be a Weight4bit of [G, N, K], or without `transpose` of [G, K, N]. `bias` is [N], or
    [G, N] with one for each group ([G, M] if N is ragged). The rest are as in `gemm`.

    `b` may also be a PreshuffledWeight of [G, N, K], or 8-bit [G, K, N]. The scales, `fast_accum`
    and an 8-bit GEMM's result type are as in `scaled_gemm`; `scale_b` has a leading axis of G.
    """
    scaled = isinstance(b, PreshuffledWeight) or getattr(b, "itemsize", 0) == 1
    if not scaled:
        refuse_scales(scale_a, scale_b)
    call = Call(b._framework if isinstance(b, Weight4bit) else framework_of(a, "a"))
    operands: list[bytes | None]
    if scaled:
        operation, weight = "grouped_scaled_gemm", as_experts(b, transpose)
        scales = call.read_optional(scale_a, "scale_a"), call.read_optional(scale_b, "scale_b")
        operands = [call.read(a, "a"), describe_weight(call, weight, "b"), *scales]
        b_shape = experts_shape(weight.shape, True)
        if out is None and out_dtype is None and a.itemsize == 1:
            out_dtype = "bfloat16"
    elif isinstance(b, Weight4bit):
        operation, operands = "grouped_gemm_4bit", [call.read(a, "a"), b._describe()]
        b_shape = experts_shape(b.shape, transpose)
    else:
        operation, operands = "grouped_gemm", [call.read(a, "a"), call.read(b, "b")]
        b_shape = b.shape
    operands += call.read_offsets(offs), call.read_optional(bias, "bias")
    shape = grouped_shape(a.shape, b_shape, offs) if out is None else MISMATCH
    target = call.result(a, shape, out, out_dtype, accumulate)
    last_flag = bool(fast_accum) if scaled else not transpose
    flags = bool(accumulate), bool(batch_invariant), bool(always_check), last_flag
    call.run(operation, a, operands, target, flags, workspace)
    return delivered(target, out, call.framework)


@traceable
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
    call = Call(framework_of(a[0], "a[0]"))
    inputs, shapes, described, targets = [], [], [], []
    try:
        for index, (a_i, b_i, bias_i, out_i) in enumerate(entries):  # noqa: B007
            operands = call.read(a_i, "a"), call.read(b_i, "b")
            inputs.append((*operands, call.read_optional(bias_i, "bias") or _abi.NO_TENSOR))
            shapes.append(matmul_shape(a_i.shape, b_i.shape) if out_i is None else MISMATCH)
        if sum(map(math.prod, shapes)) > UNCHECKED_ELEMENTS:
            check_results(*shapes)
        for index, (a_i, _, _, out_i) in enumerate(entries):
            targets.append(call.result(a_i, shapes[index], out_i, out_dtype, accumulate))
            described.append((*inputs[index], call.framework.describe(targets[-1], "out")))
    except (TypeError, ValueError) as error:
        raise type(error)(f"entry {index}: {error}") from None
    columns = [b"".join(column) for column in zip(*described, strict=True)]
    flags = bool(accumulate), bool(batch_invariant), bool(always_check)
    placement = call.framework.placement(a[0], "a")
    kind = columns[0][_abi.ADDRESS_BYTES :], columns[-1][_abi.ADDRESS_BYTES :]
    run_with_workspace(
        "gemm_list", (count, *columns), call.framework, placement, flags, workspace, kind
    )
    return [delivered(*pair, call.framework) for pair in zip(targets, outs, strict=True)]


def refuse_scales(scale_a: Array | None, scale_b: Array | None) -> None:
    if scale_a is not None or scale_b is not None:
        name = "scale_b" if scale_a is None else "scale_a"
        raise ValueError(f"{name} is given, but 16-bit and 4-bit operands take no scales")


def as_experts(b: Any, transpose: bool) -> Array | PreshuffledWeight:
    """`b` as [G, N, K]."""
    if isinstance(b, PreshuffledWeight):
        if not transpose:
            raise ValueError("transpose is False, but a PreshuffledWeight is always [G, N, K]")
        return b
    if b.ndim != 3:
        raise ValueError(f"b has shape {list(b.shape)}, but an 8-bit one must be [G, K, N]")
    return b.swapaxes(1, 2)


def _listed(arrays: Sequence[Array], name: str, count: int | None = None) -> Sequence[Array]:
    if not isinstance(arrays, list | tuple):
        raise TypeError(f"{name} is a {type(arrays).__name__}, but must be a list or a tuple")
    if count not in (None, len(arrays)):
        raise ValueError(f"{name} has {len(arrays)} entries, but a has {count}")
    return arrays


def matmul_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    if not a or not b or a[-1] != b[-2 if len(b) > 1 else -1]:
        return MISMATCH
    if len(b) <= 2:
        return (*a[:-1], *b[1:])
    pairs = list(zip_longest(a[-3::-1], b[-3::-1], fillvalue=1))[::-1]
    if any(of_a != of_b and 1 not in (of_a, of_b) for of_a, of_b in pairs):
        return MISMATCH
    return (*(of_b if of_a == 1 else of_a for of_a, of_b in pairs), *a[-2:-1], b[-1])


def experts_shape(stored: Sequence[int], transpose: bool) -> tuple[int, ...]:
    """As [G, K, N]."""
    return (*stored[:1], *stored[:0:-1]) if transpose else tuple(stored)


def grouped_shape(a: Sequence[int], b: Sequence[int], offs: Array | None) -> tuple[int, ...]:
    if len(a) not in (2, 3) or len(b) not in (2, 3) or a[-1] != b[-2]:
        return MISMATCH
    if len(a) != len(b):
        return a[-2], b[-1]
    if len(a) == 3:
        return a[0], a[1], b[2]
    return MISMATCH if offs is None or offs.ndim != 1 else (offs.shape[0], a[0], b[1])
