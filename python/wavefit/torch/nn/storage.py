"""The ways in which a layer's weight is stored. Each reads, writes, cuts and multiplies its own."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from wavefit import _checkpoint4bit
from wavefit._arrays import dtype_name
from wavefit._checkpoints import entry
from wavefit._eight_bit import quantize_8bit, scales_shape, target_name
from wavefit._format4bit import CODEBOOKS
from wavefit._four_bit import quantize_4bit
from wavefit._plain_weight import STATE_SUFFIX
from wavefit._preshuffled import PreshuffledWeight, preshuffle, unshuffle
from wavefit._weight4bit import Weight4bit
from wavefit.formats.fp8 import SCALE_SUFFIX
from wavefit.formats.scales import check_stored_scale, scaling_of
from wavefit.torch import functional
from wavefit.torch.nn.shards import Part, shard_4bit, shard_8bit
from wavefit.torch.ops import four_bit, scaled
from wavefit.torch.ops.scales import multiplies_fnuz

SCALINGS = {"tensor": "tensor", "row": "row", "block": "128x128"}
JSON_SUFFIXES = (*(_checkpoint4bit.state_key("", code) for code in CODEBOOKS), STATE_SUFFIX)
"""Of the keys of those entries of a state dict that hold text."""
Move = Callable[[Tensor], Tensor]


class Stored(ABC):
    """A weight of [N, K] or [E, N, K]. `tensors["packed"]` has its codes; the rest are scales.

    Each kind also has `from_dense(dense, scheme, *options)` and `element_size(scheme, *options)`.
    """

    SCALES: ClassVar[tuple[str, ...]]
    """The tensors that, all multiplied by a number, multiply the weight by it."""
    SAVES_COPIES = False
    """Whether a state dict's entries take memory of their own."""

    quantized: Any
    scale: Tensor | None = None
    tensors: dict[str, Tensor]

    form: Hashable
    """All about it but its tensors."""

    @classmethod
    @abstractmethod
    def of(cls, form: Any, tensors: dict[str, Tensor]) -> Self: ...

    @classmethod
    @abstractmethod
    def keys(cls, entries: Mapping[str, Tensor], key: str) -> list[str]:
        """Those of a state dict's entries that can belong to the weight `key`."""

    @classmethod
    @abstractmethod
    def read(cls, entries: Mapping[str, Tensor], key: str) -> Self:
        """From a state dict, whose memory it may share."""

    @abstractmethod
    def state_dict(self, key: str) -> dict[str, Tensor]: ...

    @abstractmethod
    def rebuilt(self, entries: Mapping[str, Tensor]) -> Self:
        """From `state_dict("")` of a weight in its format. It checks nothing, so it never waits."""

    @property
    @abstractmethod
    def layout(self) -> Hashable:
        """What a captured kernel takes for granted, besides the shape and the addresses."""

    @property
    @abstractmethod
    def scheme(self) -> str: ...

    @property
    @abstractmethod
    def bits(self) -> int: ...

    @abstractmethod
    def difference_from(self, *options: Any) -> str | None:
        """How it differs from what `from_dense` makes with these options."""

    @abstractmethod
    def dequantize(self, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def encode(self, dense: Tensor) -> Self:
        """Other values in the same format."""

    @abstractmethod
    def shard(self, part: Part) -> Self: ...

    def operands(self) -> tuple[Any, Tensor | None]:
        """The weight and its scale, as the operations take them on its device."""
        return self.quantized, None

    def grouped(self, rows: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor:
        weight, scale = self.operands()
        return functional.grouped_gemm(rows, weight, offs, bias, scale_b=scale)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.quantized.shape)

    @property
    def device(self) -> torch.device:
        return self.tensors["packed"].device

    def moved(self, move: Move) -> Self:
        """With `move` applied to each tensor; itself if that changes none."""
        tensors = {name: move(x) for name, x in self.tensors.items()}
        if tensors["packed"] is self.tensors["packed"]:
            return self
        return self.of(self.form, tensors)

    def multiply(self, factor: float) -> None:
        """In place."""
        for name, x in self.tensors.items():
            if name in self.SCALES and x.is_floating_point():
                x.mul_(factor)

    def reusable(self) -> dict[str, Tensor]:
        """Those of its tensors that are as large in any format of its kind."""
        return {"packed": self.tensors["packed"]}

    def spoil(self) -> None:
        """Whatever still reads its scales gives NaN."""
        self.multiply(math.nan)

    def note_write(self, holder: "Stored") -> None:  # noqa: B027
        """Its tensors were written, and `holder` now describes them."""


class WeightOnly(Stored):
    """What the 4-bit operations take. Inputs are not rounded."""

    quantized: Weight4bit

    def __init__(self, quantized: Weight4bit) -> None:
        self.quantized, self.form, self.tensors = quantized, quantized._format, quantized._arrays
        self._arguments = four_bit.weight_arguments(quantized)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return functional.dequantize_4bit(self.quantized, dtype=dtype)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return four_bit.linear(x, self._arguments, bias, (True, False))


class FourBit(WeightOnly):
    """bitsandbytes' NF4 or FP4."""

    SCALES = ("absmax", "nested_absmax", "nested_offset")
    bits = 4
    _text: Tensor | None = None

    @classmethod
    def of(cls, form: Any, tensors: dict[str, Tensor]) -> Self:
        return cls(Weight4bit(form, tensors))

    @classmethod
    def from_dense(
        cls, dense: Tensor, code: str, block_size: int, nested: bool, storage: Any = torch.uint8
    ) -> Self:
        q = quantize_4bit(dense, code=code, block_size=block_size, nested=nested)
        return cls(q.stored_as(storage))

    @staticmethod
    def element_size(code: str, block_size: int, nested: bool) -> float:
        return 0.5 + (1 if nested else 4) / block_size

    @classmethod
    def keys(cls, entries: Mapping[str, Tensor], key: str) -> list[str]:
        return _checkpoint4bit.entries(entries, key)

    @classmethod
    def read(cls, entries: Mapping[str, Tensor], key: str) -> Self:
        return cls(Weight4bit.from_state_dict(entries, key))

    def state_dict(self, key: str) -> dict[str, Tensor]:
        if self.device.type == "meta":  # where the JSON has no offset to give
            return {key: self.tensors["packed"]}
        entries = self.quantized.state_dict(key)
        state_key = _checkpoint4bit.state_key(key, self.quantized.code)
        if self._text is None:
            with torch.inference_mode(False):
                self._text = entries[state_key].new_empty(0)
        entries[state_key] = self._text.resize_as_(entries[state_key]).copy_(entries[state_key])
        return entries

    def rebuilt(self, entries: Mapping[str, Tensor]) -> Self:
        suffixes = _checkpoint4bit._ARRAY_SUFFIXES
        tensors = {name: entries[suffixes[name]] for name in self.tensors if name in suffixes}
        if self.quantized.nested:
            text = entries[_checkpoint4bit.state_key("", self.quantized.code)]
            offset = json.loads(bytes(text.tolist()))["nested_offset"]
            tensors["nested_offset"] = tensors["nested_absmax"].new_full((1,), offset)
        return self.of(self.form, tensors)

    def note_write(self, holder: Stored) -> None:
        # Earlier state dicts share the tensors, so their JSON, which has the offset, must follow.
        if self._text is not None and isinstance(holder, FourBit):
            holder._text = self._text
            holder.state_dict("")

    @property
    def layout(self) -> Hashable:
        return self.quantized.code, self.quantized.block_size, self.quantized.nested

    @property
    def scheme(self) -> str:
        return self.quantized.code

    def difference_from(self, *options: Any) -> str | None:
        q = self.quantized
        if (q.block_size, q.nested) == options:
            return None
        return f"quantised with block_size={q.block_size} and nested={q.nested}"

    def encode(self, dense: Tensor) -> Self:
        q = self.quantized
        return self.from_dense(dense, q.code, q.block_size, q.nested, q.packed.dtype)

    def shard(self, part: Part) -> Self:
        return type(self)(shard_4bit(self.quantized, part))


class EightBit(Stored):
    """FP8 or int8, preshuffled.

    gfx942 multiplies e4m3fnuz, in which e4m3fn's bytes are worth half, but for negative zero and
    NaN. On that card a weight that is free of those is read as both types, with no second copy.
    """

    bits = 8
    SCALES = ("scale",)
    SAVES_COPIES = True
    quantized: PreshuffledWeight
    scale: Tensor

    def __init__(self, quantized: PreshuffledWeight, scale: Tensor, is_fnuz_too: bool) -> None:
        self.quantized, self.scale = quantized, scale
        self.tensors = {"packed": quantized.data, "scale": scale}
        self.form = quantized.shape, quantized._dtype, is_fnuz_too
        self._fnuz = None
        if is_fnuz_too:
            self._fnuz = PreshuffledWeight(quantized.data, quantized.shape, "float8_e4m3fnuz")
        self._arguments = scaled.weight_arguments(quantized if self._fnuz is None else self._fnuz)

    @classmethod
    def of(cls, form: Any, tensors: dict[str, Tensor]) -> Self:
        shape, dtype, is_fnuz_too = form
        return cls(
            PreshuffledWeight(tensors["packed"], shape, dtype), tensors["scale"], is_fnuz_too
        )

    @classmethod
    def adopt(
        cls,
        weight: Tensor | PreshuffledWeight,
        scale: Tensor,
        names: tuple[str, str] = ("weight", "scale"),
    ) -> Self:
        """Checks both. It shares their memory if the weight is preshuffled, and else neither's."""
        target_name(weight.dtype, takes_int8=True, subject=names[0])
        scaling_of(scale, weight.shape, names[1])
        if not scale.is_floating_point():
            raise TypeError(f"{names[1]} is {dtype_name(scale.dtype)}, but must be a float type")
        q = weight if isinstance(weight, PreshuffledWeight) else preshuffle(weight.detach())
        scale = scale.detach().to(q.device, torch.float32, copy=q is not weight).contiguous()
        return cls(q, scale, _make_fnuz_too(q))

    @classmethod
    def from_dense(cls, dense: Tensor, dtype: Any, scaling: str) -> Self:
        w8, scale = quantize_8bit(dense, dtype, scaling=SCALINGS[scaling])
        # FineGrainedFP8 has a scalar here.
        return cls.adopt(w8, scale.reshape(()) if (scaling, w8.ndim) == ("tensor", 2) else scale)

    @staticmethod
    def element_size(dtype: Any, scaling: str) -> float:
        return 1

    @classmethod
    def keys(cls, entries: Mapping[str, Tensor], key: str) -> list[str]:
        return [each for each in (key, key + SCALE_SUFFIX) if each in entries]

    @classmethod
    def read(cls, entries: Mapping[str, Tensor], key: str) -> Self:
        weight, scale = entry(entries, key), entry(entries, key + SCALE_SUFFIX)
        check_stored_scale(scale, weight.shape, key + SCALE_SUFFIX)
        return cls.adopt(weight, scale, (repr(key), repr(key + SCALE_SUFFIX)))

    def state_dict(self, key: str) -> dict[str, Tensor]:
        # Both are copies, or a later load would leave the old weight beside new scales.
        weight = (
            functional.unshuffle(self.quantized)
            if self.scale.is_meta
            else unshuffle(self.quantized)
        )
        return {key: weight, key + SCALE_SUFFIX: self.scale.clone()}

    def rebuilt(self, entries: Mapping[str, Tensor]) -> Self:
        return type(self)(preshuffle(entries[""]), entries[SCALE_SUFFIX].clone(), False)

    @property
    def layout(self) -> Hashable:
        return self.form, self.scaling, self.scale.numel()

    @property
    def scheme(self) -> str:
        return "int8" if self.quantized.dtype is torch.int8 else "fp8"

    @property
    def scaling(self) -> str:
        return scaling_of(self.scale, self.shape)

    def difference_from(self, *options: Any) -> str | None:
        (scaling,) = options
        # A small weight's scales may fit both rows and blocks.
        fits = scaling != "tensor" and self.scale.shape == scales_shape(
            self.shape, SCALINGS[scaling]
        )
        return None if fits or self.scaling == scaling else f"scaled by {self.scaling}"

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return functional.dequantize_8bit(self.quantized, self.scale, dtype=dtype)

    def encode(self, dense: Tensor) -> Self:
        if self.scaling == "tensor" and self.scale.numel() > 1:  # one for each expert
            pairs = [quantize_8bit(each, self.quantized.dtype, scaling="tensor") for each in dense]
            w8, scale = (torch.stack(column) for column in zip(*pairs, strict=True))
        else:
            w8, scale = quantize_8bit(dense, self.quantized.dtype, scaling=SCALINGS[self.scaling])
        return self.adopt(w8, scale.view_as(self.scale))

    def moved(self, move: Move) -> Self:
        moved = super().moved(move)
        if moved.device == self.device:
            return moved
        return type(self)(moved.quantized, moved.scale, _make_fnuz_too(moved.quantized))

    def shard(self, part: Part) -> Self:
        return self.adopt(*shard_8bit(self.quantized, self.scale, part))

    def linear(self, x: Tensor, static: Tensor | None, bias: Any, fast_accum: bool) -> Tensor:
        """`static` is the inputs' scale, if they have a fixed one."""
        scale = self.scale
        if self._fnuz is not None:
            scale, static = 2 * scale, None if static is None else 2 * static
        return scaled.linear(x, (*self._arguments, static, scale), bias, (None, fast_accum, False))

    def operands(self) -> tuple[Any, Tensor | None]:
        return (self.quantized, self.scale) if self._fnuz is None else (self._fnuz, 2 * self.scale)


def _make_fnuz_too(q: PreshuffledWeight) -> bool:
    """Where that is of use, it turns negative zeros into zeros, and says if no NaN is left."""
    if q._dtype != "float8_e4m3fn" or not (q.data.is_cuda and multiplies_fnuz(q.device)):
        return False
    q.data.masked_fill_(q.data == 0x80, 0)
    return not (q.data & 0x7F).eq_(0x7F).any()
