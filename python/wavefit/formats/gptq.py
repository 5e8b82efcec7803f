"""GPTQ, and AutoRound's files with its tensors."""

import re
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from wavefit._packed_format import Parts
from wavefit._plain_weight import PlainWeight
from wavefit.formats import auto_round, words
from wavefit.formats.base import Notes, Shape, Tensors, UnsupportedFormatError, Weight
from wavefit.formats.entries import FLOATS, Entries
from wavefit.formats.foreign import Foreign, section

# Version 1 subtracts these from whole words of zero points, so a 0 borrows from its neighbour.
_ONES = {4: 0x11111111, 8: 0x01010101}
_SKIP = "-:"


class GPTQ(Foreign):
    description = "GPTQ"
    side_file = "quantize_config.json"
    MARKS = ("qweight", "qzeros", "g_idx")
    OTHERS = ("scales",)

    @classmethod
    def read_config(cls, fields: dict[str, Any], config: dict[str, Any], name: str) -> Self | None:
        method = str(fields.get("quant_method") or ("gptq" if "desc_act" in fields else "")).lower()
        if method != "gptq" and auto_round.packing(fields) not in ("gptq", "gptq_v2"):
            return None
        gptq = cls(fields={"quant_method": method} | fields)
        if gptq._version not in ("gptq", "gptq_v2"):
            raise UnsupportedFormatError(f"GPTQ {gptq._version}")
        if (dtype := fields.get("pack_dtype") or "int32") != "int32":
            raise UnsupportedFormatError(f"GPTQ pack_dtype={dtype}")
        for pattern in section(fields, "dynamic"):
            try:
                re.compile(_regex(pattern))
            except re.error as error:
                raise ValueError(f"dynamic of {name} has {pattern!r}: {error}") from None
        widths = [words.checked_bits(each.get("bits"), "GPTQ") for each in gptq._settings]
        gptq._group_sizes()
        return cls.of([words.SCHEMES[bits] for bits in widths], gptq.fields)

    @classmethod
    def read_side_file(cls, contents: dict[str, Any]) -> dict[str, Any]:
        return {"quant_method": "gptq"} | contents

    def write_side_file(self) -> dict[str, Any] | None:
        return None if auto_round.packing(self.fields) else self.fields

    def config_without(self, names: Sequence[str]) -> dict[str, Any]:
        if auto_round.packing(self.fields):
            return auto_round.config_without(self.fields, names)
        skipped: dict[str, Any] = {f"{_SKIP}{re.escape(name)}$": {} for name in names}
        head = {"lm_head": False} if "lm_head" in names else {}
        return self.fields | head | {"dynamic": skipped | section(self.fields, "dynamic")}

    def shape(self, tensors: Tensors, key: str) -> Shape:
        return self._sizes(self.entries_of(tensors, key))[:2]

    def decode(self, entries: Entries) -> Weight:
        n, k, bits = self._sizes(entries)
        size = entries.group_size("scales", 0, k, self._group_sizes())
        groups, zeros = -(-k // size), None
        scales = entries.read("scales", FLOATS, (groups, n))
        is_symmetric = self._is_symmetric(entries.stem.removesuffix("."))
        if entries.has("qzeros") or not is_symmetric:
            stored = entries.read("qzeros", ["I32"], (groups, words.word_count(n, bits)))
            zeros = words.fields_of(stored + self._offset(bits), bits, n).T
            # Some symmetric files have the other version's zero points, and some files that pass
            # for symmetric are not.
            fields = words.fields_of(stored, bits, n)
            if is_symmetric and (fields == fields[0, 0]).all():
                zeros = None
        g_idx = entries.read("g_idx", ["I32", "I64"]) if entries.has("g_idx") else None
        order = words.order_of(g_idx, size, f"{entries.stem}g_idx")
        codes = words.as_bytes(entries.read("qweight", ["I32"], (words.word_count(k, bits), n)).T)
        parts = Parts(codes[:, : -(-k * bits // 8)], scales.T, zeros, None, order)
        return Weight(PlainWeight.of(parts, f"int{bits}", size, k if bits == 4 else None))

    def encode(self, weight: Weight, notes: Notes) -> dict[str, Tensor]:
        form, (codes, scales, zeros, _, order) = weight.quantized.form, weight.quantized.parts
        if zeros is None:
            zeros = torch.full(scales.shape, form.middle, dtype=torch.uint8)
        entries = {
            "qweight": words.as_words(codes).T,
            "qzeros": words.words_of(zeros.T, form.bits) - self._offset(form.bits),
            "scales": scales.T,
        }
        if words.is_shuffled(order) or "g_idx" in notes:
            entries["g_idx"] = words.g_idx_of(order, form.shape[1], form.block_size)
        return entries

    @property
    def _version(self) -> str:
        fields = self.fields
        if fields.get("is_marlin_format"):
            return "marlin"
        named = auto_round.packing(fields) or fields.get("checkpoint_format", fields.get("format"))
        return str(named or "gptq").lower()

    @property
    def _settings(self) -> list[dict[str, Any]]:
        """Each that some layer may have."""
        dynamic = section(self.fields, "dynamic")
        overrides = [section(dynamic, each) for each in dynamic if not each.startswith(_SKIP)]
        return [self.fields | each for each in overrides] + auto_round.settings(self.fields)

    def _sizes(self, entries: Entries) -> tuple[int, int, int]:
        """N, K, and which of the config's widths the tensors show that a layer has."""
        rows, n = entries.shape("qweight", 2)
        widths = sorted({each["bits"] for each in self._settings})
        zero_words = entries.shape("qzeros", 2)[1] if entries.has("qzeros") else None
        bits = next((x for x in widths if words.word_count(n, x) == zero_words), widths[0])
        k = entries.shape("g_idx", 1)[0] if entries.has("g_idx") else rows * 32 // bits
        return n, k, bits

    def _group_sizes(self) -> set[int]:
        return {words.checked_group(each.get("group_size", -1), "GPTQ") for each in self._settings}

    def _is_symmetric(self, module: str) -> bool:
        dynamic = section(self.fields, "dynamic")
        matches = (section(dynamic, each) for each in dynamic if re.match(_regex(each), module))
        if any("sym" in each for each in section(self.fields, "extra_config").values()):
            return False  # AutoRound's own zero points are right for every layer
        return bool((self.fields | next(matches, {})).get("sym", True))

    def _offset(self, bits: int) -> int:
        return _ONES[bits] if self._version == "gptq" else 0


def _regex(pattern: str) -> str:
    return pattern.removeprefix(_SKIP).removeprefix("+:")
