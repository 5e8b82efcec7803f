"""NVIDIA ModelOpt's NVFP4, FP8 and int8."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from torch import Tensor

from wavefit._eight_bit import BLOCK
from wavefit._packed_format import FP4_GROUPS
from wavefit.formats import byte_weights
from wavefit.formats.base import Notes, UnsupportedFormatError, Weight
from wavefit.formats.entries import Entries
from wavefit.formats.foreign import (
    WEIGHT_ONLY,
    Foreign,
    one_global_scale,
    section,
)

_SCHEMES = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), "nvfp4"),
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), "fp8"),
    "FP8_PB_WO": WEIGHT_ONLY["fp8"],
    "W8A16": WEIGHT_ONLY["int8"],
}
_GROUPS = dict.fromkeys(("NVFP4", "W4A16_NVFP4"), FP4_GROUPS["nvfp4"]) | {"FP8_PB_WO": BLOCK}
_LAYERS = "quantized_layers"


class ModelOpt(Foreign):
    description = "ModelOpt"
    side_file = "hf_quant_config.json"
    MARKS = ("weight_scale", "weight_scale_2")
    OTHERS = ("weight", "input_scale")
    EXCLUSIONS = "ignore"
    REFUSED: ClassVar[Mapping[str, str]] = {
        ".pre_quant_scale": "ModelOpt with pre_quant_scale",
        "_proj_weight_scale": "ModelOpt with stacked experts",
    }

    @classmethod
    def read_config(cls, fields: dict[str, Any], config: dict[str, Any], name: str) -> Self | None:
        method = str(fields.get("quant_method", "modelopt" if "quant_algo" in fields else None))
        if not method.startswith("modelopt"):
            return None
        if "quantization" in fields:
            fields = cls.read_side_file(fields)
        layers = section(fields, _LAYERS)
        is_mixed = fields.get("quant_algo") == "MIXED_PRECISION" and layers
        settings = [section(layers, layer) for layer in layers] if is_mixed else [fields]
        declared = cls.of(list(map(_scheme, settings)), {"quant_method": method} | fields)
        # "FP8" also names weights that were quantised alone, which have no input_scale.
        may_be_alone = any(each["quant_algo"] == "FP8" for each in settings)
        return replace(declared, dynamic_inputs=False) if may_be_alone else declared

    @classmethod
    def read_side_file(cls, contents: dict[str, Any]) -> dict[str, Any]:
        fields = dict(section(contents, "quantization"))
        fields["ignore"] = fields.pop("exclude_modules", None) or []
        return {"quant_method": "modelopt", "producer": contents.get("producer")} | fields

    def write_side_file(self) -> dict[str, Any]:
        fields = self.fields
        cache = "FP8" if fields.get("kv_cache_scheme") else None
        quantization = {
            "kv_cache_quant_algo": fields.get("kv_cache_quant_algo", cache),
            "exclude_modules": fields.get("ignore") or [],
        }
        quantization |= {x: fields[x] for x in ("quant_algo", "group_size", _LAYERS) if x in fields}
        return {"producer": fields.get("producer"), "quantization": quantization}

    def config_without(self, names: Sequence[str]) -> dict[str, Any]:
        fields = super().config_without(names)
        if layers := section(fields, _LAYERS):
            fields[_LAYERS] = {name: each for name, each in layers.items() if name not in names}
        return fields

    def decode(self, entries: Entries) -> Weight:
        if entries.type_name("weight") != "U8":
            return self.decode_bytes(entries)
        return entries.fp4("weight", "nvfp4", entries.scalar("weight_scale_2"))

    def encode(self, weight: Weight, notes: Notes) -> dict[str, Tensor]:
        if not byte_weights.is_fp4(weight):
            return byte_weights.encode(weight, notes)
        plain = weight.quantized
        return {
            "weight": plain.parts.codes,
            "weight_scale": plain.parts.scales,
            "weight_scale_2": one_global_scale(plain),
        }


def _scheme(settings: dict[str, Any]) -> str:
    algorithm, size = str(settings.get("quant_algo")), settings.get("group_size")
    if algorithm not in _SCHEMES:
        raise UnsupportedFormatError(f"ModelOpt {algorithm}")
    if algorithm in _GROUPS and size not in (None, _GROUPS[algorithm]):
        raise UnsupportedFormatError(f"ModelOpt {algorithm} group_size={size!r}")
    return _SCHEMES[algorithm]
