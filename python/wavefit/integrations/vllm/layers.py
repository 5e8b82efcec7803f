"""The layers that vLLM calls. They need no vLLM, so they can be tested and timed anywhere.

    q, k, v = (wf.pack_4bit(codes, scales, code="int4") for codes, scales in ...)  # each [N, K]
    qkv = JoinedLinear([Weight(q), Weight(k), Weight(v)], "cuda")
    y = qkv(x)

    experts = ExpertLayer(Weight(up), Weight(down), "cuda")  # [E, 2I, H] and [E, H, I]
    y = experts(x, indices, weights)

A `Weight` holds a packed, NF4 or dense weight, or an 8-bit one and its scale. A call never waits
for the device, and its operators choose their kernels as they run. So one compiled graph serves
every number of tokens.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, relu, silu

from wavefit._packed import PackedWeight
from wavefit._preshuffled import PreshuffledWeight, unshuffle
from wavefit._weight4bit import Weight4bit
from wavefit.formats.base import Weight
from wavefit.formats.matrices import can_join, join
from wavefit.integrations.vllm.merged import MAX_MERGED, Merged
from wavefit.torch.functional import moe
from wavefit.torch.nn import widened
from wavefit.torch.nn.routing import Projection, by_halves, routed_experts
from wavefit.torch.nn.storage import EightBit, Stored, WeightOnly
from wavefit.torch.nn.weight import store

Device = torch.device | str
Product = Callable[[Tensor, Tensor | None], Tensor]

_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": silu,
    "geglu": gelu,
    "geglu_tanh": partial(gelu, approximate="tanh"),
}


class JoinedLinear:
    """Weights of [N, K] that share an input. Their results lie side by side.

    Weights of one format become one weight. Those that must keep their own nested scales or
    act-order go to one merged GEMM. Only other mixtures have their results concatenated.
    `round_inputs` is as in a LinearFP8. With `columns`, the weights take only those of the input.
    """

    def __init__(
        self,
        weights: Sequence[Weight],
        device: Device,
        *,
        round_inputs: bool = True,
        columns: Tensor | None = None,
    ) -> None:
        joined = _joined(weights)
        self.weights = [_on(device, weight) for weight in joined]
        self.columns = None if columns is None else columns.to(device, copy=True)
        self._sizes = [each.shape[0] for each in self.weights]
        self._products: list[Product]
        narrow = [each.quantized for each in self.weights if isinstance(each, WeightOnly)]
        if 1 < len(joined) == len(narrow) <= MAX_MERGED:
            self._products = [Merged(narrow)]
        else:
            self._products = [
                _product(each, weight.activation_scale, round_inputs)
                for each, weight in zip(self.weights, joined, strict=True)
            ]
        statics = [weight.activation_scale is None for weight in joined]
        self.layout = [*map(_layout, self.weights), *statics, round_inputs, columns is None]
        """All that a compiled call takes for granted."""

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """`bias` is that of all the weights' rows."""
        if self.columns is not None:
            x = x.index_select(-1, self.columns)
        if len(self._products) == 1:
            return self._products[0](x, bias)
        biases = [None] * len(self._sizes) if bias is None else bias.split(self._sizes)
        return torch.cat([f(x, own) for f, own in zip(self._products, biases, strict=True)], -1)


