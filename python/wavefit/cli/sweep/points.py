"""A sweep's rows, and their CSV."""

import contextlib
import math
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import wavefit
from wavefit.cli.arguments import TUNABLE, Problem, parse_shape
from wavefit.cli.output import as_given, write_csv_line
from wavefit.cli.spreadsheet import read_sheet
from wavefit.cli.sweep.walks import Walk, describe_form

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Record = TypeVar("Record", bound="DataclassInstance")

MIN_MICROSECONDS, MAX_OVER_ROUNDED = 20, 1.4
"""The goal: no shape that takes longer than the first costs more than the second."""

FAULTING_PEER = "the peer faults"


@dataclass(frozen=True)
class Timing:
    result: str
    kernel: str = ""
    error: float | None = None
    microseconds: float | None = None
    """None unless the result is right."""
    peer: str = ""
    peer_microseconds: float | None = None


@dataclass(frozen=True)
class Point:
    device: str
    op: str
    form: str
    walk: str
    """Such as 16xNx4096. It is empty for a shape that is only some other's rounded one."""
    shape: str
    kernel: str
    microseconds: float | None
    peer: str
    peer_microseconds: float | None
    over_rounded: float | None
    """Its time over that of the same shape with N and K rounded up."""
    previous: str
    """The shape before it on the walk."""
    step: float | None
    """How far the time rose from there beyond the rise in size, or how far it fell."""
    error: float | None
    result: str

    @classmethod
    def of(
        cls,
        device: wavefit.Device,
        problem: Problem,
        walk: Walk | None,
        timing: Timing,
        rounded: Timing,
        previous: "Point | None",
    ) -> "Point":
        time, step, over_rounded = timing.microseconds, None, None
        if time and rounded.microseconds:
            over_rounded = round(time / rounded.microseconds, 3)
        if time and previous and previous.microseconds:
            rise = time / previous.microseconds
            growth = math.prod(problem.shape) / math.prod(previous.sizes)
            step = round(max(rise / growth, 1 / rise, 1.0), 3)
        return cls(
            device=device.name,
            op=problem.op,
            form=describe_form(problem),
            walk=walk.pattern if walk else "",
            shape=problem.label()["shape"],
            over_rounded=over_rounded,
            previous=previous.shape if previous else "",
            step=step,
            **vars(timing),
        )

    @property
    def sizes(self) -> list[int]:
        return [int(size) for size in self.shape.split("x")]

    @property
    def is_long(self) -> bool:
        return (self.microseconds or 0) > MIN_MICROSECONDS

    @property
    def misses_goal(self) -> bool:
        return self.is_long and (self.over_rounded or 0) > MAX_OVER_ROUNDED


_COLUMNS = [field.name for field in fields(Point)]
_NUMBERS = [field.name for field in fields(Point) if field.type is not str]


def recorded(
    rows: Iterable[Record], kind: type[Record], path: Path | None, form: str
) -> Iterator[Record]:
    """Writes each row as it passes: to `path`, and to standard output if that is to be CSV."""
    with contextlib.ExitStack() as stack:
        files = [sys.stdout] if form == "csv" else []
        if path:
            files.append(stack.enter_context(path.open("w", newline="", encoding="utf-8")))

        def write(cells: Iterable[object]) -> None:
            for file in files:
                write_csv_line(cells, file)
                file.flush()

        write(field.name for field in fields(kind))
        for row in rows:
            write(astuple(row))
            yield row


def read_points(path: Path, ops: Collection[str]) -> list[Point]:
    """Those of `ops`."""
    sheet = read_sheet(path, _COLUMNS)
    points = sheet.parse_rows(path, lambda row: _parse(row, "," if sheet.delimiter == ";" else "."))
    return [point for point in points if point.op in ops]


def _parse(cells: dict[str, str], decimal_mark: str) -> Point:
    if missing := [name for name in _COLUMNS if name not in cells]:
        raise ValueError(f"the row ends before its {missing[0]}")
    row: dict[str, Any] = {name: as_given(cells[name]) for name in _COLUMNS}
    row |= {name: row[name].lower() for name in ("op", "form", "shape", "kernel", "previous")}
    row["walk"] = row["walk"].upper().replace("X", "x")
    row["result"] = "ok" if row["result"].lower() == "ok" else row["result"]
    for name in _NUMBERS:
        try:
            row[name] = float(row[name].replace(decimal_mark, ".")) if row[name] else None
        except ValueError:
            raise ValueError(f"{name} is {row[name]!r}, but must be a number") from None
    if row["op"] not in TUNABLE:
        raise ValueError(f"op is {row['op']!r}, but must be one of {', '.join(TUNABLE)}")
    if len(sizes := parse_shape(row["shape"])) not in (2, 3):
        raise ValueError(f"the shape is {row['shape']}, but must have two or three sizes")
    row["shape"] = "x".join(map(str, sizes))
    return Point(**row)
