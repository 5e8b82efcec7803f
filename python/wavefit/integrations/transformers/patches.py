"""What wavefit adds to transformers and accelerate, once they are imported."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import wrapt
from torch import nn

from wavefit.torch.nn.experts import IMPLEMENTATION, experts_forward
from wavefit.torch.nn.stacked import LAYOUTS, dense_forward, layout_of
from wavefit.torch.nn.weight_module import WeightModule, has_quantized_layers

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
    layers = [m for m in model.modules() if isinstance(m, WeightModule) and m.stored is not None]
    return count(*args, **kwargs) + sum(
        sum(x.nbytes for x in layer.stored.tensors.values()) - weight.numel() * weight.itemsize
        for weight, layer in {layer.weight: layer for layer in layers}.items()
    )


def _extend_models(modeling: ModuleType) -> None:
    """Each wrapper leaves a model that is not wavefit's as it was."""
    wrappers = {
        "save_pretrained": _save,
        "num_parameters": _count_parameters,
        "get_memory_footprint": _count_bytes,
    }
    for name, wrapper in wrappers.items():
        wrapt.wrap_function_wrapper(modeling.PreTrainedModel, name, wrapper)


def _prepare(prepare: Method, accelerator: Any, args: Any, kwargs: Any) -> Any:
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    models = [each for each in args if isinstance(each, nn.Module)]
    if plugin is not None and any(map(has_quantized_layers, models)):
        if plugin.fsdp_version != 2:
            raise ValueError("fsdp_version is 1, but must be 2 for wavefit's quantised layers")
        if plugin.cpu_ram_efficient_loading:
            raise ValueError(
                "cpu_ram_efficient_loading is set, but every process must load wavefit's quantised "
                "layers itself"
            )
    return prepare(*args, **kwargs)


def _extend_accelerator(accelerator: ModuleType) -> None:
    wrapt.wrap_function_wrapper(accelerator.Accelerator, "prepare", _prepare)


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
    wrapt.register_post_import_hook(_extend_accelerator, "accelerate.accelerator")
    wrapt.register_post_import_hook(_register_experts, "transformers.integrations.moe")
    for name, layout in LAYOUTS.items():
        modeling = f"transformers.models.{layout.model_type}.modeling_{layout.model_type}"
        wrapt.register_post_import_hook(partial(_extend_block, name), modeling)
