"""AWQ's GEMM layout, and AutoRound's files with its tensors."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from wavefit._packed_format import Parts
from wavefit._plain_weight import PlainWeight
from wavefit._transpose import transpose
from wavefit.formats import auto_round, words
from wavefit.formats.base import Notes, Shape, Tensors, UnsupportedFormatError, Weight
from wavefit.formats.entries import FLOATS, Entries
from wavefit.formats.foreign import Foreign

_OLD_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


class AWQ(Foreign):
    description = "AWQ"
    side_file = "quant_config.json"
    MARKS = ("qweight", "qzeros")
    OTHERS = ("scales",)
    EXCLUSIONS = "modules_to_not_convert"
    REFUSED: ClassVar[Mapping[str, str]] = dict.fromkeys(
        (".act.scales", ".act_fn.scales", ".gelu_impl.scales"), "AWQ with scaled activations"
    )

    @classmethod
    def read_config(cls, fields: dict[str, Any], config: dict[str, Any], name: str) -> Self | None:
        if str(fields.get("quant_method")).lower() != "awq" and auto_round.packing(fields) != "awq":
            return None
        version = str(fields.get("version") or fields.get("format") or "gemm").lower()
        if version != "gemm" or fields.get("backend") == "llm-awq":
            raise UnsupportedFormatError(f"AWQ {'llm-awq' if version == 'gemm' else version}")
        for each in auto_round.settings(fields):
            words.checked_bits(each.get("bits", 4), "AWQ", [4])
        awq = cls.of(["int4"], fields)
        awq._group_sizes()
        return awq

    @classmethod
    def read_side_file(cls, contents: dict[str, Any]) -> dict[str, Any]:
        return {"quant_method": "awq"} | {_OLD_NAMES.get(k, k): x for k, x in contents.items()}

    def config_without(self, names: Sequence[str]) -> dict[str, Any]:
        if auto_round.packing(self.fields):
            return auto_round.config_without(self.fields, names)
        return super().config_without(names)

    def shape(self, tensors: Tensors, key: str) -> Shape:
        k, width = self.entries_of(tensors, key).shape("qweight", 2)
        return 8 * width, k

    def decode(self, entries: Entries) -> Weight:
        k, width = entries.shape("qweight", 2)
        size = entries.group_size("scales", 0, k, self._group_sizes())
        scales = entries.read("scales", FLOATS, (-(-k // size), 8 * width))
        stored = entries.read("qzeros", ["I32"], (len(scales), width))
        zeros = _interleaved(words.fields_of(stored, 4, 8 * width).T, 2)
        codes = _transposed(words.as_bytes(entries.read("qweight", ["I32"])))
        for rows in codes.split(256):  # in place, or a third copy would raise the peak
            rows.copy_(_interleaved(rows, 2))
        parts = Parts(codes, scales.T, zeros)
        return Weight(PlainWeight.of(parts, "int4", size, k))

    def encode(self, weight: Weight, notes: Notes) -> dict[str, Tensor]:
        codes, scales, zeros, _, _ = weight.quantized.parts
        return {
            "qweight": words.as_words(_transposed(_interleaved(codes, 4))),
            "qzeros": words.words_of(_interleaved(zeros, 4).T, 4),
            "scales": scales.T,
        }

    def _group_sizes(self) -> set[int]:
        settings = auto_round.settings(self.fields)
        return {words.checked_group(each.get("group_size", 128), "AWQ") for each in settings}


def _transposed(nibbles: Tensor) -> Tensor:
    result: Tensor = transpose(nibbles, bits=4, nibble_order="low")
    return result


def _interleaved(rows: Tensor, runs: int) -> Tensor:
    """A word has outputs 0 2 4 6 1 3 5 7. Two runs of each eight rows undo that, and four do it."""
    return torch.flatten(rows.unflatten(0, (-1, runs, 8 // runs)).transpose(1, 2), 0, 2)
