"""`merged_gemm_4bit` as an operator, so that a compiler can see it. It has no gradient."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wavefit._decoder import merged_gemm_4bit
from wavefit._weight4bit import Weight4bit
from wavefit.torch.ops import four_bit

MAX_MERGED = 3


class Merged:
    """Multiplies one input by each of `weights`, and puts the results side by side."""

    def __init__(self, weights: Sequence[Weight4bit]) -> None:
        self._arguments = (
            [x for q in weights for x in q._arrays.values()],
            [len(q._arrays) for q in weights],
            [q.shape[0] for q in weights],
            ",".join(four_bit.weight_arguments(q)[-2] for q in weights),
            [q.block_size for q in weights],
        )

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y: Tensor = _operator(x, *self._arguments, bias)
        return y


@torch.library.custom_op("wavefit_vllm::merged_gemm_4bit", mutates_args=())
def _operator(
    a: Tensor,
    arrays: Sequence[Tensor],
    counts: Sequence[int],
    rows: Sequence[int],
    codes: str,
    block_sizes: Sequence[int],
    bias: Tensor | None,
) -> Tensor:
    remaining, weights = iter(arrays), []
    for count, n, code, size in zip(counts, rows, codes.split(","), block_sizes, strict=True):
        own = *itertools.islice(remaining, count), *[None] * (len(four_bit.ARRAYS) - count)
        weights.append(four_bit.weight_of(*own, (n, a.shape[-1]), code, size))
    biases = None if bias is None else bias.split_with_sizes(rows)
    y: Tensor = merged_gemm_4bit(a, weights, biases)
    return y


@_operator.register_fake
def _fake(a: Tensor, arrays: Any, counts: Any, rows: Sequence[int], *_: Any) -> Tensor:
    return a.new_empty((*a.shape[:-1], sum(rows)))
