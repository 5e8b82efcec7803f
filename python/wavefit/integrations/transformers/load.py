"""Loads a checkpoint through transformers, which sees only placeholders for quantised weights."""

import contextlib
import copy
import ctypes
from collections.abc import Iterable
from typing import Any

import torch
import transformers

from wavefit._transpose import transpose
from wavefit.formats import native
from wavefit.formats.base import Format, Tensors, Weight, check_shape
from wavefit.formats.foreign import Foreign
from wavefit.formats.registry import Checkpoint, read_config, read_side_files
from wavefit.integrations.transformers.files import HUB_OPTIONS, Safetensors, Source
from wavefit.integrations.transformers.key_mapping import fuse_blocks, read_dense, read_quantized
from wavefit.integrations.transformers.load_plan import Plan, make_plan, quantized_shape
from wavefit.integrations.transformers.offload import offload_tied_weights, offloading_hook
from wavefit.integrations.transformers.provenance import Provenance, layout_of
from wavefit.integrations.transformers.quantizer import Job, WavefitConfig, attach, is_transposed
from wavefit.integrations.transformers.save import by_dense_names, quantized_layers
from wavefit.torch.nn import experts
from wavefit.torch.nn.experts import ExpertsWeight
from wavefit.torch.nn.recipe import Recipe, linear_for
from wavefit.torch.nn.replace import placeholder, replace_layer
from wavefit.torch.nn.selection import kept_wide, select, select_blocks
from wavefit.torch.nn.storage import Stored
from wavefit.torch.nn.weight import store

_UNSUPPORTED = {
    "gguf_file": "wavefit does not read the GGUF format",
    "quantization_config": 'give a scheme instead, such as "nf4"',
    "state_dict": "convert a model that is already in memory",
    "ignore_mismatched_sizes": "every shape must agree with the config",
    **dict.fromkeys(
        ("tp_plan", "tp_size", "device_mesh", "distributed_config"),
        "transformers cannot split wavefit's layers",
    ),
}
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
# Those of from_pretrained's arguments that say how to quantise.
_DEFAULTS = {
    "skip": None,
    "quantize_head": False,
    "block_size": 64,
    "nested": True,
    "scaling": None,
    "group_size": None,
}


def load(
    name: str,
    model_class: Any,
    scheme: str | None,
    choices: dict[str, Any],
    options: dict[str, Any],
) -> Any:
    for option, advice in _UNSUPPORTED.items():
        if options.pop(option, None):
            raise ValueError(f"{option} is not supported: {advice}")
    chosen = [key for key, default in _DEFAULTS.items() if choices[key] != default]
    if scheme is None and chosen:
        raise ValueError(f"{chosen[0]} is set, but there is no scheme to quantise with")
    skip, quantize_head = choices.pop("skip"), choices.pop("quantize_head")
    choices["scaling"] = choices["scaling"] or ("block" if scheme == "fp8" else "row")
    recipe = Recipe("nf4" if scheme is None else scheme, **choices)
    source = Source(name, {key: options.pop(key) for key in HUB_OPTIONS if key in options})
    declared = read_config(source.read_json("config.json"), name)
    wants_report = options.pop("output_loading_info", False)

    with contextlib.ExitStack() as stack:
        tensors = Safetensors(source, options.pop("variant", None), stack)
        if type(declared) is Format:
            declared = read_side_files(tensors, source.read_optional_json, name)
        if scheme is not None and declared.scheme not in (None, scheme):
            raise ValueError(f"scheme is {scheme!r}, but {name} is already in {declared.scheme}")
        checkpoint = Checkpoint(declared, tensors)
        checkpoint.check_keys(name)
        meta_model = _meta_model(source, tensors, model_class, options)
        blocks = [] if scheme is None else select_blocks(meta_model, skip)
        job = Job(None if scheme is None else recipe, fuse_blocks(meta_model, tensors, blocks))
        wanted = (
            None
            if scheme is None
            else select(meta_model, skip, quantize_head, kept_wide(meta_model))
        )
        plan = make_plan(meta_model, checkpoint, job, wanted, options.get("key_mapping"))
        declared.check(tensors)
        if recipe.compute_dtype is not None and not job.element_sizes:
            raise ValueError(f"compute_dtype is set, but no layer of {name} would be quantised")
        if wanted is not None:
            wanted.warn_of_dense_weights(stacklevel=3)
        if declared.scheme is not None and not plan.quantized:
            raise ValueError(
                f"config.json of {name} says {declared.scheme}, but no weight is quantised"
            )
        if job.element_sizes or job.blocks:
            options["quantization_config"] = WavefitConfig()
            options["quantization_config"].job = job
            job.offload_folder = options.get("offload_folder")
        model, report = type(meta_model).from_pretrained(
            None,
            config=meta_model.config,
            state_dict=plan.state,
            output_loading_info=True,
            **options,
        )
        _check_complete(model, report["missing_keys"], name, model_class is not None)
        for key, expected in meta_model.named_parameters():  # transformers 5.17 does not check
            check_shape(model.get_parameter(key).shape, expected.shape, key)
        offload_tied_weights(model)
        compute_dtype = recipe.compute_dtype or declared.compute_dtype
        # The largest first, while there is most room for their dense forms.
        for key in sorted(job.element_sizes, key=lambda key: -model.get_parameter(key).numel()):
            _install(model, key, checkpoint, plan, job, compute_dtype)
            _release_freed_memory()
        if isinstance(declared, Foreign) and plan.stored:
            model._wavefit_provenance = _provenance(model, declared, tensors, plan)

    if job.element_sizes:
        del model.hf_quantizer  # and with it the job
    attach(model)
    if chosen and plan.stored and job.element_sizes.keys() == plan.stored.keys():
        _check_agrees(model, recipe, skip, name)
    model.name_or_path = model.config.name_or_path = name
    return (model, report) if wants_report else model


