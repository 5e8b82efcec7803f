"""Matches a checkpoint's entries to a model's weights, and reads the quantised ones."""

import math
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading

from wavefit import _checkpoint4bit
from wavefit._checkpoints import entry
from wavefit._eight_bit import scales_shape
from wavefit._four_bit import dequantize_4bit
from wavefit._weight4bit import Weight4bit
from wavefit.formats.configs import BLOCK
from wavefit.integrations.transformers.files import Tensors
from wavefit.torch.nn.experts import QUANTIZED_NAMES, is_experts, weight_names
from wavefit.torch.nn.shards import plain_scales
from wavefit.torch.nn.storage import (
    SCALE_SUFFIX,
    EightBit,
    FourBit,
    Stored,
    check_stored_scale,
)
from wavefit.torch.ops.scales import dequantized, scaling_of

_FLOAT_WIDTHS = {"BF16": 2, "F16": 2, "F32": 4, "F64": 8}
_EIGHT_BIT_TYPES = ("F8_E4M3", "F8_E5M2", "I8")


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


def stacks_experts(converter: Any) -> bool:
    """Whether it only stacks the experts' matrices, and joins those of gate and up."""
    steps = [(type(op), getattr(op, "dim", None)) for op in getattr(converter, "operations", ())]
    stack, join = (loading.MergeModulelist, 0), (loading.Concatenate, 1)
    return steps in ([stack], [stack, join])


def find_origins(tensors: Tensors, model: Any, conversions: list[Any]) -> dict[str, Origin]:
    """By the model's names. A quantised weight's scales and state are not listed."""
    renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
    targets = {name: name for name in model.state_dict()}
    for path, module in model.named_modules():
        for name in weight_names(module) if is_experts(module) else ():
            targets[f"{path}.{QUANTIZED_NAMES[name]}.weight"] = f"{path}.{name}"

    companions = {other for key in tensors for other in companions_of(tensors, key)}
    origins: dict[str, Origin] = defaultdict(Origin)
    prefix = model.base_model_prefix
    for key in sorted(tensors.keys() - companions, key=loading.dot_natural_key):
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


def companions_of(tensors: Container[str], key: str) -> list[str]:
    """The scales and state that go with the weight `key`."""
    others = [other for other in _checkpoint4bit.entries(tensors, key) if other != key]
    scales = key + SCALE_SUFFIX, activation_scale_key(key)
    return others + [other for other in scales if other in tensors]


def activation_scale_key(key: str) -> str:
    stem = key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"
    return f"{stem}activation_scale"


def is_quantized(tensors: Tensors, key: str) -> bool:
    """Of an entry that is meant for a tensor of floats."""
    return tensors.type_name(key) not in _FLOAT_WIDTHS or bool(companions_of(tensors, key))


def stored_bytes(tensors: Tensors, keys: list[str]) -> int:
    """Of quantised weights and their companions."""
    every = [each for key in keys for each in (key, *companions_of(tensors, key))]
    return sum(
        math.prod(tensors.shape(key)) * _FLOAT_WIDTHS.get(tensors.type_name(key), 1)
        for key in every
    )


def check_origin(tensors: Tensors, origin: Origin, name: str, expected: Tensor) -> None:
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
        if not expected.is_floating_point() or is_quantized(tensors, key):
            continue
        check_shape(tensors.shape(key), _entry_shape(origin, expected.shape), key)


def check_block_scales(tensors: Tensors) -> None:
    """Of a checkpoint whose config says that scales go by blocks."""
    for key in tensors:
        if key + SCALE_SUFFIX in tensors and len(tensors.shape(key)) > 1:
            expected = scales_shape(tensors.shape(key), "128x128")
            check_shape(tensors.shape(key + SCALE_SUFFIX), expected, key + SCALE_SUFFIX)


def _entry_shape(origin: Origin, shape: Any) -> tuple[int, ...]:
    if origin.converter is None:
        return tuple(shape)
    return shape[1] // len(origin.parts), *shape[2:]


def check_shape(found: Any, expected: Any, key: str) -> None:
    if tuple(found) != tuple(expected):
        raise ValueError(f"{key!r} has shape {list(found)}, but the config gives {list(expected)}")


def can_join(origin: Origin, tensors: Tensors, shape: tuple[int, ...]) -> bool:
    """Whether the entries make one quantised weight of `shape` as they are."""
    if origin.converter is None or not origin.is_simple:
        return origin.is_simple
    rows = shape[1] // len(origin.parts)
    if not _is_4bit(tensors, origin.keys[0]):
        return len(origin.parts) == 1 or rows % BLOCK == 0
    return rows * shape[2] % Weight4bit.from_state_dict(tensors, origin.keys[0]).block_size == 0


