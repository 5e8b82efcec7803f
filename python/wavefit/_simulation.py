"""Runs a GPU's kernels on the CPU, in the wave simulator."""

import contextlib
import ctypes
import operator
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from wavefit import _abi
from wavefit._library import c_text, check, copy_struct, lib


@dataclass(frozen=True)
class Totals:
    kernels: list[str]
    workgroups: int
    idle_workgroups: int
    idle_lanes: int
    bank_conflicts: int
    guarded_accesses: int
    instructions: dict[str, int]


class Report:
    """Has the fields of `Totals`, for the simulation so far."""

    def __init__(self, handle: ctypes.c_void_p) -> None:
        self._source: ctypes.c_void_p | Totals = handle

    def __getattr__(self, name: str) -> Any:
        if name not in Totals.__annotations__:
            raise AttributeError(f"'Report' object has no attribute {name!r}")
        return getattr(self.totals(), name)

    def totals(self) -> Totals:
        """All of them, as they stand now."""
        if isinstance(self._source, Totals):
            return self._source
        pointer = ctypes.POINTER(_abi.Report)()
        check(lib.wavefit_simulation_report(self._source, pointer))
        return copy_struct(Totals, pointer.contents)

    def __repr__(self) -> str:
        return repr(self.totals()).replace("Totals", "Report", 1)


# Blocks can end in any order, as in generators, and asyncio's tasks take turns on one thread. So
# each context lists the blocks that it entered, and every call selects the last that is still open.
_entered: ContextVar[tuple[Report, ...]] = ContextVar("entered", default=())
_open: dict[Report, int] = {}  # with the thread of each


def select() -> bool:
    """Tells the library where this context's calls on the CPU go. True if to a simulation."""
    if not _open:
        return False
    thread = threading.get_ident()
    own = next((each for each in reversed(_entered.get()) if _open.get(each) == thread), None)
    lib.wavefit_simulation_select(None if own is None else own._source)
    return own is not None


def cpu_stream() -> int:
    """The CPU has no streams, but a simulation is chosen where a GPU's stream would be."""
    if _open:
        select()
    return 0


@contextlib.contextmanager
def simulate(target: str, *, compute_units: int | None = None) -> Iterator[Report]:
    """Within the block, calls on CPU operands run the kernels of a GPU like "gfx950".

    Other threads, and asyncio's other tasks, are not affected.
    A kernel's fault raises RuntimeError, with its workgroup, lane and source line.
    `compute_units` plans for a smaller or larger card than the target's best-known one.
    """
    if compute_units is not None and not 0 < operator.index(compute_units) < 2**31:
        raise ValueError(f"compute_units is {compute_units}, but must be from 1 to 4096")
    handle = ctypes.c_void_p()
    check(lib.wavefit_simulation_create(c_text(target, "target"), handle))
    report = Report(handle)
    _open[report] = threading.get_ident()
    _entered.set((*filter(_open.__contains__, _entered.get()), report))
    try:
        if compute_units is not None:
            check(lib.wavefit_simulation_set_compute_units(handle, compute_units))
        select()
        yield report
    finally:
        del _open[report]
        report._source = report.totals()
        lib.wavefit_simulation_destroy(handle)
        select()
