"""Times contenders in turns, with the cache cold. The commands and benchmarks/ share it."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import TypeVar

from wavefit import _abi
from wavefit._arrays import Array
from wavefit._frameworks import framework_of
from wavefit._library import check, lib

Calls = Sequence[Callable[[], object]]
"""The same call on each of several copies of its inputs."""

Turn = Callable[[], list[float]]
"""Runs a contender a few times, and gives microseconds for one call."""

Name = TypeVar("Name")
_COLD_BYTES = {False: 64e6, True: 400e6}
_TURNS = 3


def cold_copies(nbytes: float, on_gpu: bool) -> range:
    """Enough copies of an input that going through them all empties the cache."""
    return range(int(min(64, max(2, -(-_COLD_BYTES[on_gpu] // max(nbytes, 1))))))


def read_memory(array: Array) -> None:
    """Reads a contiguous array and keeps nothing: the floor for a GEMM that reads as much."""
    framework = framework_of(array, "array")
    device = framework.placement(array, "array").id
    memory = _abi.Buffer(framework.address(array), array.nbytes)
    check(lib.wavefit_read_memory(_abi.Device(*device), memory, framework.stream(device)))


def median_microseconds(contenders: Mapping[str, Calls], on_gpu: bool) -> dict[str, float]:
    """The median time of one call of each contender. A GPU's are timed inside a CUDA graph."""
    turns = {name: prepare(calls, on_gpu) for name, calls in contenders.items()}
    samples = samples_in_turns(turns, _TURNS)
    return {name: statistics.median(times) for name, times in samples.items()}


def prepare(calls: Calls, on_gpu: bool) -> Turn:
    return _graph_turn(calls) if on_gpu else _host_turn(calls)


def samples_in_turns(turns: Mapping[Name, Turn], rounds: int) -> dict[Name, list[float]]:
    samples: dict[Name, list[float]] = {name: [] for name in turns}
    for _ in range(rounds):
        for name, turn in turns.items():
            samples[name] += turn()
    return samples


def _host_turn(calls: Calls) -> Turn:
    def turn() -> list[float]:
        times = []
        for call in calls:
            start = time.perf_counter()
            call()
            times.append((time.perf_counter() - start) * 1e6)
        return times

    calls[-1]()
    return turn


def _graph_turn(calls: Calls) -> Turn:
    import torch

    calls[0]()
    torch.cuda.synchronize()
    repeated = list(calls) * max(1, 8 // len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in repeated:
            call()

    def turn() -> list[float]:
        time.sleep(0.02)  # lets the power limiter recover from the contender before
        events = [torch.cuda.Event(enable_timing=True) for _ in range(5)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        return [a.elapsed_time(b) * 1e3 / len(repeated) for a, b in pairwise(events)]

    return turn


class BriefGraphs:
    """Times thousands of contenders on one GPU, in a few milliseconds each.

    Its graphs are too short to empty the cache themselves, so a large read precedes each replay.
    That also keeps the GPU busy while the host launches the graph. Calls must be made on `stream`.
    """

    _REPLAYS, _FLUSH_BYTES = 5, 256 << 20

    def __init__(self) -> None:
        import torch

        self.stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        with torch.cuda.stream(self.stream):
            self._flush = torch.zeros(self._FLUSH_BYTES // 4, device="cuda").sum
            self._keeps_pool = self.prepare([self._flush])  # a pool ends with its last graph

    def prepare(self, calls: Calls) -> Turn:
        import torch

        calls[0]()  # loads kernels, and refuses before the capture if it is going to
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would first give all cached memory back, which takes far longer.
        graph.capture_begin(self._pool)
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()

        def turn() -> list[float]:
            events = [torch.cuda.Event(enable_timing=True) for _ in range(2 * self._REPLAYS)]
            spans = list(zip(events[::2], events[1::2], strict=True))
            graph.replay()
            for start, end in spans:
                self._flush()
                start.record()
                graph.replay()
                end.record()
            self.stream.synchronize()
            return [start.elapsed_time(end) * 1e3 / len(calls) for start, end in spans]

        return turn
