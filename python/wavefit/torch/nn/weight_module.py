"""What the modules whose `weight` is a QuantizedWeight share."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from wavefit._arrays import dtype_name
from wavefit.torch.nn.storage import Move, Stored
from wavefit.torch.nn.weight import PICKLE_VERSION, QuantizedWeight, unpickle
from wavefit.torch.nn.weight_shard import refuse_sharded, shard_of, sharded_entries, whole_entry

# The parameter that each weight of a version 1 pickle became, so that tied layers stay tied.
_migrated: "weakref.WeakKeyDictionary[Any, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


def autocasts(x: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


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


@contextlib.contextmanager
def hidden(holder: dict[str, Any], *names: str) -> Iterator[None]:
    """Keeps some of a module's parameters or buffers from `nn.Module`'s own methods."""
    held = {name: holder[name] for name in names}
    holder.update(dict.fromkeys(names))
    try:
        yield
    finally:
        holder.update(held)


class WeightModule(nn.Module):
    """`dense_dtype` is the type that a dense weight would have now, after casts of the module.

    Unlike `weight.dtype`, it stays when PEFT widens each parameter to fp32.
    """

    weight: Tensor
    dense_dtype: torch.dtype
    _kind: type[Stored]

    @property
    def stored(self) -> Any:
        """None while the weight is dense, and on the meta device while it is sharded."""
        weight = self._parameters.get("weight")
        if isinstance(weight, QuantizedWeight):
            return weight._stored
        shard = shard_of(weight)
        return None if shard is None else shard.parts.stored

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP has left it only a part of the weight just now."""
        return shard_of(self._parameters.get("weight")) is not None

    @property
    def quantized(self) -> Any:
        """The Weight4bit or PreshuffledWeight that `weight` holds, or None while that is dense."""
        return None if self.stored is None else self.stored.quantized

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's values."""
        if self.is_sharded:
            refuse_sharded("dequantize")
        values: Tensor = self.weight.dequantize(dtype or self.dense_dtype)  # type: ignore[call-arg]
        return values

    def _adopt(self, stored: Stored, dtype: torch.dtype) -> None:
        self.weight = QuantizedWeight(QuantizedWeight(stored, dtype))

    def _describe_weight(self) -> None:
        """Brings the module's own settings into line with a new quantised weight."""

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        is_ours = name == "weight" and isinstance(param, QuantizedWeight)
        if is_ours and not isinstance(param._stored, self._kind):  # type: ignore[union-attr]
            raise TypeError(f"weight is {param!r}, which a {type(self).__name__} cannot hold")
        super().register_parameter(name, param)
        if is_ours:
            self._describe_weight()

    def _apply(self, fn: Move, recurse: bool = True) -> Self:
        """Follows `fn` to its device and type, but keeps casts away from the stored bytes."""
        weight, stored = self.weight, self.stored
        dtype = fn(torch.empty(0, dtype=weight.dtype, device=weight.device)).dtype
        self.dense_dtype = fn(torch.empty(0, dtype=self.dense_dtype, device=weight.device)).dtype
        if stored is None or self.is_sharded:
            super()._apply(fn, recurse)
            return self
        moved = stored.moved(without_casts(fn, weight.device))
        if (moved.device.type == "meta") == weight.is_meta:
            weight.data = QuantizedWeight(moved, dtype)  # so that tied layers stay tied
        else:
            self._adopt(moved, dtype)
        with hidden(self._parameters, "weight"):
            super()._apply(fn, recurse)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.is_sharded:
            destination.update(sharded_entries(self.weight, prefix + "weight"))
        elif self.stored is not None:
            destination.update(self.stored.state_dict(prefix + "weight"))

    def _load_from_state_dict(self, *args: Any) -> None:
        """The hooks come first, since FSDP's puts the shard back in a gathered weight's place."""
        hooks = self._load_state_dict_pre_hooks
        for hook in hooks.values():
            hook(*args)
        self._load_state_dict_pre_hooks = {}
        try:
            self._load_entries(*args)
        finally:
            self._load_state_dict_pre_hooks = hooks

    def _load_entries(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        key, weight = prefix + "weight", self.weight
        kind = self._kind if self.stored is None else type(self.stored)
        keys = kind.keys(state_dict, key)
        assigns = local_metadata.get("assign_to_params_buffers") or weight.is_meta
        # Whole, so that they are checked like any others.
        entries = {name: whole_entry(state_dict[name]) for name in keys}
        new = self._incoming(kind, entries, key, keys)
        if new is None:
            super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)
            return
        if new.shape != weight.shape:
            raise ValueError(
                f"{key!r} has shape {list(new.shape)}, but the layer's is {list(weight.shape)}"
            )
        if (shard := shard_of(weight)) is not None:
            shard.overwrite(new, key)
        elif assigns:
            self._adopt(new, weight.dtype)
        elif isinstance(weight, QuantizedWeight):
            weight.overwrite(new)
            self._describe_weight()
        else:
            self._adopt(new.moved(lambda x: x.to(weight.device, copy=True)), weight.dtype)
        others = {name: value for name, value in state_dict.items() if name not in keys}
        with hidden(self._parameters, "weight"):
            super()._load_from_state_dict(others, prefix, local_metadata, *rest)

    def _incoming(
        self, kind: type[Stored], entries: dict[str, Any], key: str, keys: list[str]
    ) -> Stored | None:
        """The quantised weight to load, or None to leave the entries to `nn.Module`."""
        if not keys:
            return None
        given: Any = entries.get(key)
        if isinstance(given, QuantizedWeight) and isinstance(given._stored, kind):
            return given._stored
        if (
            keys != [key]
            or given.itemsize == 1
            or given.shape[-1:] == (1,) != self.weight.shape[-1:]
        ):
            return kind.read(entries, key)
        if self.stored is None:
            return None
        if not given.is_floating_point():
            raise TypeError(f"{key!r} is {dtype_name(given.dtype)}, but must be a float type")
        if given.shape != self.weight.shape:
            shapes = list(given.shape), list(self.weight.shape)
            raise ValueError(f"{key!r} has shape {shapes[0]}, but the layer's is {shapes[1]}")
        device = given.device if self.weight.is_meta else self.weight.device
        encoded: Stored = self.stored.encode(given.detach().to(device))
        return encoded

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 1 kept the weight, and an 8-bit one's scales, beside the parameters.
        state = dict(state)
        quantized = state.pop("quantized", None)
        scale = state.pop("scale", state["_buffers"].pop("weight_scale_inv", None))
        super().__setstate__(state)
        if quantized is not None:
            weight = _migrated[quantized]() if quantized in _migrated else None
            if weight is None:
                weight = unpickle(PICKLE_VERSION, quantized, scale, self.dense_dtype, True)
            self.weight, _migrated[quantized] = weight, weakref.ref(weight)


def has_quantized_layers(model: nn.Module) -> bool:
    return any(isinstance(module, WeightModule) for module in model.modules())


def pretrained_models(model: nn.Module) -> list[Any]:
    """Those of transformers. Naming their class would import it."""
    return [each for each in model.modules() if hasattr(type(each), "get_output_embeddings")]
