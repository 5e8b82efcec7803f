"""Lets `target_parameters` name the weights of quantised experts.

PEFT adds an adapter to a whole dense weight in each call. Here it sees only a placeholder, and the
layer multiplies by the adapter's two factors itself.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from wavefit.torch.nn.experts import (
    QUANTIZED_NAMES,
    dequantize_experts,
    quantized_experts,
    weight_names,
)
from wavefit.torch.nn.low_rank import LowRank
from wavefit.torch.nn.replace import moved_like, placeholder
from wavefit.torch.nn.stacked import StackedExperts

Method = Callable[..., Any]


def is_on_quantized_experts(layer: Any) -> bool:
    name = QUANTIZED_NAMES.get(getattr(layer, "parameter_name", ""))
    return name is not None and name in layer.get_base_layer()._modules


def named_by(config: Any, model: nn.Module) -> set[str]:
    """Those of its `target_parameters` that name a weight which is quantised."""
    names = [
        f".{path.replace('.base_layer', '')}.{name}"
        for path, module in quantized_experts(model).items()
        for name in weight_names(module)
    ]
    targets = getattr(config, "target_parameters", None) or ()
    return {each for each in targets if any(name.endswith(f".{each}") for name in names)}


def _placeholder(module: Any, name: str) -> Tensor:
    packed = module._modules[QUANTIZED_NAMES[name]]
    matrices, rows, columns = packed.weight.shape
    shape = matrices // packed.parts, rows * packed.parts, columns
    dense = placeholder(shape, packed.weight.dtype, packed.weight.device)
    return dense.mT if module.is_transposed else dense


@contextlib.contextmanager
def looking_dense(model: nn.Module) -> Iterator[None]:
    """Adapters that are added meanwhile get the names and shapes of those on dense experts."""
    experts = [(module, module.is_transposed) for module in quantized_experts(model).values()]
    try:
        for module, _ in experts:
            for name in weight_names(module):
                module._parameters[name] = nn.Parameter(_placeholder(module, name), False)
            if isinstance(module, StackedExperts):
                module.is_transposed = False  # as PEFT assumes of the layer that it stands for
        yield
    finally:
        for module, is_transposed in experts:
            module.is_transposed = is_transposed
            for name in weight_names(module):
                module._parameters.pop(name, None)


def get_param(get: Method, layer: Any, args: Any, kwargs: Any) -> Any:
    base = layer.get_base_layer()
    if hasattr(base, layer.parameter_name) or not is_on_quantized_experts(layer):
        return get(*args, **kwargs)
    return _placeholder(base, layer.parameter_name)


def activate(own: Method, layer: Any, args: Any, kwargs: Any) -> Any:
    if not is_on_quantized_experts(layer):
        return own(*args, **kwargs)
    return _active(layer, *args, **kwargs)


@contextlib.contextmanager
def _active(layer: Any, active_adapters: list[str]) -> Iterator[None]:
    base, name = layer.get_base_layer(), f"_low_rank_{layer.parameter_name}"
    setattr(base, name, [_low_rank(layer, x) for x in active_adapters if x in layer.lora_A])
    try:
        yield
    finally:
        delattr(base, name)


def _low_rank(layer: Any, adapter: str) -> LowRank:
    a = layer.lora_A[adapter].weight.unflatten(0, (layer.num_experts, -1))
    b = layer.lora_B[adapter].weight.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
    # Unless PEFT has swapped them, b @ a is the transpose of the dense parameter.
    if getattr(layer, "_did_swap_in_out_features", False) == layer.get_base_layer().is_transposed:
        a, b = b.mT, a.mT
    return LowRank(a.contiguous(), b.contiguous(), layer.scaling[adapter])


class Unmerged:
    """Makes quantised experts dense in place, and keeps what undoes that."""

    def __init__(self, module: Any) -> None:
        self._config = module.config
        self._packed = {
            name: module._modules[QUANTIZED_NAMES[name]] for name in weight_names(module)
        }
        dtype = module.packed_down.weight.dtype
        dequantize_experts(module, dtype)
        for name in self._packed:
            getattr(module, name).requires_grad_(False)
        if dtype.itemsize > 2:  # which only transformers' own code multiplies by
            module.config = copy.copy(module.config)
            module.config._experts_implementation_internal = "eager"

    def restore(self, module: Any) -> None:
        for name, packed in self._packed.items():
            dense = module._parameters.pop(name)
            setattr(module, QUANTIZED_NAMES[name], moved_like(packed, dense, module.training))
        module.config = self._config
