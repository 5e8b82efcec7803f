"""AutoRound's config. Its tensors are those of GPTQ or AWQ."""

from collections.abc import Sequence
from typing import Any

from wavefit.formats.base import UnsupportedFormatError
from wavefit.formats.foreign import section

_METHODS = ("auto-round", "intel/auto-round")
_PACKINGS = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}
_DENSE_BITS = 16


def packing(fields: dict[str, Any]) -> str | None:
    """Whose tensors it has, or None if the config is not AutoRound's."""
    if fields.get("quant_method") not in _METHODS:
        return None
    name = str(fields.get("packing_format") or _packing_of_backend(str(fields.get("backend"))))
    if name not in _PACKINGS:
        raise UnsupportedFormatError(f"AutoRound {name}")
    for each in settings(fields):
        if (kind := each.get("data_type", "int")) not in ("int", "int_sym", "int_asym"):
            raise UnsupportedFormatError(f"AutoRound {kind}")
    return _PACKINGS[name]


def settings(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """`fields`, and those of each quantised layer that overrides some."""
    extra = section(fields, "extra_config")
    layers = [fields | section(extra, name) for name in extra]
    return [fields, *(each for each in layers if each.get("bits") not in (_DENSE_BITS, 32))]


def config_without(fields: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    dense = {name: {"bits": _DENSE_BITS} for name in names}
    return fields | {"extra_config": section(fields, "extra_config") | dense}


def _packing_of_backend(backend: str) -> str:
    """Older configs name only a kernel, such as "auto_round:exllamav2", which implies a packing."""
    if "awq" in backend:
        return "auto_round:auto_awq"
    has_true_zeros = "gptqmodel" in backend or ("auto_round" in backend and "gptq" not in backend)
    return "auto_round" if has_true_zeros else "auto"
