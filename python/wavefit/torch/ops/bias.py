"""The gradients of biases, summed in fp32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wavefit.torch.ops.registry import ops


def summed_to(grad: Tensor, shape: Sequence[int]) -> Tensor:
    """Undoes a broadcast."""
    extra = grad.ndim - len(shape)
    axes = [*range(extra), *(extra + axis for axis, size in enumerate(shape) if size == 1)]
    return grad.sum(axes, dtype=torch.float32).reshape(shape) if axes else grad


def bias_gradient(call: Any, grad: Tensor) -> Tensor:
    return summed_to(grad, call.bias.shape)


def grouped_bias_gradient(call: Any, grad: Tensor) -> Tensor:
    """What lies past the last offset got no bias, and may hold anything."""
    if grad.ndim == 3:
        each = grad.sum(1, dtype=torch.float32)
    elif call.a.ndim == 2:
        each = _group_sums(grad, call.offs)
    elif call.bias.ndim == 2:
        each = _group_sums(grad.t(), call.offs)
    else:
        columns = torch.arange(grad.shape[1], device=grad.device)
        used = (columns < call.offs[:, None]).any(0)
        return grad.sum(0, dtype=torch.float32).where(used, 0)
    return summed_to(each, call.bias.shape)


def _group_sums(rows: Tensor, offs: Tensor) -> Tensor:
    """As a GEMM with ones, which reads no offset on the host and adds in a fixed order."""
    if rows.dtype is torch.float32:  # as two bfloat16 parts, which keep 16 of its bits
        high = rows.bfloat16()
        return _group_sums(high, offs) + _group_sums((rows - high).bfloat16(), offs)
    ones = rows.new_ones((rows.shape[0], 8))  # 16 bytes a row keep it aligned
    sums: Tensor = ops.grouped_gemm(ones.t(), rows, offs, None, torch.float32)
    return sums[:, 0]
