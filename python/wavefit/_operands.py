"""What the operations share in handling outputs and workspaces."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from wavefit import _abi
from wavefit._frameworks import Array, Framework, Placement
from wavefit._library import check


def target_for(out: Array, framework: Framework, **inputs: Array | None) -> Array:
    """`out` itself, or a stand-in for a view that the library might not be able to address."""
    framework.require(out, "out")
    framework.check_writable(out, "out")
    if framework.is_contiguous(out) and framework.address(out) % out.itemsize == 0:
        return out
    if framework.repeats_elements(out):
        raise ValueError("out has a stride of 0, but its elements must lie apart")
    # The library will not see `out`, so its rule is applied here.
    written = framework.footprint(out)
    for name, array in inputs.items():
        read = range(0) if array is None else framework.footprint(array)
        if max(written.start, read.start) < min(written.stop, read.stop):
            raise ValueError(f"out overlaps {name} in memory, but must lie apart from it")
    return framework.empty_like(out, out.shape)


def delivered(target: Array, out: Array | None, framework: Framework) -> Array:
    """What an operation that wrote `target` returns to a caller who gave `out`."""
    if out is None:
        return target
    if target is not out:
        out[...] = target
    framework.mark_written(out)
    return out


def run_with_workspace(
    query: Callable[..., int],
    run: Callable[..., int],
    operands: Sequence[Any],
    framework: Framework,
    placement: Placement,
    flags: Sequence[int] = (),
    workspace: Array | None = None,
) -> None:
    """`flags` end the options. Without a `workspace`, the framework lends what the call needs."""
    stream = framework.stream(placement.id)
    if workspace is not None:
        memory = _lent(workspace, framework, placement)
        check(run(*operands, _abi.workspace_options(stream, memory, flags)))
        return
    options = _abi.workspace_options(stream, (0, 0), flags)
    needed = ctypes.c_size_t()
    check(query(*operands, options, needed))
    if needed.value:
        workspace = framework.empty((needed.value,), "uint8", placement.device)
        memory = framework.address(workspace), needed.value
        options = _abi.workspace_options(stream, memory, flags)
    check(run(*operands, options))


def _lent(workspace: Array, framework: Framework, placement: Placement) -> tuple[int, int]:
    framework.require(workspace, "workspace")
    framework.check_writable(workspace, "workspace")
    where = framework.placement(workspace, "workspace")
    if where.id != placement.id:
        raise ValueError(
            f"workspace is on {where.device}, but the operands are on {placement.device}"
        )
    if not framework.is_contiguous(workspace):
        raise ValueError("workspace is a strided view, but must be contiguous")
    return framework.address(workspace), workspace.nbytes
