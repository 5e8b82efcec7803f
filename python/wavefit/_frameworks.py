"""Finds an array's framework, and imports none that the caller has not."""

import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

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


class StoredWeight:
    """It finds its device on first use, so that a compiler that makes one need not trace that."""

    from_state_dict: Any
    state_dict: Any

    def _bytes(self) -> Array:
        raise NotImplementedError

    def _mapped(self, function: Callable[[Array], Array]) -> Self:
        """With `function` applied to each of its arrays."""
        raise NotImplementedError

    def _named_dtype(self, name: str) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(self._bytes(), torch.Tensor):
            return getattr(torch, name)
        return self._framework.empty((0,), name, "cpu").dtype

    def to(self, device: Any, *, copy: bool = False) -> Self:
        """This weight on `device`: itself if it is there already, unless `copy` is set."""
        framework = self._framework
        target = framework.placement(framework.empty((0,), "uint8", device), "device")
        if not copy and target.id == self._placement.id:
            return self
        return self._mapped(lambda array: framework.copy(array, device))

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles hold the stored format, and no addresses.
        return type(self).from_state_dict, (self.state_dict("weight"), "weight")

    @property
    def device(self) -> Any:
        return getattr(self._bytes(), "device", "cpu")

    @cached_property
    def _framework(self) -> Framework:
        return framework_of(self._bytes(), "the weight")

    @cached_property
    def _placement(self) -> Placement:
        return self._framework.placement(self._bytes(), "the weight")
