"""What transformers asks of a quantisation method, while loading and afterwards."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from wavefit.formats import native
from wavefit.formats.registry import read_config
from wavefit.integrations.transformers import save
from wavefit.integrations.transformers.atomic_save import staged
from wavefit.integrations.transformers.offload import (
    on_disk,
    refuse_offloaded,
    showing_offloaded,
    tying_offloaded,
)
from wavefit.torch.nn.experts import (
    dequantize_experts,
    quantized_experts,
    recipe_for,
    share_configs,
)
from wavefit.torch.nn.recipe import Recipe
from wavefit.torch.nn.replace import dense_layer, placeholder, replace_layer
from wavefit.torch.nn.selection import is_conv1d
from wavefit.torch.nn.stacked import fuse, unfuse_dense
from wavefit.torch.nn.storage import Stored


@dataclass
class Job:
    """One load. All are keyed by the names of the model's dense weights.

    `to_quantize` are those that transformers must first rearrange. It leaves them in `done`.
    `blocks` are the modules whose stacked experts must first take the usual form.
    """

    recipe: Recipe | None
    blocks: list[str] = field(default_factory=list)
    to_quantize: set[str] = field(default_factory=set)
    element_sizes: dict[str, float] = field(default_factory=dict)
    done: dict[str, Stored] = field(default_factory=dict)
    device_map: dict[str, Any] | None = None
    offload_folder: Any = None

    def goes_to_disk(self, name: str) -> bool:
        return name in self.element_sizes and get_device(self.device_map, name) == "disk"

    def quantize_and_keep(self, name: str, dense: Tensor, module: nn.Module) -> None:
        """One that is to be offloaded is quantised where the model will compute, like the rest."""
        gpus = [x for x in (self.device_map or {}).values() if str(x) not in ("cpu", "disk")]
        stored = self.quantized(dense.to(gpus[0]) if gpus and dense.is_cpu else dense, module)
        stored = stored.moved(lambda x: x.to(dense.device))
        self.done[name] = (
            on_disk(stored, self.offload_folder) if self.goes_to_disk(name) else stored
        )

    def quantized(self, dense: Tensor, module: nn.Module) -> Stored:
        """`dense` is a weight of `module`, as [..., N, K]."""
        assert self.recipe is not None
        return (recipe_for(module, self.recipe) if dense.ndim == 3 else self.recipe).quantized(
            dense
        )


def is_transposed(module: Any) -> bool:
    """Whether its dense weights are [..., K, N]."""
    return is_conv1d(module) or getattr(module, "is_transposed", False)


@register_quantization_config(native.METHOD)
class WavefitConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """`fields` are what config.json gets, and may be those of another tool's format."""

    def __init__(self, **fields: Any) -> None:
        self.quant_method, self.fields = native.METHOD, fields
        self.job: Job | None = None

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.fields)


class _Quantize(ConversionOps):  # type: ignore[misc]
    def __init__(self, job: Job) -> None:
        self.job = job

    def __deepcopy__(self, memo: Any) -> "_Quantize":
        return self

    def convert(self, tensors: dict[str, Any], model: Any, **_: Any) -> dict[str, Any]:
        job = self.job
        for name in job.element_sizes.keys() & tensors.keys():
            dense = tensors[name][0] if isinstance(tensors[name], list) else tensors[name]
            if name in job.to_quantize:
                module = model.get_submodule(name.rpartition(".")[0])
                job.quantize_and_keep(name, dense.mT if is_transposed(module) else dense, module)
            # transformers would write a whole placeholder to the disk.
            tensors[name] = placeholder(
                0 if job.goes_to_disk(name) else dense.shape, dense.dtype, dense.device
            )
        return tensors


