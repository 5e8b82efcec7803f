"""What the operations share in handling outputs and workspaces."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from wavefit import _abi
from wavefit._frameworks import Array, Framework, Placement
from wavefit._library import check


def target_for(out: Array, framework: Framework) -> Array:
    """`out` itself, or a stand-in for a view that the library might not be able to address."""
    framework.require(out, "out")
    framework.check_writable(out, "out")
    if framework.is_contiguous(out) and framework.address(out) % out.itemsize == 0:
        return out
    if framework.repeats_elements(out):
        raise ValueError("out has a stride of 0, but its elements must lie apart")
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
) -> None:
    """For an operation whose options are only a stream and a workspace."""
    needed = ctypes.c_size_t()
    check(query(*operands, None, needed))
    workspace = (
        framework.empty((needed.value,), "uint8", placement.device) if needed.value else None
    )
    memory = (0, 0) if workspace is None else (framework.address(workspace), needed.value)
    check(run(*operands, _abi.quantize_options(framework.stream(placement.id), memory)))
