"""Expert layers that transformers does not run through `experts_implementation`.

Such a layer takes the usual form for as long as it is quantised, and gets its own back afterwards.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wavefit.torch.functional import grouped_gemm, moe
from wavefit.torch.nn.activations import gated_activation
from wavefit.torch.nn.experts import dense_weights, experts_forward
from wavefit.torch.nn.routing import routed_experts

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


def _llama4(block: Any, hidden_states: Tensor, experts: Experts) -> Any:
    """Its routing weights multiply the experts' inputs, so each slot is a token of its own."""
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    indices = logits.topk(block.top_k).indices
    rows = (x[:, None] * scores.gather(1, indices)[..., None]).flatten(0, 1)
    routed = experts(rows, indices.view(-1, 1), torch.ones_like(rows[:, :1]))
    return block.shared_expert(x) + routed.unflatten(0, indices.shape).sum(1), logits


def _dbrx(block: Any, hidden_states: Tensor, experts: Experts) -> Any:
    weights, indices = block.route_tokens_to_experts(block.router(hidden_states))
    return experts(hidden_states, indices, weights)


def _jetmoe(block: Any, hidden_states: Tensor, experts: Experts) -> Any:
    logits = block.router(hidden_states.flatten(0, -2))[-1]
    chosen, indices = logits.topk(block.router.top_k)
    return experts(hidden_states, indices, chosen.softmax(1)) + block.bias


class Llama4Block(nn.Module):
    def forward(self: Any, hidden_states: Tensor) -> Any:
        return _llama4(self, hidden_states, self.experts)


class JetMoeBlock(nn.Module):
    def forward(self: Any, layer_input: Tensor) -> Any:
        return _jetmoe(self, layer_input, self.experts)


class Layout(NamedTuple):
    """Paths start at the block, which holds the router too."""

    model_type: str
    sources: dict[str, tuple[str, ...]]  # of each weight in the usual form
    activation: str
    num_experts: str
    forward: Callable[[Any, Tensor, Experts], Any]
    block: type | None = None  # if the block's own `forward` cannot call the usual form
    is_transposed: bool = False
    down_is_like_up: bool = False  # [E, I, H], though up is not transposed

    @property
    def paths(self) -> list[str]:
        return [path for paths in self.sources.values() for path in paths]

    def fused(self, name: str, parts: Sequence[Tensor], count: int) -> Tensor:
        parts = [part.reshape(count, -1, part.shape[-1]) for part in parts]
        whole = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        return whole.mT if self._is_flipped(name) else whole

    def parts(self, name: str, fused: Tensor) -> Sequence[Tensor]:
        return (fused.mT if self._is_flipped(name) else fused).chunk(len(self.sources[name]), 1)

    def _is_flipped(self, name: str) -> bool:
        return self.down_is_like_up and name == "down_proj"


LAYOUTS = {
    "Llama4TextMoe": Layout(
        "llama4",
        {"gate_up_proj": ("experts.gate_up_proj",), "down_proj": ("experts.down_proj",)},
        "experts.act_fn",
        "num_experts",
        _llama4,
        Llama4Block,
        is_transposed=True,
    ),
    "DbrxFFN": Layout(
        "dbrx",
        {"gate_up_proj": ("experts.mlp.w1", "experts.mlp.v1"), "down_proj": ("experts.mlp.w2",)},
        "experts.mlp.activation_fn",
        "experts.num_experts",
        _dbrx,
        down_is_like_up=True,
    ),
    "JetMoeMoE": Layout(
        "jetmoe",
        {"gate_up_proj": ("input_linear.weight",), "down_proj": ("output_linear.weight",)},
        "activation",
        "router.num_experts",
        _jetmoe,
        JetMoeBlock,
    ),
}


class StackedExperts(nn.Module):
    """It keeps the block's former class and children, and the shapes of their weights."""

    has_gate, has_bias = True, False

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block_class, self.config, self.training = (
            type(block),
            SimpleNamespace(),
            block.training,
        )
        self.act_fn = attrgetter(self.layout.activation)(block)
        self.num_experts = attrgetter(self.layout.num_experts)(block)
        self.is_transposed = self.layout.is_transposed
        self.shapes = {path: block.get_parameter(path).shape for path in self.layout.paths}
        self.replaced = {x: block._modules[x] for x in (p.partition(".")[0] for p in self.shapes)}

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.block_class.__name__]

    def _default_apply_gate(self, both: Tensor) -> Any:
        return _gated(self.act_fn, both)

    _apply_gate = _default_apply_gate

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        y = experts_forward(self, hidden_states.flatten(0, -2), top_k_index, top_k_weights)
        return y.view(hidden_states.shape)


