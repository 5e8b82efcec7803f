"""The operations of a decoder layer, besides its plain GEMMs. They record no gradients."""

import ctypes
import operator
from collections.abc import Sequence
from typing import Any

from wavefit import _abi
from wavefit._arrays import Array, Framework, dtype_name, float_dtype_name
from wavefit._checks import check_4bit_result, check_elements, one_of
from wavefit._eight_bit import scales_shape, target_name
from wavefit._frameworks import framework_of
from wavefit._library import check, lib
from wavefit._operands import MISMATCH, Call, run_with_workspace
from wavefit._weight4bit import Weight4bit


def rms_norm(
    x: Array,
    weight: Array,
    eps: float = 1e-6,
    *,
    quantize: Any = None,
    prefetch: Array | None = None,
) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight`, over the last axis.

    With an 8-bit type for `quantize`, it gives what `quantize_8bit` would make of that result.
    `prefetch` is an array that the next call reads, which idle compute units bring into L2.
    """
    return _row_op(lib.wavefit_rms_norm, {"x": x, "weight": weight}, [eps], quantize, prefetch)


def swiglu(gate: Array, up: Array, *, quantize: Any = None, prefetch: Array | None = None) -> Any:
    """`silu(gate) * up`. The options are those of `rms_norm`."""
    return _row_op(lib.wavefit_swiglu, {"gate": gate, "up": up}, [], quantize, prefetch)


def merged_gemm_4bit(
    a: Array,
    weights: Sequence[Weight4bit],
    biases: Sequence[Array | None] | None = None,
    *,
    activation: str | None = None,
    workspace: Array | None = None,
) -> Array:
    """`gemm_4bit` with each of up to three weights, and the results side by side.

    With `activation="swiglu"` the weights are gate and up, and the result is their SwiGLU.
    """
    code = _abi.ACTIVATIONS[one_of(_abi.ACTIVATIONS, activation, "activation")]
    if isinstance(weights, Weight4bit) or not all(isinstance(q, Weight4bit) for q in weights):
        raise TypeError("weights must be a sequence of Weight4bit")
    biases = [None] * len(weights) if biases is None else biases
    if len(biases) != len(weights):
        raise ValueError(f"there are {len(biases)} biases, but {len(weights)} weights")
    call = _inference_call({"a": a} | {f"biases[{i}]": bias for i, bias in enumerate(biases)})
    framework = call.framework
    for q in weights:
        framework.require(q.packed, "a weight's data")
    shape: Sequence[int] = MISMATCH
    if weights and a.ndim and all(q.shape[1:] == tuple(a.shape[-1:]) for q in weights):
        shape = (*a.shape[:-1], weights[0].shape[0] if code else sum(q.shape[0] for q in weights))
    check_4bit_result(shape)
    a = framework.dense(a)
    out = framework.empty_like(a, shape)
    pointers = ctypes.c_char_p * len(weights)
    inputs = (
        framework.describe(a, "a"),
        len(weights),
        pointers(*(q._describe() for q in weights)),
        pointers(*(call.read_optional(bias, "bias") for bias in biases)),
    )
    call.run("merged_gemm_4bit", a, inputs, out, (code,), workspace)
    return out


def decode_attention(
    q: Array,
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    positions: Array,
    *,
    cos: Array | None = None,
    sin: Array | None = None,
    starts: Array | None = None,
    window: int | None = None,
    scale: float | None = None,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    eps: float = 1e-6,
    prefetch: Array | None = None,
) -> Array:
    """Attention for one new token of each sequence, as [B, heads, D] like `q`.

    It applies the RMSNorms `q_norm` and `k_norm` and the rotary embedding of `cos` and `sin`
    ([B, D]), writes `k` and `v` ([B, KV heads, D]) into the caches ([B, KV heads, capacity, D]) at
    `positions`, and attends to the caches up to there. Positions before `starts` are padding; both
    are int32 [B]. A token sees at most `window` positions. `scale` is 1 / sqrt(D) by default.
    """
    floats = {"cos": cos, "sin": sin, "q_norm": q_norm, "k_norm": k_norm}
    caches = {"k_cache": k_cache, "v_cache": v_cache}
    call = _inference_call({"q": q, "k": k, "v": v} | floats | caches)
    framework = call.framework
    if window is not None and operator.index(window) < 1:
        raise ValueError(f"window is {window}, but must be at least 1")
    if scale == 0:
        raise ValueError("scale is 0, but must be None or a number other than 0")
    for name, cache in caches.items():
        framework.require(cache, name)
        framework.check_writable(cache, name)
        if not framework.is_addressable(cache):
            raise ValueError(f"{name} is a view that cannot be written in place")
    check_elements(q.shape, "q")
    out = framework.empty_like(q, q.shape)
    placement = framework.placement(q, "q")
    operands = (
        *(call.read(array, name) for name, array in (("q", q), ("k", k), ("v", v))),
        *(framework.describe(cache, name) for name, cache in caches.items()),
        _read_integers(call, positions, "positions"),
        framework.describe(out, "out"),
    )
    optional = (
        None if starts is None else _read_integers(call, starts, "starts"),
        *(call.read_optional(array, name) for name, array in floats.items()),
    )
    addresses = map(_abi.address_of, optional)
    numbers = eps, scale or 0, min(window or 0, 2**31 - 1)
    fields = (*_prefetched(prefetch, framework, q), *addresses, *numbers)
    pack = _abi.attention_options
    run_with_workspace("decode_attention", operands, framework, placement, fields, pack=pack)
    for cache in caches.values():
        framework.mark_written(cache)
    return out


def _row_op(
    function: Any,
    inputs: dict[str, Array],
    numbers: Sequence[float],
    quantize: Any,
    prefetch: Array | None,
) -> Any:
    call = _inference_call(inputs)
    framework = call.framework
    name, x = next(iter(inputs.items()))
    placement = framework.placement(x, name)
    dtype = float_dtype_name(x.dtype, name)
    check_elements(x.shape, name)
    scales = None
    if quantize is not None:
        dtype = target_name(quantize, takes_int8=True, subject="quantize")
        scales = framework.empty(scales_shape(x.shape, "row"), "float32", placement.device)
    out = framework.empty(x.shape, dtype, placement.device)
    check(
        function(
            *(call.read_rows(array, label) for label, array in inputs.items()),
            *numbers,
            framework.describe(out, "out"),
            call.read_optional(scales, "scales"),
            _abi.workspace_options(
                framework.stream(placement.id), _prefetched(prefetch, framework, x)
            ),
        )
    )
    return out if scales is None else (out, scales)


def _inference_call(arrays: dict[str, Array | None]) -> Call:
    name, first = next(iter(arrays.items()))
    framework = framework_of(first, name)
    for name, array in arrays.items():
        if array is not None:
            framework.require(array, name)
            framework.require_plain(array, name)
    return Call(framework)


def _read_integers(call: Call, array: Array, name: str) -> bytes:
    call.framework.require(array, name)
    if dtype_name(array.dtype) != "int32":
        raise TypeError(f"{name} is {dtype_name(array.dtype)}, but must be int32")
    return call.read(array, name, _abi.INT32)


def _prefetched(array: Array | None, framework: Framework, beside: Array) -> tuple[int, int]:
    if array is None:
        return 0, 0
    framework.require(array, "prefetch")
    if framework.placement(array, "prefetch") != framework.placement(beside, "the input"):
        raise ValueError("prefetch is on another device than the input")
    memory = framework.footprint(array)
    return memory.start, len(memory)
