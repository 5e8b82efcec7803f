"""Puts one linear layer in the place of another."""

import weakref
from typing import Any

import torch
from torch import nn

from wavefit.torch.nn.recipe import LINEARS

# What belongs to a kind of layer, and not to its place in a model.
_NOT_INHERITED = {
    *("forward", "_old_forward", "_hf_hook", "_compiled_call_impl", "activation_scale"),
    *("nf", "nx", "in_features", "out_features", "weight", "bias", "dense_dtype"),
    *(name for kind in LINEARS for name in kind.SETTINGS),
}


def inherit(new: nn.Module, old: Any) -> nn.Module:
    """Gives `new` the hooks of `old`, its mode, and whatever else was added to it."""
    for name, value in vars(old).items():
        if name in ("_parameters", "_buffers", "_modules"):
            vars(new)[name].update({k: x for k, x in value.items() if k not in _NOT_INHERITED})
        elif name not in _NOT_INHERITED:
            vars(new)[name] = value  # the same dicts of hooks, so that their handles still work
    for hook in new._load_state_dict_pre_hooks.values():
        if getattr(hook, "with_module", False):
            hook.module = weakref.ref(new)  # type: ignore[attr-defined]
    if hasattr(old, "_hf_hook"):  # with which accelerate moves inputs between devices
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, old._hf_hook)
    return new


def placeholder(shape: Any, dtype: torch.dtype | None, device: Any) -> torch.Tensor:
    """Stands for a dense weight. It has the right device, and takes no memory."""
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def moved_like(quantized: Any, weight: torch.Tensor, training: bool) -> Any:
    """A layer that was set aside, after any moves and casts of the dense `weight` in its place."""
    if (weight.device, weight.dtype) != (quantized.weight.device, quantized.weight.dtype):
        quantized.to(weight.device, weight.dtype)
    return quantized.train(training)


def replace_layer(model: nn.Module, name: str, layer: nn.Module) -> None:
    model.set_submodule(name, inherit(layer, model.get_submodule(name)))


def dense_layer(layer: Any, dtype: torch.dtype, requires_grad: bool) -> nn.Linear:
    """With the values of a quantised layer's weight, and its very bias."""
    dense = nn.Linear(layer.in_features, layer.out_features, False, device="meta")
    dense.weight = nn.Parameter(layer.dequantize(dtype), requires_grad)
    dense.bias = layer.bias
    return dense