def _gated(activation: Any, both: Tensor) -> Any:
    gate, up = both.chunk(2, -1)
    return activation(gate) * up


def layout_of(block: nn.Module) -> Layout | None:
    """None unless it has its own form, with no adapter."""
    layout = LAYOUTS.get(type(block).__name__)
    if layout is None or not type(block).__module__.startswith("transformers."):
        return None
    return layout if set(layout.paths) <= dict(block.named_parameters()).keys() else None


def stacked_blocks(model: nn.Module) -> Iterator[tuple[str, list[str]]]:
    """The name of each block that `fuse` takes, and those of the modules that have its weights."""
    for name, block in model.named_modules():
        if layout := layout_of(block):
            yield name, [f"{name}.{path}".lstrip(".").rpartition(".")[0] for path in layout.paths]


def dense_forward(block: nn.Module, layout: Layout, hidden_states: Tensor) -> Any:
    """On the block's own weights, in place."""
    count, function = attrgetter(layout.num_experts, layout.activation)(block)
    views = (
        layout.fused(name, [attrgetter(path)(block)], count)
        for name, paths in layout.sources.items()
        for path in paths
    )
    *up, down = (w.mT if layout.is_transposed else w for w in views)

    def project(matrices: Sequence[Tensor], rows: Tensor, offs: Tensor) -> Tensor:
        parts = [grouped_gemm(rows, w.mT, offs) for w in matrices]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def experts(x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        routed = x.flatten(0, -2), indices, weights
        if name := gated_activation(function):
            gate = up[0] if len(up) > 1 else None
            return moe(*routed, up[-1], down, gate=gate, activation=name).view(x.shape)
        steps = partial(project, up), partial(_gated, function), partial(project, [down])
        return routed_experts(*routed, count, *steps).view(x.shape)

    return layout.forward(block, hidden_states, experts)


def fuse(block: Any) -> StackedExperts:
    experts = StackedExperts(block)
    for name, paths in experts.layout.sources.items():
        parts = [block.get_parameter(path) for path in paths]
        whole = experts.layout.fused(name, [x.detach() for x in parts], experts.num_experts)
        setattr(experts, name, nn.Parameter(whole, parts[0].requires_grad))
    for path in experts.shapes:
        _assign(block, path, None)
    for child in experts.replaced:
        delattr(block, child)
    block.experts = experts
    _set_class(block, experts.layout.block or type(block))
    return experts


def unfuse_dense(model: nn.Module) -> None:
    """Undoes `fuse` wherever the experts are dense and have no adapter."""
    for block in list(model.modules()):
        experts = block._modules.get("experts")
        if not isinstance(experts, StackedExperts) or len(dense_weights(experts)) < 2:
            continue
        del block.experts
        for child, module in experts.replaced.items():
            setattr(block, child, module and module.train(experts.training))
        for name, paths in experts.layout.sources.items():
            whole = experts._parameters.pop(name)
            assert whole is not None
            for path, part in zip(paths, experts.layout.parts(name, whole.detach()), strict=True):
                own = part.contiguous().view(experts.shapes[path])
                _assign(block, path, nn.Parameter(own, whole.requires_grad))
        _set_class(block, experts.block_class)


@contextlib.contextmanager
def fusing(model: nn.Module, names: Sequence[str]) -> Iterator[None]:
    """Those of these blocks that are not quantised meanwhile are as they were afterwards."""
    try:
        for name in names:
            fuse(model.get_submodule(name))
        yield
    finally:
        unfuse_dense(model)


def _assign(block: nn.Module, path: str, weight: nn.Parameter | None) -> None:
    owner, _, name = path.rpartition(".")
    setattr(block.get_submodule(owner), name, weight)


def _set_class(block: Any, kind: Any) -> None:
    block.__class__ = kind
    if hasattr(block, "_old_forward"):  # which accelerate's hook calls
        block._old_forward = kind.forward.__get__(block)
