"""Decides how each weight of a checkpoint gets into a model, before any is read in full."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping

from wavefit.formats.base import Format
from wavefit.formats.registry import Checkpoint
from wavefit.integrations.transformers.key_mapping import (
    Origin,
    check_origin,
    find_origins,
    stays_quantized,
)
from wavefit.integrations.transformers.quantizer import Job, is_transposed
from wavefit.torch.nn import experts
from wavefit.torch.nn.replace import placeholder
from wavefit.torch.nn.selection import Selection, select


@dataclass
class _Unread:
    """Answers transformers as an entry of an open safetensors file does."""

    read: Callable[[], Any]

    def __getitem__(self, everything: Any) -> Any:
        return self.read()


@dataclass
class _Unplaced:
    shape: torch.Size

    def __getitem__(self, everything: Any) -> "_Unplaced":
        return self

    def to(self, device: Any, dtype: torch.dtype | None) -> Tensor:
        return placeholder(self.shape, dtype, device)


@dataclass
class Plan:
    """`state` is for transformers. We read the others, which are keyed by the model's names."""

    state: dict[str, Any]
    stored: dict[str, Origin]  # quantised already
    plain: dict[str, Origin]  # to quantise
    quantized: dict[str, list[str]]  # the keys of all that the checkpoint has quantised
    spare: dict[str, Tensor]  # entries that the model has no use for


def make_plan(
    meta_model: Any, checkpoint: Checkpoint, job: Job, wanted: Selection | None, key_mapping: Any
) -> Plan:
    """`wanted` is what to quantise. This fills in `job`."""
    expected = meta_model.state_dict()
    conversions = get_model_conversion_mapping(meta_model, key_mapping)
    origins = find_origins(checkpoint, meta_model, conversions)
    quantized = {}
    for name, origin in origins.items():
        check_origin(checkpoint, origin, name, expected[name])
        formats = {key: form for key in origin.keys if (form := checkpoint.format_of(key))}
        if formats and expected[name].is_floating_point():
            quantized[name] = formats
    stored = _kept_as_stored(meta_model, checkpoint, origins, quantized)
    for name, origin in stored.items():
        job.element_sizes[name] = checkpoint.nbytes(origin.keys) / expected[name].numel()

    plain = {}
    if job.recipe is not None and wanted is not None:
        for name in sorted(_weights_of(meta_model, wanted) - stored.keys()):
            if quantized and expected[name].ndim != 3:
                continue  # whoever quantised the checkpoint chose to leave it
            job.element_sizes[name] = job.recipe.element_size
            if name in origins and origins[name].is_simple and name not in quantized:
                plain[name] = origins[name]
            else:
                job.to_quantize.add(name)

    tensors = checkpoint.tensors
    state: dict[str, Any] = {key: _Unread(partial(tensors.__getitem__, key)) for key in tensors}
    for key, form in (each for formats in quantized.values() for each in formats.items()):
        # For those that stay dense, such as a router that was once a linear layer.
        state[key] = _Unread(partial(form.dequantize, tensors, key))
        for companion in checkpoint.companions(key):
            del state[companion]
    for name, origin in (stored | plain).items():
        for key in origin.keys:
            del state[key]
        state[name] = _Unplaced(expected[name].shape)
    used = {key for origin in origins.values() for key in origin.keys}
    spare = checkpoint.declared.spare(tensors, checkpoint.keys() - used)
    state = {key: entry for key, entry in state.items() if key not in spare}
    return Plan(state, stored, plain, {k: list(keys) for k, keys in quantized.items()}, spare)


def _kept_as_stored(
    meta_model: Any,
    checkpoint: Checkpoint,
    origins: dict[str, Origin],
    quantized: dict[str, dict[str, Format]],
) -> dict[str, Origin]:
    everything = select(meta_model, None, quantize_head=True)
    replaceable = _weights_of(meta_model, everything) & quantized.keys()
    kept = {
        name
        for name in replaceable
        if list(quantized[name]) == origins[name].keys
        and stays_quantized(checkpoint, origins[name], quantized_shape(meta_model, name))
    }
    for path, module in everything.experts.items():
        both = {f"{path}.{name}" for name in experts.weight_names(module)}
        if not both <= kept:
            kept -= both
    if lost := replaceable - kept:
        warnings.warn(
            f"{len(lost)} quantised weights, such as {min(lost)}, are laid out in a way that "
            "wavefit cannot keep, so they are loaded in full precision",
            stacklevel=5,
        )
    return {name: origins[name] for name in quantized if name in kept}


def _weights_of(model: Any, selection: Selection) -> set[str]:
    """Less any that transformers ties."""
    tied = model.all_tied_weights_keys
    return set(selection.weights()) - set(tied) - set(tied.values())


def quantized_shape(model: nn.Module, name: str) -> tuple[int, ...]:
    dense = model.get_parameter_or_buffer(name)  # type: ignore[operator]
    module = model.get_submodule(name.rpartition(".")[0])
    return tuple((dense.mT if dense.ndim > 1 and is_transposed(module) else dense).shape)
