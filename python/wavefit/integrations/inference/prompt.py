"""Attention over a whole prompt, for the fused layers. It is PyTorch's own."""

import torch
from torch import Tensor, nn

from wavefit.integrations.inference.request import Request


class PromptAttention:
    """What every layer's attention shares: the rotation, and a mask for each window."""

    def __init__(self, request: Request, rotary: nn.Module, like: Tensor) -> None:
        self._shape = _, length = request.prompt.shape
        self._slots = torch.arange(length, device=like.device)
        positions = request.inputs.get("position_ids")
        cos, sin = rotary(like, self._slots[None] if positions is None else positions)
        first, second = sin[:, None].chunk(2, -1)
        self._cos, self._sin = cos[:, None], torch.cat([-first, second], -1)
        self._starts = request.starts.to(like.device) if request.starts.any() else None
        self._masks: dict[int | None, Tensor] = {}

    def __call__(
        self, qkv: list[Tensor], keys: Tensor, values: Tensor, window: int | None, scale: float
    ) -> Tensor:
        """Takes and gives [tokens, heads, size], and fills the start of the cache."""
        length = self._shape[1]
        q, k, v = (x.unflatten(0, self._shape).transpose(1, 2) for x in qkv)
        q, k = self._rotated(q), self._rotated(k)
        keys[:, :, :length], values[:, :, :length] = k, v
        mask = self._mask(window if window and window < length else None)
        # Only some of PyTorch's kernels share keys among heads, and its fallback needs much memory.
        shares = mask is None and q.is_cuda and q.itemsize == 2
        if not shares:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        attended = nn.functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=shares
        )
        return attended.transpose(1, 2).flatten(0, 1)

    def _rotated(self, x: Tensor) -> Tensor:
        return torch.addcmul(x * self._cos, x.roll(x.shape[-1] // 2, -1), self._sin)

    def _mask(self, window: int | None) -> Tensor | None:
        if window is None and self._starts is None:
            return None
        if window not in self._masks:
            age = self._slots[:, None] - self._slots
            mask = (age >= 0) & (age < (window or len(age)))
            if self._starts is not None:  # padding sees itself, so that it makes no NaN
                mask = mask & ((self._slots >= self._starts.view(-1, 1, 1, 1)) | (age == 0))
            self._masks[window] = mask
        return self._masks[window]
