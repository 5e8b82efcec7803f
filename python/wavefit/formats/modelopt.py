"""NVIDIA ModelOpt's NVFP4 and FP8."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from torch import Tensor

from wavefit._packed_format import FP4_GROUPS
from wavefit._plain_weight import PlainWeight
from wavefit.formats.base import Notes, UnsupportedFormatError, Weight
from wavefit.formats.foreign import (
    Entries,
    Foreign,
    eight_bit_entries,
    one_global_scale,
    one_scheme,
    section,
)

_SCHEMES = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), "nvfp4"),
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"), "fp8"),
}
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
        return cls(
            one_scheme(list(map(_scheme, settings))), fields={"quant_method": method} | fields
        )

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
            return entries.eight_bit()
        return entries.fp4("weight", "nvfp4", entries.scalar("weight_scale_2"))

    def encode(self, weight: Weight, notes: Notes) -> dict[str, Tensor]:
        plain = weight.quantized
        if not isinstance(plain, PlainWeight):
            return eight_bit_entries(weight, notes)
        return {
            "weight": plain.parts.codes,
            "weight_scale": plain.parts.scales,
            "weight_scale_2": one_global_scale(plain),
        }


def _scheme(settings: dict[str, Any]) -> str:
    algorithm, size = str(settings.get("quant_algo")), settings.get("group_size")
    if algorithm not in _SCHEMES:
        raise UnsupportedFormatError(f"ModelOpt {algorithm}")
    if _SCHEMES[algorithm] == "nvfp4" and size not in (None, FP4_GROUPS["nvfp4"]):
        raise UnsupportedFormatError(f"ModelOpt {algorithm} group_size={size!r}")
    return _SCHEMES[algorithm]
