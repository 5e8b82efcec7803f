"""Captures a function as a CUDA or HIP graph."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

lock = threading.RLock()
"""Held to capture, and to sample: during a capture, PyTorch 2.11 fails other threads' draws."""
_unguarded: list[None] = []


@contextlib.contextmanager
def no_captures() -> Iterator[None]:
    """For code that may sample without the lock."""
    with lock:
        _unguarded.append(None)
    try:
        yield
    finally:
        _unguarded.pop()


def may_capture_now() -> bool:
    """It stays true while the lock is held."""
    return not _unguarded


def exist_on(device: torch.device) -> bool:
    return device.type == "cuda"


def stream_of(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


class HostAccessError(RuntimeError):
    pass


class RefuseHostAccess(TorchDispatchMode):
    """Finds beforehand what a capture would fail on, since PyTorch recovers badly from that."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        if func is aten.index.Tensor:
            waits = any(index.dtype is torch.bool for index in tensors[1:])
        else:
            waits = not _NEED_VALUES.isdisjoint(func.tags)
        if func in (aten._to_copy.default, aten.copy_.default):
            copies = any(x.device != result.device for x in tensors)
        elif func is aten.lift_fresh.default:
            copies = not result.is_cpu
        else:
            copies = len({x.device for x in tensors if x.ndim}) > 1
        if waits or copies:
            raise HostAccessError(f"{func} needs the host")
        return result


class FillScalars(TorchFunctionMode):
    """Fills where `torch.tensor(0.0, device=...)` would copy, as in transformers 5.17's masks."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and len(args) == 1 and type(args[0]) in (bool, int, float):
            return torch.full((), args[0], **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def capture(function: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """What replays `function`, which has run before, on the stream that is current now.

    Every replay returns the same tensor. The caller holds the lock.
    """
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    with torch.cuda.device(device):
        torch.cuda.empty_cache()  # only this returns the memory of dropped graphs
        caller, side = torch.cuda.current_stream(), _side_stream(device, stream_of(device))
        side.wait_stream(caller)
        with torch.cuda.stream(side), _no_collection():
            # Unlike the default mode, this lets other threads go on using the device.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                _end_capture(graph, pool, device)
        caller.wait_stream(side)

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


@functools.cache
def _side_stream(device: torch.device, caller: int) -> Any:
    """Graphs from one stream share cuBLAS's workspace, so they must also replay on one."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Destroying an old graph would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _end_capture(graph: Any, pool: Any, device: torch.device) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # PyTorch may have left its allocator and its generator in their capturing states.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device.index, pool)
        spare = torch.cuda.CUDAGraph()
        spare.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=device)
        spare.capture_end()
        raise
