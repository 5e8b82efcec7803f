"""The keys that weights get in a checkpoint, as transformers undoes its conversions on saving."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from wavefit.formats.base import Format
from wavefit.formats.registry import companions
from wavefit.integrations.transformers.key_mapping import stacks_experts
from wavefit.torch.nn.experts import (
    QUANTIZED_NAMES,
    expert_count,
    quantized_experts,
    weight_names,
)


class ModuleNames:
    """Names a weight's matrices as a checkpoint of the model would."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @cached_property
    def _converters(self) -> list[Any]:
        return _converters(get_model_conversion_mapping(self.model))

    @cached_property
    def _renamings(self) -> list[Any]:
        undone = reversed(conversions_to_undo(self.model))
        return [x.reverse_transform() for x in undone if isinstance(x, loading.WeightRenaming)]

    def __call__(self, name: str) -> list[str]:
        keys = [name]
        if not name.endswith(".weight"):
            converter = next((each for each in self._converters if _made_by(each, [name])), None)
            keys = pieces(self.model, name, converter) if stacks_experts(converter) else []
        for renaming in self._renamings:
            keys = [renaming.rename_source_key(key)[0] for key in keys]
        return [key.removesuffix(".weight") for key in keys]


def _converters(conversions: list[Any]) -> list[Any]:
    return [each for each in conversions if isinstance(each, loading.WeightConverter)]


def _made_by(converter: Any, names: list[str]) -> list[str]:
    try:
        reverse = converter.reverse_transform()
    except NotImplementedError:  # then transformers cannot undo it either
        return []
    return [name for name in names if reverse.rename_source_key(name)[1] is not None]


def experts_weights(model: Any) -> list[tuple[str, str, Any]]:
    """Each quantised weight's key, its dense name, and the converter that would make that."""
    keys = {
        f"{path}.{name}": f"{path}.{QUANTIZED_NAMES[name]}.weight"
        for path, module in quantized_experts(model).items()
        for name in weight_names(module)
    }
    converters = _converters(get_model_conversion_mapping(model))
    makers = {name: each for each in reversed(converters) for name in _made_by(each, list(keys))}
    return [(key, name, makers.get(name)) for name, key in keys.items()]


def pieces(model: Any, name: str, converter: Any) -> list[str]:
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


def conversions_to_undo(model: Any) -> list[Any]:
    used: list[Any] | None = getattr(model, "_weight_conversions", None)
    if used is not None:
        return used
    known = get_model_conversion_mapping(model, add_legacy=False)
    return [each for each in known if not isinstance(each, loading.PrefixChange)]


def sparing_bytes(conversions: list[Any], keys: list[str]) -> list[Any]:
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


def keeping_together(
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
