"""Times whole expert layers on a GPU, beside a read of the weights and a dense GEMM, to a CSV."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gemm import check, random, reads
from torch import Tensor

import wavefit as wf
from recording import Row, write_results
from wavefit._timing import Calls, median_microseconds
from wavefit.torch.nn.recipe import Recipe


class Model(NamedTuple):
    hidden: int
    inner: int
    experts: int
    top: int
    schemes: tuple[str, ...]


MODELS = {
    "Qwen3-30B-A3B": Model(2048, 768, 128, 8, ("bf16", "int4", "nf4")),
    "gpt-oss-20b": Model(2880, 2880, 32, 4, ("mxfp4",)),
    "Mixtral-8x7B": Model(4096, 14336, 8, 2, ("int4",)),
    "DeepSeek-V3/8": Model(7168, 2048, 32, 4, ("fp8",)),
}
TOKENS = 1, 8, 64, 256, 512, 4096


class Weight:
    def __init__(self, scheme: str, *shape: int) -> None:
        self.values = random(*shape) * shape[-1] ** -0.5
        self.operands: tuple[Any, Tensor | None] = self.values, None
        if scheme != "bf16":
            stored = Recipe(scheme, scaling="block" if scheme == "fp8" else "row").quantized(
                self.values
            )
            self.operands, self.values = stored.operands(), stored.dequantize(torch.bfloat16)


def routings_for(model: Model, tokens: int) -> tuple[Tensor, list[Tensor], int]:
    """The routing weights, the indices for several calls, and how many experts each call uses.

    Each call takes the experts that those before it did not, so the cache is cold.
    """
    weights, chosen = random(tokens, model.experts).float().softmax(1).topk(model.top)
    used, chosen = chosen.unique(return_inverse=True)
    firsts = range(0, model.experts, len(used))
    return weights, [(chosen + first) % model.experts for first in firsts], len(used)


def first_token(x: Tensor, indices: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
    gate, value = (up[indices[0]].float() @ x[0].float()).chunk(2, 1)
    hidden = torch.nn.functional.silu(gate) * value * weights[0, :, None]
    return torch.einsum("ehi,ei->h", down[indices[0]].float(), hidden)


def layers(name: str, model: Model, scheme: str) -> Iterator[Row]:
    up = Weight(scheme, model.experts, 2 * model.inner, model.hidden)
    down = Weight(scheme, model.experts, model.hidden, model.inner)
    (w_up, up_scale), (w_down, down_scale) = up.operands, down.operands
    layer = partial(wf.moe, up=w_up, down=w_down, up_scale=up_scale, down_scale=down_scale)
    for tokens in TOKENS:
        x = random(tokens, model.hidden)
        weights, routings, used = routings_for(model, tokens)
        expected = first_token(x, routings[0], weights, up.values, down.values)
        limit = 0.12 if scheme == "fp8" else 0.016
        check(f"{name} in {scheme}", layer(x, routings[0], weights)[0], expected, limit)
        contenders: dict[str, Calls] = {
            "wavefit": [partial(layer, x, indices, weights) for indices in routings],
            "floor": reads((w_up.nbytes + w_down.nbytes) * used // model.experts),
        }
        if tokens == TOKENS[-1]:
            rows, w = (
                random(tokens * model.top, model.hidden),
                random(3 * model.inner, model.hidden),
            )
            contenders["dense"] = [partial(torch.mm, rows, w.T)]
        shape = tokens, model.hidden, model.inner
        yield f"{name} {scheme}", shape, median_microseconds(contenders, on_gpu=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    cases = ((name, model, scheme) for name, model in MODELS.items() for scheme in model.schemes)
    write_results(parser.parse_args().output, (row for case in cases for row in layers(*case)))


if __name__ == "__main__":
    main()
