"""What vLLM asks of a quantised linear layer, and of a layer of experts."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_gather
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, GateLinear, RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.utils import set_weight_attrs

from wavefit.integrations.vllm.assembly import expert_layer, linear_layer
from wavefit.integrations.vllm.checkpoint import Reader
from wavefit.integrations.vllm.layers import ExpertLayer, JoinedLinear
from wavefit.integrations.vllm.recorder import Piece

_ROUTERS = ("gate", "router", "shared_expert_gate")
_ACTIVATIONS: dict[str, dict[str, Any]] = {
    "silu": {"activation": "swiglu"},
    "gelu": {"activation": "geglu"},
    "gelu_tanh": {"activation": "geglu_tanh"},
    "relu2_no_mul": {"activation": "relu2"},
    "swigluoai": {"activation": "clamped_swiglu", "interleaved": True},
}


def method_for(layer: nn.Module, prefix: str) -> Any:
    """None leaves an embedding, a head or attention to vLLM."""
    _check_settings(get_current_vllm_config())
    if isinstance(layer, RoutedExperts):
        return WavefitMoEMethod(layer.moe_config)
    if not isinstance(layer, LinearBase):
        return None
    name = prefix.rpartition(".")[2]
    is_router = isinstance(layer, GateLinear) or (
        isinstance(layer, ReplicatedLinear) and name in _ROUTERS
    )
    # MLA multiplies by a dense copy of this weight in any case.
    return UnquantizedLinearMethod() if is_router or name == "kv_b_proj" else WavefitLinearMethod()


def refuse_reload(*_: Any, **options: Any) -> NoReturn:
    raise NotImplementedError(
        "wavefit loads a model once, so it takes neither new weights nor sleep at level 2"
    )


def _check_settings(config: Any) -> None:
    offload, load_format = config.offload_config, config.load_config.load_format
    refused = {
        f"--load-format {load_format}": load_format != "auto",
        "--quantization-config": config.model_config.quantization_config is not None,
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--offload-group-size": offload.prefetch.offload_group_size,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
    }
    if setting := next(filter(refused.get, refused), None):
        raise ValueError(f"--quantization wavefit does not work with {setting}")


class Method:
    """A layer's parameters `WEIGHTS` are on the meta device until the loader calls `build`."""

    WEIGHTS: tuple[str, ...]
    uses_meta_device = True
    requires_device_loading = False
    built: Any = None
    _is_processed = False

    def build(
        self, layer: Any, reader: Reader, pieces: Sequence[Sequence[Piece]], device: torch.device
    ) -> None:
        raise NotImplementedError

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._is_processed:
            refuse_reload()
        if self.built is None:
            raise ValueError("the model was not loaded by wavefit: another plugin has its loader")
        self._is_processed = True

    def _adopt(self, layer: Any, built: JoinedLinear | ExpertLayer) -> None:
        """vLLM looks for a layer's device in its parameters, so they get some of its bytes."""
        self.built = built
        for name, weight in zip(self.WEIGHTS, built.weights, strict=False):
            data = weight if isinstance(weight, Tensor) else weight.tensors["packed"]
            parameter = nn.Parameter(data.flatten().view(torch.uint8), requires_grad=False)
            set_weight_attrs(parameter, {"weight_loader": refuse_reload})
            setattr(layer, name, parameter)


@register_weight_loader_v2_supported_method
class WavefitLinearMethod(Method, LinearMethodBase):  # type: ignore[misc]
    WEIGHTS = ("weight",)

    def __init__(self) -> None:
        self._dense = UnquantizedLinearMethod()

    def create_weights(self, layer: Any, *sizes: Any, **options: Any) -> None:
        with torch.device("meta"):
            self._dense.create_weights(layer, *sizes, **options)

    def build(
        self, layer: Any, reader: Reader, pieces: Sequence[Sequence[Piece]], device: torch.device
    ) -> None:
        built = linear_layer(reader, pieces[0], layer.weight.dtype, device)
        if isinstance(built, Tensor):
            layer.weight, layer.quant_method = nn.Parameter(built, requires_grad=False), self._dense
            return
        is_row_parallel = isinstance(layer, RowParallelLinear)
        spans_group = is_row_parallel and layer.tp_size == get_tensor_model_parallel_world_size()
        if built.columns is not None and not spans_group:
            raise ValueError("it has act-order, which only a row-parallel layer can cut along K")
        self._adopt(layer, built)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        linear: JoinedLinear = self.built
        if linear.columns is not None:  # the groups of act-order lie all over the input
            x = tensor_model_parallel_all_gather(x.contiguous())
        return linear(x, bias)


class WavefitMoEMethod(Method, FusedMoEMethodBase):  # type: ignore[misc]
    WEIGHTS = ("w13_weight", "w2_weight")

    def __init__(self, moe: Any) -> None:
        super().__init__(moe)
        if moe.is_lora_enabled:
            raise ValueError("--quantization wavefit does not work with LoRA on a model of experts")
        numbers = moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
        if moe.activation.value not in _ACTIVATIONS or numbers != (None, None, None):
            raise ValueError(
                f"the experts' activation is {moe.activation.value}, with a limit, alpha and beta "
                f"of {numbers}, but wavefit has only the usual {', '.join(_ACTIVATIONS)}"
            )

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        inner = intermediate_size_per_partition
        rows = 2 * inner if self.moe.is_act_and_mul else inner
        for name, (n, k) in {"w13": (rows, hidden_size), "w2": (hidden_size, inner)}.items():
            tensors = {"weight": torch.empty(num_experts, n, k, dtype=params_dtype, device="meta")}
            if self.moe.has_bias:
                tensors["bias"] = torch.zeros(num_experts, n, dtype=params_dtype)
            for kind, x in tensors.items():
                parameter = nn.Parameter(x, requires_grad=False)
                set_weight_attrs(parameter, attributes)
                layer.register_parameter(f"{name}_{kind}", parameter)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def build(
        self, layer: Any, reader: Reader, pieces: Sequence[Sequence[Piece]], device: torch.device
    ) -> None:
        options = _ACTIVATIONS[self.moe.activation.value] | {"expert_map": layer.expert_map}
        if self.moe.has_bias:
            options |= {"up_bias": layer.w13_bias.data, "down_bias": layer.w2_bias.data}
        like = layer.w13_weight, layer.w2_weight
        self._adopt(layer, expert_layer(reader, (pieces[0], pieces[1]), like, device, **options))

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **shared: Any
    ) -> Tensor:
        """vLLM runs the shared experts itself."""
        experts: ExpertLayer = self.built
        if not layer.apply_router_weight_on_input:
            return experts(x, topk_ids, topk_weights)
        slots = (x[:, None] * topk_weights[..., None].to(x.dtype)).flatten(0, 1)
        y = experts(slots, topk_ids.reshape(-1, 1), torch.ones_like(slots[:, :1]))
        return y.view(*topk_ids.shape, -1).sum(1)
