"""Keeps PEFT from losing an adapter to a quantised layer.

A merge adds to the base weight, and quantising the sum would round most of the adapter away. So a
layer is dense for as long as anything is merged into it.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import wrapt
from torch import nn

from wavefit.integrations.peft import experts
from wavefit.integrations.transformers.offload import refuse_offloaded
from wavefit.integrations.transformers.pretrained import announce
from wavefit.torch.nn.experts import quantized_experts, share_configs
from wavefit.torch.nn.quantized_linear import QuantizedLinear
from wavefit.torch.nn.replace import dense_layer, inherit, moved_like
from wavefit.torch.nn.stacked import unfuse_dense
from wavefit.torch.nn.weight import FrozenWeightError
from wavefit.torch.nn.weight_module import has_quantized_layers

Method = Callable[..., Any]

# On a dense layer that stands in for a quantised one: that one, and the adapters that merged.
_UNMERGED = "_wavefit_unmerged"
_WORKING_COPIES = 3  # in fp32, that PEFT makes of a weight while it merges
_WRITING = ("PACA", "SHIRA")
_NO_ADAPTER = (
    "an adapter cannot be added",
    "Add it to the model on the CPU, and then call accelerate.dispatch_model.",
)
# During a load: whether quantised experts get a place for the adapter's weights.
_loads_experts: ContextVar[bool | None] = ContextVar("loads_experts", default=None)


@contextlib.contextmanager
def _all_or_nothing(model: nn.Module) -> Iterator[None]:
    """On an error, every module gets back its attributes, children and trainable parameters."""
    mutable = (dict, list, set)
    modules = [
        (
            module,
            dict(vars(module)),
            [(x, x.copy()) for x in vars(module).values() if isinstance(x, mutable)],
        )
        for module in model.modules()
    ]
    parameters = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    except BaseException:
        for module, attributes, containers in modules:
            vars(module).clear()
            vars(module).update(attributes)
            for container, content in containers:
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(content)
        for parameter, requires_grad in parameters:
            parameter.requires_grad_(requires_grad)
        raise


def _holder_of_base(layer: Any) -> Any:
    while hasattr(layer.base_layer, "base_layer"):
        layer = layer.base_layer
    return layer


def _require_room(layer: Any) -> None:
    """Linux would not refuse the memory, but kill the process once that is written."""
    import psutil  # which comes with PEFT

    weight = layer.weight
    needed = weight.numel() * (weight.itemsize + 4 * _WORKING_COPIES)
    if weight.is_cpu and needed > psutil.virtual_memory().available:
        raise MemoryError("merging makes the adapted layers dense, and they do not fit in memory")


def _merge_layer(merge: Method, layer: Any, args: Any, kwargs: Any) -> Any:
    if not hasattr(layer, "base_layer"):
        return merge(*args, **kwargs)
    holder = _holder_of_base(layer)
    base = holder.base_layer
    if isinstance(base, QuantizedLinear) and not base.trainable:
        base.quantize()
        _require_room(base)
        dense = dense_layer(base, base.weight.dtype, requires_grad=False)
        if base.bias is not None:
            dense.bias = nn.Parameter(base.bias.detach().clone(), base.bias.requires_grad)
        holder.base_layer = inherit(dense, base)
        vars(dense)[_UNMERGED] = base, []
    if experts.is_on_quantized_experts(layer):
        _require_room(base.packed_up)
        vars(base)[_UNMERGED] = experts.Unmerged(base), []
    if _UNMERGED in vars(holder.base_layer):
        vars(holder.base_layer)[_UNMERGED][1].append(layer)
    try:
        return merge(*args, **kwargs)
    finally:
        _restore_if_unmerged(holder)


def _unmerge_layer(unmerge: Method, layer: Any, args: Any, kwargs: Any) -> Any:
    result = unmerge(*args, **kwargs)
    if hasattr(layer, "base_layer"):
        _restore_if_unmerged(_holder_of_base(layer))
    return result


def _restore_if_unmerged(holder: Any) -> None:
    dense = holder.base_layer
    quantized, adapters = vars(dense).get(_UNMERGED, (None, ()))
    if quantized is None or any(adapter.merged for adapter in adapters):
        return
    if isinstance(quantized, experts.Unmerged):
        quantized.restore(dense)
        del vars(dense)[_UNMERGED]
    else:
        holder.base_layer = moved_like(quantized, dense.weight, dense.training)


def _merge_model(merge: Method, tuner: Any, args: Any, kwargs: Any) -> Any:
    """Also for unloading, after which the dense layers are there to stay."""
    model = tuner.model
    if not (has_quantized_layers(model) or any(_UNMERGED in vars(m) for m in model.modules())):
        return merge(*args, **kwargs)
    # These are merged into in place, which only they can undo.
    on_dense = [
        layer
        for layer in model.modules()
        if getattr(layer, "merged", None) is False
        and not isinstance(getattr(layer, "base_layer", None), QuantizedLinear)
        and not experts.is_on_quantized_experts(layer)
    ]
    has_4_bits = getattr(model, "is_loaded_in_4bit", False)
    refuse_offloaded(model, "an adapter cannot be merged or unloaded", "Do that first.")
    with _all_or_nothing(model):
        try:
            model.is_loaded_in_4bit = False  # or IA3 refuses, for fear of the rounding
            result = merge(*args, **kwargs)
            model.is_loaded_in_4bit = has_4_bits
        except BaseException as error:
            for layer in filter(lambda layer: layer.merged, on_dense):
                layer.unmerge()
            if isinstance(error, MemoryError | torch.OutOfMemoryError):
                error.add_note("The model is as it was. Save the adapter, and merge it elsewhere.")
            raise
    if result is not None:
        merged = {m: vars(m).pop(_UNMERGED, [None])[0] for m in model.modules()}
        share_configs(
            model, [m for m, kept in merged.items() if isinstance(kept, experts.Unmerged)]
        )
        unfuse_dense(model)
        announce(model, has_new_dense_layers=True)
    return result


def _refuse_writing_methods(model: nn.Module, tuner: Any, method: str) -> None:
    layers = [
        m for m in model.modules() if method in _WRITING and isinstance(m, tuner.tuner_layer_cls)
    ]
    if any(isinstance(layer.base_layer, QuantizedLinear) for layer in layers):
        raise ValueError(f"{method} rewrites the base weight in each call, but that is quantised")


def _inject(inject: Method, tuner: Any, args: Any, kwargs: Any) -> Any:
    def arguments(model: nn.Module, adapter_name: str, *_: Any, **__: Any) -> Any:
        return model, tuner.peft_config[adapter_name]

    model, config = arguments(*args, **kwargs)
    if not has_quantized_layers(model):
        return inject(*args, **kwargs)
    refuse_offloaded(model, *_NO_ADAPTER)
    is_loading = _loads_experts.get() is not None
    adapts_experts = _loads_experts.get() if is_loading else experts.named_by(config, model)
    experts_shown = experts.looking_dense(model) if adapts_experts else contextlib.nullcontext()
    try:
        with _all_or_nothing(model), experts_shown:
            result = inject(*args, **kwargs)
            _refuse_writing_methods(model, tuner, config.peft_type.value)
    except FrozenWeightError:
        start = getattr(config, "init_lora_weights", getattr(config, "init_weights", None))
        name = "init_lora_weights" if hasattr(config, "init_lora_weights") else "init_weights"
        raise ValueError(
            f"{name} is {start!r}, with which {config.peft_type.value} rewrites the base weight, "
            "but that is quantised"
        ) from None
    # PEFT turns "all-linear", and names such as "down_proj", into target_parameters.
    if not (adapts_experts or is_loading) and (implied := experts.named_by(config, model)):
        warnings.warn(
            "The experts are quantised, so they get an adapter only if target_parameters names "
            "their weights.",
            stacklevel=2,
        )
        parameters = [f".{name}" for name, _ in model.named_parameters()]
        unused = {each for each in implied if not any(p.endswith(f".{each}") for p in parameters)}
        config.target_parameters = set(config.target_parameters) - unused
    return result


def _load(load: Method, owner: Any, args: Any, kwargs: Any) -> Any:
    """`owner` is a model, or the class whose first argument is one."""
    model = kwargs.get("model", args[0] if args else None) if isinstance(owner, type) else owner
    if not isinstance(model, nn.Module) or not has_quantized_layers(model):
        return load(*args, **kwargs)
    refuse_offloaded(model, *_NO_ADAPTER)
    attempt = partial(_load_whole, partial(load, *args, **kwargs), model)
    if _loads_experts.get() is not None or not quantized_experts(model):
        return attempt(bool(_loads_experts.get()))
    # A saved config may list the experts and have no weights for them, so the weights decide.
    with contextlib.suppress(ValueError):
        with warnings.catch_warnings(record=True) as held:  # which are untrue if this one fails
            result = attempt(False)
        for each in held:
            warnings.showwarning(each.message, each.category, each.filename, each.lineno)
        return result
    return attempt(True)


def _load_whole(load: Callable[[], Any], model: nn.Module, with_experts: bool) -> Any:
    token = _loads_experts.set(with_experts)
    try:
        with _all_or_nothing(model):
            result = load()
            paths = [f".{path.replace('.base_layer', '')}." for path in quantized_experts(model)]
            for key in getattr(result, "unexpected_keys", None) or ():
                if any(path in f".{key}" for path in paths):
                    raise ValueError(f"the adapter has {key!r}, for which experts have no place")
    finally:
        _loads_experts.reset(token)
    return result


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, kind.__subclasses__()))


def _patch(peft: Any) -> None:
    """Each wrapper passes a model with no quantised layer straight on."""
    from transformers.integrations.peft import PeftAdapterMixin

    tuners = peft.tuners.tuners_utils
    wrappers: dict[type, dict[str, Method]] = {
        tuners.BaseTunerLayer: {"merge": _merge_layer, "unmerge": _unmerge_layer},
        tuners.BaseTuner: {
            "merge_adapter": _merge_model,
            "_unload_and_optionally_merge": _merge_model,
        },
        peft.tuners.lora.ParamWrapper: {
            "get_param": experts.get_param,
            "_activate_lora": experts.activate,
        },
        peft.PeftModel: {"from_pretrained": _load, "load_adapter": _load},
    }
    for base, methods in wrappers.items():
        for kind in _subclasses(base):
            for name in methods.keys() & vars(kind).keys():
                wrapt.wrap_function_wrapper(kind, name, methods[name])
    wrapt.wrap_function_wrapper(tuners.BaseTuner, "inject_adapter", _inject)
    wrapt.wrap_function_wrapper(PeftAdapterMixin, "load_adapter", _load)


def install() -> None:
    wrapt.register_post_import_hook(_patch, "peft")
