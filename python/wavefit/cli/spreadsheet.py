"""Reads CSV files as people and their spreadsheets save them."""

import argparse
import csv
import io
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
MAX_FILE_BYTES = 16 << 20


@dataclass
class Record:
    line: int
    cells: list[str]
    text: str
    """As it stands in the file, with its line end."""

    @property
    def names(self) -> list[str]:
        """Its cells, if it is a header."""
        return ["_".join(cell.lower().split()) for cell in self.cells]

    @property
    def is_comment(self) -> bool:
        return not any(map(str.strip, self.cells)) or self.cells[0].strip().startswith("#")


@dataclass
class Sheet:
    delimiter: str
    records: list[Record]
    """All of the file."""
    header: Record

    def parse_rows(self, path: Path, parse: Callable[[dict[str, str]], T]) -> list[T]:
        """`parse` gets a row's cells, by their columns' names in lower case."""
        names, parsed = self.header.names, []
        for record in self.records:
            if record.line > self.header.line and not record.is_comment and record.names != names:
                cells = [cell.replace("\xa0", " ").strip() for cell in record.cells]
                try:
                    parsed.append(parse(dict(zip(names, cells, strict=False))))
                except (ValueError, TypeError, argparse.ArgumentTypeError) as error:
                    raise ValueError(f"{path}:{record.line}: {error}") from None
        return parsed


def read_text(path: Path) -> str:
    """Bytes that are not UTF-8 become surrogates, so that they can be written back."""
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is too large; the limit is 16 MiB")
    return data.decode("utf-8-sig", errors="surrogateescape")


def read_sheet(path: Path, columns: Collection[str]) -> Sheet:
    """The header is the first row that has all of `columns`."""
    lines = io.StringIO(read_text(path), newline="").readlines()
    for delimiter in ",;\t":
        records = list(_records(path, lines, delimiter))
        for record in records:
            if not record.is_comment and set(columns) <= set(record.names):
                return Sheet(delimiter, records, record)
    raise ValueError(f"{path} must be CSV in UTF-8, with the columns {', '.join(columns)}")


def _records(path: Path, lines: list[str], delimiter: str) -> Iterator[Record]:
    rest, done = iter(lines), 0
    for first in rest:
        if first.startswith("#"):  # in which a quote means nothing
            cells, count = [first], 1
        else:
            reader = csv.reader(chain([first], rest), delimiter=delimiter, skipinitialspace=True)
            try:
                cells, count = next(reader), reader.line_num
            except csv.Error as error:
                raise ValueError(f"{path}:{done + 1}: {error}") from None
        yield Record(done + 1, cells, "".join(lines[done : done + count]))
        done += count
