"""An expert layer of Qwen3-30B-A3B with its router, forward and backward, beside `grouped_mm`."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

import wavefit.torch  # noqa: F401  (registers the implementation)
from whole_models.comparison import Case, Step, Wrap

_SIZES = {  # in full, and tiny
    "hidden_size": (2048, 64),
    "moe_intermediate_size": (768, 32),
    "num_experts": (128, 8),
    "num_experts_per_tok": (8, 2),
}
_TOKENS = 4096, 48


def _block(implementation: str, tiny: bool) -> Any:
    sizes = {name: sizes[tiny] for name, sizes in _SIZES.items()}
    config = qwen.Qwen3MoeConfig(
        **sizes, norm_topk_prob=True, experts_implementation=implementation
    )
    with torch.device("meta"):
        return qwen.Qwen3MoeSparseMoeBlock(config)


def _forward(block: nn.Module, x: Tensor) -> Any:
    return block(x)


def _side(block: nn.Module, x: Tensor, gradient: Tensor, wrap: Wrap) -> Step:
    forward, leaves = wrap(_forward), [x, *block.parameters()]

    def step() -> list[Tensor]:
        y = forward(block, x)
        return [y.detach(), *torch.autograd.grad(y, leaves, gradient)]

    return step


def cases(args: argparse.Namespace, device: str) -> Iterator[Case]:
    torch.manual_seed(0)
    random = partial(torch.randn, dtype=torch.bfloat16, device=device)
    blocks = {name: _block(name, args.tiny) for name in ("wavefit", "grouped_mm")}
    weights = {name: random(w.shape) * 0.02 for name, w in blocks["wavefit"].named_parameters()}
    for block in blocks.values():
        block.load_state_dict(weights, assign=True)
    tokens = _TOKENS[args.tiny]
    shape = 1, tokens, _SIZES["hidden_size"][args.tiny]
    x, gradient = random(shape, requires_grad=True), random(shape)
    sides = {name: partial(_side, block, x, gradient) for name, block in blocks.items()}
    yield Case(f"{tokens} tokens", sides, tokens, limit=0.03)