def _provenance(model: Any, declared: Foreign, tensors: Tensors, plan: Plan) -> Provenance:
    layers = by_dense_names(quantized_layers(model), model)
    kept = [
        x for x, keys in plan.quantized.items() if x in layers and declared.holds(tensors, keys[0])
    ]
    return Provenance(
        declared,
        plan.spare,
        {x: [key.rpartition(".")[0] for key in keys] for x, keys in plan.quantized.items()},
        {x: [declared.notes(tensors, key) for key in plan.quantized[x]] for x in kept},
        {x: layout_of(layers[x]) for x in kept},
    )


def _check_agrees(model: Any, recipe: Recipe, skip: Any, name: str) -> None:
    """Options that had nothing to quantise must at least describe the checkpoint."""
    every, kept = (select(model, each, quantize_head=True).done for each in (None, skip))
    for path, module in every.items():
        if difference := recipe.difference_from(module) if path in kept else "quantised":
            raise ValueError(f"{path} of {name} is already {difference}, whatever the options")


def _named_class(config: Any, trust_remote_code: bool) -> Any:
    """The class that the checkpoint names. Its own code comes first, if that is trusted."""
    architecture = (config.architectures or [""])[0]
    own = getattr(config, "auto_map", None) or {} if trust_remote_code else {}
    for auto, reference in own.items():
        if str(reference).rpartition(".")[2] == architecture and hasattr(transformers, auto):
            return getattr(transformers, auto)
    named = getattr(transformers, architecture, None)
    is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    return named if is_model else transformers.AutoModelForCausalLM


def _meta_model(source: Source, tensors: Tensors, model_class: Any, options: dict[str, Any]) -> Any:
    """Leaves in `options` what transformers' loader takes."""
    chosen = {key: options.pop(key) for key in _IMPLEMENTATIONS if key in options}
    trust = {"trust_remote_code": options.pop("trust_remote_code", None)}
    dtype = options.pop("dtype", options.pop("torch_dtype", None))
    config = copy.deepcopy(options.pop("config", None))
    if config is None:
        config, rest = transformers.AutoConfig.from_pretrained(
            source.name, return_unused_kwargs=True, **trust, **source.options, **options
        )
        for key in options.keys() - rest.keys():
            del options[key]
    for each in (config, config.get_text_config(decoder=True)):
        for key in ("quantization_config", "compression_config", *native.NOTICE):
            vars(each).pop(key, None)
    if dtype in (None, "auto"):
        dtype = config.dtype or _stored_dtype(tensors)
    if "generation_config" not in options and source.find("generation_config.json"):
        fields = source.read_json("generation_config.json")
        options["generation_config"] = transformers.GenerationConfig.from_dict(fields)
    options |= chosen | {"dtype": dtype}

    model_class = model_class or _named_class(config, bool(trust["trust_remote_code"]))
    with torch.device("meta"):
        if issubclass(model_class, transformers.PreTrainedModel):
            meta_model = model_class._from_config(copy.deepcopy(config), dtype=dtype, **chosen)
        else:
            # A checkpoint's own code is fetched as its other files are.
            fetching = (
                source.options if trust["trust_remote_code"] and "auto_map" in vars(config) else {}
            )
            meta_model = model_class.from_config(
                copy.deepcopy(config), dtype=dtype, **chosen, **trust, **fetching
            )
    # Not its own config, in which the defaults for attention and experts now look like choices.
    meta_model.config = (
        config if type(meta_model.config) is type(config) else config.get_text_config()
    )
    return meta_model


