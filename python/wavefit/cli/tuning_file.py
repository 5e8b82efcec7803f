"""Puts rows into a tuning table, and keeps all else that its owner wrote there."""

import codecs
import csv
import io
from collections.abc import Iterable
from pathlib import Path

from wavefit import _abi
from wavefit._tuning import TuningRow, read_table
from wavefit.cli.output import replace_file
from wavefit.cli.spreadsheet import Record, Sheet, read_sheet

FORMAT_VERSION = 1
COLUMNS = ("version", *_abi.TUNING_CELLS)


def update_table(path: Path, rows: Iterable[TuningRow]) -> None:
    """A row takes the place of those that have its key, or else comes last.

    Whatever happens, `path` holds either its old table or all of the new one.
    """
    path = path.resolve()
    is_new = not path.exists() or path.stat().st_size == 0
    header = Record(1, list(COLUMNS), ",".join(COLUMNS) + "\n")
    sheet = Sheet(",", [header], header) if is_new else read_sheet(path, ["arch"])
    old = [] if is_new else read_table(path)[0]
    by_line = {record.line: record for record in sheet.records}
    for row in rows:
        same = [by_line[int(each.place.rpartition(":")[2])] for each in old if each.key == row.key]
        if not same:
            same.append(_appended(sheet))
        cells = {name: getattr(row, name) for name in _abi.TUNING_CELLS}
        for record in same:
            _set_cells(sheet, record, cells | {"version": str(FORMAT_VERSION)})
    has_mark = not is_new and path.read_bytes().startswith(codecs.BOM_UTF8)
    replace_file(path, "\ufeff" * has_mark + "".join(record.text for record in sheet.records))


def _line_end(record: Record) -> str:
    return record.text[len(record.text.rstrip("\r\n")) :]


def _appended(sheet: Sheet) -> Record:
    last = sheet.records[-1]
    if not _line_end(last):
        last.text += _line_end(sheet.header) or "\n"
    sheet.records.append(Record(last.line + 1, [], ""))
    return sheet.records[-1]


def _set_cells(sheet: Sheet, record: Record, cells: dict[str, str]) -> None:
    names = sheet.header.names
    if missing := [name for name in COLUMNS if cells[name] and name not in names]:
        # Where two tables were joined, the header stands twice.
        for header in [each for each in sheet.records if each.names == names]:
            _rewrite(sheet, header, header.cells + missing)
        names += missing
    held = record.cells + [""] * len(names)
    _rewrite(sheet, record, [cells.get(name, held[i]) for i, name in enumerate(names)])


def _rewrite(sheet: Sheet, record: Record, cells: list[str]) -> None:
    text = io.StringIO()
    csv.writer(text, delimiter=sheet.delimiter).writerow(cells)
    end = _line_end(sheet.header) or "\n"
    record.cells, record.text = cells, text.getvalue().removesuffix("\r\n") + end
