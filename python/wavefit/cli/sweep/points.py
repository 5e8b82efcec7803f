"""A sweep's rows, and their CSV."""

import contextlib
import csv
import math
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

import wavefit
from wavefit.cli.arguments import Problem
from wavefit.cli.output import write_csv_line
from wavefit.cli.sweep.walks import Walk, describe_form

LEAST_MICROSECONDS, MOST_OVER_ROUNDED = 20, 1.4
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
        return (self.microseconds or 0) > LEAST_MICROSECONDS

    @property
    def misses_goal(self) -> bool:
        return self.is_long and (self.over_rounded or 0) > MOST_OVER_ROUNDED


_COLUMNS = [field.name for field in fields(Point)]
_NUMBERS = [field.name for field in fields(Point) if field.type is not str]


def recorded(points: Iterable[Point], path: Path | None, form: str) -> Iterator[Point]:
    """Writes each point as it passes: to `path`, and to standard output if that is to be CSV."""
    with contextlib.ExitStack() as stack:
        files = [sys.stdout] if form == "csv" else []
        if path:
            files.append(stack.enter_context(path.open("w", newline="", encoding="utf-8")))

        def write(cells: Iterable[object]) -> None:
            for file in files:
                write_csv_line(cells, file)
                file.flush()

        write(_COLUMNS)
        for point in points:
            write(astuple(point))
            yield point


def read_points(path: Path, ops: Collection[str]) -> list[Point]:
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        reader = csv.reader(file)
        try:
            if next(reader, None) != _COLUMNS:
                raise ValueError(f"a sweep's columns are {', '.join(_COLUMNS)}")
            points = [_parse(cells) for cells in reader if cells]
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}, line {reader.line_num}: {error}") from None
    return [point for point in points if point.op in ops]


def _parse(cells: list[str]) -> Point:
    if len(cells) != len(_COLUMNS):
        raise ValueError(f"it has {len(cells)} cells, but must have {len(_COLUMNS)}")
    row: dict[str, Any] = dict(zip(_COLUMNS, cells, strict=True))
    row |= {name: float(row[name]) if row[name] else None for name in _NUMBERS}
    point = Point(**row)
    if len(point.sizes) not in (2, 3):
        raise ValueError(f"the shape is {point.shape}, but must have two or three sizes")
    return point