@register_quantizer(native.METHOD)
class WavefitQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True
    is_compileable = True

    def __init__(self, quantization_config: WavefitConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        # It leaves the config, which transformers copies and the model keeps.
        self.job: Job = quantization_config.job or Job(None)
        quantization_config.job = None

    def validate_environment(self, *_: Any, device_map: Any = None, **options: Any) -> None:
        if self.pre_quantized:
            raise ValueError("this checkpoint is in wavefit's format: use wf.torch.from_pretrained")
        if not isinstance(device_map, dict):  # it comes again once it is planned
            return
        if "disk" in device_map.values() and self.job.offload_folder is None:
            raise ValueError(
                "device_map puts some of the model on the disk, but there is no offload_folder"
            )
        self.job.device_map = device_map

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        for name in self.job.blocks:
            fuse(model.get_submodule(name))

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.job.to_quantize or self.job.goes_to_disk(param_name)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self.job.element_sizes.get(param_name, param.element_size())

    def get_quantize_ops(self) -> _Quantize:
        return _Quantize(self.job)

    def is_serializable(self, *_: Any, **options: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter will be saved
            return None, {}
        return save.state_dict(model, self.quantization_config.fields), {}

    def _dequantize(self, model: Any, dtype: torch.dtype) -> Any:
        """For `model.dequantize()`."""
        refuse_offloaded(model, "a model cannot be dequantised", "Load it with no device_map.")
        modules = dict(model.named_modules())
        linear = [n for n in save.quantized_layers(model) if isinstance(modules[n], nn.Linear)]
        if wrapped := [
            name for name in (*linear, *quantized_experts(model)) if name.endswith(".base_layer")
        ]:
            raise ValueError(f"{wrapped[0]} is under an adapter; merge or unload that first")
        for name in linear:
            replace_layer(model, name, dense_layer(modules.pop(name), dtype, requires_grad=True))
        restore_conv1d(model)
        experts = quantized_experts(model).values()
        for module in experts:
            dequantize_experts(module, dtype)
        share_configs(model, experts)
        unfuse_dense(model)
        return model

    def remove_quantization_config(self, model: Any) -> None:
        conversions = getattr(model, "_weight_conversions", None)
        super().remove_quantization_config(model)
        model._weight_conversions = conversions  # so that a save gives the keys that were loaded
        model.is_loaded_in_4bit = False
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                vars(module.config).pop("_is_quantized", None)


def restore_conv1d(model: Any) -> None:
    """Turns dense layers back into Conv1D, of [in, out], where the architecture has that."""
    if not save.may_have_conv1d(model):
        return
    with torch.device("meta"):
        originals = dict(type(model)(copy.deepcopy(model.config)).named_modules())
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Linear and is_conv1d(conv := originals.get(name, layer)):
            conv.weight = nn.Parameter(
                layer.weight.detach().t().contiguous(), layer.weight.requires_grad
            )
            conv.bias = layer.bias
            replace_layer(model, name, conv)


def attach(model: Any) -> None:
    """Describes the model's quantised layers to transformers and PEFT, unless another tool has."""
    model._from_wavefit = True
    layers = save.quantized_layers(model)
    quantizer = getattr(model, "hf_quantizer", None)
    if not isinstance(quantizer, WavefitQuantizer | None):
        return
    if not layers:
        if quantizer is not None:
            quantizer.remove_quantization_config(model)
        return
    with showing_offloaded(model):
        config = WavefitConfig(**save.describe(model, layers))
    model.hf_quantizer = quantizer or WavefitQuantizer(config, pre_quantized=False)
    model.hf_quantizer.quantization_config = config
    model.config.quantization_config = config
    # Trainer then refuses the model until it has an adapter.
    model.is_quantized, model.quantization_method = True, native.METHOD
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            # Or flash attention takes the type for fp32 queries from a weight that PEFT widened.
            module.config._is_quantized = True
    # PEFT then turns on activation checkpointing, and Trainer keeps off DataParallel.
    model.is_loaded_in_4bit = any(m.stored.bits == 4 for m in layers.values())


def save_whole(
    write: Callable[..., Any], model: Any, save_directory: Any, *args: Any, **options: Any
) -> None:
    """Runs transformers' own `write`, so that a failure leaves the folder as it was."""
    is_sharded = any(layer.is_sharded for layer in save.quantized_layers(model).values())
    if not is_sharded:
        attach(model)  # its layers may have changed since
    elif not getattr(
        model, "_hf_peft_config_loaded", False
    ):  # with which only the adapter is saved
        raise ValueError(
            "save_pretrained cannot write quantised layers that FSDP has sharded. Save the adapter "
            "alone, or the whole model with torch.distributed.checkpoint."
        )
    if Path(save_directory).is_file():
        raise NotADirectoryError(f"{save_directory} is a file, but must be a folder")
    with staged(Path(save_directory)) as staging, showing_offloaded(model), tying_offloaded(model):
        upload = model._upload_modified_files

        def upload_marked(*args: Any, **options: Any) -> Any:
            _finish_config(staging, model)
            return upload(*args, **options)

        model._upload_modified_files = upload_marked  # for push_to_hub=True
        try:
            write(staging, *args, **options)
        finally:
            del model._upload_modified_files
        _finish_config(staging, model)


def _finish_config(folder: Path, model: Any) -> None:
    """Marks wavefit's own format, and gives others their side files."""
    file, quantizer = folder / "config.json", getattr(model, "hf_quantizer", None)
    if not (file.exists() and isinstance(quantizer, WavefitQuantizer)):
        return
    config, fields = json.loads(file.read_bytes()), quantizer.quantization_config.to_dict()
    form = read_config({"quantization_config": fields}, "the model")
    if isinstance(form, native.Native):
        config |= native.NOTICE
    # transformers sorts keys, but the first of GPTQ's patterns that matches is the one that counts.
    file.write_text(json.dumps(config | {"quantization_config": fields}, indent=2) + "\n")
    if (contents := form.write_side_file()) is not None:
        (folder / form.side_file).write_text(json.dumps(contents, indent=2) + "\n")
