"""The ways in which a layer's weight is stored. Each reads, writes, cuts and multiplies its own."""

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
from wavefit._four_bit import quantize_4bit
from wavefit._preshuffled import PreshuffledWeight, preshuffle, unshuffle
from wavefit._weight4bit import Weight4bit
from wavefit.torch import functional
from wavefit.torch.nn.shards import Part, part_of_4bit, part_of_8bit
from wavefit.torch.ops.scales import multiplies_fnuz, scaling_of

SCALE_SUFFIX = "_scale_inv"
SCALINGS = {"tensor": "tensor", "row": "row", "block": "128x128"}
Move = Callable[[Tensor], Tensor]


class Stored(ABC):
    """A weight of [N, K] or [E, N, K]. `tensors["packed"]` has its codes; the rest are scales."""

    SCALES: ClassVar[tuple[str, ...]]
    """The tensors that, all multiplied by a number, multiply the weight by it."""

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

    @property
    @abstractmethod
    def layout(self) -> Hashable:
        """What a captured kernel takes for granted, besides the shape and the addresses."""

    @property
    @abstractmethod
    def scheme(self) -> str: ...

    @abstractmethod
    def dequantize(self, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def encode(self, dense: Tensor) -> Self:
        """Other values in the same format."""

    @abstractmethod
    def part(self, part: Part) -> Self: ...

    @abstractmethod
    def grouped(self, rows: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor: ...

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

    def note_write(self, holder: "Stored") -> None:  # noqa: B027
        """Its tensors were written, and `holder` now describes them."""


class FourBit(Stored):
    SCALES = ("absmax", "nested_absmax", "nested_offset")
    quantized: Weight4bit

    def __init__(self, quantized: Weight4bit) -> None:
        self.quantized, self.form, self.tensors = quantized, quantized._format, quantized._arrays
        self._text: Tensor | None = None

    @classmethod
    def of(cls, form: Any, tensors: dict[str, Tensor]) -> Self:
        return cls(Weight4bit(form, tensors))

    @classmethod
    def keys(cls, entries: Mapping[str, Tensor], key: str) -> list[str]:
        return _checkpoint4bit.entries(entries, key)

    @classmethod
    def read(cls, entries: Mapping[str, Tensor], key: str) -> Self:
        return cls(Weight4bit.from_state_dict(entries, key))

    def state_dict(self, key: str) -> dict[str, Tensor]:
        entries = self.quantized.state_dict(key)
        state_key = _checkpoint4bit.state_key(key, self.quantized.code)
        if self._text is None:
            with torch.inference_mode(False):
                self._text = entries[state_key].new_empty(0)
        entries[state_key] = self._text.resize_as_(entries[state_key]).copy_(entries[state_key])
        return entries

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

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return functional.dequantize_4bit(self.quantized, dtype=dtype)

    def encode(self, dense: Tensor) -> Self:
        like = self.quantized
        q = quantize_4bit(dense, code=like.code, block_size=like.block_size, nested=like.nested)
        return type(self)(q.stored_as(like.packed.dtype))

    def part(self, part: Part) -> Self:
        return type(self)(part_of_4bit(self.quantized, part))

    def grouped(self, rows: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor:
        return functional.grouped_gemm(rows, self.quantized, offs, bias)


class EightBit(Stored):
    """FP8 or int8, preshuffled.

    gfx942 multiplies e4m3fnuz, in which e4m3fn's bytes are worth half, but for negative zero and
    NaN. On that card a weight that is free of those is read as both types, with no second copy.
    """

    SCALES = ("scale",)
    quantized: PreshuffledWeight
    scale: Tensor

    def __init__(self, quantized: PreshuffledWeight, scale: Tensor, is_fnuz_too: bool) -> None:
        self.quantized, self.scale = quantized, scale
        self.tensors = {"packed": quantized.data, "scale": scale}
        self.form = quantized.shape, quantized._dtype, is_fnuz_too
        self._fnuz = None
        if is_fnuz_too:
            self._fnuz = PreshuffledWeight(quantized.data, quantized.shape, "float8_e4m3fnuz")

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

    @property
    def layout(self) -> Hashable:
        return self.form, self.scaling, self.scale.numel()

    @property
    def scheme(self) -> str:
        return "int8" if self.quantized.dtype is torch.int8 else "fp8"

    @property
    def scaling(self) -> str:
        return scaling_of(self.scale, self.shape)

    def has_scaling(self, scaling: str) -> bool:
        """A small weight's scales may fit several."""
        if scaling == "tensor":
            return self.scaling == scaling
        return self.scaling == scaling or self.scale.shape == scales_shape(
            self.shape, SCALINGS[scaling]
        )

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

    def part(self, part: Part) -> Self:
        return self.adopt(*part_of_8bit(self.quantized, self.scale, part))

    def linear(self, x: Tensor, static: Tensor | None, bias: Any, fast_accum: bool) -> Tensor:
        """`static` is the inputs' scale, if they have a fixed one."""
        q, scale = self.quantized, self.scale
        if self._fnuz is not None:
            q, scale, static = self._fnuz, 2 * scale, None if static is None else 2 * static
        return functional.scaled_gemm(x, q, static, scale, bias, fast_accum=fast_accum)

    def grouped(self, rows: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor:
        if self._fnuz is not None:
            return functional.grouped_gemm(rows, self._fnuz, offs, bias, scale_b=2 * self.scale)
        return functional.grouped_gemm(rows, self.quantized, offs, bias, scale_b=self.scale)


def check_stored_scale(scale: Tensor, shape: Any, key: str) -> None:
    """A matrix of one scale is what is left of a longer one, unless the weight is that small."""
    fitting = [scales_shape(shape, scaling) for scaling in ("row", "128x128")]
    if scale.ndim >= 2 and math.prod(scale.shape) == 1 and scale.shape not in fitting:
        raise ValueError(
            f"{key!r} has shape {list(scale.shape)}, but for a weight of {list(shape)} it must be "
            f"a scalar, or have shape {list(fitting[0])} or {list(fitting[1])}"
        )


def _is_on_fnuz_card(x: Tensor) -> bool:
    return x.is_cuda and multiplies_fnuz(x.device)


def _make_fnuz_too(q: PreshuffledWeight) -> bool:
    """Where that is of use, it turns negative zeros into zeros, and says if no NaN is left."""
    if q._dtype != "float8_e4m3fn" or not _is_on_fnuz_card(q.data):
        return False
    q.data.masked_fill_(q.data == 0x80, 0)
    return not (q.data & 0x7F).eq_(0x7F).any()
