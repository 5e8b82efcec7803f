"""A linear map whose three GEMMs, one forward and two backward, all run in FP8."""

from typing import Any

import torch
from torch import Tensor

from wavefit.torch.functional import cast_transpose, scaled_gemm
from wavefit.torch.ops.dense import as_rows
from wavefit.torch.ops.scales import multiplies_fnuz

# Gradients span more orders of magnitude than they need digits.
_GRADIENT_DTYPES = {
    torch.float8_e4m3fn: torch.float8_e5m2,
    torch.float8_e4m3fnuz: torch.float8_e5m2fnuz,
}
_FNUZ_DTYPES = {
    torch.float8_e4m3fn: torch.float8_e4m3fnuz,
    torch.float8_e5m2: torch.float8_e5m2fnuz,
}


def _both_layouts(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """`x` in FP8, its transpose, and their scale.

    The scale comes from `x` itself and not from earlier steps, so the layer has no state, and a
    recomputed forward pass gives the same bits.
    """
    amax = torch.linalg.vector_norm(x, float("inf")) if x.numel() else x.new_ones(())
    smallest = torch.finfo(torch.float32).tiny  # whose reciprocal is still finite
    scale = (amax.float() / torch.finfo(dtype).max).clamp(min=smallest)
    y, y_t, _ = cast_transpose(x, scale.reciprocal(), dtype)
    return y, y_t, scale


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, fast: bool
    ) -> Tensor:
        x8, x8_t, x_scale = _both_layouts(x, dtype)
        w8, w8_t, w_scale = _both_layouts(weight, dtype)
        ctx.save_for_backward(x8_t, x_scale, w8_t, w_scale)
        ctx.weight_dtype, ctx.gradient_dtype = weight.dtype, _GRADIENT_DTYPES.get(dtype, dtype)
        return scaled_gemm(x8, w8, x_scale, w_scale, bias, out_dtype=x.dtype, fast_accum=fast)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x8_t, x_scale, w8_t, w_scale = ctx.saved_tensors
        g8, g8_t, g_scale = _both_layouts(grad.detach(), ctx.gradient_dtype)
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = scaled_gemm(g8, w8_t, g_scale, w_scale, out_dtype=grad.dtype)
        if ctx.needs_input_grad[1]:
            grad_weight = scaled_gemm(g8_t, x8_t, g_scale, x_scale, out_dtype=ctx.weight_dtype)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum(0, dtype=torch.float32)
        return grad_x, grad_weight, grad_bias, None, None


def fp8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, fast_accum: bool
) -> Tensor:
    """`x @ weight.T + bias`, in the type of `x`."""
    if multiplies_fnuz(x.device):
        dtype = _FNUZ_DTYPES.get(dtype, dtype)
    y: Tensor = _Matmul.apply(as_rows(x), weight, bias, dtype, fast_accum)
    return y.view(*x.shape[:-1], weight.shape[0])
