"""Chooses the format in which a model is saved, and lays its tensors out in that format."""

import contextlib
import sys
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from wavefit._arrays import dtype_name
from wavefit.formats.base import Format, Model, Notes, Weight
from wavefit.formats.foreign import Foreign
from wavefit.formats.matrices import unstack
from wavefit.formats.packed import entries_of, pop_weight
from wavefit.formats.registry import companions, read_config, write_config
from wavefit.integrations.transformers.key_mapping import stacks_experts
from wavefit.integrations.transformers.provenance import provenance_of
from wavefit.torch.nn.experts import (
    QUANTIZED_NAMES,
    dense_weights,
    expert_count,
    is_experts,
    quantized_experts,
    weight_names,
)
from wavefit.torch.nn.selection import is_conv1d
from wavefit.torch.nn.weight_module import WeightModule


def quantized_layers(model: nn.Module) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, WeightModule) and module.stored is not None
    }


def by_dense_names(layers: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """By the names that their weights would have in a dense model with no adapter."""
    return {_dense_name(model, path): layer for path, layer in layers.items()}


def _dense_name(model: nn.Module, path: str) -> str:
    parent, _, child = path.rpartition(".")
    if child not in QUANTIZED_NAMES.values():
        return f"{path.replace('.base_layer', '')}.weight"
    names = weight_names(model.get_submodule(parent))
    return f"{parent}.{next(name for name in names if QUANTIZED_NAMES[name] == child)}"


def may_have_conv1d(model: nn.Module) -> bool:
    """Whether its architecture has GPT-2's kind of layer, quantised or not."""
    sources = {type(module).__module__ for module in model.modules()}
    return any("Conv1D" in vars(sys.modules[source]) for source in sources)


def describe(model: Any, layers: dict[str, Any]) -> dict[str, Any]:
    """The `quantization_config` of the format that was read, or else the most widely read one."""
    source = provenance_of(model)
    if source and (fields := source.config(by_dense_names(layers, model))):
        return fields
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
        architecture=model.config.model_type,
        rounds_inputs=all(getattr(m, "round_inputs", True) for m in layers.values()),
        names=[_dense_name(model, path) for path in layers],
        dense_matrices=_dense_matrices(modules, layers),
        modules_of=_Modules(model),
    )
    return write_config(summary)


def _dense_matrices(modules: dict[str, Any], layers: dict[str, Any]) -> list[str]:
    names = [
        f"{x}.{name}" for x, m in modules.items() if is_experts(m) for name in dense_weights(m)
    ]
    for path, module in modules.items():
        weight = module._parameters.get("weight")
        is_matrix = weight is not None and weight.ndim == 2
        if is_matrix and path not in layers and not isinstance(module, nn.Embedding):
            names.append(f"{path}.weight")
    return names


class _Modules:
    """Names a weight's matrices as a checkpoint of the model would."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @cached_property
    def _converters(self) -> list[Any]:
        return _converters(get_model_conversion_mapping(self.model))

    @cached_property
    def _renamings(self) -> list[Any]:
        undone = reversed(_conversions_to_undo(self.model))
        return [x.reverse_transform() for x in undone if isinstance(x, loading.WeightRenaming)]

    def __call__(self, name: str) -> list[str]:
        keys = [name]
        if not name.endswith(".weight"):
            converter = next((each for each in self._converters if _made_by(each, [name])), None)
            keys = _pieces(self.model, name, converter) if stacks_experts(converter) else []
        for renaming in self._renamings:
            keys = [renaming.rename_source_key(key)[0] for key in keys]
        return [key.removesuffix(".weight") for key in keys]


def state_dict(model: Any, description: dict[str, Any]) -> dict[str, Tensor]:
    form = read_config({"quantization_config": description}, "model")
    layers, source = quantized_layers(model), provenance_of(model)
    if source and source.config(by_dense_names(layers, model)) is None:
        source = None
    experts = _experts_weights(model) if form.splits_experts else []
    pieces = {key: _pieces(model, name, converter) for key, name, converter in experts}
    if source and isinstance(form, Foreign):
        kept: dict[str, Notes] = {}
        for path, layer in model.named_modules(remove_duplicate=False):
            if isinstance(layer, WeightModule):
                notes = source.notes.get(_dense_name(model, path), [])
                key = f"{path}.weight"
                kept.update(zip(pieces.get(key, [key]), notes, strict=False))
        form = replace(form, kept=kept)
    write = partial(_write_layer, form, pieces, {})
    with contextlib.ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(layer.register_state_dict_post_hook(write))
        tensors: dict[str, Tensor] = model.state_dict()
    keys = [f"{name}.weight" for name in layers]
    # On saving, transformers undoes what it did to the dense weights that it loaded.
    conversions = _sparing_bytes(_conversions_to_undo(model), keys)
    keys = [piece for key in keys for piece in pieces.get(key, [key])]
    model._weight_conversions = _keeping_together(form, conversions, keys, tensors)
    return (source.spare if source else {}) | tensors


def _write_layer(
    form: Format,
    pieces: dict[str, list[str]],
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
        tensors[entry] = tensors[entry].cpu()
    if key in pieces:
        whole, keys = pop_weight(tensors, key), pieces[key]
        matrices = unstack(whole, len(keys)) if keys[0].endswith(".weight") else [whole]
        for piece, matrix in zip(keys, matrices, strict=True):
            tensors |= entries_of(matrix, piece)
            form.write(tensors, piece)
        return
    form.write(tensors, key)
    entries = {*form.entries(tensors, key), *stored.keys(tensors, key)}
    for entry in entries if stored.SAVES_COPIES else ():
        if not entry.endswith(("activation_scale", "input_scale")):  # which are the layer's own
            tensors[entry] = copies.setdefault((stored, entry.removeprefix(prefix)), tensors[entry])


def _splits_into_matrices(model: Any, row_multiple: int) -> bool:
    """transformers has no such form of Conv1D, nor of experts that are biased or transposed."""
    if may_have_conv1d(model):
        return False
    for key, name, converter in _experts_weights(model):
        experts = model.get_submodule(name.rpartition(".")[0])
        if experts.has_bias or experts.is_transposed:
            return False
        if converter is not None:
            packed = model.get_submodule(key.removesuffix(".weight"))
            parts, rows = len(converter.source_patterns), packed.weight.shape[1] * packed.parts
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


def _pieces(model: Any, name: str, converter: Any) -> list[str]:
    """The keys of the experts' matrices in the order of their rows, or `name` if they have none."""
    if converter is None:
        return [name]
    count, parts = (
        expert_count(model.get_submodule(name.rpartition(".")[0])),
        len(converter.source_patterns),
    )
    reverse = converter.reverse_transform()
    first, pattern = reverse.rename_source_key(name)
    reverse.add_tensor(first, name, pattern, torch.arange(count * parts).view(count, parts, 1))
    places = reverse.convert(first)
    return sorted(places, key=lambda key: int(places[key]))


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
