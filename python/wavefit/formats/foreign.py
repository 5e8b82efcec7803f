"""What the formats of other quantisers share. Each only maps names and conventions."""

import math
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from wavefit._eight_bit import scales_shape
from wavefit._packed_format import FP4_GROUPS, Parts
from wavefit._plain_weight import PlainWeight
from wavefit.formats import matrices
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
from wavefit.formats.packed import pop_weight, values_of

FLOATS = ("BF16", "F16", "F32")
EIGHT_BIT = ("F8_E4M3", "F8_E5M2", "I8")
_SCALE_TYPES = {"mxfp4": ("U8", "F8_E8M0"), "nvfp4": ("F8_E4M3",)}
_DTYPES = {
    **{"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32},
    **{"F8_E4M3": torch.float8_e4m3fn, "I8": torch.int8, "U8": torch.uint8, "I32": torch.int32},
}
# A 16-bit KV cache needs none of these.
_CACHE_SCALES = tuple(
    f".{name}_{kind}"
    for name in ("k", "v", "kv", "q", "output", "prob_output")
    for kind in ("scale", "zero_point")
)


class Entries(NamedTuple):
    """Those of one weight, by the ends of their keys. Errors name the whole key."""

    tensors: Tensors
    stem: str

    def has(self, name: str) -> bool:
        return self.stem + name in self.tensors

    def shape(self, name: str, rank: int | None = None) -> Shape:
        if not self.has(name):
            raise ValueError(f"{self.stem + name!r} is missing from the checkpoint")
        shape = self.tensors.shape(self.stem + name)
        if rank not in (None, len(shape)) or 0 in shape:
            raise self.error(name, f"has shape {list(shape)}, which no weight of this format has")
        return shape

    def type_name(self, name: str) -> str:
        self.shape(name)
        return self.tensors.type_name(self.stem + name)

    def read(self, name: str, types: Sequence[str], *shapes: Shape) -> Tensor:
        """It must have one of `shapes`, if there are any."""
        if (kind := self.type_name(name)) not in types:
            raise self.error(name, f"is {kind}, but must be {' or '.join(types)}")
        if shapes and self.shape(name) not in shapes:
            wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            raise self.error(name, f"has shape {list(self.shape(name))}, but must have {wanted}")
        return self.tensors[self.stem + name]

    def scalar(self, name: str) -> Tensor:
        return self.read(name, FLOATS, (), (1,), (1, 1)).float().reshape(())

    def group_size(self, name: str, axis: int, k: int, declared: Collection[int]) -> int:
        """That of the config's sizes which gives the scales `name` their number of groups."""
        groups = self.shape(name, 2)[axis]
        sizes = [k if size == -1 else size for size in declared]
        if fitting := [size for size in sizes if -(-k // size) == groups]:
            return min(fitting, key=lambda size: (k % size, size))
        problem = f"has {groups} groups of K = {k}, but the config's sizes are {sorted(declared)}"
        raise self.error(name, problem)

    def fp4(self, name: str, code: str, global_scale: Tensor | None = None) -> Weight:
        """Every format has the same bytes, and calls their scales weight_scale."""
        n, width = self.shape(name, 2)
        groups = n, -(-2 * width // FP4_GROUPS[code])
        scales = self.read("weight_scale", _SCALE_TYPES[code], groups)
        scales = scales.view(torch.uint8) if code == "mxfp4" else scales
        parts = Parts(self.read(name, ["U8"]), scales, None, global_scale)
        return Weight(PlainWeight.of(parts, code, k=2 * width))

    def eight_bit(self) -> Weight:
        """Inputs whose static scale has a zero point get dynamic scales instead."""
        n, k = self.shape("weight", 2)
        w8, blocks = self.read("weight", EIGHT_BIT), scales_shape((n, k), "128x128")
        shapes = (), (1,), (n,), (n, 1), blocks, (blocks[0], 1, blocks[1], 1)
        scale = self.read("weight_scale", FLOATS, *shapes).float()
        if self._is_set("weight_zero_point"):
            raise self.error("weight_zero_point", "is not zero, but the weight must be symmetric")
        static = self.has("input_scale") and not self._is_set("input_zero_point")
        shape = () if scale.numel() == 1 else blocks if scale.ndim == 4 else (len(scale), -1)
        return Weight(w8, scale.reshape(shape), self.scalar("input_scale") if static else None)

    def error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"{self.stem + name!r} {problem}")

    def _is_set(self, name: str) -> bool:
        return self.has(name) and bool(self.tensors[self.stem + name].float().any())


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

    def decode(self, entries: Entries) -> Weight:
        raise NotImplementedError

    def encode(self, weight: Weight, notes: Notes) -> dict[str, Tensor]:
        """By the ends of their keys."""
        raise NotImplementedError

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
        """The scales of a KV cache, and the zeros that old writers gave layers with no bias."""
        spare = {key: tensors[key] for key in unused if key.endswith(_CACHE_SCALES)}
        for key in unused:
            weight = key.removesuffix("bias") + "weight"
            if key.endswith(".bias") and weight not in unused and self.entries(tensors, weight):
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

    def read(self, tensors: Tensors, key: str, shape: Shape | None = None) -> Weight:
        weight = self.decode(Entries(tensors, self.stem(key) or key))
        check_shape(weight.quantized.shape, shape, key)
        return weight

    def dequantize(self, tensors: Tensors, key: str) -> Tensor:
        return values_of(self.read(tensors, key))

    def can_stack(self, tensors: Tensors, keys: Sequence[str], shape: Shape, parts: int) -> bool:
        """If their codes and scales have one shape and type."""
        shaping = ("weight", "qweight", "weight_packed", "scales", "weight_scale")

        def layout(key: str) -> tuple[Any, ...]:
            present = [x for x in self.entries(tensors, key) if x.rpartition(".")[2] in shaping]
            return tuple((tensors.shape(x), tensors.type_name(x)) for x in present)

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


def eight_bit_entries(weight: Weight, notes: Notes) -> dict[str, Tensor]:
    entries = {"weight": weight.quantized, "weight_scale": weight.scale}
    if weight.activation_scale is not None:
        entries["input_scale"] = weight.activation_scale
    if zeros := notes.get("weight_zero_point"):
        entries["weight_zero_point"] = torch.zeros(zeros.shape, dtype=zeros.dtype)
    return entries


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


def one_scheme(schemes: Collection[str]) -> str:
    return next(iter(schemes)) if len(set(schemes)) == 1 else "mixed precision"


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
