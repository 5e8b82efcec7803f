"""AMD Quark's MXFP4, FP8 and int8."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from torch import Tensor

from wavefit._packed_format import FP4_GROUPS
from wavefit.formats import byte_weights
from wavefit.formats.base import Notes, UnsupportedFormatError, Weight
from wavefit.formats.entries import Entries
from wavefit.formats.foreign import WEIGHT_ONLY, Foreign, section

_EIGHT_BIT = {"fp8_e4m3": "fp8", "fp8_e5m2": "fp8", "int8": "int8"}
_INPUTS = (*_EIGHT_BIT, "uint8")


class Quark(Foreign):
    description = "Quark"
    MARKS = ("weight_scale",)
    OTHERS = ("weight", "weight_zero_point", "input_scale", "input_zero_point")
    EXCLUSIONS = "exclude"
    REFUSED: ClassVar[Mapping[str, str]] = {".input_rotation": "Quark with rotations"}

    @classmethod
    def read_config(cls, fields: dict[str, Any], config: dict[str, Any], name: str) -> Self | None:
        if fields.get("quant_method") != "quark":
            return None
        if (kind := section(fields, "export").get("weight_format")) != "real_quantized":
            raise UnsupportedFormatError(f"Quark weight_format={kind}")
        settings = [section(fields, "global_quant_config")]
        for overrides in ("layer_quant_config", "layer_type_quant_config"):
            layers = section(fields, overrides)
            settings += [section(layers, pattern) for pattern in layers]
        schemes = [_scheme(each) for each in settings if each.get("weight")]
        return cls.of(schemes, fields)

    def decode(self, entries: Entries) -> Weight:
        is_fp4 = entries.type_name("weight") == "U8"
        return entries.fp4("weight", "mxfp4") if is_fp4 else self.decode_bytes(entries)

    def encode(self, weight: Weight, notes: Notes) -> dict[str, Tensor]:
        if not byte_weights.is_fp4(weight):
            return byte_weights.encode(weight, notes)
        plain = weight.quantized
        return {"weight": plain.parts.codes, "weight_scale": plain.parts.scales}


def _scheme(settings: dict[str, Any]) -> str:
    weight, inputs = settings["weight"], settings.get("input_tensors")
    if not isinstance(weight, dict):
        raise UnsupportedFormatError("Quark with two-stage scales")
    dtype, grain = str(weight.get("dtype")), weight.get("qscheme")
    scales = grain, weight.get("group_size"), weight.get("scale_format")
    if dtype == "fp4" and scales == ("per_group", FP4_GROUPS["mxfp4"], "e8m0"):
        return "mxfp4"
    by_rows = grain == "per_channel" and weight.get("ch_axis") in (0, None)
    is_symmetric = weight.get("symmetric") is not False
    if dtype in _EIGHT_BIT and (grain == "per_tensor" or by_rows) and is_symmetric:
        rounds_inputs = isinstance(inputs, dict) and inputs.get("dtype") in _INPUTS
        return _EIGHT_BIT[dtype] if rounds_inputs else WEIGHT_ONLY[_EIGHT_BIT[dtype]]
    raise UnsupportedFormatError(f"Quark {'' if is_symmetric else 'asymmetric '}{dtype} {grain}")
