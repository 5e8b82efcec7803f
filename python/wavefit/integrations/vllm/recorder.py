"""Finds which part of which weight belongs in each layer, by watching a model load itself.

vLLM's models rename, split, join and cut dense weights, each in its own way. So they are given
meta tensors in place of the quantised weights, and copy those into meta parameters. The views on
the two sides of each copy say what this rank holds.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten


class Region(NamedTuple):
    """Part of the checkpoint's weight `key`. `matrix` is the index in a stack, or else 0."""

    key: str
    matrix: int
    rows: range
    columns: range
    is_transposed: bool = False

    def of(self, matrix: Tensor) -> Tensor:
        part = matrix[self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]
        return part.t() if self.is_transposed else part


Piece = Region | Tensor
"""Whole rows of a parameter."""


class Recorder(TorchDispatchMode):
    """`parameters` are on the meta device. `values` gives the dense form of a weight, by its key.

    Whatever else is done with a placeholder is done with those values, and noted in `rearranged`.
    """

    def __init__(self, parameters: Sequence[Tensor], values: Callable[[str], Tensor]) -> None:
        super().__init__()
        self.rearranged: set[str] = set()
        self._values = values
        self._placeholders: dict[int, tuple[str, Tensor]] = {}
        self._pieces: dict[int, dict[range, Piece]] = {_storage(x): {} for x in parameters}
        self._widths = {_storage(x): x.shape[-1] for x in parameters}

    def placeholder(self, key: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        x = torch.empty(shape, dtype=dtype, device="meta")
        self._placeholders[_storage(x)] = key, x
        return x

    def pieces(self, parameter: Tensor, name: str) -> list[Piece]:
        """In the order of its rows, with those of one matrix after another. They are forgotten."""
        found, end = self._pieces.pop(_storage(parameter)), 0
        runs = sorted(found, key=lambda rows: rows.start)
        for rows in runs:
            if rows.start < end:
                raise ValueError(f"the model loads row {rows.start} of {name} twice")
            if rows.start > end:
                break
            end = rows.stop
        if end < parameter.shape[:-1].numel():
            raise ValueError(f"the checkpoint has nothing for {name}, from row {end}")
        pieces: list[Piece] = []
        for rows in runs:
            piece, shares_matrix = found[rows], rows.start % parameter.shape[-2]
            if shares_matrix and (whole := _together(pieces[-1], piece)):
                pieces[-1] = whole
            else:
                pieces.append(piece)
        return pieces

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first: Any = args[0] if args else None
        if func._schema.is_mutable and self._is_parameter(first):
            self._write(func, *args)
            return first
        if not any(map(self._is_placeholder, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        if self._is_placeholder(first):
            if func._schema.is_mutable:
                raise ValueError(f"the model changes {self._key(first)!r} with {func} as it loads")
            if func.overloadpacket in (aten.clone, aten.contiguous) and self._has_regions(first):
                return first.detach()
            if func.is_view:
                result = func(*args, **kwargs)
                if all(map(self._is_placeholder, tree_leaves(result))):  # reshape may have copied
                    return result
        is_load = func.overloadpacket is aten.copy_  # of a weight that the model keeps dense
        args, kwargs = tree_map_only(Tensor, lambda x: self._dense(x, is_load), (args, kwargs))
        return func(*args, **kwargs)

    def _write(self, func: Any, target: Tensor, source: Any = 0, *_: Any) -> None:
        if func.overloadpacket in (aten.zero_, aten.fill_):
            source = torch.as_tensor(source, dtype=target.dtype, device="cpu")
        elif func.overloadpacket is not aten.copy_ or (
            source.is_meta and not self._is_placeholder(source)
        ):
            raise ValueError(f"the model loads a weight with {func}, which wavefit cannot follow")
        self._record(target, source.expand(target.shape))

    def _record(self, target: Tensor, source: Tensor) -> None:
        if target.ndim > 2:
            for pair in zip(target, source, strict=True):
                self._record(*pair)
        elif target.numel():
            width = self._widths[_storage(target)]
            rows, columns = _rectangle(target, width) or (range(0), range(0))
            if len(columns) != width:
                raise ValueError(
                    "the model loads part of a weight's rows; wavefit takes whole ones"
                )
            self._pieces[_storage(target)][rows] = self._region(source) or self._dense(source)

    def _region(self, x: Tensor) -> Region | None:
        if not self._is_placeholder(x):
            return None
        key, whole = self._placeholders[_storage(x)]
        height, width = whole.shape[-2:]
        upright = _rectangle(x, width)
        if (found := upright or _rectangle(x.t(), width)) is None:
            return None
        matrix, start = divmod(found[0].start, height)
        rows = range(start, start + len(found[0]))
        return Region(key, matrix, rows, found[1], not upright) if rows.stop <= height else None

    def _has_regions(self, x: Tensor) -> bool:
        width = self._placeholders[_storage(x)][1].shape[-1]
        return x.ndim in (2, 3) and sorted(x.stride()[-2:]) == [1, width]

    def _dense(self, x: Tensor, is_load: bool = False) -> Tensor:
        if not self._is_placeholder(x):
            return x
        if not is_load:
            self.rearranged.add(self._key(x))
        values = self._values(self._key(x))
        offset = values.storage_offset() + x.storage_offset()
        part = values.as_strided(x.shape, x.stride(), offset)
        return part if is_load else part.to(x.dtype)

    def _key(self, x: Tensor) -> str:
        return self._placeholders[_storage(x)][0]

    def _is_placeholder(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.is_meta and _storage(x) in self._placeholders

    def _is_parameter(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.is_meta and _storage(x) in self._pieces


def _together(first: Piece, second: Piece) -> Region | None:
    """A model splits a stored QKV only to join it again, and its format may not take that cut."""
    if not (isinstance(first, Region) and isinstance(second, Region)) or first.is_transposed:
        return None
    if second != first._replace(rows=range(first.rows.stop, second.rows.stop)):
        return None
    return first._replace(rows=range(first.rows.start, second.rows.stop))


def _storage(x: Tensor) -> int:
    """What all views of a tensor share. A meta tensor has no address."""
    return int(x.untyped_storage()._cdata)


def _rectangle(view: Tensor, width: int) -> tuple[range, range] | None:
    """The rows and columns that it covers in a matrix of that width, if it is such a view."""
    if view.ndim != 2:
        return None
    (row, column), (n, k) = divmod(int(view.storage_offset()), width), view.shape
    steps_fit = (n == 1 or view.stride(0) == width) and (k == 1 or view.stride(1) == 1)
    if not steps_fit or column + k > width:
        return None
    return range(row, row + n), range(column, column + k)
