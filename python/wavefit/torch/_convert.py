"""Swaps a model's linear layers for quantised ones."""

from collections import Counter
from collections.abc import Iterable, Set
from typing import Any, TypeVar

import torch
from torch import nn

from wavefit.torch._experts import (
    check_dense,
    dense_weights,
    is_experts,
    quantize_experts,
    weight_names,
)
from wavefit.torch._hub import announce
from wavefit.torch._recipe import Recipe
from wavefit.torch._weight_readers import read_directly

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    scheme: str = "nf4",
    *,
    skip: str | Iterable[str] | None = None,
    block_size: int = 64,
    nested: bool = True,
    compute_dtype: torch.dtype | None = None,
    scaling: str = "row",
    trainable: bool = False,
) -> Model:
    """Replaces each `nn.Linear` and GPT-2 `Conv1D` of `model`, in place, and returns the model.

    `scheme` is "nf4" or "fp4" for a `Linear4bit`, which takes `block_size`, `nested` and
    `compute_dtype`, or "fp8" or "int8" for a `LinearFP8`, which takes `scaling` and `trainable`.
    `skip` names modules to leave, with all that they contain, by any run of the parts of their
    dotted names. By default it is a transformers model's output head. Also left are subclasses of
    `nn.Linear`, what the architecture keeps in fp32, and layers whose weight another module
    reads, or is tied to something that stays dense. Fused experts are quantised as by
    `convert_experts`, unless `trainable` is set.
    """
    recipe = Recipe(scheme, block_size, nested, compute_dtype, scaling, trainable)
    names, experts = select(model, skip, kept_wide(model))
    if trainable:
        experts = {}
    for name in names:  # so that a refusal leaves the model as it was
        check_dense(model.get_parameter(f"{name}.weight"), f"{name}.weight")
    for name, module in experts.items():
        for attribute in dense_weights(module):
            check_dense(getattr(module, attribute), f"{name}.{attribute}")
    for module in experts.values():
        quantize_experts(module, recipe)

    # Names that share a layer, or only a weight, still do afterwards. Only ids are kept, so that
    # each dense weight is freed as its layer goes.
    keys = {
        name: (id(model.get_submodule(name)), id(model.get_parameter(f"{name}.weight")))
        for name in names
    }
    layers: dict[int, nn.Module] = {}
    owners: dict[tuple[int, bool], Any] = {}
    for name, (layer_id, weight_id) in keys.items():
        if layer_id not in layers:
            dense = model.get_submodule(name)
            tie = weight_id, is_conv1d(dense)
            layers[layer_id] = _converted(dense, recipe, owners.get(tie))
            owners.setdefault(tie, layers[layer_id])
        parent, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(parent), attribute, layers[layer_id])
    announce(model)
    return model


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [in, out]. Naming it would import transformers."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def _converted(dense: Any, recipe: Recipe, tied_to: Any) -> nn.Module:
    weight = dense.weight
    if is_conv1d(dense):
        weight = nn.Parameter(weight.detach().t().contiguous(), weight.requires_grad)
    layer = recipe.empty_layer(weight.shape[1], weight.shape[0])
    layer.weight, layer.bias, layer.dense_dtype = weight, dense.bias, weight.dtype
    if tied_to is not None:
        layer.weight, layer.quantized = tied_to.weight, tied_to.quantized
        layer._buffers.update(tied_to._buffers)
    elif not recipe.trainable:
        layer.quantize()
    return layer.train(dense.training)


def select(
    model: nn.Module, skip: str | Iterable[str] | None, wide: Set[str] = frozenset()
) -> tuple[list[str], dict[str, nn.Module]]:
    """The linear layers and the fused experts to quantise. None has a weight in `wide`."""
    if isinstance(model, nn.Linear) or is_conv1d(model):
        kind = "nn.Linear" if isinstance(model, nn.Linear) else "Conv1D"
        raise ValueError(
            f"model is a lone {kind}, which cannot be replaced in place; wrap it in nn.Sequential"
        )
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = _skipped(model, modules, skip)
    layers = _layers_among(model, modules, skipped | read_directly(modules))
    experts = {
        name: module
        for name, module in modules.items()
        if is_experts(module)
        and name not in skipped
        and wide.isdisjoint(f"{name}.{weight}" for weight in weight_names(module))
    }
    return [name for name in layers if f"{name}.weight" not in wide], experts


def _layers_among(model: nn.Module, modules: dict[str, nn.Module], left: set[str]) -> list[str]:
    candidates = {
        name: id(module.weight)
        for name, module in modules.items()
        if (type(module) is nn.Linear or is_conv1d(module))
        and "weight" in module._parameters
        and name not in left
    }
    # A weight that something else keeps dense would only take more memory.
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    uses.subtract(candidates.values())
    return [name for name, weight_id in candidates.items() if uses[weight_id] == 0]


def kept_wide(model: nn.Module) -> set[str]:
    """The parameters that a transformers architecture says need more than 16 bits."""
    lists = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
    parts = [part for each in lists for part in getattr(model, each, None) or ()]
    names = dict(model.named_parameters(remove_duplicate=False))
    return {name for name in names for part in parts if f".{part}." in f".{name}."}


def _skipped(
    model: nn.Module, modules: dict[str, nn.Module], skip: str | Iterable[str] | None
) -> set[str]:
    if skip is None:
        head = getattr(model, "get_output_embeddings", lambda: None)()
        return {name for name, module in modules.items() if module is head}
    skipped = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        matches = {name for name in modules if f".{pattern}." in f".{name}."}
        if not matches:
            raise ValueError(f"skip has {pattern!r}, but the model has no module of that name")
        skipped |= matches
    return skipped