def read_quantized(
    tensors: Tensors, origin: Origin, shape: tuple[int, ...], device: torch.device
) -> Stored:
    """A weight of `shape`, which is [N, K] or [E, N, K]."""
    keys = origin.keys
    part = _entry_shape(origin, shape)
    if _is_4bit(tensors, keys[0]):
        pieces = [_read_4bit(tensors, key, part) for key in keys]
        q = pieces[0] if origin.converter is None else _joined(pieces, keys, shape)
        return FourBit(q.to(device))
    pairs = [_read_8bit(tensors, key, part) for key in keys]
    w8, scale = pairs[0]
    if origin.converter is not None:
        for key, (piece, scales) in zip(keys, pairs, strict=True):
            check_shape(scales.shape, scales_shape(part, "128x128"), key + SCALE_SUFFIX)
            if piece.dtype != w8.dtype:
                raise ValueError(f"{key!r} is {piece.dtype}, but {keys[0]!r} is {w8.dtype}")
        w8 = torch.cat([piece.view(torch.uint8) for piece, _ in pairs]).view(w8.dtype).view(shape)
        scale = torch.cat([scales for _, scales in pairs]).unflatten(0, (shape[0], -1))
    del pairs
    # A linear layer keeps one scale as a scalar.
    return EightBit.adopt(
        w8.to(device), scale.reshape(()) if (w8.ndim, *scale.shape) == (2, 1) else scale
    )


def read_plain(
    tensors: Tensors, origin: Origin, shape: Any, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Experts go straight to their places, where stacking and joining would copy them twice."""
    if origin.converter is None:
        return tensors[origin.keys[0]].to(device, dtype)
    fused = torch.empty(shape, dtype=dtype, device=device)
    for key, place in zip(origin.keys, fused.view(-1, *_entry_shape(origin, shape)), strict=True):
        place.copy_(tensors[key])
    return fused


def read_dequantized(tensors: Tensors, key: str) -> Tensor:
    """The values of a quantised entry."""
    if _is_4bit(tensors, key):
        dense: Tensor = dequantize_4bit(_read_4bit(tensors, key), dtype=torch.float32)
        return dense
    return dequantized(*_read_8bit(tensors, key), torch.float32)


def _is_4bit(tensors: Tensors, key: str) -> bool:
    return tensors.type_name(key) == "U8" or _checkpoint4bit.entries(tensors, key) != [key]


def _read_4bit(tensors: Tensors, key: str, shape: tuple[int, ...] | None = None) -> Weight4bit:
    q = Weight4bit.from_state_dict(tensors, key)
    check_shape(q.shape, shape or q.shape, key)
    return q.stored_as(torch.uint8)  # or experts that are joined might differ in it


def _read_8bit(
    tensors: Tensors, key: str, shape: tuple[int, ...] | None = None
) -> tuple[Tensor, Tensor]:
    if (kind := tensors.type_name(key)) not in _EIGHT_BIT_TYPES:
        raise ValueError(f"{key!r} is {kind}, but a weight with scales must be FP8 or int8")
    w8, scale = tensors[key], entry(tensors, key + SCALE_SUFFIX)
    check_shape(w8.shape, shape or w8.shape, key)
    check_stored_scale(scale, w8.shape, key + SCALE_SUFFIX)
    scaling_of(scale, w8.shape, repr(key + SCALE_SUFFIX))
    if scale.dtype is torch.uint8:  # ue8m0: an exponent alone
        return w8, torch.exp2(scale.float() - 127)
    if not scale.is_floating_point():
        raise ValueError(f"{key + SCALE_SUFFIX!r} is {scale.dtype}, but must be a float type")
    return w8, scale.float()


def _joined(pieces: list[Weight4bit], keys: list[str], shape: tuple[int, ...]) -> Weight4bit:
    """The pieces' nested scales each have an offset of their own, so the whole has plain ones."""
    first = pieces[0]
    for key, piece in zip(keys, pieces, strict=True):
        if (piece.code, piece.block_size) != (first.code, first.block_size):
            raise ValueError(
                f"{key!r} is {piece.code} in blocks of {piece.block_size}, but {keys[0]!r} is "
                f"{first.code} in blocks of {first.block_size}"
            )
    arrays = {
        "packed": torch.cat([piece.packed for piece in pieces]),
        "absmax": torch.cat([plain_scales(piece) for piece in pieces]),
    }
    return Weight4bit(replace(first._format, shape=shape, nested=False), arrays)
