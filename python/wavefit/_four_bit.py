"""The 4-bit operations."""

from typing import Any

from wavefit import _abi
from wavefit._arrays import Array, Framework, Placement, float_dtype_name
from wavefit._checks import check_4bit_result
from wavefit._format4bit import Format4bit, check_block_size, check_code
from wavefit._frameworks import framework_of
from wavefit._library import check, lib
from wavefit._operands import delivered, linear_shape, run_with_workspace, target_for
from wavefit._tracing import traceable
from wavefit._weight4bit import Weight4bit


@traceable
def quantize_4bit(
    w: Array, *, code: str = "nf4", block_size: int = 64, nested: bool = True
) -> Weight4bit:
    """Quantises `w` with one scale for each `block_size` elements of the flattened tensor.

    `code` is "nf4" or "fp4". `nested` stores the scales in 8 bits instead of 32.
    """
    framework = framework_of(w, "w")
    placement = framework.placement(w, "w")
    dtype = float_dtype_name(w.dtype, "w")
    form = Format4bit(
        tuple(w.shape), dtype, check_code(code), check_block_size(block_size), bool(nested)
    )
    arrays = form.allocate(lambda shape, kind: framework.empty(shape, kind, placement.device))
    q = Weight4bit(form, arrays)
    w = framework.dense(w, w.itemsize)
    operands = framework.describe(w, "w"), q._describe()
    run_with_workspace("quantize_4bit", operands, framework, placement)
    return q


@traceable
def dequantize_4bit(q: Weight4bit, *, dtype: Any = None) -> Array:
    """The values that `q` stands for, in `dtype` or else the type that it was quantised from."""
    framework, placement = _location_of(q)
    name = q._format.dtype if dtype is None else float_dtype_name(dtype, "dtype")
    out = framework.empty(q.shape, name, placement.device)
    options = _abi.stream_options(framework.stream(placement.id))
    check(lib.wavefit_dequantize_4bit(q._describe(), framework.describe(out, "out"), options))
    return out


@traceable
def gemm_4bit(
    a: Array,
    q: Weight4bit,
    bias: Array | None = None,
    *,
    out: Array | None = None,
    transpose: bool = True,
    accumulate: bool = False,
    batch_invariant: bool = False,
    workspace: Array | None = None,
    extra_workgroup: bool | None = None,
) -> Array:
    """`a @ w.T + bias`, or `a @ w + bias` without `transpose`, where `q` holds `w`.

    `a` may have any leading axes, and the result has its type. `accumulate` adds it to `out`.
    `batch_invariant` makes a row's bits independent of the other rows. `workspace` is contiguous
    scratch memory on the same device, of at least `plan(...).workspace_bytes`; by default the
    framework lends it. `extra_workgroup` overrides the rule for resonant grids.
    """
    framework, placement = _location_of(q)
    framework.require(a, "a")
    shape = linear_shape(a.shape, q._format.shape, transpose)
    check_4bit_result(shape)
    # The kernel, and so the last bits, would otherwise depend on the view's strides and alignment.
    a = framework.dense(a)
    described_a = framework.describe(a, "a")
    described_bias = None
    if bias is not None:
        framework.require(bias, "bias")
        bias = framework.dense(bias, bias.itemsize)
        described_bias = framework.describe(bias, "bias")
    if out is None:
        if accumulate:
            raise ValueError("accumulate is set, but there is no out to add to")
        target = framework.empty_like(a, shape)
    else:
        target = target_for(out, framework, a=a, bias=bias, q=q.packed)
        if accumulate and target is not out:
            target[...] = out

    operands = described_a, q._describe(), described_bias, framework.describe(target, "out")
    flags = not transpose, bool(batch_invariant), _abi.switch(extra_workgroup), bool(accumulate)
    run_with_workspace("gemm_4bit", operands, framework, placement, flags, workspace)
    return delivered(target, out, framework)


linear = gemm_4bit
"""The same operation, under a name that also suits a weight from `pack_8bit`."""


def _location_of(q: Weight4bit) -> tuple[Framework, Placement]:
    if not isinstance(q, Weight4bit):
        raise TypeError(f"q is a {type(q).__name__}, but must be a Weight4bit")
    return q._framework, q._placement
