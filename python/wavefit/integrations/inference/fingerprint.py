"""All that a captured step takes for granted about a model.

A graph reads weights where they lie, so it sees new values. It does not see new addresses, types,
modules or Python attributes, such as an adapter's scale.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _hooks
from transformers import PreTrainedConfig

from wavefit.torch.nn.weight import QuantizedWeight

_ATOMS = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_SKIPPED = frozenset(vars(nn.Module())) - {"training"} | {"generation_config"}
_MAX_DEPTH = 6  # ends a container that holds itself


def global_hooks() -> list[Any]:
    return [*_hooks._global_forward_hooks.values(), *_hooks._global_forward_pre_hooks.values()]


def fingerprint(model: nn.Module) -> list[Any]:
    """Keeps no module or tensor alive. Every call of `generate` pays for it, so it is terse."""
    facts: list[Any] = [id(hook) for hook in global_hooks()]
    configs: set[int] = set()
    modules: list[Any] = [model]
    for module in modules:
        if module is None:
            continue
        state = module.__dict__
        facts += weakref.ref(module), type(module).forward
        for name in state.keys() - _SKIPPED:
            value = state[name]
            facts += name, value if type(value) in _ATOMS else _describe(value, configs)
        if state["_forward_hooks"] or state["_forward_pre_hooks"]:
            facts += *state["_forward_hooks"], *state["_forward_pre_hooks"]
        if tensors := state["_parameters"]:
            facts += map(_describe_tensor, tensors.values())
        if tensors := state["_buffers"]:
            facts += map(_describe_tensor, tensors.values())
        if children := state["_modules"]:
            facts += children
            modules += children.values()
    return facts


def _describe_tensor(x: Any) -> Any:
    kind = type(x)
    if kind is QuantizedWeight:
        return x._stored.form, *map(Tensor.data_ptr, x._stored.tensors.values())
    if (kind is nn.Parameter or kind is Tensor) and x.layout is torch.strided:
        return x.data_ptr(), x.dtype, x.shape, x.stride()
    return kind


def _describe(value: Any, configs: set[int], depth: int = 0) -> Any:
    if type(value) in _ATOMS:
        return value
    if id(value) in configs or depth == _MAX_DEPTH:
        return id(value)
    if isinstance(value, Tensor):
        return _describe_tensor(value)
    if isinstance(value, PreTrainedConfig):
        configs.add(id(value))
        value = vars(value)
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set):
        return [_describe(each, configs, depth + 1) for each in value]
    return id(value)