class ExpertLayer:
    """`wf.moe` on `up` and `down`, with its `activation` and its other `options`.

    `up` may be [2E, I, H], where gate and up cannot share a matrix. `expert_map` has the place
    among these experts of each of the model's, or -1. `round_inputs` is as in a LinearFP8.
    """

    def __init__(
        self,
        up: Weight,
        down: Weight,
        device: Device,
        *,
        activation: str = "swiglu",
        expert_map: Tensor | None = None,
        round_inputs: bool = True,
        **options: Any,
    ) -> None:
        self.weights = _on(device, up), _on(device, down)
        self._options: dict[str, Any] = options | {"activation": activation}
        self._count, self._round_inputs = down.quantized.shape[0], round_inputs
        # An index of -1, which marks padding, then finds -1.
        self._map = None if expert_map is None else torch.cat([expert_map, expert_map.new([-1])])
        widens = not round_inputs and any(isinstance(x, EightBit) for x in self.weights)
        self.layout = [*map(_layout, self.weights), round_inputs]
        self._is_fused = up.quantized.shape[0] == self._count and not widens
        if not self._is_fused and activation not in (*_GATES, "relu2"):
            raise ValueError(
                f"{activation} needs gate and up in one matrix, and 8-bit experts to round inputs"
            )

    def __call__(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        if self._map is not None:
            indices = self._map[indices]
        if self._is_fused:
            (up, up_scale), (down, down_scale) = map(_operands, self.weights)
            operands = x, indices, weights, up, down
            return moe(*operands, up_scale=up_scale, down_scale=down_scale, **self._options)
        up_bias, down_bias = self._options.get("up_bias"), self._options.get("down_bias")
        first, second = map(self._projection, self.weights, (up_bias, down_bias))
        steps = first, self._activation, second
        return routed_experts(
            x, indices, weights, self._count, *steps, down_is_linear=down_bias is None
        )

    def _projection(self, stored: Any, bias: Tensor | None) -> Projection:
        widens = isinstance(stored, EightBit) and not self._round_inputs
        grouped = partial(widened.grouped, stored) if widens else stored.grouped
        if stored.shape[0] != self._count:
            grouped = partial(by_halves, grouped)
        return lambda rows, offs: grouped(rows, offs, bias)

    def _activation(self, rows: Tensor) -> Tensor:
        if self._options["activation"] == "relu2":
            return relu(rows).square()
        gate, up = rows.chunk(2, -1)
        return _GATES[self._options["activation"]](gate) * up


def is_dense(weight: Weight) -> bool:
    return isinstance(weight.quantized, Tensor) and weight.scale is None


def _joined(weights: Sequence[Weight]) -> list[Weight]:
    """As few as hold the same values. Nested scales stay so where a merged GEMM can take them."""
    if len(weights) == 1 or (
        len(weights) <= MAX_MERGED
        and all(isinstance(x.quantized, Weight4bit) and x.quantized.nested for x in weights)
    ):
        return list(weights)
    plain = [_plain(weight) for weight in weights]
    runs = [plain[:1]]
    for previous, weight in itertools.pairwise(plain):
        if not can_join(previous, weight):
            runs.append([])
        runs[-1].append(weight)
    return [join(run) for run in runs]


def _plain(weight: Weight) -> Weight:
    q = weight.quantized
    if isinstance(q, PreshuffledWeight):
        return weight._replace(quantized=unshuffle(q))
    return Weight(q._plain()) if isinstance(q, PackedWeight) else weight


def _on(device: Device, weight: Weight) -> Stored | Tensor:
    q, scale, _ = weight
    if is_dense(weight):
        dense: Tensor = q.to(device).contiguous()
        return dense
    return store(q.to(device), scale)


def _product(weight: Any, static: Tensor | None, round_inputs: bool) -> Product:
    if isinstance(weight, Tensor):
        return lambda x, bias: linear(x, weight, bias)
    if isinstance(weight, WeightOnly):
        return weight.linear
    if static is None and not round_inputs:
        return partial(widened.linear, weight)
    scale = None if static is None else static.to(weight.device, torch.float32, copy=True)
    return lambda x, bias: weight.linear(x, scale, bias, False)


def _operands(weight: Stored | Tensor) -> tuple[Any, Tensor | None]:
    return (weight, None) if isinstance(weight, Tensor) else weight.operands()


def _layout(weight: Stored | Tensor) -> Any:
    return weight.shape if isinstance(weight, Tensor) else (weight.form, weight.layout)
