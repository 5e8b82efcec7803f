"""Recognises the activations of transformers' expert layers that `moe` has."""

from typing import Any

from torch import nn

_GATED = {
    "SiLU": "swiglu",
    "SiLUActivation": "swiglu",
    "GELUActivation": "geglu",
    "GELUTanh": "geglu_tanh",
    "PytorchGELUTanh": "geglu_tanh",
    "NewGELUActivation": "geglu_tanh",
}
# The attributes that hold alpha and the limit, and whether gate and up alternate.
_CLAMPED = {
    "GptOssExperts._apply_gate": ("alpha", "limit", True),
    "OpenAIPrivacyFilterExperts._apply_gate": ("alpha", "limit", False),
}


def gated_activation(function: Any) -> str | None:
    """The name for `function(gate) * up`."""
    if type(function) is nn.GELU:
        return "geglu" if function.approximate == "none" else "geglu_tanh"
    return _GATED.get(type(function).__name__) if _is_stock(type(function)) else None


def activation_options(module: Any) -> dict[str, Any] | None:
    """The keywords that make `moe` compute what `module` does, if any do."""
    if "_apply_gate" in vars(module) or getattr(module, "has_post_expert_norm", False):
        return None
    if not module.has_gate:
        kind = type(module.act_fn)
        is_relu2 = kind.__name__ == "ReLUSquaredActivation" and _is_stock(kind)
        return {"activation": "relu2"} if is_relu2 else None
    gate = type(module)._apply_gate
    if not _is_stock(gate):
        return None
    if gate.__qualname__ in _CLAMPED:
        alpha, limit, interleaved = _CLAMPED[gate.__qualname__]
        numbers = {"alpha": getattr(module, alpha), "limit": getattr(module, limit)}
        return {"activation": "clamped_swiglu", "interleaved": interleaved, **numbers}
    name = gated_activation(module.act_fn) if gate.__name__ == "_default_apply_gate" else None
    return None if name is None else {"activation": name}


def _is_stock(definition: Any) -> bool:
    """A model's own code may give one of these names another meaning."""
    return bool(definition.__module__.startswith(("transformers.", "torch.", "wavefit.")))
