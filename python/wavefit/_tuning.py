"""Tuning tables, and trials that list a problem's candidates or run a chosen one."""

import ctypes
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from wavefit import _abi
from wavefit._library import c_text, check, copy_struct, lib, read_field

T = TypeVar("T")


@dataclass(frozen=True)
class TuningRow:
    """A row's cells, as docs/tuning.md describes them."""

    arch: str
    units: str
    op: str
    dtype: str
    shape: str
    tile: str
    detail: str
    kernel: str
    settings: str
    microseconds: str
    default_microseconds: str
    source: str
    place: str = field(compare=False)
    estimate: float = field(compare=False)

    @property
    def key(self) -> tuple[str, ...]:
        return self.arch, self.units, self.op, self.dtype, self.shape, self.tile, self.detail


def read_table(path: Path | None = None) -> tuple[list[TuningRow], list[str]]:
    """The good rows of a file, or of the shipped tables, and a warning for each of the others."""
    return _rows_from(lib.wavefit_tuning_table_read, None if path is None else os.fsencode(path))


class Trial:
    """Of the candidate that a row with these cells would select, or of the planner's own choice."""

    def __init__(self, kernel: str = "", settings: str = "") -> None:
        self._handle = ctypes.c_void_p()
        cells = c_text(kernel, "kernel"), c_text(settings, "settings")
        check(lib.wavefit_trial_create(*cells, self._handle))
        weakref.finalize(self, lib.wavefit_trial_destroy, self._handle)

    def run(self, call: Callable[[], T]) -> T:
        """Makes a call, or a plan, with this trial's candidate."""
        outer = lib.wavefit_trial_select(self._handle)
        try:
            return call()
        finally:
            lib.wavefit_trial_select(outer)

    def candidates(self) -> list[TuningRow]:
        """Those of the problem that was run, with the one that it took first."""
        return _rows_from(lib.wavefit_trial_candidates, self._handle)[0]


def _rows_from(function: Callable[..., int], source: Any) -> tuple[list[TuningRow], list[str]]:
    pointer = ctypes.POINTER(_abi.TuningTable)()
    check(function(source, pointer))
    try:
        table = pointer.contents
        rows = [copy_struct(TuningRow, row) for row in table.rows[: table.row_count]]
        return rows, read_field(table, "warnings")
    finally:
        lib.wavefit_tuning_table_destroy(pointer)
