"""A mixture-of-experts layer whose experts are sharded over a process group."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from wavefit.torch.nn.experts import ExpertsWeight, experts_forward, is_experts
from wavefit.torch.nn.routing import _check, route
from wavefit.torch.nn.shards import Part
from wavefit.torch.parallel.collectives import AllToAll
from wavefit.torch.parallel.sharded import Sharded, even_sizes, rank_and_size


class ParallelExperts(Sharded):
    """Keeps this process's share of `experts`, a transformers layer that all must give alike.

    It is called as that layer is. Each process gives its own tokens, which travel to their experts
    and back by all-to-all. `local` holds this process's experts, and `sizes` every process's count.
    """

    def __init__(self, experts: Any, group: Any = None) -> None:
        super().__init__()
        if not is_experts(experts):
            kind = type(experts).__name__
            raise TypeError(f"experts is a {kind}, but must be a transformers layer of experts")
        self._rank, count = rank_and_size(group)
        self.group, self.num_experts, self.training = group, experts.num_experts, experts.training
        self.sizes = even_sizes(self.num_experts, count, 1, "num_experts")
        self.local = _shard_experts(experts, self._part)

    @property
    def _part(self) -> Part:  # type: ignore[override]
        return Part(0, self.sizes, self._rank)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        _check(hidden_states, top_k_index, top_k_weights)
        routing = route(top_k_index, self.num_experts)
        sent, received, experts = self._count_rows(routing.offs)
        used = sum(sent)  # skipped slots come last, and stay here

        def there(rows: Tensor) -> Any:
            return AllToAll.apply(rows[:used], self.group, (sent, received))

        rows = there(routing.permute(hidden_states, hidden_states.dtype))
        weights = there(routing.permute_weights(top_k_weights))
        results = experts_forward(self.local, rows, experts[:, None], weights)
        results = AllToAll.apply(results, self.group, (received, sent))
        results = nn.functional.pad(results, (0, 0, 0, top_k_index.numel() - used))
        return routing.unpermute(results, hidden_states.dtype)

    def extra_repr(self) -> str:
        return f"sizes={self.sizes}"

    def _count_rows(self, offs: Tensor) -> tuple[list[int], list[int], Tensor]:
        """The rows to send to and receive from each process, and each received row's expert."""
        own, processes = self.sizes[self._rank], len(self.sizes)
        outgoing = offs.diff(prepend=offs.new_zeros(1))
        incoming = AllToAll.apply(outgoing, self.group, (list(self.sizes), [own] * processes))
        counts = torch.cat([outgoing, incoming]).cpu()  # the one wait for the device
        runs = counts.split([*self.sizes, *[own] * processes])
        totals = [int(run.sum()) for run in runs]
        sent, received = totals[:processes], totals[processes:]
        experts = torch.arange(own, device=offs.device).repeat(processes)
        return sent, received, experts.repeat_interleave(incoming, output_size=sum(received))


def _shard_experts(experts: Any, part: Part) -> nn.Module:
    parameters, modules = {}, {}
    for name, x in experts._parameters.items():
        if x is not None and x.shape[:1] != (experts.num_experts,):
            raise _cannot_shard(name)
        parameters[name] = None if x is None else part.of_parameter(x)
    for name, child in experts._modules.items():
        if isinstance(child, ExpertsWeight):
            child = child.shard(part)
        elif list(child.parameters()):
            raise _cannot_shard(name)
        modules[name] = child
    # What a copy finds in the memo, it takes in place of the original.
    memo = {id(experts._parameters): parameters, id(experts._modules): modules}
    local: Any = copy.deepcopy(experts, memo | {id(experts.config): experts.config})
    local.num_experts = part.size
    return local  # type: ignore[no-any-return]


def _cannot_shard(name: str) -> ValueError:
    return ValueError(
        f"experts.{name} is no weight or bias for each expert, so it cannot be divided"
    )
