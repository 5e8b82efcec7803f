"""compressed-tensors, which llmcompressor writes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from wavefit._eight_bit import BLOCK
from wavefit._packed import PackedWeight
from wavefit._packed_format import FP4_GROUPS, PackedFormat, Parts
from wavefit._plain_weight import PlainWeight
from wavefit.formats import byte_weights, words
from wavefit.formats.base import Model, Notes, UnsupportedFormatError, Weight
from wavefit.formats.entries import FLOATS, Entries
from wavefit.formats.foreign import (
    WEIGHT_ONLY,
    Foreign,
    one_global_scale,
    section,
)

METHOD = "compressed-tensors"
_MIXED, _PACKED = "mixed-precision", "pack-quantized"
_FP4 = {f"{code}-{_PACKED}": code for code in FP4_GROUPS}
_EIGHT_BIT = ("float-quantized", "int-quantized", "naive-quantized")
_EXPERT = re.compile(r".*\.experts\.\d+\.")


class CompressedTensors(Foreign):
    """The tensors say which of the config's groups a weight is in, so targets are not matched."""

    description = METHOD
    MARKS = ("weight_packed", "weight_scale", "weight_shape", "weight_global_scale")
    OTHERS = (
        *("weight", "weight_zero_point", "weight_g_idx"),
        *("input_scale", "input_zero_point", "input_global_scale"),
    )
    EXCLUSIONS = "ignore"

    @classmethod
    def read_config(cls, fields: dict[str, Any], config: dict[str, Any], name: str) -> Self | None:
        if fields.get("quant_method") not in (METHOD, "compressed_tensors"):
            return None
        if fields.get("transform_config"):
            raise UnsupportedFormatError(f"{METHOD} with transforms")
        if (sparsity := section(fields, "sparsity_config").get("format", "dense")) != "dense":
            raise UnsupportedFormatError(f"{METHOD} {sparsity}")
        return cls.of([_scheme(*group) for group in _groups(fields)], fields)

    @classmethod
    def write_config(cls, model: Model) -> dict[str, Any] | None:
        if not all(isinstance(weight.quantized, PackedWeight) for weight in model.weights):
            return None
        if not model.splits_into_matrices(1):
            return None
        modules = [model.modules_of(name) for name in model.names]
        sizes = {q.block_size for q, _, _ in model.weights if q._format.groups > 1}
        groups: dict[Any, list[str]] = defaultdict(list)
        for (q, _, _), names in zip(model.weights, modules, strict=True):
            if not names or not _can_hold(q, len(names)):
                return None
            groups[tuple(_arguments(q._format, sizes).items())] += names
        described = [_group(dict(each), targets) for each, targets in _targets(groups)]
        kinds = {group["format"] for group in described}
        return {
            "quant_method": METHOD,
            "quantization_status": "compressed",
            "format": kinds.pop() if len(kinds) == 1 else _MIXED,
            "config_groups": {f"group_{i}": group for i, group in enumerate(described)},
            "ignore": [each for name in model.dense_matrices for each in model.modules_of(name)],
        }

    def decode(self, entries: Entries) -> Weight:
        if not entries.has("weight_packed") and entries.has("weight"):
            return self.decode_bytes(entries)
        if entries.type_name("weight_packed") != "U8":
            return Weight(self._integers(entries))
        if entries.type_name("weight_scale") != "F8_E4M3":
            return entries.fp4("weight_packed", "mxfp4")
        return entries.fp4("weight_packed", "nvfp4", 1 / entries.scalar("weight_global_scale"))

    def encode(self, weight: Weight, notes: Notes) -> dict[str, Tensor]:
        plain = weight.quantized
        if not isinstance(plain, PlainWeight) or "weight" in notes:
            return byte_weights.encode(weight, notes)
        form, (codes, scales, zeros, _, order) = plain.form, plain.parts
        entries = {"weight_packed": codes, "weight_scale": scales}
        if form.code == "nvfp4":
            ours, note = one_global_scale(plain), notes.get("weight_global_scale")
            # Two divisors can have one reciprocal, so the one that was read comes first.
            if note is None or 1 / torch.tensor(note.value, dtype=torch.float32) != ours:
                entries["weight_global_scale"] = 1 / ours.reshape(1)
        if form.code not in FP4_GROUPS:
            entries["weight_packed"] = words.as_words(codes)
            entries["weight_shape"] = torch.tensor(form.shape)
        # A symmetric expert has zero points in memory if its neighbours do.
        was_symmetric = notes and "weight_zero_point" not in notes
        if zeros is not None and not (was_symmetric and (zeros == form.middle).all()):
            entries["weight_zero_point"] = words.words_of(zeros.T, form.bits).T
        if words.is_shuffled(order) or "weight_g_idx" in notes:
            entries["weight_g_idx"] = words.g_idx_of(order, form.shape[1], form.block_size)
        return entries

    def _integers(self, entries: Entries) -> PlainWeight:
        n, k = entries.read("weight_shape", ["I64", "I32"], (2,)).tolist()
        declared = [weights for kind, weights, _ in _groups(self.fields) if kind == _PACKED]
        if not declared or min(n, k) < 1:
            raise entries.error("weight_shape", f"is {[n, k]}, but the config has no such weight")
        widths = {(n, words.word_count(k, x["num_bits"])): x["num_bits"] for x in declared}
        stored = entries.read("weight_packed", ["I32"], *widths)
        bits, size = widths[n, stored.shape[1]], k
        if entries.shape("weight_scale") not in ((), (1,)):
            size = entries.group_size("weight_scale", 1, k, set(map(_group_size, declared)))
        groups = -(-k // size)
        scales = entries.read("weight_scale", FLOATS, (n, groups), (), (1,)).expand(n, groups)
        zeros = g_idx = None
        if entries.has("weight_zero_point"):
            zeros = _zero_points(entries, bits, (n, groups))
        elif not any(each.get("symmetric", True) for each in declared):
            entries.shape("weight_zero_point")  # which raises
        if entries.has("weight_g_idx"):
            g_idx = entries.read("weight_g_idx", ["I32", "I64"], (k,))
        order = words.order_of(g_idx, size, f"{entries.stem}weight_g_idx")
        parts = Parts(words.as_bytes(stored)[:, : -(-k * bits // 8)], scales, zeros, None, order)
        return PlainWeight.of(parts, f"int{bits}", size, k if bits == 4 else None)


def _zero_points(entries: Entries, bits: int, shape: tuple[int, int]) -> Tensor:
    (n, groups), name = shape, "weight_zero_point"
    if entries.type_name(name) == "I8":  # older files do not pack them
        return (entries.read(name, ["I8"], shape).int() + (1 << bits - 1)).byte()
    stored = entries.read(name, ["I32"], (words.word_count(n, bits), groups))
    return words.fields_of(stored.T, bits, n).T


def _groups(fields: dict[str, Any]) -> Sequence[tuple[str, dict[str, Any], dict[str, Any]]]:
    """The format, and the arguments for weights and inputs, of each group that has weights."""
    groups = section(fields, "config_groups")
    described = (section(groups, name) for name in groups)
    return [
        (
            str(group.get("format") or fields.get("format")),
            section(group, "weights"),
            section(group, "input_activations"),
        )
        for group in described
        if group.get("weights")
    ]


def _group_size(weights: dict[str, Any]) -> int:
    size = weights.get("group_size") if weights.get("strategy", "group") == "group" else None
    return words.checked_group(size or -1, METHOD)


def _scheme(kind: str, weights: dict[str, Any], inputs: dict[str, Any]) -> str:
    """Raises for what cannot run."""
    name, strategy = f"{METHOD} {kind}", weights.get("strategy") or "tensor"
    if kind in _FP4:
        if (size := weights.get("group_size")) != FP4_GROUPS[_FP4[kind]]:
            raise UnsupportedFormatError(f"{name} group_size={size!r}")
        return _FP4[kind]
    if kind == _PACKED and weights.get("type", "int") == "int":
        if strategy not in ("tensor", "channel", "group"):
            raise UnsupportedFormatError(f"{name} per-{strategy}")
        _group_size(weights)
        return words.SCHEMES[words.checked_bits(weights.get("num_bits"), name)]
    if kind not in _EIGHT_BIT:
        raise UnsupportedFormatError(name)
    words.checked_bits(weights.get("num_bits"), name, [8])
    if strategy == "block" and (block := weights.get("block_structure")) != [BLOCK, BLOCK]:
        raise UnsupportedFormatError(f"{name} {block} block")
    if strategy not in ("tensor", "channel", "block"):
        raise UnsupportedFormatError(f"{name} per-{strategy}")
    if not weights.get("symmetric", True):
        raise UnsupportedFormatError(f"{name} asymmetric")
    scheme = "fp8" if weights.get("type") == "float" else "int8"
    return scheme if inputs and inputs.get("num_bits", 8) == 8 else WEIGHT_ONLY[scheme]


def _is_one_group(form: PackedFormat) -> bool:
    return form.code not in FP4_GROUPS and form.groups == 1


def _can_hold(q: PackedWeight, matrices: int) -> bool:
    """Its groups must be whole, and each matrix of NVFP4 has one global scale."""
    form = q._format
    if 0 in form.shape or (form.shape[-1] % form.block_size and not _is_one_group(form)):
        return False
    if form.code == "nvfp4" and str(q.device) != "meta":
        rows = q._part("global_scale").view(matrices, -1)
        if not ((rows == rows[:, :1]) & (1 / (1 / rows) == rows)).all():
            return False
    return not (form.has_order and form.code in FP4_GROUPS)


def _arguments(form: PackedFormat, sizes: set[int]) -> dict[str, Any]:
    """A row that is one group joins the weights with groups of its size, if `sizes` has that."""
    by_row = _is_one_group(form) and not (form.shape[-1] == form.block_size in sizes)
    return {
        "num_bits": form.bits,
        "type": "float" if form.code in FP4_GROUPS else "int",
        "symmetric": not form.has_zeros,
        "strategy": "tensor_group" if form.code == "nvfp4" else "channel" if by_row else "group",
        "group_size": None if by_row else form.block_size,
        "dynamic": False,
        "actorder": "group" if form.has_order else None,
    } | ({"scale_dtype": f"torch.{form.scale_dtype}"} if form.code in FP4_GROUPS else {})


def _targets(groups: dict[Any, list[str]]) -> list[tuple[Any, list[str]]]:
    """The arguments of each group, with short targets for its modules.

    transformers gives all experts the arguments of the group that has a pattern for them.
    """
    experts = [each for each, names in groups.items() if any(map(_EXPERT.match, names))]
    patterns = []
    if len(groups) > 1 == len(experts):
        patterns = [(experts[0], [f"re:{_EXPERT.pattern}"])]
        groups = {
            each: [x for x in names if not _EXPERT.match(x)] for each, names in groups.items()
        }
    commonest, *others = sorted(groups, key=lambda each: -len(groups[each]))
    return [(commonest, ["Linear"]), *((x, groups[x]) for x in others if groups[x]), *patterns]


def _group(weights: dict[str, Any], targets: list[str]) -> dict[str, Any]:
    fp4 = {FP4_GROUPS[code]: kind for kind, code in _FP4.items()}
    kind = fp4[weights["group_size"]] if weights["type"] == "float" else _PACKED
    return {"targets": targets, "format": kind, "weights": weights, "input_activations": None}
