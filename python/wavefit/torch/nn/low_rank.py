"""LoRA on a layer of experts, without a dense copy of its weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wavefit.torch.functional import grouped_gemm
from wavefit.torch.nn.routing import Projection


class LowRank(NamedTuple):
    """Adds `scaling * b @ a` to a weight of [E, N, K]."""

    a: Tensor  # [E, rank, K]
    b: Tensor  # [E, N, rank]
    scaling: float

    def __call__(self, rows: Tensor, offs: Tensor) -> Tensor:
        a, b = self.a.to(rows.dtype), (self.b * self.scaling).to(rows.dtype)
        if rows.itemsize == 2:
            return grouped_gemm(grouped_gemm(rows, a.mT, offs), b.mT, offs)
        # No grouped GEMM has fp32 weights, so each row meets every expert's and keeps its own.
        index = torch.arange(rows.shape[0], dtype=offs.dtype, device=offs.device)
        is_own = (index[:, None] < offs) & (
            index[:, None] >= offs - offs.diff(prepend=offs[:1] * 0)
        )
        narrow = torch.einsum("tk,erk->ter", rows, a).masked_fill(~is_own[..., None], 0)
        return torch.einsum("ter,enr->tn", narrow, b)


def adapted(projection: Projection, adapters: Sequence[LowRank]) -> Projection:
    return lambda rows, offs: sum((each(rows, offs) for each in adapters), projection(rows, offs))
