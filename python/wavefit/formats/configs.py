"""The `quantization_config` of a checkpoint: the formats that we read and write, and the rest."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from wavefit._format4bit import check_code

OWN_METHOD = "wavefit"
OWN_VERSION = 1
BLOCK = 128

# transformers passes over a method that it does not know, and would take codes for weights. It
# does stop at this name for the file of weights, and shows it.
OWN_NOTICE = {"transformers_weights": "none; open this model with wavefit.torch.from_pretrained"}

_READABLE = "wavefit reads plain weights, bitsandbytes 4-bit, and FP8 in blocks of 128 x 128"
_COMPUTE_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_SPELLINGS = {"gptq": "GPTQ", "awq": "AWQ", "gguf": "GGUF", "hqq": "HQQ", "aqlm": "AQLM"}
# Endings of keys that give away a format which config.json does not declare.
_TELLTALES = {
    ".g_idx": "GPTQ",
    ".qweight": "GPTQ or AWQ",
    ".SCB": "bitsandbytes 8-bit",
    ".weight_packed": "compressed-tensors",
    ".weight_scale_2": "NVFP4",
    "_proj_blocks": "mxfp4",
    ".W_q": "HQQ",
    ".biases": "MLX",
}


@dataclass(frozen=True)
class Declared:
    """What config.json says. The tensors decide which layers are quantised, and how."""

    scheme: str | None = None
    compute_dtype: torch.dtype | None = None
    has_blocks: bool = False
    """Whether all 8-bit weights are scaled by blocks."""


def read_config(config: dict[str, Any], name: str) -> Declared:
    """`config` is the whole of config.json."""
    text_config = config.get("text_config")
    fields = config.get("quantization_config", config.get("compression_config"))
    if fields is None and isinstance(text_config, dict):
        fields = text_config.get("quantization_config")
    if fields is None:
        return Declared()
    if not isinstance(fields, dict):
        raise ValueError(f"quantization_config of {name} is {fields!r}, but must be an object")

    method = fields.get("quant_method")
    if fields.get("load_in_8bit"):
        raise _refusal(name, "bitsandbytes 8-bit")
    if fields.get("load_in_4bit") or fields.get("_load_in_4bit"):
        code = check_code(fields.get("bnb_4bit_quant_type", "fp4"), "bnb_4bit_quant_type")
        return Declared(code, _COMPUTE_DTYPES.get(str(fields.get("bnb_4bit_compute_dtype"))))
    if method == "fp8":
        blocks = fields.get("weight_block_size")
        if blocks != [BLOCK, BLOCK]:
            raise _refusal(name, f"FP8 {blocks} block" if blocks else "per-tensor FP8")
        if fields.get("expert_dtype", config.get("expert_dtype", "fp8")) != "fp8":
            raise _refusal(name, "FP8 with FP4 experts")
        return Declared("fp8", has_blocks=True)
    if method == OWN_METHOD:
        version = fields.get("format_version")
        if type(version) is not int or version != OWN_VERSION:
            advice = ": upgrade wavefit" if type(version) is int and version > OWN_VERSION else ""
            raise ValueError(
                f"{name} has format_version {version!r}, but this wavefit reads "
                f"{OWN_VERSION}{advice}"
            )
        return Declared(fields.get("scheme"), _COMPUTE_DTYPES.get(str(fields.get("compute_dtype"))))
    if method is None and {"bits", "group_size"} <= fields.keys():
        raise _refusal(name, "GPTQ" if "desc_act" in fields else "MLX")
    if method is None and "quant_algo" in fields:
        raise _refusal(name, f"ModelOpt {fields['quant_algo']}")
    if not isinstance(method, str):
        raise ValueError(f"quantization_config of {name} has no quant_method; {_READABLE}")
    raise _refusal(name, _SPELLINGS.get(method.lower(), method))


def check_keys(keys: Iterable[str], name: str) -> None:
    foreign = [key for key in keys if key.endswith(tuple(_TELLTALES))]
    for ending, form in _TELLTALES.items():
        if any(key.endswith(ending) for key in foreign):
            raise _refusal(name, form)


def _refusal(name: str, form: str) -> ValueError:
    return ValueError(f"{name} is in the {form} format; {_READABLE}")


def bitsandbytes_config(
    code: str, nested: bool, compute_dtype: str, storage: str, dense: list[str]
) -> dict[str, Any]:
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": code,
        "bnb_4bit_use_double_quant": nested,
        "bnb_4bit_compute_dtype": compute_dtype,
        "bnb_4bit_quant_storage": storage,
        "llm_int8_skip_modules": dense,
    }


def fp8_config(dense: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": dense,
    }


def own_config(scheme: str, compute_dtype: str) -> dict[str, Any]:
    return {
        "quant_method": OWN_METHOD,
        "format_version": OWN_VERSION,
        "scheme": scheme,
        "compute_dtype": compute_dtype,
    }
