"""Asks the planner what it would do."""

import ctypes
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from wavefit import _abi
from wavefit._arrays import dtype_code, dtype_name, float_dtype_name
from wavefit._checks import one_of
from wavefit._devices import fp8_dtype, prepare
from wavefit._eight_bit import checked_scaling
from wavefit._format4bit import CODEBOOKS, check_block_size
from wavefit._library import c_text, check, copy_struct, lib
from wavefit._transpose import c_perm, checked_bits, checked_perm

_SCALING_ALIASES = {"rowwise": "row", "blockwise": "128x128", "block": "128x128"}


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

    def draw(self) -> str:
        """How a portable GEMM kernel's tiles lie in shared memory, and the banks of a read."""
        text = ctypes.c_char_p()
        names = c_text(self.kernel, "kernel"), c_text(self.arch, "arch")
        check(lib.wavefit_draw_tiles(*names, self.parameters.get("swapped", 0), text))
        return (text.value or b"").decode()


def plan(
    op: str,
    shape: Sequence[int],
    dtype: Any = "bf16",
    *,
    arch: str | None = None,
    code: str = "nf4",
    block_size: int | None = None,
    nested: bool = True,
    transpose: bool = True,
    batch_invariant: bool = False,
    extra_workgroup: bool | None = None,
    perm: Sequence[int] | None = None,
    bits: int | None = None,
    scaling: str = "row",
    layout: str = "nt",
    batches: int = 1,
    groups: int = 1,
    ragged: str | None = "m",
    four_bit: bool = False,
    always_check: bool = False,
    preshuffled: bool | None = None,
    fast_accum: bool = False,
    accumulate: bool = False,
    zeros: bool = False,
) -> Plan:
    """The plan for contiguous, aligned operands. It needs no GPU.

    `op` is "gemm", "grouped", "scaled" or "gemm4" with a shape of (M, N, K), or with its input's
    shape and dtype "quantize4", "dequantize4", "transpose", "cast_transpose" or "quantize8".
    `layout` has a letter for `a` and one for `b`: "n" if row-major and "t" if column-major.
    "gemm" takes `batches`. "grouped" takes `groups`, `four_bit`, and `ragged`, which is "m", "n",
    "k" or None; the size along that axis is that of all groups together.
    "scaled", and "grouped" with an 8-bit dtype, take `scaling` and `fast_accum`, and their weight
    is `preshuffled` unless that is False. "fp8" is the e4m3 type of `arch`.
    Those three take `accumulate`. A 4-bit weight has a `code`, which may be a packed one,
    a `block_size`, and with an integer code perhaps `zeros`.
    `arch` defaults to that of the first GPU, or else the CPU.
    """
    sizes = [operator.index(size) for size in shape]
    _abi.check_rank(sizes, "shape")
    if not all(0 <= size < 2**63 for size in sizes):
        raise ValueError(f"shape is {sizes}, but each size must be from 0 to 2^63 - 1")
    name = ctypes.create_string_buffer(c_text(op, "op"))
    axes = c_perm(checked_perm(perm, sizes) if op == "transpose" else [])
    letters = ctypes.create_string_buffer(c_text(layout, "layout"))
    one_of(_abi.RAGGED_AXES, ragged, "ragged")
    kind = _dtype_code(fp8_dtype(arch) if str(dtype) == "fp8" else dtype, op)
    if preshuffled is None:
        preshuffled = op == "scaled" or kind not in _abi.FLOAT_DTYPES.values()
    problem = _abi.problem(
        ctypes.addressof(name),
        kind,
        sizes,
        _block_size(block_size, one_of(_abi.CODES, code, "code")),
        bool(nested),
        not transpose,
        bool(batch_invariant),
        _abi.switch(extra_workgroup),
        checked_scaling(_SCALING_ALIASES.get(str(scaling), scaling)),
        checked_bits(bits),
        _abi.CODES[code],
        ctypes.addressof(axes),
        ctypes.addressof(letters),
        _count(groups, "groups") if op == "grouped" else _count(batches, "batches"),
        _abi.RAGGED_AXES[ragged],
        bool(four_bit),
        bool(always_check),
        bool(preshuffled),
        bool(fast_accum),
        bool(accumulate),
        bool(zeros),
    )
    if arch is None:
        prepare()
    pointer = ctypes.POINTER(_abi.Plan)()
    check(lib.wavefit_plan_create(problem, None if arch is None else c_text(arch, "arch"), pointer))
    try:
        return copy_struct(Plan, pointer.contents)
    finally:
        lib.wavefit_plan_destroy(pointer)


def _block_size(size: int | None, code: str) -> int:
    if size is None:
        return 0
    return check_block_size(size) if code in CODEBOOKS else _count(size, "block_size")


def _count(count: int, name: str) -> int:
    if not 1 <= operator.index(count) < 2**31:
        raise ValueError(f"{name} is {count}, but must be from 1 to 2^31 - 1")
    return count


def _dtype_code(dtype: Any, op: str) -> int:
    if op in ("scaled", "grouped"):
        return dtype_code(dtype, "dtype")
    if op != "transpose":
        return _abi.DTYPES[float_dtype_name(dtype, "dtype")]
    name = dtype_name(dtype)
    width = re.match(r"[a-z]+(8|16|32|64)(_|$)", "int8" if name == "bool" else name)
    if width is None:
        raise TypeError(f"dtype is {name}, but must have elements of 1, 2, 4 or 8 bytes")
    return _abi.OPAQUE_DTYPES[int(width[1]) // 8]
