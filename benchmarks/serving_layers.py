"""Times the layers that vLLM calls, for a decoder block in int4, beside Humming's, to a CSV.

It needs a GPU and `humming-kernels`, but no vLLM.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gemm import check, random
from moe import MODELS, Model, first_token, routings_for

import wavefit as wf
from recording import Row, write_results
from wavefit._timing import Calls, cold_copies, median_microseconds
from wavefit.formats.base import Weight
from wavefit.integrations.vllm.layers import ExpertLayer, JoinedLinear

GROUP = 128
Call = Callable[[], object]
Contenders = dict[str, Calls]


class Block(NamedTuple):
    linear: list[tuple[tuple[int, ...], int]]  # the N of each projection that is joined, and K
    experts: Model | None
    tokens: tuple[int, ...]


BLOCKS = {
    "Llama-3-8B": Block(
        [((4096, 1024, 1024), 4096), ((4096,), 4096), ((14336, 14336), 4096), ((4096,), 14336)],
        None,
        (1, 32, 256, 4096),
    ),
    "Qwen3-30B-A3B": Block(
        [((4096, 512, 512), 2048), ((2048,), 4096)], MODELS["Qwen3-30B-A3B"], (1, 32, 256)
    ),
}


def int4(*shape: int) -> Weight:
    codes = torch.randint(16, shape, device="cuda", dtype=torch.uint8)
    scales = (1 + random(*shape[:-1], shape[-1] // GROUP).abs()) / 512
    return Weight(wf.pack_4bit(codes, scales, code="int4"))


def values(weight: Weight) -> torch.Tensor:
    return torch.as_tensor(wf.dequantize_4bit(weight.quantized, dtype=torch.float32))


class Humming:
    """A random layer on the rows `x`, with the configuration that Humming chooses for them."""

    def __init__(self, x: torch.Tensor, n: int, experts: int | None = None, top: int = 1) -> None:
        from humming.layer import HummingLayer
        from humming.testing.data import random_fill_tensor
        from humming.tune import get_heuristics_config

        schema = {"dtype": "int4", "group_size": GROUP, "has_zero_point": False}
        layer = HummingLayer(n, x.shape[1], schema, num_experts=experts, torch_dtype=x.dtype).cuda()
        for each in layer.parameters():
            random_fill_tensor(each.data)
        layer.transform()
        kind = "dense" if experts is None else "indexed"
        tuning = get_heuristics_config(layer.humming_config, shape_m=len(x) * top, gemm_type=kind)
        configs = json.dumps({"gemm_type": kind}), json.dumps(tuning)
        self.call: Any = partial(layer, x, compute_config=configs[0], tuning_config=configs[1])
        self._sorting, self._top = (experts, kind, tuning["block_shape"][0]), top

    def routed(self, indices: torch.Tensor) -> Call:
        """The tokens are sorted here, which is not timed."""
        from humming.testing.data import generate_moe_tensors

        *_, ids, experts, count = generate_moe_tensors(indices, *self._sorting)
        sorting = {"sorted_ids": ids, "expert_ids": experts, "num_tokens_padded": count}
        return partial(self.call, **sorting, top_k=self._top)


def in_turn(*calls: Call) -> None:
    for call in calls:
        call()


def linear(tokens: int, rows: tuple[int, ...], k: int, copies: int) -> Contenders:
    x, weights = random(tokens, k), [[int4(n, k) for n in rows] for _ in range(copies)]
    layers = [JoinedLinear(each, "cuda") for each in weights]
    expected = x.float() @ torch.cat([values(w) for w in weights[0]]).T
    check("a linear layer", layers[0](x), expected, 3.5e-3)
    return {
        "wavefit": [partial(layer, x) for layer in layers],
        "humming": [Humming(x, sum(rows)).call for _ in layers],
    }


def experts(tokens: int, model: Model, copies: int) -> Contenders:
    hidden, inner, count, top, _ = model
    up, down = int4(count, 2 * inner, hidden), int4(count, hidden, inner)
    layer, x = ExpertLayer(up, down, "cuda"), random(tokens, hidden)
    weights, routings, _ = routings_for(model, tokens)
    expected = first_token(x, routings[0], weights, values(up), values(down))
    check("the expert layer", layer(x, routings[0], weights)[0], expected, 0.016)
    routings = [routings[i % len(routings)].int() for i in range(copies)]
    peers = Humming(x, 2 * inner, count, top), Humming(random(tokens * top, inner), hidden, count)
    return {
        "wavefit": [partial(layer, x, indices, weights) for indices in routings],
        "humming": [partial(in_turn, *(p.routed(indices) for p in peers)) for indices in routings],
    }


def blocks(name: str, block: Block) -> Iterator[Row]:
    copies = len(cold_copies(sum(sum(rows) * k for rows, k in block.linear) / 2, on_gpu=True))
    for tokens in block.tokens:
        layers = [linear(tokens, rows, k, copies) for rows, k in block.linear]
        if block.experts:
            layers.append(experts(tokens, block.experts, copies))
        contenders = {
            who: [partial(in_turn, *(layer[who][i] for layer in layers)) for i in range(copies)]
            for who in layers[0]
        }
        yield name, (tokens,), median_microseconds(contenders, on_gpu=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    rows = (row for case in BLOCKS.items() for row in blocks(*case))
    write_results(parser.parse_args().output, rows)


if __name__ == "__main__":
    main()
