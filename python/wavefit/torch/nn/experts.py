"""transformers' mixture-of-experts layers on wavefit's grouped GEMMs, in 16, 8 or 4 bits."""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from wavefit.torch.functional import grouped_gemm, moe
from wavefit.torch.nn import widened
from wavefit.torch.nn.activations import activation_options
from wavefit.torch.nn.low_rank import LowRank, adapted
from wavefit.torch.nn.recipe import Recipe
from wavefit.torch.nn.routing import Projection, by_halves, routed_experts
from wavefit.torch.nn.shards import Part
from wavefit.torch.nn.storage import Stored
from wavefit.torch.nn.weight import QuantizedWeight, stored_of
from wavefit.torch.nn.weight_module import WeightModule, autocasts, pretrained_models

Experts = TypeVar("Experts", bound=nn.Module)

IMPLEMENTATION = "wavefit"
# What takes each dense weight's place. Under the old names, transformers would split the bytes
# when it saves them, and PEFT would take the modules for linear layers.
QUANTIZED_NAMES = {"gate_up_proj": "packed_up", "up_proj": "packed_up", "down_proj": "packed_down"}
_FLAGS = ("has_gate", "has_bias", "is_transposed", "config", "_apply_gate")


class ExpertsWeight(WeightModule):
    """`weight` is [E, N, K].

    Where gate and up cannot share a matrix, as when their act-orders differ, `parts` is 2 and
    `weight` is [2E, N / 2, K]. `round_inputs` is as in a LinearFP8.
    """

    _kind = Stored
    weight: QuantizedWeight
    parts = 1
    round_inputs = True

    def __init__(
        self,
        stored: Stored,
        dense_dtype: torch.dtype,
        compute_dtype: torch.dtype | None = None,
        parts: int = 1,
        round_inputs: bool = True,
    ) -> None:
        super().__init__()
        self.dense_dtype, self.compute_dtype, self.parts = dense_dtype, compute_dtype, parts
        self.round_inputs = round_inputs
        self._adopt(stored, dense_dtype)

    @property
    def weight_scale_inv(self) -> Tensor | None:
        scale: Tensor | None = self.stored.scale
        return scale

    def forward(self, rows: Tensor, offs: Tensor, bias: Tensor | None = None) -> Tensor:
        stored: Stored = stored_of(self.weight)
        grouped = stored.grouped if self.round_inputs else partial(widened.grouped, stored)
        if self.parts == 1:
            return grouped(rows, offs, bias)
        return by_halves(grouped, rows, offs, bias)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's values, as [E, N, K]."""
        values = super().dequantize(dtype)
        return values.view(len(values) // self.parts, self.parts * values.shape[1], values.shape[2])

    def shard(self, part: Part) -> "ExpertsWeight":
        """That part of the experts."""
        matrices = part._replace(sizes=tuple(size * self.parts for size in part.sizes))
        stored = self.stored.shard(matrices)
        return ExpertsWeight(
            stored, self.dense_dtype, self.compute_dtype, self.parts, self.round_inputs
        )

    def operand_dtype(self, given: torch.dtype) -> torch.dtype:
        """As a Linear4bit chooses it."""
        return self.compute_dtype or (self.dense_dtype if given is torch.float32 else given)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if name == "weight" and param is not None and not isinstance(param, QuantizedWeight):
            stored = self.stored.encode(
                param.detach().reshape(-1, *self.stored.shape[1:])
                if self.parts > 1
                else param.detach()
            )
            param = QuantizedWeight(QuantizedWeight(stored, param.dtype))  # type: ignore[assignment]
        super().register_parameter(name, param)

    def extra_repr(self) -> str:
        return repr(self.quantized)


def is_experts(module: nn.Module) -> bool:
    """Whether `module` is a transformers layer of fused experts, quantised by wavefit or not."""
    if not all(hasattr(module, flag) for flag in _FLAGS):
        return False
    if "packed_down" in module._modules:
        return True
    weights = [module._parameters.get(name) for name in weight_names(module)]
    return all(w is not None and w.ndim == 3 and w.itemsize > 1 for w in weights)


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def dense_weights(module: nn.Module) -> list[str]:
    """The names of those of a layer's two weights that are not quantised."""
    return [name for name in weight_names(module) if hasattr(module, name)]


def quantized_experts(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules()
    return {name: m for name, m in modules if is_experts(m) and not dense_weights(m)}


def convert_experts(
    module: Experts,
    kind: str = "nf4",
    *,
    block_size: int = 64,
    nested: bool = True,
    compute_dtype: torch.dtype | None = None,
    scaling: str = "row",
    group_size: int | None = None,
) -> Experts:
    """Quantises a layer of fused experts in place, and returns it. The options are `convert`'s.

    Its weights become the frozen modules `packed_up` and `packed_down`. Its biases and its gate
    stay, and it runs on wavefit whatever the model's `experts_implementation`.
    """
    recipe = Recipe(kind, block_size, nested, compute_dtype, scaling, group_size=group_size)
    if not is_experts(module):
        raise TypeError(
            f"module is a {type(module).__name__}, but must be transformers' fused experts"
        )
    for name in dense_weights(module):
        recipe.check(getattr(module, name), name)
    if not dense_weights(module) and (difference := recipe.difference_from(module.packed_down)):
        raise ValueError(f"module is already {difference}, and is not converted again")
    quantize_experts(module, recipe)
    return module


def recipe_for(module: Any, recipe: Recipe) -> Recipe:
    """Other programs need both weights of a layer of experts to have one group size."""
    return recipe.for_depths(*_down_weight(module).shape[1:])


def quantize_experts(module: Any, recipe: Recipe) -> None:
    recipe = recipe_for(module, recipe)
    for name in dense_weights(module):
        dense = getattr(module, name)
        quantized = recipe.quantized(dense.mT if module.is_transposed else dense)
        adopt(module, name, ExpertsWeight(quantized, dense.dtype, recipe.compute_dtype))


def adopt(module: Any, name: str, weight: ExpertsWeight) -> None:
    """Puts `weight` in the place of the dense one called `name`."""
    delattr(module, name)
    setattr(module, QUANTIZED_NAMES[name], weight.train(module.training))
    # The model's config chooses for all layers, and no other choice can run this one.
    module.config = copy.copy(module.config)
    module.config._experts_implementation_internal = IMPLEMENTATION


def dequantize_experts(module: Any, dtype: torch.dtype) -> None:
    for name in weight_names(module):
        dense = getattr(module, QUANTIZED_NAMES[name]).dequantize(dtype)
        delattr(module, QUANTIZED_NAMES[name])
        setattr(
            module, name, nn.Parameter(dense.mT.contiguous() if module.is_transposed else dense)
        )


def share_configs(model: nn.Module, modules: Iterable[Any]) -> None:
    """Experts that are dense again follow the model's `experts_implementation`."""
    configs = {type(m.config): m.config for m in pretrained_models(model)}
    for module in modules:
        module.config = configs.get(type(module.config), module.config)


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """What `experts_implementation="wavefit"` calls."""
    up, down = weight_names(module)
    dtype = operand_dtype(module, hidden_states)
    options = activation_options(module)
    first, second = _whole_weight(module, up), _whole_weight(module, down)
    if options is not None and first is not None and second is not None:
        options |= {"up_scale": first[1], "down_scale": second[1]}
        options |= {"up_bias": _bias(module, up), "down_bias": _bias(module, down)}
        y = moe(hidden_states.to(dtype), top_k_index, top_k_weights, first[0], second[0], **options)
        return y.to(hidden_states.dtype)
    return routed_experts(
        hidden_states,
        top_k_index,
        top_k_weights,
        expert_count(module),
        projection(module, up),
        module._apply_gate if module.has_gate else module.act_fn,
        projection(module, down),
        dtype=dtype,
        down_is_linear=not module.has_bias,
        norm=(
            module._apply_post_expert_norm
            if getattr(module, "has_post_expert_norm", False)
            else None
        ),
    )


def _bias(module: Any, name: str) -> Tensor | None:
    return getattr(module, f"{name}_bias") if module.has_bias else None


def _adapters(module: Any, name: str) -> list[LowRank]:
    """PEFT's, during its call."""
    return getattr(module, f"_low_rank_{name}", [])


def _whole_weight(module: Any, name: str) -> tuple[Any, Tensor | None] | None:
    """As `moe` takes it, with its scale. None if only its own module can multiply by it."""
    packed = module._modules.get(QUANTIZED_NAMES[name])
    if packed is None:
        weight = getattr(module, name)
        return weight.mT if module.is_transposed else weight, None
    # Hooks, such as those that offload or gather a weight, run only if the module is called.
    is_hooked = packed._forward_pre_hooks or packed._forward_hooks or "forward" in vars(packed)
    if type(packed) is not ExpertsWeight or is_hooked or _adapters(module, name):
        return None
    if packed.parts > 1 or not packed.round_inputs:
        return None
    stored: Stored = stored_of(packed.weight)
    return stored.operands()


def projection(module: Any, name: str) -> Projection:
    bias = _bias(module, name)
    if QUANTIZED_NAMES[name] in module._modules:
        packed = module._modules[QUANTIZED_NAMES[name]]
        return adapted(lambda rows, offs: packed(rows, offs, bias), _adapters(module, name))
    weight = getattr(module, name)
    b = weight if module.is_transposed else weight.mT
    return lambda rows, offs: grouped_gemm(rows, b, offs, bias)


def operand_dtype(module: Any, x: Tensor) -> torch.dtype:
    if autocasts(x):
        return torch.get_autocast_dtype(x.device.type)
    if "packed_down" in module._modules:
        packed: ExpertsWeight = module.packed_down
        return packed.operand_dtype(x.dtype)
    dtype: torch.dtype = module.down_proj.dtype
    is_exact = dtype is torch.float32 and x.is_cpu and activation_options(module) is not None
    if dtype.itemsize != 2 and not is_exact:
        raise TypeError(
            f"the experts' weights are {dtype}, but experts_implementation='wavefit' needs "
            "bfloat16 or float16 ones here, or autocast"
        )
    return dtype


def expert_count(module: Any) -> int:
    """From the weights, as expert parallelism leaves each process only some of them."""
    return _down_weight(module).shape[0]


def _down_weight(module: Any) -> Tensor:
    quantized = "packed_down" in module._modules
    weight: Tensor = module.packed_down.weight if quantized else module.down_proj
    return weight
