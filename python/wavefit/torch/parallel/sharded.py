"""What the modules that hold one rank's shard share."""

import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from wavefit.torch.nn.shards import Part


class Sharded(nn.Module):
    """A module that holds one process's part. Its state dict says which, and it loads no other."""

    _part: Part

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self._part.axis, self._part.rank, *self._part.sizes], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """It was checked before anything was loaded."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        key, own = prefix + "_extra_state", self.get_extra_state()
        state = state_dict.get(key, own)  # release 0.1.0 saved none
        if state.tolist() != own.tolist():
            axis, rank, *sizes = state.tolist()
            raise ValueError(
                f"{key!r} says that this is process {rank}'s part of {sizes} along axis {axis}, "
                f"but the layer is process {self._part.rank}'s of {list(self._part.sizes)} along "
                f"axis {self._part.axis}"
            )
        super()._load_from_state_dict(state_dict | {key: state}, prefix, *rest)


def even_sizes(total: int, parts: int, multiple: int, name: str) -> tuple[int, ...]:
    """As equal as cuts at multiples of `multiple` allow."""
    if type(multiple) is not int or multiple < 1:
        raise ValueError(f"multiple is {multiple!r}, but must be a positive integer")
    units = -(-total // multiple)
    if units < parts:
        raise ValueError(
            f"{name} is {total}, but {parts} processes need more than {(parts - 1) * multiple}"
        )
    ends = [min(-(-units * rank // parts) * multiple, total) for rank in range(parts + 1)]
    return tuple(end - start for start, end in itertools.pairwise(ends))


def rank_and_size(group: Any) -> tuple[int, int]:
    """This process's rank, and the group's size."""
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError("there is no process group; call torch.distributed.init_process_group")
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError(f"process {dist.get_rank()} is not in group")
    return rank, dist.get_world_size(group)
