"""Greedy decoding with Llama 3 8B in NF4, beside bitsandbytes.

The layers are transformers' own. The loop around them is written here, so that one layer is
compiled for all and a whole step fits in one graph. The sides differ only in their linear layers.
"""

import argparse
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import bitsandbytes as bnb
import torch
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama

import wavefit as wf
from whole_models.comparison import Case, Step, Wrap, synchronize

CACHED_TOKENS = 256
_PROMPT_TOKENS = 128
_DTYPE = torch.bfloat16
_SIZES = {  # in full, and tiny
    "hidden_size": (4096, 128),
    "intermediate_size": (14336, 256),
    "num_hidden_layers": (32, 3),
    "num_attention_heads": (32, 4),
    "num_key_value_heads": (8, 2),
    "vocab_size": (128256, 512),
}


def _random(shape: Sequence[int], device: str) -> Tensor:
    return torch.empty(shape, dtype=_DTYPE, device=device).normal_(0, 0.02)


def _wavefit_linear(weight: Tensor) -> nn.Module:
    return wf.torch.Linear4bit.from_quantized(wf.quantize_4bit(weight))


def _bitsandbytes_linear(weight: Tensor) -> nn.Module:
    rows, columns = weight.shape
    layer = bnb.nn.Linear4bit(columns, rows, False, _DTYPE, quant_type="nf4", device="meta")
    dense = bnb.nn.Params4bit(weight, compress_statistics=True, quant_type="nf4", module=layer)
    # Some of its kernels take the default stream whichever is current, and would race the rest.
    synchronize()
    with torch.cuda.stream(torch.cuda.default_stream()) if weight.is_cuda else nullcontext():
        layer.weight = dense.to(weight.device)
    synchronize()
    return layer  # type: ignore[no-any-return]


def _layers(config: Any, linear: Callable[[Tensor], nn.Module], device: str) -> nn.ModuleList:
    torch.manual_seed(1)  # each side quantises the same weights
    layers = nn.ModuleList()
    for _ in range(config.num_hidden_layers):
        with torch.device("meta"):
            layer = llama.LlamaDecoderLayer(config, 0)  # another index would be compiled again
        for name, module in list(layer.named_modules()):
            if isinstance(module, nn.Linear):
                layer.set_submodule(name, linear(_random(module.weight.shape, device)))
            elif isinstance(module, llama.LlamaRMSNorm):
                module.weight = nn.Parameter(
                    torch.ones_like(module.weight, dtype=_DTYPE, device=device)
                )
        layers.append(layer)
    return layers.eval()


@dataclass
class _LayerCache:
    """One layer's part of a static cache."""

    keys: Tensor
    values: Tensor
    position: Tensor

    def update(
        self, keys: Tensor, values: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self.position, keys)
        self.values.index_copy_(2, self.position, values)
        return self.keys, self.values


def _run_layer(
    layer: nn.Module, hidden: Tensor, mask: Tensor, angles: tuple[Tensor, ...], cache: _LayerCache
) -> Any:
    # The cache's keyword differs between releases of transformers, and its place does not.
    return layer(hidden, mask, None, cache, position_embeddings=angles)


class _Decoder:
    """All that the sides share, for one batch size. The head stays in bf16, as both leave it."""

    def __init__(self, config: Any, batch: int, device: str) -> None:
        self.embedding, self.head = (
            _random((config.vocab_size, config.hidden_size), device) for _ in range(2)
        )
        self.norm = llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps).to(device, _DTYPE)
        self.slots = torch.arange(CACHED_TOKENS, device=device)
        self.angles = llama.LlamaRotaryEmbedding(config).to(device)(self.head, self.slots[None])
        self.first_tokens = torch.randint(config.vocab_size, (batch, 1), device=device)
        self.tokens, self.position = self.first_tokens.clone(), self.slots[:1] + _PROMPT_TOKENS
        shape = batch, config.num_key_value_heads, CACHED_TOKENS, config.head_dim
        prompt = partial(torch.randn, shape, dtype=_DTYPE, device=device)
        self.caches = [
            _LayerCache(prompt(), prompt(), self.position) for _ in range(config.num_hidden_layers)
        ]

    def reset(self) -> None:
        self.tokens.copy_(self.first_tokens)
        self.position.fill_(_PROMPT_TOKENS)

    def side(self, layers: nn.ModuleList, wrap: Wrap) -> Step:
        run_layer = wrap(_run_layer)

        @torch.no_grad()
        def step() -> list[Tensor]:
            hidden = nn.functional.embedding(self.tokens, self.embedding)
            mask = (self.slots <= self.position).view(1, 1, 1, -1)
            angles = tuple(table.index_select(1, self.position) for table in self.angles)
            for layer, cache in zip(layers, self.caches, strict=True):
                hidden = run_layer(layer, hidden, mask, angles, cache)
            logits = nn.functional.linear(self.norm(hidden), self.head)
            self.tokens.copy_(logits.argmax(-1))
            # A full cache starts again after the prompt. Attention reads all of it at any position.
            self.position.add_(1).remainder_(CACHED_TOKENS).clamp_(min=_PROMPT_TOKENS)
            return [logits]

        return step


def _bytes_in_use() -> int:
    """On the GPU. The allocator also sees what a state dict would leave out."""
    gc.collect()
    return int(torch.cuda.memory_stats().get("requested_bytes.all.current", 0))


def cases(args: argparse.Namespace, device: str) -> Iterator[Case]:
    config = llama.LlamaConfig(
        **{name: sizes[args.tiny] for name, sizes in _SIZES.items()},
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
        attn_implementation="sdpa",
    )
    layers, weight_bytes = {}, {}
    for name, linear in (("wavefit", _wavefit_linear), ("bitsandbytes", _bitsandbytes_linear)):
        before = _bytes_in_use()
        layers[name] = _layers(config, linear, device)
        held = _bytes_in_use() - before
        if device == "cpu":
            held = sum(tensor.nbytes for tensor in layers[name].state_dict().values())
        shared = (2 * config.vocab_size + 1) * config.hidden_size * _DTYPE.itemsize
        weight_bytes[name] = held + shared
    for batch in args.batches:
        decoder = _Decoder(config, batch, device)
        sides = {name: partial(decoder.side, own) for name, own in layers.items()}
        # 32 random layers amplify bf16's rounding to 0.05 or more. Unrelated logits differ by 1.4.
        yield Case(f"batch {batch}", sides, batch, 0.3, 1, decoder.reset, weight_bytes)
