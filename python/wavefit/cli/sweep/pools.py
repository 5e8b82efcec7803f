"""Operands that cost nothing to make."""

import math
from collections.abc import Sequence

import torch

_ALIGNMENT = 1024  # elements


class Pools:
    """Hands out views of one random array for each type, in turn, so that neighbours are apart."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._least_bytes = 1 << (20 if device == "cpu" else 29)
        self._arrays: dict[torch.dtype, torch.Tensor] = {}
        self._next: dict[torch.dtype, int] = {}

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        count = math.prod(shape)
        room = -(-count // _ALIGNMENT) * _ALIGNMENT
        if dtype not in self._arrays or len(self._arrays[dtype]) < 2 * room:
            length = max(self._least_bytes // dtype.itemsize, 3 * room)
            self._arrays[dtype], self._next[dtype] = self._random(length, dtype), 0
        array = self._arrays[dtype]
        start = self._next[dtype] if self._next[dtype] + room <= len(array) else 0
        self._next[dtype] = start + room
        return array[start : start + count].view(*shape)

    def _random(self, length: int, dtype: torch.dtype) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed(0)
        array = torch.empty(length, device=self.device, dtype=dtype)
        if not dtype.is_floating_point:
            return array.random_(-127 if dtype.is_signed else 0, 128, generator=generator)
        if dtype.itemsize > 1:
            return array.normal_(generator=generator)
        return array.copy_(self._random(length, torch.bfloat16))