def _stored_dtype(tensors: Tensors) -> torch.dtype:
    kinds = set(map(tensors.type_name, tensors))
    return torch.bfloat16 if "BF16" in kinds else torch.float16 if "F16" in kinds else torch.float32


def _check_complete(model: Any, missing: Iterable[str], name: str, class_was_given: bool) -> None:
    """transformers would draw missing weights at random. Only a new task's head may be."""
    saved_from = model.config.architectures or ()
    # With no word of what was saved, a language model's head is more likely lost than new.
    may_be_new = saved_from or model.get_output_embeddings() is None
    if class_was_given and may_be_new and type(model).__name__ not in saved_from:
        body = "" if model.base_model is model else f"{model.base_model_prefix}."
        missing = [key for key in missing if key.startswith(body) and "pooler" not in key]
    if missing := sorted(missing):
        more = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ValueError(f"{missing[0]!r} is missing from {name}{more}")


def _release_freed_memory() -> None:
    """glibc keeps freed blocks of under 32 MB, and the small results between them split them up."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def _quantize(
    module: Any, name: str, like: torch.Tensor, tensors: Tensors, plan: Plan, job: Job
) -> Stored | None:
    """None for a new head, which is still to train."""
    if name not in plan.plain:
        return job.done.pop(name, None)
    dense = read_dense(tensors, plan.plain[name], like)
    if is_transposed(module):
        dense = transpose(dense)  # here, so that the original goes before the result comes
    return job.quantized(dense, module)


def _store(weight: Weight, device: torch.device, name: str) -> Stored:
    try:
        return store(weight.quantized.to(device), weight.scale)
    except ValueError as error:  # the values are checked only now
        raise ValueError(f"{name}: {error}") from None


def _install(
    model: Any, name: str, checkpoint: Checkpoint, plan: Plan, job: Job, compute_dtype: Any
) -> None:
    """Replaces a placeholder by its quantised weight."""
    path, _, attribute = name.rpartition(".")
    module, dense = model.get_submodule(path), model.get_parameter(name)
    if hook := offloading_hook(module):
        dense = placeholder(dense.shape, dense.dtype, hook.execution_device)
    elif dense.is_meta:
        raise ValueError(f"device_map offloads {name} alone, but must name whole layers")
    settings, rounds = {"compute_dtype": compute_dtype}, True
    stored: Stored | None
    if name in plan.stored:
        weight = read_quantized(checkpoint, plan.stored[name], quantized_shape(model, name))
        stored = _store(weight, dense.device, name)
        settings["activation_scale"] = weight.activation_scale
        if stored.scale is not None and weight.activation_scale is None:
            rounds = checkpoint.declared.rounds_inputs(
                checkpoint.tensors, plan.stored[name].keys[0]
            )
    elif (stored := _quantize(module, name, dense, checkpoint.tensors, plan, job)) and job.recipe:
        settings["scaling"] = job.recipe.scaling
    else:
        return
    if dense.ndim == 3:
        parts = stored.shape[0] // len(dense)
        packed = ExpertsWeight(stored, dense.dtype, compute_dtype, parts, rounds)
        experts.adopt(module, attribute, packed)
        if hook:  # so that one call of `moe` has both weights
            hook.place_submodules = True
            hook.init_hook(module)
    else:
        settings["round_inputs"] = rounds
        layer = linear_for(stored).from_stored(stored, module.bias, dense.dtype, **settings)
        layer.dense_dtype = dense.dtype
        replace_layer(model, path, layer)
