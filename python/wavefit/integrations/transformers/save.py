"""Chooses the format in which a model is saved, and lays its tensors out in that format."""

import contextlib
import sys
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from wavefit._arrays import dtype_name
from wavefit.formats.base import Format, Model, Notes, Weight
from wavefit.formats.foreign import Foreign
from wavefit.formats.matrices import unstack
from wavefit.formats.packed import entries_of, pop_weight
from wavefit.formats.registry import read_config, write_config
from wavefit.integrations.transformers import saved_keys
from wavefit.integrations.transformers.key_mapping import stacks_experts
from wavefit.integrations.transformers.provenance import provenance_of
from wavefit.torch.nn.experts import (
    QUANTIZED_NAMES,
    dense_weights,
    is_experts,
    quantized_experts,
    weight_names,
)
from wavefit.torch.nn.selection import is_conv1d
from wavefit.torch.nn.stacked import StackedExperts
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
    (name,) = (name for name in names if QUANTIZED_NAMES[name] == child)
    return f"{parent.replace('.base_layer', '')}.{name}"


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
        modules_of=saved_keys.ModuleNames(model),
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


def state_dict(model: Any, description: dict[str, Any]) -> dict[str, Tensor]:
    form = read_config({"quantization_config": description}, "model")
    layers, source = quantized_layers(model), provenance_of(model)
    if source and source.config(by_dense_names(layers, model)) is None:
        source = None
    experts = saved_keys.experts_weights(model) if form.splits_experts else []
    pieces = {key: saved_keys.pieces(model, name, converter) for key, name, converter in experts}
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
    conversions = saved_keys.sparing_bytes(saved_keys.conversions_to_undo(model), keys)
    keys = [piece for key in keys for piece in pieces.get(key, [key])]
    model._weight_conversions = saved_keys.keeping_together(form, conversions, keys, tensors)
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
    """transformers has no such form of Conv1D, nor of experts that are biased or rearranged."""
    if may_have_conv1d(model):
        return False
    for key, name, converter in saved_keys.experts_weights(model):
        experts = model.get_submodule(name.rpartition(".")[0])
        if experts.has_bias or experts.is_transposed or isinstance(experts, StackedExperts):
            return False
        if converter is not None:
            packed = model.get_submodule(key.removesuffix(".weight"))
            parts, rows = len(converter.source_patterns), packed.weight.shape[1] * packed.parts
            if not stacks_experts(converter) or (parts > 1 and rows % (parts * row_multiple)):
                return False
    return True
