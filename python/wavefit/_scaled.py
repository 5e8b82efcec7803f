"""The scaled GEMM, and the FP8 formats that its operands may need."""

from typing import Any

from wavefit import _abi
from wavefit._arrays import Array, dtype_name
from wavefit._frameworks import framework_of
from wavefit._library import check, lib
from wavefit._operands import Call, delivered, linear_shape, target_for
from wavefit._preshuffled import PreshuffledWeight
from wavefit._tracing import traceable


@traceable
def scaled_gemm(
    a: Array,
    weight: Array | PreshuffledWeight,
    scale_a: Array | None = None,
    scale_b: Array | None = None,
    bias: Array | None = None,
    *,
    out: Array | None = None,
    out_dtype: Any = None,
    fast_accum: bool = False,
    accumulate: bool = False,
    batch_invariant: bool = False,
    workspace: Array | None = None,
    always_check: bool = False,
) -> Array:
    """`(a * scale_a) @ (weight * scale_b).T + bias`, for `a` of [..., K] and a weight of [N, K].

    The float32 scales' shapes give the scaling: one element; [M, 1] and [N, 1]; or
    [M, ceil(K/128)] and [ceil(N/128), ceil(K/128)]. Both are None for 16-bit operands. The result
    is bfloat16 unless `out` or `out_dtype` say otherwise. `fast_accum` keeps FP8 accumulators in
    the matrix units' precision, which is quicker and less exact. The rest are as in `gemm`.
    """
    call = Call(framework_of(a, "a"))
    framework = call.framework
    framework.require(a, "a")
    described_weight = describe_weight(call, weight, "weight")
    shape = linear_shape(a.shape, weight.shape, transpose=True)
    if out is None and out_dtype is None:
        out_dtype = "bfloat16"
    target = call.result(a, shape, out, out_dtype, accumulate)
    operands = (
        call.read_rows(a, "a"),
        described_weight,
        None if scale_a is None else call.read_rows(scale_a, "scale_a"),
        call.read_optional(scale_b, "scale_b"),
        call.read_optional(bias, "bias"),
    )
    if target.ndim > 2 and not framework.is_contiguous(target):
        stored = weight.data if isinstance(weight, PreshuffledWeight) else weight
        inputs = {"a": a, "weight": stored, "scale_a": scale_a, "scale_b": scale_b, "bias": bias}
        target = target_for(out, framework, **inputs)
        if accumulate:
            target[...] = out
    flags = bool(accumulate), bool(batch_invariant), bool(always_check), bool(fast_accum)
    call.run("scaled_gemm", a, operands, target, flags, workspace)
    return delivered(target, out, framework)


def describe_weight(call: Call, weight: Array | PreshuffledWeight, name: str) -> bytes:
    """As a wavefit_scaled_weight."""
    if not isinstance(weight, PreshuffledWeight):
        return _abi.scaled_weight(call.read(weight, name), 0, 0)
    call.framework.require(weight.data, f"the data of {name}")
    return weight._describe()


def to_fnuz(w: Array | PreshuffledWeight, scales: Array) -> tuple[Any, Array]:
    """An e4m3fn tensor or PreshuffledWeight as e4m3fnuz, and scales that keep its values exactly.

    The same bits are worth half, so the scales double. Negative zero becomes zero, and NaN stays.
    """
    stored = w.data if isinstance(w, PreshuffledWeight) else w
    framework = framework_of(stored, "w")
    placement = framework.placement(stored, "w")
    framework.require(scales, "scales")
    if dtype_name(w.dtype) != "float8_e4m3fn":
        raise TypeError(f"w is {dtype_name(w.dtype)}, but must be float8_e4m3fn")
    stored, scales = framework.dense(stored, 1), framework.dense(scales, scales.itemsize)
    out = framework.empty(stored.shape, "float8_e4m3fnuz", placement.device)
    new_scales = framework.empty_like(scales, scales.shape)
    check(
        lib.wavefit_to_fnuz(
            framework.describe(stored, "w", _abi.DTYPES["float8_e4m3fn"]),
            framework.describe(scales, "scales"),
            framework.describe(out, "out"),
            framework.describe(new_scales, "out_scales"),
            _abi.stream_options(framework.stream(placement.id)),
        )
    )
    if isinstance(w, PreshuffledWeight):
        data = framework.relabel(out, "uint8").reshape(-1)
        return PreshuffledWeight(data, w.shape, "float8_e4m3fnuz"), new_scales
    return out, new_scales
