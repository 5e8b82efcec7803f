"""The GEMMs of a transformer's layers, from its config.json.

Projections that share an input are joined, and tensor parallelism splits the heads, the hidden
layers of the MLPs and the vocabulary, as serving engines do.
"""

import argparse
from dataclasses import replace
from typing import Any

from wavefit._checkpoints import json_object
from wavefit.cli.arguments import Problem
from wavefit.cli.spreadsheet import read_text

Layer = tuple[int, int]
"""N and K."""


class Model:
    """One rank's share of the layers of a config."""

    def __init__(self, config: dict[str, Any], tp: int) -> None:
        self.config, self.tp = config, tp
        self.hidden = self.size("hidden_size")
        self.experts = self.size("n_routed_experts", "num_local_experts", "num_experts", default=0)

    def size(self, *names: str, default: int | None = None) -> int:
        """The first of `names` that the model has."""
        for name in names:
            value = self.config.get(name)
            if value is None:
                continue
            if type(value) is not int or not (value > 0 or value == default == 0):
                raise ValueError(f"{name} is {value!r}, but must be a positive integer")
            return value
        if default is None:
            raise ValueError(f"{names[0]} is missing")
        return default

    def share(self, *names: str) -> int:
        size = self.size(*names)
        if size % self.tp:
            name = next(name for name in names if self.config.get(name))
            raise ValueError(f"{name} is {size}, which --tp {self.tp} does not divide")
        return size // self.tp

    def attention(self) -> list[Layer]:
        heads, all_heads = self.share("num_attention_heads"), self.size("num_attention_heads")
        if latent := self.size("kv_lora_rank", default=0):
            return self._latent_attention(heads, latent)
        width = self.size("head_dim", default=self.hidden // all_heads)
        kv_heads = max(self.size("num_key_value_heads", default=all_heads) // self.tp, 1)
        return [((heads + 2 * kv_heads) * width, self.hidden), (self.hidden, heads * width)]

    def _latent_attention(self, heads: int, latent: int) -> list[Layer]:
        plain, rotary, value = map(
            self.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        )
        query_rank = self.size("q_lora_rank", default=0)
        return [
            (query_rank + latent + rotary, self.hidden),
            (heads * (plain + rotary), query_rank or self.hidden),
            (heads * (plain + value), latent),
            (self.hidden, heads * value),
        ]

    def _mlp(self, width: int) -> list[Layer]:
        return [(2 * width, self.hidden), (self.hidden, width)] if width else []

    def _expert_width(self) -> int:
        return self.share("moe_intermediate_size", "intermediate_size") if self.experts else 0

    def dense_mlps(self) -> list[Layer]:
        if not self.experts:
            return self._mlp(self.share("intermediate_size"))
        layers = self._mlp(self.size("n_shared_experts", default=0) * self._expert_width())
        if self.size("shared_expert_intermediate_size", default=0):
            layers += self._mlp(self.share("shared_expert_intermediate_size"))
        if self.config.get("first_k_dense_replace") or self.config.get("mlp_only_layers"):
            layers += self._mlp(self.share("intermediate_size"))
        return layers

    def expert_mlp(self) -> list[Layer]:
        return self._mlp(self._expert_width())

    def head(self) -> list[Layer]:
        vocabulary = self.size("vocab_size", default=0)
        return [(-(-vocabulary // self.tp), self.hidden)] if vocabulary else []


def model_problems(args: argparse.Namespace) -> list[Problem]:
    """For each of `args.tokens`. Without an `args.op`, the model's quantisation chooses it."""
    try:
        config = json_object(read_text(args.config))
        return _problems(config | _section(config, "text_config"), args)
    except ValueError as error:
        raise ValueError(f"{args.config}: {error}") from None


def _section(config: dict[str, Any], name: str) -> dict[str, Any]:
    section = config.get(name)
    return section if isinstance(section, dict) else {}


def _problems(config: dict[str, Any], args: argparse.Namespace) -> list[Problem]:
    model = Model(config, args.tp)
    half = "fp16" if (config.get("dtype") or config.get("torch_dtype")) == "float16" else "bf16"
    linear = _linear(_section(config, "quantization_config"), half, args)
    experts = replace(linear, op="grouped", four_bit=linear.op == "gemm4", groups=model.experts)
    routed = model.size("num_experts_per_tok") if model.experts else 0
    kinds = [
        (linear, 1, model.attention() + model.dense_mlps()),
        (replace(experts, skewed=True), routed, model.expert_mlp()),
        (Problem("gemm", (), half), 1, model.head()),  # which quantisers leave alone
    ]
    return [
        replace(kind, shape=(tokens * copies, *layer))
        for kind, copies, layers in kinds
        for layer in layers
        for tokens in args.tokens
    ]


def _linear(quantization: dict[str, Any], half: str, args: argparse.Namespace) -> Problem:
    """A dense layer's problem, with no shape yet."""
    if args.op in ("grouped", "transpose"):
        raise ValueError(f"op is {args.op}, but a model's layers are gemm, scaled or gemm4")
    method = quantization.get("quant_method")
    op = args.op or (
        "scaled" if method == "fp8" else "gemm4" if quantization.get("load_in_4bit") else None
    )
    if op is None and quantization:
        raise ValueError(f"quant_method is {method!r}, so name the op: gemm, scaled or gemm4")
    problem = Problem.from_arguments(args, op or "gemm", ())
    if op != "scaled":
        return replace(problem, dtype=args.dtype or half)
    by_blocks = args.scaling is None and quantization.get("weight_block_size")
    return replace(problem, scaling="block") if by_blocks else problem
