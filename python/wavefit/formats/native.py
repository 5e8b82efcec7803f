"""wavefit's own format. It holds any model, with the entries of the layers' state dicts."""

from typing import Any, Self

from wavefit.formats.base import COMPUTE_DTYPES, Format, Model

METHOD = "wavefit"
VERSION = 1

# transformers passes over a method that it does not know, and would take codes for weights. It
# does stop at this name for the file of weights, and shows it.
NOTICE = {"transformers_weights": "none; open this model with wavefit.torch.from_pretrained"}


class Native(Format):
    @classmethod
    def read_config(cls, fields: dict[str, Any], config: dict[str, Any], name: str) -> Self | None:
        if fields.get("quant_method") != METHOD:
            return None
        version = fields.get("format_version")
        if type(version) is not int or version != VERSION:
            advice = ": upgrade wavefit" if type(version) is int and version > VERSION else ""
            raise ValueError(
                f"{name} has format_version {version!r}, but this wavefit reads {VERSION}{advice}"
            )
        compute_dtype = COMPUTE_DTYPES.get(str(fields.get("compute_dtype")))
        return cls(fields.get("scheme"), compute_dtype, fields.get("round_inputs") is not False)

    @classmethod
    def write_config(cls, model: Model) -> dict[str, Any]:
        return {
            "quant_method": METHOD,
            "format_version": VERSION,
            "scheme": model.scheme,
            "compute_dtype": model.compute_dtype,
        } | ({} if model.rounds_inputs else {"round_inputs": False})
