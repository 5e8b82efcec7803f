"""Casting and quantising to 8 bits."""

import numbers
from collections.abc import Sequence
from typing import Any

from wavefit import _abi
from wavefit._arrays import Array, dtype_name, float_dtype_name
from wavefit._checks import check_elements, one_of
from wavefit._frameworks import framework_of
from wavefit._library import check, lib
from wavefit._operands import run_with_workspace
from wavefit._tracing import traceable

BLOCK = 128


@traceable
def cast_transpose(x: Array, scale: Array, dtype: Any) -> tuple[Array, Array, Array]:
    """`y = saturate(x * scale)` in an FP8 type, `y` with its last two axes swapped, and `max|x|`.

    `scale` is a number, or one float32 on the device of `x` or on the CPU. Whatever is too large,
    infinity included, becomes the format's largest magnitude, and NaN stays NaN.
    """
    framework = framework_of(x, "x")
    placement = framework.placement(x, "x")
    float_dtype_name(x.dtype, "x")
    check_elements(x.shape, "x")
    name = target_name(dtype, takes_int8=False)
    if isinstance(scale, numbers.Real):
        scale = framework.from_values([float(scale)], "float32")
    framework.require(scale, "scale")
    x, scale = framework.dense(x, x.itemsize), framework.dense(scale, scale.itemsize)
    y = framework.empty(x.shape, name, placement.device)
    y_t = framework.empty((*x.shape[:-2], *reversed(x.shape[-2:])), name, placement.device)
    amax = framework.empty((), "float32", placement.device)
    operands = {"x": x, "scale": scale, "y": y, "y_t": y_t, "amax": amax}
    described = [framework.describe(array, label) for label, array in operands.items()]
    check(
        lib.wavefit_cast_transpose(*described, _abi.stream_options(framework.stream(placement.id)))
    )
    return y, y_t, amax


@traceable
def quantize_8bit(a: Array, dtype: Any, *, scaling: str = "row") -> tuple[Array, Array]:
    """`a8` in an FP8 type or int8, and float32 scales such that `a` is about `a8 * scale`.

    For `a` of [..., M, K], `scaling` gives one scale to the "tensor", to each "row" ([..., M, 1]),
    or to each "1x128" or "128x128" block. A block of zeros gets zeros and a scale of 1.
    """
    framework = framework_of(a, "a")
    placement = framework.placement(a, "a")
    float_dtype_name(a.dtype, "a")
    check_elements(a.shape, "a")
    code = checked_scaling(scaling)
    out = framework.empty(a.shape, target_name(dtype, takes_int8=True), placement.device)
    scales = framework.empty(scales_shape(a.shape, scaling), "float32", placement.device)
    a = framework.dense(a, a.itemsize)
    operands = (
        framework.describe(a, "a"),
        code,
        framework.describe(out, "out"),
        framework.describe(scales, "scales"),
    )
    run_with_workspace("quantize_8bit", operands, framework, placement)
    return out, scales


def scales_shape(shape: Sequence[int], scaling: str) -> tuple[int, ...]:
    if scaling == "row":
        return (*shape[:-1], 1)
    if scaling == "tensor":
        return (1,)
    blocked = 1 if scaling == "1x128" else 2
    return (*shape[:-blocked], *((size + BLOCK - 1) // BLOCK for size in shape[-blocked:]))


def checked_scaling(scaling: str) -> int:
    return _abi.SCALINGS[one_of(_abi.SCALINGS, scaling, "scaling")]


def target_name(dtype: Any, takes_int8: bool, subject: str = "dtype") -> str:
    name = dtype_name(dtype)
    if name not in _abi.FP8_DTYPES and not (takes_int8 and name == "int8"):
        allowed = ", ".join([*_abi.FP8_DTYPES, *["int8"] * takes_int8])
        raise TypeError(f"{subject} is {name}, but must be one of {allowed}")
    return name
