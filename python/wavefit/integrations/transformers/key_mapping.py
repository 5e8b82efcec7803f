"""Matches a checkpoint's weights to a model's, as transformers would rename and join them."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading

from wavefit.formats.base import Shape, Tensors, Weight, check_shape
from wavefit.formats.fp8 import SCALE_SUFFIX
from wavefit.formats.registry import Checkpoint
from wavefit.integrations.transformers.files import Safetensors
from wavefit.torch.nn.experts import QUANTIZED_NAMES, is_experts, weight_names
from wavefit.torch.nn.stacked import fuse, stacked_blocks


@dataclass
class Origin:
    """The entries that make one of the model's tensors, and what transformers would do to them."""

    converter: Any = None
    parts: dict[str | None, list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def is_simple(self) -> bool:
        """Whether the entries need no more than to be laid end to end."""
        return self.converter is None or stacks_experts(self.converter)

    @property
    def keys(self) -> list[str]:
        """For stacked experts: each expert's parts in turn, as they lie in the fused weight."""
        if not stacks_experts(self.converter):
            return [key for keys in self.parts.values() for key in keys]
        columns = [self.parts[pattern] for pattern in self.converter.source_patterns]
        return [key for row in zip(*columns, strict=True) for key in row]

    def entry_shape(self, shape: Shape) -> Shape:
        """That of each entry, if the model's tensor has `shape`."""
        return shape if self.converter is None else (shape[1] // len(self.parts), *shape[2:])


def stacks_experts(converter: Any) -> bool:
    """Whether it only stacks the experts' matrices, and joins those of gate and up."""
    steps = [(type(op), getattr(op, "dim", None)) for op in getattr(converter, "operations", ())]
    stack, join = (loading.MergeModulelist, 0), (loading.Concatenate, 1)
    return steps in ([stack], [stack, join])


def fuse_blocks(model: Any, tensors: Safetensors, wanted: Collection[str]) -> list[str]:
    """Gives the usual form to the stacked experts that are `wanted` or are quantised already.

    The checkpoint's entries take that form too. Gives the names of those blocks.
    """
    fused = []
    for name, _ in list(stacked_blocks(model)):
        # A checkpoint may have another prefix than the model.
        ending = "." + ".".join(name.split(".")[-3:]) + "."
        found = {f".{key}".partition(ending)[2]: key for key in tensors if ending in f".{key}"}
        if name not in wanted and "experts.packed_up.weight" not in found:
            continue
        experts = fuse(model.get_submodule(name))
        fused.append(name)
        for weight, paths in experts.layout.sources.items():
            if found.keys() >= set(paths) and paths != (f"experts.{weight}",):
                for path in paths:
                    check_shape(tensors.shape(found[path]), experts.shapes[path], found[path])
                key = found[paths[0]].removesuffix(paths[0]) + f"experts.{weight}"
                join = partial(experts.layout.fused, weight, count=experts.num_experts)
                tensors.join([found[path] for path in paths], key, join)
    return fused


def find_origins(checkpoint: Checkpoint, model: Any, conversions: list[Any]) -> dict[str, Origin]:
    """By the model's names. A quantised weight's scales and state are not listed."""
    renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
    targets = {name: name for name in model.state_dict()}
    for path, module in model.named_modules():
        for name in weight_names(module) if is_experts(module) else ():
            targets[f"{path}.{QUANTIZED_NAMES[name]}.weight"] = f"{path}.{name}"

    tensors: Any = checkpoint.tensors
    origins: dict[str, Origin] = defaultdict(Origin)
    prefix = model.base_model_prefix
    for key in sorted(checkpoint.keys(), key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, targets)
        if name not in targets:
            name, pattern = loading.rename_source_key(key, [], [], prefix, targets)
        if name in targets:
            if pattern is None and key + SCALE_SUFFIX not in tensors:
                # Release 0.1.0 could give a weight its older name, and leave its scales the newer.
                tensors.rename(name + SCALE_SUFFIX, key + SCALE_SUFFIX)
            origin = origins[targets[name]]
            origin.parts[pattern].append(key)
            if pattern is not None:
                origin.converter = next(c for c in converters if pattern in c.source_patterns)
    return dict(origins)


def check_origin(checkpoint: Checkpoint, origin: Origin, name: str, expected: Tensor) -> None:
    """Whatever the files' headers can show, before any tensor is read."""
    if stacks_experts(origin.converter):
        for pattern in origin.converter.source_patterns:
            if (count := len(origin.parts[pattern])) != len(expected):
                raise ValueError(
                    f"the checkpoint has {count} entries like {pattern!r} for {name}, but the "
                    f"config has {len(expected)} experts"
                )
    elif origin.converter is not None:
        return
    elif len(origin.keys) > 1:
        raise ValueError(f"the checkpoint has both {origin.keys[0]!r} and {origin.keys[1]!r}")
    for key in origin.keys:
        if expected.is_floating_point() and checkpoint.format_of(key) is None:
            check_shape(checkpoint.tensors.shape(key), origin.entry_shape(expected.shape), key)


def stays_quantized(checkpoint: Checkpoint, origin: Origin, shape: Shape) -> bool:
    """Whether the entries make one quantised weight of `shape` as they are."""
    if origin.converter is None or not origin.is_simple:
        return origin.is_simple
    keys = origin.keys
    form = checkpoint.format_of(keys[0])
    return form is not None and form.can_stack(checkpoint.tensors, keys, shape, len(origin.parts))


def read_quantized(checkpoint: Checkpoint, origin: Origin, shape: Shape) -> Weight:
    keys, entry_shape = origin.keys, origin.entry_shape(shape)
    form = checkpoint.format_of(keys[0])
    assert form is not None
    weights = {key: form.read(checkpoint.tensors, key, entry_shape) for key in keys}
    return weights[keys[0]] if origin.converter is None else form.stack(weights, shape)


def read_dense(tensors: Tensors, origin: Origin, like: Tensor) -> Tensor:
    """Experts go straight to their places, where stacking and joining would copy them twice."""
    if origin.converter is None:
        return tensors[origin.keys[0]].to(like.device, like.dtype)
    fused = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    for key, place in zip(
        origin.keys, fused.view(-1, *origin.entry_shape(like.shape)), strict=True
    ):
        place.copy_(tensors[key])
    return fused
