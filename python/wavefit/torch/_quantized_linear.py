"""What the linear layers with frozen, quantised weights share."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from wavefit._preshuffled import PreshuffledWeight
from wavefit._weight4bit import Weight4bit

Weight = TypeVar("Weight", Weight4bit, PreshuffledWeight)
Layer = TypeVar("Layer", bound="QuantizedLinear[Any]")
Move = Callable[[Tensor], Tensor]

# Where a weight last went, so that the layers that share it still do after a move.
_moved: "weakref.WeakKeyDictionary[Any, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


def autocasts(x: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def as_parameter(bias: Tensor | None) -> Any:
    return bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(bias)


def without_casts(fn: Move, device: torch.device) -> Move:
    """`fn`, which `Module._apply` was given, for tensors whose bits must stay as they are."""
    probe = fn(torch.empty(0, dtype=torch.uint8, device=device))

    def move(tensor: Tensor) -> Tensor:
        if probe.dtype is not torch.uint8:  # Module.type casts even integers
            return tensor.to(probe.device)
        raw = tensor.reshape(-1).view(torch.uint8)
        moved = fn(raw)
        return tensor if moved is raw else moved.view(tensor.dtype).view(tensor.shape)

    return move


class QuantizedLinear(nn.Linear, Generic[Weight]):
    """A new layer holds a dense weight, so that one can be loaded or copied into it.

    That is quantised by `quantize()`, by a move to another device, or by the first call. From then
    on `weight` is the stored bytes, and `quantized` is the whole weight.
    """

    _scale_names: tuple[str, ...] = ()
    """The buffers that casts must not reach."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool, device: Any, dtype: Any = None
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.weight.requires_grad_(False)
        self.quantized: Weight | None = None
        # The type that a dense weight would have now, after any casts of the module.
        self.dense_dtype = self.weight.dtype

    def quantize(self) -> Weight:
        """Quantises the dense weight, if that is still to do."""
        if self.quantized is None:
            # A first call under inference_mode must not leave a weight that training cannot use.
            with torch.inference_mode(False):
                self.dense_dtype = self.weight.dtype
                self._encode(self.weight.detach())
        assert self.quantized is not None
        return self.quantized

    def reset_parameters(self) -> None:
        """Stored bytes are no numbers to draw, so a quantised layer stays as it is."""
        if getattr(self, "quantized", None) is None:
            super().reset_parameters()

    def _encode(self, dense: Tensor) -> None:
        """Quantises `dense` and adopts it."""
        raise NotImplementedError

    def _adopt(self, q: Weight) -> None:
        """Sets `quantized`, and `weight` to its bytes."""
        raise NotImplementedError

    def _mapped(self, q: Weight, move: Move) -> Weight:
        """`q` with `move` applied to its arrays; itself if that changes none."""
        raise NotImplementedError

    def _quantizes_on_move(self) -> bool:
        return True

    def _first_call(self, input: Tensor) -> Tensor:
        if self.weight.is_meta:
            if not input.is_meta:
                raise ValueError("the weight is on meta, but must be loaded before a call")
            return nn.functional.linear(input, self.weight.to(input.dtype))
        if torch.compiler.is_compiling():
            # A graph cannot replace a parameter. Call quantize() before compiling.
            torch.compiler.disable(self.quantize)()
        else:
            self.quantize()
        return self.forward(input)

    def _apply(self: Layer, fn: Move, recurse: bool = True) -> Layer:
        """Follows `fn` to its device, but keeps casts away from the stored bytes and scales."""
        source, q = self.weight.device, self.quantized
        probe = fn(torch.empty(0, dtype=self.dense_dtype, device=source))
        self.dense_dtype = probe.dtype
        move = without_casts(fn, source)
        held = {name: self._buffers[name] for name in self._buffers if name in self._scale_names}
        frozen = {} if q is None else {"weight": self._parameters["weight"]}
        self._buffers.update(dict.fromkeys(held))
        self._parameters.update(dict.fromkeys(frozen))
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers.update(held)
            self._parameters.update(frozen)
        self._buffers.update({name: move(x) for name, x in held.items() if x is not None})
        if q is None:
            moved = probe.device != source and not probe.is_meta and source.type != "meta"
            if moved and self._quantizes_on_move():
                self.quantize()
        elif probe.is_meta:  # which has no bytes to keep, so the layer is as new
            self.quantized = None
            shape = self.out_features, self.in_features
            self.weight = nn.Parameter(probe.new_empty(shape), requires_grad=False)
        else:
            self._follow(q, move, probe.device)
        return self

    def _follow(self, q: Weight, move: Move, device: torch.device) -> None:
        known = _moved[q]() if q in _moved and q.device != device else None
        moved = known if known is not None and known.device == device else self._mapped(q, move)
        if moved is not q:
            _moved[q] = weakref.ref(moved)
            self._adopt(moved)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        if self.quantized is not None:  # which holds the same bytes
            state["_parameters"] = state["_parameters"] | {"weight": None}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"dense_dtype": torch.float32} | state)
        if self.quantized is not None:
            self._adopt(self.quantized)
