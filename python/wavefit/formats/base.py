"""What a checkpoint format must answer."""

import math
import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

COMPUTE_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}

Shape = tuple[int, ...]


class Tensors(Mapping[str, Tensor]):
    """A checkpoint's entries, whose shapes and types are known without reading them."""

    @abstractmethod
    def shape(self, key: str) -> Shape: ...

    @abstractmethod
    def type_name(self, key: str) -> str:
        """As safetensors spells it, such as "BF16" or "F8_E4M3"."""

    def nbytes(self, key: str) -> int:
        bits = re.search(r"\d+", self.type_name(key))
        return math.prod(self.shape(key)) * (int(bits[0]) if bits else 8) // 8


class Weight(NamedTuple):
    """[N, K] or [E, N, K], as the operations take it."""

    quantized: Any
    """A Weight4bit, a PlainWeight, or else a plain or preshuffled 8-bit weight with a `scale`."""
    scale: Any = None
    activation_scale: Tensor | None = None


class Note(NamedTuple):
    """How an entry was stored, so that it can be saved alike. Only a scalar has a `value`."""

    shape: Shape
    dtype: torch.dtype | None
    value: Any


Notes = Mapping[str, Note]
"""For one matrix, by the ends of its entries' keys."""


class Model(NamedTuple):
    """What decides the format in which a model is saved."""

    weights: list[Weight]
    scheme: str
    compute_dtype: str
    dense_layers: list[str]
    dense_experts: list[str]
    splits_into_matrices: Callable[[int], bool]
    """Whether every weight can be saved as matrices of [N, K], cut at multiples of so many rows."""
    architecture: str
    rounds_inputs: bool
    """Whether all its FP8 layers do."""
    names: list[str]
    """Of `weights`, as the dense model has them."""
    dense_matrices: list[str]
    """The same for those that stay dense. Routers and experts count, and embeddings do not."""
    modules_of: Callable[[str], list[str]]
    """A checkpoint's module for each matrix of such a weight; none if its experts stay stacked."""


class UnsupportedFormatError(ValueError):
    """Its argument names the format."""


@dataclass(frozen=True)
class Format:
    """An instance holds what the config says. The tensors decide which layers are quantised.

    This class itself stands for a config with no quantisation. A `key` is the name that a weight
    would have if it were dense.
    """

    scheme: str | None = None
    compute_dtype: torch.dtype | None = None
    dynamic_inputs: bool = True
    """Whether every weight of a byte each that has no static scale is for 8-bit inputs."""

    description = ""
    """For the list of formats that can be read."""
    splits_experts = False
    """Whether experts are saved as a matrix each, where the architecture's checkpoints are."""
    side_file = ""
    """Where old checkpoints have their config, and nothing in config.json."""

    @classmethod
    def read_config(cls, fields: dict[str, Any], config: dict[str, Any], name: str) -> Self | None:
        """None if `fields`, the `quantization_config` in `config`, are of another format."""
        return None

    @classmethod
    def write_config(cls, model: Model) -> dict[str, Any] | None:
        """The `quantization_config`, or None if this format cannot hold the model."""
        return None

    @classmethod
    def read_side_file(cls, contents: dict[str, Any]) -> dict[str, Any]:
        """As a `quantization_config`."""
        return contents

    def write_side_file(self) -> dict[str, Any] | None:
        """Its contents, if other programs still look for it."""
        return None

    def key_of(self, entry: str) -> str:
        """The weight's key if `entry` holds its codes, and else `entry`."""
        return entry

    def check_keys(self, tensors: Tensors) -> None:
        """Raises UnsupportedFormatError if the entries show a variant that cannot run."""

    def spare(self, tensors: Tensors, unused: Collection[str]) -> dict[str, Tensor]:
        """Those of the entries that the model has no place for which are harmless to skip."""
        return {}

    def check(self, tensors: Tensors) -> None:
        """Raises if the entries' shapes contradict the config."""

    def write(self, state_dict: dict[str, Tensor], key: str) -> None:
        """Turns the entries that a layer gave into this format's, where they differ."""

    def holds(self, tensors: Tensors, key: str) -> bool:
        """Whether the weight is quantised in this format, even if some entries are missing."""
        return any(entry != key for entry in self.entries(tensors, key))

    def rounds_inputs(self, tensors: Container[str], key: str) -> bool:
        """Whether a weight of a byte each is for 8-bit inputs."""
        return self.dynamic_inputs

    def entries(self, tensors: Container[str], key: str) -> list[str]:
        """Those that are present of a weight's codes, scales and state."""
        return []

    def read(self, tensors: Tensors, key: str, shape: Shape | None = None) -> Weight:
        """Raises if the weight is not of `shape`."""
        raise NotImplementedError

    def shape(self, tensors: Tensors, key: str) -> Shape:
        """A format whose `read` must rearrange the codes answers from the entries' shapes."""
        return tuple(self.read(tensors, key).quantized.shape)

    def dequantize(self, tensors: Tensors, key: str) -> Tensor:
        """In float32."""
        raise NotImplementedError

    def can_stack(self, tensors: Tensors, keys: Sequence[str], shape: Shape, parts: int) -> bool:
        """Whether experts of `shape`, each saved in `parts` matrices, join with no rounding."""
        return False

    def stack(self, weights: Mapping[str, Weight], shape: Shape) -> Weight:
        """Joins matrices, whose rows follow one another, into experts of `shape`.

        Where gate and up cannot share a matrix, it gives [2E, N / 2, K].
        """
        raise NotImplementedError


def check_weight_shape(found: Sequence[int], expected: Shape | None, key: str) -> None:
    """Experts may have gate and up as matrices of their own."""
    in_halves = len(found) == 3 and expected == (found[0] / 2, 2 * found[1], found[2])
    check_shape(found, None if in_halves else expected, key)


def check_shape(found: Sequence[int], expected: Sequence[int] | None, key: str) -> None:
    if expected is not None and tuple(found) != tuple(expected):
        raise ValueError(f"{key!r} has shape {list(found)}, but the config gives {list(expected)}")
