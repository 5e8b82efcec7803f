"""What the formats of other quantisers share. Each only maps names and conventions."""

import math
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from wavefit._plain_weight import PlainWeight
from wavefit.formats import byte_weights, matrices
from wavefit.formats.base import (
    Format,
    Note,
    Notes,
    Shape,
    Tensors,
    UnsupportedFormatError,
    Weight,
    check_shape,
)
from wavefit.formats.entries import EIGHT_BIT, Entries
from wavefit.formats.packed import pop_weight, values_of

WEIGHT_ONLY = {"fp8": "fp8 weights", "int8": "w8a16"}
"""The schemes of 8-bit weights whose inputs are not rounded."""
_DTYPES = {
    **{"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32},
    **{"F8_E4M3": torch.float8_e4m3fn, "I8": torch.int8, "U8": torch.uint8, "I32": torch.int32},
}
# With these, GPTQModel and AutoRound rotate some layers' inputs as the model runs.
_ROTATIONS = ("rotation", "rotation_config", "spinquant_config")
# A 16-bit KV cache needs none of these.
_CACHE_SCALES = tuple(
    f".{name}_{kind}"
    for name in ("k", "v", "kv", "q", "output", "prob_output")
    for kind in ("scale", "zero_point", "bias")
)
# Nor are ModelOpt's statistics needed, or the inputs' scale under AutoFP8's first name for it.
_SPARE = (*_CACHE_SCALES, "._amax", ".act_scale")


@dataclass(frozen=True)
class Foreign(Format):
    """`fields` are its `quantization_config`. `kept` has `notes` for the weights to write."""

    fields: dict[str, Any] = field(default_factory=dict)
    kept: Mapping[str, Notes] = field(default_factory=dict)

    MARKS: ClassVar[tuple[str, ...]]
    """The entries that only a quantised weight has."""
    OTHERS: ClassVar[tuple[str, ...]] = ()
    EXCLUSIONS: ClassVar[str]
    """The config's list of the modules that stay dense."""
    REFUSED: ClassVar[Mapping[str, str]] = {}
    """Endings of keys, with the name of the variant that they show."""
    splits_experts = True

    @classmethod
    def of(cls, schemes: Collection[str], fields: dict[str, Any]) -> Self:
        """From the schemes of the config's groups.

        If one of them is for 16-bit inputs, no layer makes dynamic 8-bit ones. That is right for
        every layer, and needs no matching of the groups' patterns.
        """
        if rotation := next(filter(fields.get, _ROTATIONS), None):
            raise UnsupportedFormatError(f"{cls.description} with {rotation}")
        names = {"fp8" if each == WEIGHT_ONLY["fp8"] else each for each in schemes}
        scheme = "mixed precision" if len(names) > 1 else next(iter(names), None)
        dynamic_inputs = set(schemes).isdisjoint(WEIGHT_ONLY.values())
        return cls(scheme, dynamic_inputs=dynamic_inputs, fields=fields)

    def decode(self, entries: Entries) -> Weight:
        raise NotImplementedError

    def encode(self, weight: Weight, notes: Notes) -> dict[str, Tensor]:
        """By the ends of their keys."""
        raise NotImplementedError

    def decode_bytes(self, entries: Entries) -> Weight:
        rounds = self.rounds_inputs(entries.tensors, f"{entries.stem}weight")
        return byte_weights.decode(entries, rounds)

    def rounds_inputs(self, tensors: Container[str], key: str) -> bool:
        return self.dynamic_inputs or f"{self.stem(key)}input_scale" in tensors

    def stem(self, key: str) -> str | None:
        """What the keys of its entries start with, or None if this format cannot quantise it."""
        return key.removesuffix("weight") if key.endswith(".weight") else None

    def config_without(self, names: Sequence[str]) -> dict[str, Any]:
        """Its config, once the modules `names` are dense too."""
        listed = self.fields.get(self.EXCLUSIONS) or []
        return self.fields | {self.EXCLUSIONS: list(dict.fromkeys([*listed, *names]))}

    def key_of(self, entry: str) -> str:
        module, _, name = entry.rpartition(".")
        return f"{module}.weight" if name in self.MARKS else entry

    def check_keys(self, tensors: Tensors) -> None:
        for ending, variant in self.REFUSED.items():
            if any(key.endswith(ending) for key in tensors):
                raise UnsupportedFormatError(variant)

    def spare(self, tensors: Tensors, unused: Collection[str]) -> dict[str, Tensor]:
        """The scales of a KV cache, and the zeros that old writers gave layers with no bias.

        Any other entry of a quantised layer may change its result, and is refused.
        """
        spare = {key: tensors[key] for key in unused if key.endswith(_SPARE)}
        for key in sorted(set(unused) - spare.keys()):
            weight = key.rpartition(".")[0] + ".weight"
            if weight in unused or not self.entries(tensors, weight):
                continue
            if not key.endswith(".bias"):
                raise ValueError(f"{key!r} is no entry of {self.description} that wavefit can run")
            spare[key] = tensors[key]
            if spare[key].any():
                raise ValueError(f"{key!r} is not zero, but the config gives its layer no bias")
        return spare

    def holds(self, tensors: Tensors, key: str) -> bool:
        if self.entries(tensors, key):
            return True
        has_lost_its_scale = "weight_scale" in self.MARKS and f"{key}_scale_inv" not in tensors
        is_bytes = key in tensors and tensors.type_name(key) in (*EIGHT_BIT, "U8")
        return has_lost_its_scale and is_bytes and self.stem(key) is not None

    def entries(self, tensors: Container[str], key: str) -> list[str]:
        stem = self.stem(key)
        if stem is None or not any(stem + name in tensors for name in self.MARKS):
            return []
        return [stem + name for name in (*self.MARKS, *self.OTHERS) if stem + name in tensors]

    def entries_of(self, tensors: Tensors, key: str) -> Entries:
        return Entries(tensors, self.stem(key) or key)

    def read(self, tensors: Tensors, key: str, shape: Shape | None = None) -> Weight:
        weight = self.decode(self.entries_of(tensors, key))
        check_shape(weight.quantized.shape, shape, key)
        return weight

    def dequantize(self, tensors: Tensors, key: str) -> Tensor:
        return values_of(self.read(tensors, key))

    def can_stack(self, tensors: Tensors, keys: Sequence[str], shape: Shape, parts: int) -> bool:
        """If their codes and scales have one shape and type, and their inputs one width."""
        shaping = ("weight", "qweight", "weight_packed", "scales", "weight_scale")

        def layout(key: str) -> tuple[Any, ...]:
            present = [x for x in self.entries(tensors, key) if x.rpartition(".")[2] in shaping]
            arrays = ((tensors.shape(x), tensors.type_name(x)) for x in present)
            return *arrays, self.rounds_inputs(tensors, key)

        return len(set(map(layout, keys))) == 1

    def stack(self, weights: Mapping[str, Weight], shape: Shape) -> Weight:
        return matrices.stack(weights, shape)

    def notes(self, tensors: Tensors, key: str) -> Notes:
        notes = {}
        for entry in self.entries(tensors, key):
            shape, dtype = tensors.shape(entry), _DTYPES.get(tensors.type_name(entry))
            value = tensors[entry].item() if math.prod(shape) == 1 else None
            notes[entry.removeprefix(self.stem(key) or key)] = Note(shape, dtype, value)
        return notes

    def write(self, state_dict: dict[str, Tensor], key: str) -> None:
        notes = self.kept.get(key, {})
        try:
            entries = self.encode(pop_weight(state_dict, key), notes)
        except ValueError as error:
            raise ValueError(f"{key} cannot be saved as {self.description}: {error}") from None
        for name, note in notes.items():
            if name in entries:
                entries[name] = _as_noted(entries[name], note)
            elif note.value is not None:  # such as the scale of inputs that we do not round
                entries[name] = torch.full(note.shape, note.value, dtype=note.dtype)
        stem = self.stem(key) or key
        state_dict |= {stem + name: x.contiguous() for name, x in entries.items()}


def one_global_scale(plain: PlainWeight) -> Tensor:
    rows: Any = plain.parts.global_scale
    if (rows != rows[0]).any():
        raise ValueError("its rows have different global scales")
    return torch.clone(rows[0])


def section(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    """An object in a config, which may be left out."""
    value = fields.get(name) or {}
    if not isinstance(value, dict):
        raise ValueError(f"{name} of quantization_config is {value!r}, but must be an object")
    return value


def _as_noted(x: Tensor, note: Note) -> Tensor:
    """Scales get back the shape and type that they were read in, if that loses nothing."""
    if not x.is_floating_point() or x.itemsize == 1:
        return x
    if note.value is not None and (x == x.flatten()[0]).all():
        x = x.flatten()[0].clone()
    if x.numel() == math.prod(note.shape):
        x = x.reshape(note.shape)
    narrow = x.to(note.dtype or x.dtype)
    return narrow if (narrow == x).all() else x
