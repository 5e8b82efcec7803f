"""Finds the format of a config, of a weight, and of a model that is to be saved."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from wavefit.formats.awq import AWQ
from wavefit.formats.base import Format, Model, Tensors, UnsupportedFormatError
from wavefit.formats.bitsandbytes import Bitsandbytes
from wavefit.formats.compressed_tensors import CompressedTensors
from wavefit.formats.fp8 import BlockFP8
from wavefit.formats.gpt_oss import GptOss
from wavefit.formats.gptq import GPTQ
from wavefit.formats.modelopt import ModelOpt
from wavefit.formats.native import Native
from wavefit.formats.packed import PackedEntries
from wavefit.formats.plain_fp8 import PlainFP8
from wavefit.formats.quark import Quark

FORMATS: list[type[Format]] = [
    *(Bitsandbytes, BlockFP8, CompressedTensors, GptOss),
    *(GPTQ, AWQ, ModelOpt, Quark, PlainFP8, Native),
]
"""A model that was not read from one of them is saved in the first that offers to hold it."""

# The layers' state dicts have these entries, which need no config.
_SELF_DESCRIBING = PackedEntries(), Bitsandbytes(), BlockFP8()
_SPELLINGS = {"gguf": "GGUF", "hqq": "HQQ", "aqlm": "AQLM"}
# Endings of keys that show a format which config.json does not declare.
_UNDECLARED_ENDINGS = {
    ".g_idx": "GPTQ",
    ".qweight": "GPTQ or AWQ",
    ".weight_packed": "compressed-tensors",
    ".weight_scale_2": "NVFP4",
    "_proj_blocks": "mxfp4",
}
_UNSUPPORTED_ENDINGS = {".SCB": "bitsandbytes 8-bit", ".W_q": "HQQ", ".biases": "MLX"}
# Only a checkpoint with one of these is worth a look for a side file, which may need the network.
_OLD_ENDINGS = (".qweight", ".weight_scale")


def read_config(config: dict[str, Any], name: str) -> Format:
    """`config` is the whole config.json of the checkpoint `name`."""
    text_config = config.get("text_config")
    fields = config.get("quantization_config", config.get("compression_config"))
    if fields is None and isinstance(text_config, dict):
        fields = text_config.get("quantization_config")
    if fields is None:
        return Format()
    if not isinstance(fields, dict):
        raise ValueError(f"quantization_config of {name} is {fields!r}, but must be an object")
    try:
        for kind in FORMATS:
            if declared := kind.read_config(fields, config, name):
                return declared
    except UnsupportedFormatError as error:
        raise _unsupported(f"{name} is in the {error} format") from None

    method = fields.get("quant_method")
    if method is None and {"bits", "group_size"} <= fields.keys():
        method = "MLX"
    if not isinstance(method, str):
        raise _unsupported(f"quantization_config of {name} has no quant_method")
    raise _unsupported(f"{name} is in the {_SPELLINGS.get(method.lower(), method)} format")


def read_side_files(
    tensors: Tensors, read: Callable[[str], dict[str, Any] | None], name: str
) -> Format:
    """For a config.json with no quantisation. `read` gives a file's object, if there is one."""
    for kind in FORMATS if any(key.endswith(_OLD_ENDINGS) for key in tensors) else ():
        if kind.side_file and (contents := read(kind.side_file)) is not None:
            return read_config({"quantization_config": kind.read_side_file(contents)}, name)
    return Format()


def write_config(model: Model) -> dict[str, Any]:
    return next(filter(None, (kind.write_config(model) for kind in FORMATS)))


def companions(declared: Format, tensors: Container[str], key: str) -> list[str]:
    """The entries of the weight `key` that have other names, such as its scales."""
    entries = (e for each in (declared, *_SELF_DESCRIBING) for e in each.entries(tensors, key))
    return [entry for entry in dict.fromkeys(entries) if entry != key]


class Checkpoint(NamedTuple):
    """Its weights, by the keys that they would have if they were dense."""

    declared: Format
    tensors: Tensors

    def keys(self) -> set[str]:
        keys = set(map(self.declared.key_of, self.tensors))
        return keys - {other for key in keys for other in self.companions(key)}

    def companions(self, key: str) -> list[str]:
        return companions(self.declared, self.tensors, key)

    def check_keys(self, name: str) -> None:
        try:
            self.declared.check_keys(self.tensors)
        except UnsupportedFormatError as error:
            raise _unsupported(f"{name} is in the {error} format") from None
        endings = _UNDECLARED_ENDINGS | _UNSUPPORTED_ENDINGS
        foreign = [key for key in self.keys() if key.endswith(tuple(endings))]
        for ending, form in endings.items():
            if any(key.endswith(ending) for key in foreign):
                problem = f"{name} is in the {form} format"
                if ending in _UNSUPPORTED_ENDINGS:
                    raise _unsupported(problem)
                raise ValueError(f"{problem}, but no quantization_config or side file says so")

    def format_of(self, key: str) -> Format | None:
        """None for a dense weight. Any entry of integers passes for a quantised one."""
        formats = (self.declared, *_SELF_DESCRIBING)
        return next((each for each in formats if each.holds(self.tensors, key)), None)

    def nbytes(self, keys: Sequence[str]) -> int:
        """Of quantised weights."""
        entries = [e for key in keys for e in (key, *self.companions(key)) if e in self.tensors]
        return sum(map(self.tensors.nbytes, entries))


def _unsupported(problem: str) -> ValueError:
    *others, last = ["plain weights", *filter(None, (kind.description for kind in FORMATS))]
    return ValueError(f"{problem}; wavefit reads {', '.join(others)}, and {last}")
