"""What `wavefit generate` needs of transformers."""

from typing import Any

import transformers

from wavefit.formats.registry import FORMATS
from wavefit.integrations.transformers.files import Source
from wavefit.integrations.transformers.pretrained import from_pretrained


def load_with_tokenizer(name: str, scheme: str | None, device: Any) -> tuple[Any, Any]:
    """A plain checkpoint becomes NF4, unless `scheme` is another or "none"."""
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except Exception as error:  # the hub's client, and each file format, raise their own
        reason = str(error).strip().partition("\n")[0]
        raise OSError(f"{name} could not be loaded: {reason}") from None
    if scheme is None and not _is_quantized(name, config):
        scheme = "nf4"
    model = from_pretrained(
        name,
        None if scheme == "none" else scheme,
        model_class=transformers.AutoModelForCausalLM,
        device_map=device,
    )
    return model, tokenizer


def _is_quantized(name: str, config: Any) -> bool:
    if getattr(config, "quantization_config", None):
        return True
    return any(Source(name, {}).find(kind.side_file) for kind in FORMATS if kind.side_file)


def printer(tokenizer: Any) -> Any:
    """A streamer that prints the answer without its prompt."""
    return transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
