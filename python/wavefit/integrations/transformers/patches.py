"""What wavefit adds to transformers, once that is imported."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import wrapt
from torch import nn

from wavefit.torch.nn.experts import IMPLEMENTATION, experts_forward
from wavefit.torch.nn.stacked import LAYOUTS, dense_forward, layout_of
from wavefit.torch.nn.weight import QuantizedWeight
from wavefit.torch.nn.weight_module import has_quantized_layers

Method = Callable[..., Any]


def _save(save: Method, model: Any, args: Any, kwargs: Any) -> Any:
    if not (hasattr(model, "_from_wavefit") or has_quantized_layers(model)):
        return save(*args, **kwargs)
    from wavefit.integrations.transformers.quantizer import save_whole

    return save_whole(save, model, *args, **kwargs)


def _count_parameters(count: Method, model: Any, args: Any, kwargs: Any) -> Any:
    """transformers' own count imports bitsandbytes for any model in 4 bits."""
    if not (getattr(model, "is_loaded_in_4bit", False) and has_quantized_layers(model)):
        return count(*args, **kwargs)
    return count.__func__(nn.ModuleList([model]), *args, **kwargs)  # type: ignore[attr-defined]


def _count_bytes(count: Method, model: Any, args: Any, kwargs: Any) -> Any:
    weights = [weight for weight in model.parameters() if isinstance(weight, QuantizedWeight)]
    return count(*args, **kwargs) + sum(w.nbytes - w.numel() * w.element_size() for w in weights)


def _extend_models(modeling: ModuleType) -> None:
    """Each wrapper leaves a model that is not wavefit's as it was."""
    wrappers = {
        "save_pretrained": _save,
        "num_parameters": _count_parameters,
        "get_memory_footprint": _count_bytes,
    }
    for name, wrapper in wrappers.items():
        wrapt.wrap_function_wrapper(modeling.PreTrainedModel, name, wrapper)


def _register_experts(moe: ModuleType) -> None:
    if hasattr(moe, "ALL_EXPERTS_FUNCTIONS"):
        moe.ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, experts_forward)


def _keep_config(init: Method, block: Any, args: Any, kwargs: Any) -> None:
    init(*args, **kwargs)
    block._wavefit_config = args[0] if args else kwargs["config"]


def _run_stacked(forward: Method, block: Any, args: Any, kwargs: Any) -> Any:
    config = getattr(block, "_wavefit_config", None)
    is_chosen = getattr(config, "_experts_implementation", None) == IMPLEMENTATION
    if is_chosen and (layout := layout_of(block)):
        return dense_forward(block, layout, *args, *kwargs.values())
    return forward(*args, **kwargs)


def _extend_block(name: str, modeling: ModuleType) -> None:
    """Makes it follow `experts_implementation`."""
    if hasattr(modeling, name):
        wrapt.wrap_function_wrapper(getattr(modeling, name), "__init__", _keep_config)
        wrapt.wrap_function_wrapper(getattr(modeling, name), "forward", _run_stacked)


def install() -> None:
    wrapt.register_post_import_hook(_extend_models, "transformers.modeling_utils")
    wrapt.register_post_import_hook(_register_experts, "transformers.integrations.moe")
    for name, layout in LAYOUTS.items():
        modeling = f"transformers.models.{layout.model_type}.modeling_{layout.model_type}"
        wrapt.register_post_import_hook(partial(_extend_block, name), modeling)
