"""Chooses the format in which a model is saved, and lays its tensors out in that format."""

import contextlib
import sys
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from wavefit._arrays import dtype_name
from wavefit.formats.base import Format, Model, Weight
from wavefit.formats.registry import companions, read_config, write_config
from wavefit.integrations.transformers.key_mapping import stacks_experts
from wavefit.torch.nn.experts import QUANTIZED_NAMES, is_experts, quantized_experts, weight_names
from wavefit.torch.nn.selection import is_conv1d
from wavefit.torch.nn.weight_module import WeightModule


def quantized_layers(model: nn.Module) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, WeightModule) and module.stored is not None
    }


def may_have_conv1d(model: nn.Module) -> bool:
    """Whether its architecture has GPT-2's kind of layer, quantised or not."""
    sources = {type(module).__module__ for module in model.modules()}
    return any("Conv1D" in vars(sys.modules[source]) for source in sources)


def describe(model: Any, layers: dict[str, Any]) -> dict[str, Any]:
    """The `quantization_config` of the most widely read format that can hold the model."""
    first = next(iter(layers.values()))
    modules, experts = dict(model.named_modules()), quantized_experts(model)
    linear = [name for name, m in modules.items() if isinstance(m, nn.Linear) or is_conv1d(m)]
    summary = Model(
        weights=[
            Weight(m.quantized, m.stored.scale, getattr(m, "activation_scale", None))
            for m in layers.values()
        ],
        scheme=first.stored.scheme,
        compute_dtype=dtype_name(getattr(first, "compute_dtype", None) or first.dense_dtype),
        dense_layers=[name for name in linear if name not in layers],
        dense_experts=[
            name for name, m in modules.items() if is_experts(m) and name not in experts
        ],
        splits_into_matrices=partial(_splits_into_matrices, model),
    )
    return write_config(summary)


def state_dict(model: Any, description: dict[str, Any]) -> dict[str, Tensor]:
    form, layers = (
        read_config({"quantization_config": description}, "model"),
        quantized_layers(model),
    )
    write = partial(_write_layer, form, {})
    with contextlib.ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(layer.register_state_dict_post_hook(write))
        tensors: dict[str, Tensor] = model.state_dict()
    keys = [f"{name}.weight" for name in layers]
    # On saving, transformers undoes what it did to the dense weights that it loaded.
    conversions = _sparing_bytes(_conversions_to_undo(model), keys)
    for key, name, converter in _experts_weights(model) if form.splits_experts else ():
        keys.remove(key)
        for entry in form.entries(tensors, key):
            pieces = _split(name, tensors.pop(entry), converter)
            tensors |= {piece + entry.removeprefix(key): x for piece, x in pieces.items()}
        keys += pieces
    model._weight_conversions = _keeping_together(form, conversions, keys, tensors)
    return tensors


def _write_layer(
    form: Format,
    copies: dict[Any, Tensor],
    layer: Any,
    tensors: dict[str, Tensor],
    prefix: str,
    _: Any,
) -> None:
    """Entries that are copies go to the CPU at once, so that a GPU need not hold them all.

    Tied layers share those, so that transformers drops a repeat together with its scales.
    """
    key, stored = prefix + "weight", layer.stored
    for entry in stored.keys(tensors, key) if stored.SAVES_COPIES else ():
        tensors[entry] = copies.setdefault((stored, entry.removeprefix(key)), tensors[entry].cpu())
    form.write(tensors, key)


def _splits_into_matrices(model: Any, row_multiple: int) -> bool:
    """transformers has no such form of Conv1D, nor of experts that are biased or transposed."""
    if may_have_conv1d(model):
        return False
    for key, name, converter in _experts_weights(model):
        experts = model.get_submodule(name.rpartition(".")[0])
        if experts.has_bias or experts.is_transposed:
            return False
        if converter is not None:
            parts, rows = len(converter.source_patterns), model.get_parameter(key).shape[1]
            if not stacks_experts(converter) or (parts > 1 and rows % (parts * row_multiple)):
                return False
    return True


def _converters(conversions: list[Any]) -> list[Any]:
    return [each for each in conversions if isinstance(each, loading.WeightConverter)]


def _made_by(converter: Any, names: list[str]) -> list[str]:
    try:
        reverse = converter.reverse_transform()
    except NotImplementedError:  # then transformers cannot undo it either
        return []
    return [name for name in names if reverse.rename_source_key(name)[1] is not None]


def _experts_weights(model: Any) -> list[tuple[str, str, Any]]:
    """Each quantised weight's key, its dense name, and the converter that would make that."""
    keys = {
        f"{path}.{name}": f"{path}.{QUANTIZED_NAMES[name]}.weight"
        for path, module in quantized_experts(model).items()
        for name in weight_names(module)
    }
    converters = _converters(get_model_conversion_mapping(model))
    makers = {name: each for each in reversed(converters) for name in _made_by(each, list(keys))}
    return [(key, name, makers.get(name)) for name, key in keys.items()]


def _split(name: str, fused: Tensor, converter: Any) -> dict[str, Tensor]:
    """As a matrix for each expert, if the architecture's checkpoints have that."""
    if converter is None:
        return {name: fused}
    reverse = converter.reverse_transform()
    first, pattern = reverse.rename_source_key(name)
    reverse.add_tensor(first, name, pattern, fused)
    # transformers 5.17 also drops the pieces' own axes of size 1.
    return {key: x.reshape(-1, fused.shape[2]) for key, x in reverse.convert(first).items()}


def _conversions_to_undo(model: Any) -> list[Any]:
    used: list[Any] | None = getattr(model, "_weight_conversions", None)
    if used is not None:
        return used
    known = get_model_conversion_mapping(model, add_legacy=False)
    return [each for each in known if not isinstance(each, loading.PrefixChange)]


def _sparing_bytes(conversions: list[Any], keys: list[str]) -> list[Any]:
    """Less the converters that would rearrange a quantised weight."""
    kept = list(conversions)
    for converter in _converters(conversions):
        key = next(iter(_made_by(converter, keys)), None)
        if key is not None and converter.rename_source_key(key)[1] is not None:
            raise ValueError(
                f"{key} cannot be saved quantised, as transformers rearranges it on every load; "
                "name it in skip"
            )
        if key is not None:
            kept.remove(converter)
    return kept


def _keeping_together(
    form: Format, conversions: list[Any], keys: list[str], tensors: dict[str, Tensor]
) -> list[Any]:
    """Less the renamings that would part a weight from its scales."""
    kept = list(conversions)
    groups = [[key, *companions(form, tensors, key)] for key in keys]
    for renaming in reversed(conversions):
        if isinstance(renaming, loading.WeightRenaming):
            rename = renaming.reverse_transform().rename_source_key
            renamed = [[rename(key)[0] for key in group] for group in groups]
            if all(companions(form, others, weight) == others for weight, *others in renamed):
                groups = renamed
            else:
                kept.remove(renaming)
    return kept
