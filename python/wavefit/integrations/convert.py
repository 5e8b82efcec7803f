"""Swaps a model's linear layers for quantised ones."""

import warnings
from typing import Any, TypeVar

import torch
from torch import nn

from wavefit.integrations.transformers.pretrained import announce
from wavefit.torch.nn.experts import quantize_experts
from wavefit.torch.nn.recipe import Recipe
from wavefit.torch.nn.replace import inherit
from wavefit.torch.nn.selection import Selection, Skip, is_conv1d, kept_wide, select, select_blocks
from wavefit.torch.nn.stacked import fusing

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    scheme: str = "nf4",
    *,
    skip: Skip = None,
    quantize_head: bool = False,
    block_size: int = 64,
    nested: bool = True,
    compute_dtype: torch.dtype | None = None,
    scaling: str = "row",
    trainable: bool = False,
    group_size: int | None = None,
) -> Model:
    """Replaces each linear layer of `model`, in place, and returns the model.

    `scheme` is "nf4" or "fp4" for a `Linear4bit`, which takes `block_size`, `nested` and
    `compute_dtype`, or "fp8" or "int8" for a `LinearFP8`, which takes `scaling` and `trainable`.
    "int4", "mxfp4" and "nvfp4" round to nearest for a `LinearPacked`, which takes `compute_dtype`,
    and with "int4" `group_size`. Fused experts are quantised as by `convert_experts`, unless
    `trainable` is set.

    `skip` names modules to leave, with all that they contain, by any run of the parts of their
    dotted names. Also left are a transformers model's head, unless `quantize_head` is set, PEFT's
    adapters, what the architecture keeps in fp32, and weights that are tied to a dense one. A
    warning names any other large weight that stays dense.
    """
    recipe = Recipe(scheme, block_size, nested, compute_dtype, scaling, trainable, group_size)
    with fusing(model, [] if trainable else select_blocks(model, skip)):
        selection = select(model, skip, quantize_head, kept_wide(model))
        if trainable:
            selection.experts = {}
        _check(model, selection, recipe)
        selection.warn_of_dense_weights(stacklevel=2)
        try:
            for module in selection.experts.values():
                quantize_experts(module, recipe)
            _replace_layers(model, selection.layers, recipe)
        finally:  # a model that ran out of memory half way must still be saved rightly
            announce(model)
    return model


def _check(model: nn.Module, selection: Selection, recipe: Recipe) -> None:
    """First, so that an error leaves the model as it was."""
    weights = selection.weights()
    for name in weights:
        recipe.check(model.get_parameter(name.lstrip(".")), name)
    for name in selection.layers:
        if getattr(model.get_submodule(name.rpartition(".")[0]), "merged_adapters", None):
            raise ValueError(f"{name} has an adapter merged into it; unmerge or unload that first")
    for name, module in selection.done.items():
        if difference := recipe.difference_from(module):
            message = f"{name} is already {difference}, and is not converted again"
            if not weights:
                raise ValueError(f"{message}; start from the dense model")
            warnings.warn(f"{message}. Name it in skip to accept that.", stacklevel=3)
            return


def _replace_layers(model: nn.Module, names: list[str], recipe: Recipe) -> None:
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
            layers[layer_id] = inherit(_converted(dense, recipe, owners.get(tie)), dense)
            owners.setdefault(tie, layers[layer_id])
        path, _, attribute = name.rpartition(".")
        parent = model.get_submodule(path)
        setattr(parent, attribute, layers[layer_id])
        if attribute == "base_layer" and getattr(parent, "fan_in_fan_out", False):
            parent.fan_in_fan_out = False  # type: ignore[assignment]


def _converted(dense: Any, recipe: Recipe, tied_to: Any) -> Any:
    weight = dense.weight
    if is_conv1d(dense):
        weight = nn.Parameter(weight.detach().t().contiguous(), weight.requires_grad)
    layer = recipe.empty_layer(weight.shape[1], weight.shape[0])
    layer.weight = weight if tied_to is None else tied_to.weight
    layer.bias, layer.dense_dtype = dense.bias, weight.dtype
    if not recipe.trainable:
        layer.quantize()
    return layer
