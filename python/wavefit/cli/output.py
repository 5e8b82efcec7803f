"""Prints rows as a table for people, or as JSON or CSV for programs."""

import csv
import json
import math
import os
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

Row = Mapping[str, Any]

_FORMULA_STARTS = tuple("=+-@\t\r")


def say(*parts: str) -> None:
    print(*parts, file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def write_csv_line(cells: Iterable[object], file: TextIO) -> None:
    csv.writer(file, lineterminator="\n").writerow(map(_inert, cells))


def as_given(cell: str) -> str:
    """The text from which `write_csv_line` made a cell."""
    return cell[1:] if cell[:1] == "'" and cell[1:].startswith(_FORMULA_STARTS) else cell


def print_rows(rows: Sequence[Row], form: str) -> None:
    if form == "json":
        print_json([{key: _finite(value) for key, value in row.items()} for row in rows])
    elif form == "csv":
        for cells in (rows[0], *(row.values() for row in rows)):
            write_csv_line(cells, sys.stdout)
    else:
        lines = [list(rows[0]), *([_readable(value) for value in row.values()] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            print("  ".join(map(str.ljust, line, widths)).rstrip())


def print_table(title: str, rows: Sequence[Row]) -> None:
    """Nothing if there are no rows."""
    if rows:
        print(title)
        print_rows(rows, "table")
        print()


def print_record(record: Row, form: str) -> None:
    """One row, whose values may be lists or dicts."""
    if form == "json":
        print_json({key: _finite(value) for key, value in record.items()})
    elif form == "csv":
        print_rows([{key: _joined(value, "; ") for key, value in record.items()}], "csv")
    else:
        width = max(map(len, record)) + 2
        for key, value in record.items():
            print(key.ljust(width) + _readable(_joined(value, "\n" + " " * width)))


def markdown_table(rows: Sequence[Row]) -> str:
    cells = [[_readable(value).replace("|", "\\|") for value in row.values()] for row in rows]
    lines = [list(rows[0]), ["---"] * len(rows[0]), *cells]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def replace_file(path: Path, text: str) -> None:
    """The file is never half written."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with temporary.open("wb") as file:
            file.write(text.encode(errors="surrogateescape"))
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _joined(value: object, separator: str) -> object:
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    return separator.join(value) if isinstance(value, list) else value


def _finite(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _inert(value: object) -> object:
    """Keeps a spreadsheet from taking text for a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def _readable(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < 0.01 else f"{value:.2f}"
    return "-" if value is None else str(value)
