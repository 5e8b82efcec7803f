"""Draws a sweep: a panel for each form and axis, and a line for each walk."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from wavefit.cli.sweep.points import MAX_OVER_ROUNDED, MIN_MICROSECONDS, Point

_COLUMNS, _MAX_TICKS = 3, 40


def draw(points: Sequence[Point], path: Path) -> None:
    panels: dict[tuple[str, str, str], dict[str, list[Point]]] = defaultdict(dict)
    for point in points:
        if point.walk:
            letter = point.walk.strip("0123456789x")
            panels[point.op, point.form, letter].setdefault(point.walk, []).append(point)
    rows = max(1, -(-len(panels) // _COLUMNS))
    figure = Figure(figsize=(5.4 * _COLUMNS, 3.3 * rows + 0.5), layout="constrained")
    figure.suptitle(
        f"{points[0].device}. Solid: wavefit. Dotted: the peer. Ringed: over {MIN_MICROSECONDS} "
        f"us, and more than {MAX_OVER_ROUNDED} times the rounded shape."
    )
    for index, ((op, form, letter), walks) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, _COLUMNS, index + 1)
        _draw_panel(axes, walks, letter)
        unit = "10^12 elements per second" if op == "transpose" else "TFLOP/s"
        axes.set(title=f"{op} {form}, along {letter}", ylabel=unit)
    figure.savefig(path, dpi=80)


def _draw_panel(axes: Axes, walks: dict[str, list[Point]], letter: str) -> None:
    def size(point: Point) -> int:
        return point.sizes["MNK".index(letter) - 3]

    # Sizes are spaced evenly, since those that matter most differ by one.
    sizes = sorted({size(point) for points in walks.values() for point in points})
    for index, (name, points) in enumerate(walks.items()):
        places, colour = [sizes.index(size(point)) for point in points], f"C{index}"
        ours = [_speed(point, point.microseconds) for point in points]
        peers = [_speed(point, point.peer_microseconds) for point in points]
        axes.plot(places, ours, ".-", color=colour, label=name)
        axes.plot(places, peers, "x:", color=colour, markersize=3, linewidth=1)
        missed = [y if p.misses_goal else math.nan for p, y in zip(points, ours, strict=True)]
        axes.plot(places, missed, "o", color="black", fillstyle="none", markersize=8)
    ticks = range(0, len(sizes), -(-len(sizes) // _MAX_TICKS))
    axes.set_xticks(ticks, [str(sizes[tick]) for tick in ticks], rotation=90, fontsize=7)
    if any(point.microseconds for points in walks.values() for point in points):
        axes.set_yscale("log")
    axes.grid(alpha=0.3)
    axes.legend(fontsize=7)


def _speed(point: Point, microseconds: float | None) -> float:
    work = math.prod(point.sizes) * (1 if point.op == "transpose" else 2)
    return work / microseconds / 1e6 if microseconds else math.nan
