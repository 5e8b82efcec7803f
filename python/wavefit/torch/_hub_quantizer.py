"""What transformers asks of a quantisation method, while loading and afterwards."""

import copy
import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from wavefit._weight4bit import Weight4bit
from wavefit.torch import _hub_save
from wavefit.torch._convert import is_conv1d
from wavefit.torch._experts import dense_weights, dequantize_experts, is_experts
from wavefit.torch._hub_formats import OWN_METHOD
from wavefit.torch._recipe import Quantized, Recipe


@dataclass
class Job:
    """One load. All are keyed by the names of the model's dense weights.

    `to_quantize` are those that transformers must first rearrange. It leaves them in `done`.
    """

    recipe: Recipe | None
    to_quantize: set[str] = field(default_factory=set)
    element_sizes: dict[str, float] = field(default_factory=dict)
    done: dict[str, Quantized] = field(default_factory=dict)


def placeholder(shape: Any, dtype: torch.dtype | None, device: Any) -> Tensor:
    """Stands for a weight until loading ends. It has the right device, and takes no memory."""
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def is_transposed(module: Any) -> bool:
    """Whether its dense weights are [..., K, N]."""
    return is_conv1d(module) or getattr(module, "is_transposed", False)


@register_quantization_config(OWN_METHOD)
class WavefitConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """`fields` are what config.json gets, and may be those of another tool's format."""

    def __init__(self, **fields: Any) -> None:
        self.quant_method, self.fields = OWN_METHOD, fields
        self.job: Job | None = None

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.fields)


class _Quantize(ConversionOps):  # type: ignore[misc]
    def __init__(self, job: Job) -> None:
        self.job = job

    def __deepcopy__(self, memo: Any) -> "_Quantize":
        return self

    def convert(self, tensors: dict[str, Any], model: Any, **_: Any) -> dict[str, Any]:
        assert self.job.recipe is not None
        for name in self.job.to_quantize.intersection(tensors):
            dense = tensors[name][0] if isinstance(tensors[name], list) else tensors[name]
            module = model.get_submodule(name.rpartition(".")[0])
            self.job.done[name] = self.job.recipe.quantized(
                dense.mT if is_transposed(module) else dense
            )
            tensors[name] = placeholder(dense.shape, dense.dtype, dense.device)
        return tensors


@register_quantizer(OWN_METHOD)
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
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                f"device_map puts the model on {sorted(places)}, but quantised layers cannot be "
                "offloaded: it must fit on the GPUs, or be on the CPU alone"
            )

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.job.to_quantize

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self.job.element_sizes.get(param_name, param.element_size())

    def get_quantize_ops(self) -> _Quantize:
        return _Quantize(self.job)

    def is_serializable(self, *_: Any, **options: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter will be saved
            return None, {}
        attach(model)  # its layers may have changed since
        return _hub_save.state_dict(model, self.quantization_config.fields), {}

    def _dequantize(self, model: Any, dtype: torch.dtype) -> Any:
        """For `model.dequantize()`. An outline of the model shows what each layer once was."""
        with torch.device("meta"):
            originals = dict(type(model)(copy.deepcopy(model.config)).named_modules())
        modules = dict(model.named_modules())
        linear = [n for n in _hub_save.quantized_layers(model) if isinstance(modules[n], nn.Linear)]
        if wrapped := [name for name in linear if name not in originals]:
            raise ValueError(f"{wrapped[0]} is under an adapter; dequantise before adding one")
        for name in linear:
            layer, dense = modules.pop(name), originals[name]
            values = layer.dequantize(dtype)
            dense.weight = nn.Parameter(values.t().contiguous() if is_conv1d(dense) else values)
            dense.bias = layer.bias
            replace_layer(model, name, dense)
        configs = {
            type(m.config): m.config for m in modules.values() if isinstance(m, PreTrainedModel)
        }
        for module in modules.values():
            if is_experts(module) and not dense_weights(module):
                dequantize_experts(module, dtype)
                module.config = configs.get(type(module.config), module.config)
        for config in configs.values():
            vars(config).pop("_is_quantized", None)
        model.is_loaded_in_4bit = False
        return model


def replace_layer(model: nn.Module, name: str, layer: nn.Module) -> None:
    old = model.get_submodule(name)
    if hasattr(old, "_hf_hook"):  # with which accelerate moves inputs between devices
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, old._hf_hook)
    model.set_submodule(name, layer.train(old.training))


def attach(model: Any) -> None:
    """Describes the model's quantised layers to transformers and PEFT, unless another tool has."""
    layers = _hub_save.quantized_layers(model)
    quantizer = getattr(model, "hf_quantizer", None)
    if not layers or not isinstance(quantizer, WavefitQuantizer | None):
        return
    config = WavefitConfig(**_hub_save.describe(model, layers))
    model.hf_quantizer = quantizer or WavefitQuantizer(config, pre_quantized=False)
    model.hf_quantizer.quantization_config = config
    model.config.quantization_config = config
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            # Or flash attention casts fp32 queries to the type of a layer's bytes.
            module.config._is_quantized = True
    # PEFT then turns on activation checkpointing, and Trainer keeps off DataParallel.
    model.is_loaded_in_4bit = any(isinstance(m.quantized, Weight4bit) for m in layers.values())


def _counting_quantized(num_parameters: Any) -> Any:
    """transformers' own count imports bitsandbytes for any model in 4 bits."""

    @functools.wraps(num_parameters)
    def count(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> Any:
        if not isinstance(getattr(model, "hf_quantizer", None), WavefitQuantizer):
            return num_parameters(model, only_trainable, exclude_embeddings)
        layers = _hub_save.quantized_layers(model).values()
        sizes = {id(layer.weight): math.prod(layer.quantized.shape) for layer in layers}
        if exclude_embeddings:
            sizes |= {id(m.weight): 0 for m in model.modules() if isinstance(m, nn.Embedding)}
        counted = (p for p in model.parameters() if p.requires_grad or not only_trainable)
        return sum(sizes.get(id(p), p.numel()) for p in counted)

    return count


PreTrainedModel.num_parameters = _counting_quantized(PreTrainedModel.num_parameters)
