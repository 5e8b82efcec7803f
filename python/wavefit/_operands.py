"""What the operations share in handling inputs, outputs and workspaces."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

from wavefit import _abi
from wavefit._arrays import Array, Framework, Placement, dtype_name, float_dtype_name
from wavefit._checks import UNCHECKED_ELEMENTS, check_results
from wavefit._library import WITH_WORKSPACE, check

MISMATCH = (0,)
"""Operands that do not fit together get an empty result, and the library then says why."""

_MAX_KINDS = 4096
_needed_workspace: set[tuple[bytes, bytes]] = set()


class Call:
    """Describes views as they are. It copies, and keeps, those that the library cannot address."""

    __slots__ = ("_copies", "framework")

    def __init__(self, framework: Framework) -> None:
        self.framework = framework
        self._copies: list[Array] = []

    def read(self, array: Array, name: str, dtype: int = 0) -> bytes:
        framework = self.framework
        framework.require(array, name)
        if not framework.is_addressable(array):
            array = framework.copy(array)
            self._copies.append(array)
        return framework.describe(array, name, dtype)

    def read_dense(self, array: Array, name: str, dtype: int = 0) -> bytes:
        """For an array that must be contiguous."""
        self.framework.require(array, name)
        self._copies.append(self.framework.dense(array, array.itemsize))
        return self.framework.describe(self._copies[-1], name, dtype)

    def read_rows(self, array: Array, name: str) -> bytes:
        """For an array whose leading axes the library joins into evenly spaced rows."""
        self.framework.require(array, name)
        return self.read_dense(array, name) if array.ndim > 2 else self.read(array, name)

    def read_optional(self, array: Array | None, name: str) -> bytes | None:
        return None if array is None else self.read(array, name)

    def read_offsets(self, offs: Array | None) -> bytes | None:
        if offs is None:
            return None
        self.framework.require(offs, "offs")
        if dtype_name(offs.dtype) != "int32":
            raise TypeError(f"offs is {dtype_name(offs.dtype)}, but must be int32")
        return self.read_dense(offs, "offs", _abi.INT32)

    def result(
        self, a: Array, shape: Sequence[int], out: Array | None, out_dtype: Any, accumulate: bool
    ) -> Array:
        """The array for the library to write."""
        framework = self.framework
        dtype = None if out_dtype is None else float_dtype_name(out_dtype, "out_dtype")
        if out is None:
            if accumulate:
                raise ValueError("accumulate is set, but there is no out to add to")
            if math.prod(shape) > UNCHECKED_ELEMENTS:
                check_results(shape)
            if dtype is None:
                return framework.empty_like(a, shape)
            return framework.empty(shape, dtype, framework.placement(a, "a").device)
        framework.require(out, "out")
        framework.check_writable(out, "out")
        if dtype is not None and dtype != dtype_name(out.dtype):
            raise TypeError(f"out is {dtype_name(out.dtype)}, but out_dtype is {dtype}")
        if framework.is_addressable(out):
            return out
        require_distinct_elements(out.shape, framework.byte_strides(out), out.itemsize)
        return framework.copy(out)

    def run(
        self, operation: str, a: Array, inputs: Sequence[Any], target: Array, *options: Any
    ) -> None:
        """`options` are the flags and the workspace."""
        framework = self.framework
        operands = *inputs, framework.describe(target, "out")
        run_with_workspace(operation, operands, framework, framework.placement(a, "a"), *options)


def linear_shape(a: Sequence[int], stored: Sequence[int], transpose: bool) -> tuple[int, ...]:
    if len(stored) != 2 or not a or a[-1] != stored[bool(transpose)]:
        return MISMATCH
    return (*a[:-1], stored[not transpose])


def require_distinct_elements(shape: Sequence[int], strides: Sequence[int], width: int = 1) -> None:
    """Each axis of `out` must step past all that the axes with shorter steps reach."""
    axes = [(abs(step), size) for step, size in zip(strides, shape, strict=True) if size > 1]
    for step, size in [] if 0 in shape else sorted(axes):
        if step < width:
            raise ValueError(
                f"out overlaps itself at a stride of {step}, but its elements must lie apart"
            )
        width += (size - 1) * step


def target_for(out: Array, framework: Framework, **inputs: Array | None) -> Array:
    """`out` itself, or a stand-in for a view that the library might not be able to address."""
    framework.require(out, "out")
    framework.check_writable(out, "out")
    if framework.is_contiguous(out) and framework.address(out) % out.itemsize == 0:
        return out
    # The library will not see `out`, so its rules are applied here.
    require_distinct_elements(out.shape, framework.byte_strides(out), out.itemsize)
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
    operation: str,
    operands: Sequence[Any],
    framework: Framework,
    placement: Placement,
    flags: Sequence[Any] = (),
    workspace: Array | None = None,
    kind: tuple[bytes, bytes] | None = None,
    pack: Callable[..., bytes] = _abi.workspace_options,
) -> None:
    """`flags` end the options. Without a `workspace`, the framework lends what the call needs.

    `kind` is the first and the last operand without their addresses, if the caller has those.
    """
    query, run = WITH_WORKSPACE[operation]
    stream = framework.stream(placement.id)
    if workspace is not None:
        memory = _lent(workspace, framework, placement)
        check(run(*operands, pack(stream, memory, flags)))
        return
    options = pack(stream, (0, 0), flags)
    # A query plans the call once more, so a kind of call gets one only after it has needed it.
    kind = kind or (operands[0][_abi.ADDRESS_BYTES :], operands[-1][_abi.ADDRESS_BYTES :])
    if kind not in _needed_workspace:
        status = run(*operands, options)
        if not status:
            return
        if status != _abi.SHORT_WORKSPACE:
            check(status)
        if len(_needed_workspace) >= _MAX_KINDS:
            _needed_workspace.clear()
        _needed_workspace.add(kind)
    needed = ctypes.c_size_t()
    check(query(*operands, options, needed))
    if needed.value:
        workspace = framework.empty((needed.value,), "uint8", placement.device)
        memory = framework.address(workspace), needed.value
        options = pack(stream, memory, flags)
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
