"""Saves into a folder so that it ends up with the whole new model, or else still has the old."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

_CONFIG = "config.json"
_WEIGHTS = re.compile(
    r"model(?:\.([^.]+?))?(?:-\d+-of-\d+)?\.safetensors|model\.safetensors\.index(?:\.(.+))?\.json"
)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives a folder of the same name to write to. Its files then replace those of `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        staging = Path(scratch, "new", folder.resolve().name)
        staging.mkdir(parents=True)
        yield staging
        new = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
        for name in new:
            with (staging / name).open("rb") as file:
                os.fsync(file.fileno())  # which is where some file systems say that they are full
        _swap(folder, staging, Path(scratch, "old"), new, _outdated(folder, staging, new))


def _variant(name: Path) -> str | None:
    """Of a file of weights, or their index. It is empty for the main one."""
    match = _WEIGHTS.fullmatch(str(name))
    return match and (match[1] or match[2] or "")


def _outdated(folder: Path, staging: Path, new: list[Path]) -> set[Path]:
    """What the new files replace, and old weights under other names, which might open instead."""
    saved = set(map(_variant, new)) - {None}
    weights = {name: _variant(name) for name in map(Path, os.listdir(folder))}
    others = sorted(name for name, variant in weights.items() if variant not in (None, *saved))
    if saved and others and _quantization(folder) != _quantization(staging):
        raise ValueError(
            f"{folder} also has {others[0]}, which is in another format and needs the present "
            f"{_CONFIG}; save to a folder of its own"
        )
    stale = {name for name, variant in weights.items() if variant in saved}
    return stale | {name for name in new if os.path.lexists(folder / name)}


def _quantization(folder: Path) -> object:
    config = folder / _CONFIG
    return json.loads(config.read_bytes()).get("quantization_config") if config.exists() else None


def _swap(folder: Path, staging: Path, backup: Path, new: list[Path], old: set[Path]) -> None:
    """The config goes first and comes last, so that no mixture of the two models ever opens."""
    moves = [(folder / x, backup / x) for x in sorted(old, key=lambda x: x != Path(_CONFIG))]
    moves += [(staging / x, folder / x) for x in sorted(new, key=lambda x: x == Path(_CONFIG))]
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
