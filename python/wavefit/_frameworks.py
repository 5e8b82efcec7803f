"""Finds an array's framework, and imports none that the caller has not."""

import sys
from functools import cached_property
from typing import Any

from wavefit._arrays import Array, Framework, Placement

_known: dict[type, Framework] = {}


def framework_of(array: Array, name: str) -> Framework:
    kind = type(array)
    if kind not in _known:
        # A framework that nobody has imported cannot have made this array.
        if "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Tensor):
            from wavefit._torch_arrays import TORCH

            _known[kind] = TORCH
        elif "numpy" in sys.modules and issubclass(kind, sys.modules["numpy"].ndarray):
            from wavefit._numpy_arrays import NUMPY

            _known[kind] = NUMPY
        else:
            raise TypeError(f"{name} is a {kind.__name__}, but must be a tensor or a NumPy array")
    return _known[kind]


def dtype_like(array: Array, name: str) -> Any:
    """The type of that name in the framework of `array`."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return getattr(torch, name)
    return framework_of(array, "the weight").empty((0,), name, "cpu").dtype


class StoredWeight:
    """It finds its home on first use, so that a compiler that makes one need not trace that."""

    def _bytes(self) -> Array:
        raise NotImplementedError

    @property
    def device(self) -> Any:
        return getattr(self._bytes(), "device", "cpu")

    @cached_property
    def _framework(self) -> Framework:
        return framework_of(self._bytes(), "the weight")

    @cached_property
    def _placement(self) -> Placement:
        return self._framework.placement(self._bytes(), "the weight")
