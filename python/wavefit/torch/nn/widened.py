"""Products of an 8-bit weight with inputs that are not rounded.

No kernel takes FP8 weights with 16-bit inputs. So each call dequantises the weight, and the
backward pass does so again: no dense copy outlives a product.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from wavefit.torch.functional import grouped_gemm
from wavefit.torch.nn.storage import Stored
from wavefit.torch.nn.weight_module import autocasts


def linear(stored: Stored, x: Tensor, bias: Tensor | None) -> Tensor:
    if not x.is_floating_point():
        raise TypeError(f"input is {x.dtype}, but must be of a floating-point type")
    dtype = torch.get_autocast_dtype(x.device.type) if autocasts(x) else x.dtype

    def product(x: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else bias.to(dtype)
        return torch.nn.functional.linear(x, stored.dequantize(dtype), bias)

    return _saving_only_operands(product, x, bias)


def grouped(stored: Stored, rows: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor:
    """A dense grouped GEMM takes only 16 bits, so fp32 rows become bfloat16."""
    dtype = rows.dtype if rows.itemsize == 2 else torch.bfloat16

    def product(x: Tensor, bias: Tensor | None) -> Tensor:
        return grouped_gemm(x.to(dtype), stored.dequantize(dtype).mT, offs, bias, out_dtype=x.dtype)

    return _saving_only_operands(product, rows, bias)


def _saving_only_operands(product: Callable[..., Tensor], x: Tensor, bias: Tensor | None) -> Tensor:
    if not (torch.is_grad_enabled() and x.requires_grad):
        return product(x, bias)
    y: Tensor = checkpoint(product, x, bias, use_reentrant=False, preserve_rng_state=False)
    return y
