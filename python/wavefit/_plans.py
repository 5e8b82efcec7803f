"""Asks the planner what it would do."""

import ctypes
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from wavefit import _abi
from wavefit._format4bit import check_block_size
from wavefit._frameworks import float_dtype_name
from wavefit._library import check, lib


@dataclass(frozen=True)
class Plan:
    """How one call would run. The launch figures are those of its main kernel."""

    arch: str
    kernel: str
    workgroups: int
    threads: int
    shared_bytes: int
    workspace_bytes: int
    parameters: dict[str, int]
    reasons: list[str]


def plan(
    op: str,
    shape: Sequence[int],
    dtype: Any = "bf16",
    *,
    arch: str | None = None,
    block_size: int = 64,
    nested: bool = True,
    transpose: bool = True,
    batch_invariant: bool = False,
) -> Plan:
    """The plan for contiguous, aligned operands. It needs no GPU.

    `op` is "gemm4" with a shape of (M, N, K), or "quantize4" or "dequantize4" with the weight's.
    `arch` defaults to that of the first GPU, or else the CPU.
    """
    sizes = [operator.index(size) for size in shape]
    _abi.check_rank(sizes, "shape")
    if not all(0 <= size < 2**63 for size in sizes):
        raise ValueError(f"shape is {sizes}, but each size must be from 0 to 2^63 - 1")
    name = ctypes.create_string_buffer(_text(op, "op"))
    dtype_code = _abi.DTYPES[float_dtype_name(dtype, "dtype")]
    flags = bool(nested), not transpose, bool(batch_invariant)
    problem = _abi.problem(
        ctypes.addressof(name), dtype_code, sizes, check_block_size(block_size), *flags
    )
    pointer = ctypes.POINTER(_abi.Plan)()
    check(lib.wavefit_plan_create(problem, None if arch is None else _text(arch, "arch"), pointer))
    try:
        made = pointer.contents
        return Plan(
            arch=made.arch.decode(),
            kernel=made.kernel.decode(),
            workgroups=made.workgroups,
            threads=made.threads,
            shared_bytes=made.shared_bytes,
            workspace_bytes=made.workspace_bytes,
            parameters={p.name.decode(): p.value for p in made.parameters[: made.parameter_count]},
            reasons=[reason.decode() for reason in made.reasons[: made.reason_count]],
        )
    finally:
        lib.wavefit_plan_destroy(pointer)


def _text(value: object, name: str) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"{name} is {value!r}, but must be a string")
    return value.encode(errors="replace").replace(b"\0", b"\\0")
