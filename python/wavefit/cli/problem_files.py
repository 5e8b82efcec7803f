"""Problems as a workloads file or a tuning table spells them."""

from pathlib import Path
from typing import Any

from wavefit._abi import CODES
from wavefit.cli.arguments import OPS, Problem, parse_count, parse_perm, parse_shape
from wavefit.cli.spreadsheet import read_sheet

_WORDS: dict[str, dict[str, Any]] = {
    **{layout: {"layout": layout} for layout in ("nn", "nt", "tn", "tt")},
    **{code: {"code": code} for code in CODES},
    "zeros": {"zeros": True},
    "nested": {"nested": True},
    "plain": {"nested": False, "preshuffled": False},
    "preshuffled": {"preshuffled": True},
    "untransposed": {"transpose": False},
    "4bit": {"four_bit": True},
    "even": {"skewed": False},
    "skewed": {"skewed": True},
    "rowwise": {"scaling": "row"},
    "blockwise": {"scaling": "block"},
    "fast_accum": {"fast_accum": True},
    "wgrad": {"ragged": "k", "layout": "tn"},
    **{f"ragged={axis}": {"ragged": axis} for axis in "mnk"},
    "ragged=none": {"ragged": None},
}
_COLUMNS = ("op", "dtype", "shape")
_COUNTS = {"groups": "groups", "batches": "batches", "block": "block_size"}


def parse_problem(op: str, dtype: str, shape: str, detail: str) -> Problem:
    if op not in OPS:
        raise ValueError(f"op is {op!r}, but must be one of {', '.join(OPS)}")
    sizes, words = parse_shape(shape), detail.split()
    options: dict[str, Any] = {}
    for word in words:
        name, _, value = word.partition("=")
        if word in _WORDS:
            options |= _WORDS[word]
        elif name in _COUNTS:
            options[_COUNTS[name]] = parse_count(value)
        elif name == "perm":
            options["perm"] = parse_perm(value)
        elif name not in ("unaligned", "streamed"):  # which follow from the shape
            known = ", ".join([*_WORDS, *(f"{name}=" for name in (*_COUNTS, "perm"))])
            raise ValueError(f"detail has {word!r}, but its words are {known}")
    if "wgrad" in words:  # the shape is the forward pass's
        sizes = (*sizes[1:], sizes[0])
    return Problem(op, sizes, dtype, **options)


def _parse_row(cells: dict[str, str]) -> Problem:
    problem = parse_problem(*(cells.get(name, "").lower() for name in (*_COLUMNS, "detail")))
    problem.plan("cpu")
    return problem


def read_workloads(path: Path) -> list[Problem]:
    return read_sheet(path, _COLUMNS).parse_rows(path, _parse_row)
