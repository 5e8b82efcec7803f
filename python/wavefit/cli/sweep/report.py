"""What a sweep found."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from wavefit.cli.output import Row, print_rows, print_table
from wavefit.cli.sweep.points import MAX_OVER_ROUNDED, MIN_MICROSECONDS, Point
from wavefit.cli.sweep.walks import ROUNDING

_LISTED = 8  # for each operation


def print_report(points: Sequence[Point], form: str) -> None:
    """CSV has been printed already, row by row."""
    if form == "json":
        print_rows([asdict(point) for point in points], form)
    elif form == "table":
        _print_tables(points)


def _print_tables(points: Sequence[Point]) -> None:
    shapes = list({(p.op, p.form, p.shape): p for p in points}.values())  # walks cross
    forms = dict.fromkeys((p.op, p.form) for p in shapes)
    print_table(
        f"On {', '.join(dict.fromkeys(p.device for p in shapes))}:",
        [_summary([p for p in shapes if (p.op, p.form) == form]) for form in forms],
    )
    print_table(
        f"The worst against the same shape with N and K rounded up to multiples of {ROUNDING}:",
        _worst(shapes, "over_rounded", "peer_microseconds"),
    )
    print_table("The worst steps between neighbours:", _worst(points, "step", "previous"))
    failed = [_columns(p, "error", "result") for p in shapes if p.result != "ok"]
    print_table("Wrong or failed:", failed)
    print(
        f"{len(shapes)} shapes, {len(failed)} wrong or failed. "
        f"Of the {sum(p.is_long for p in shapes)} that take over {MIN_MICROSECONDS} us, "
        f"{sum(p.misses_goal for p in shapes)} cost more than {MAX_OVER_ROUNDED} times "
        "their rounded shape."
    )


def _summary(points: Sequence[Point]) -> Row:
    over_peer = [
        p.microseconds / p.peer_microseconds
        for p in points
        if p.microseconds and p.peer_microseconds
    ]
    over_rounded = [p.over_rounded for p in points if p.is_long and p.over_rounded]
    return {
        "op": points[0].op,
        "form": points[0].form,
        "shapes": len(points),
        "past_goal": sum(p.misses_goal for p in points),
        "worst_over_rounded": max(over_rounded, default=None),
        "with_peer": len(over_peer),
        "median_over_peer": statistics.median(over_peer) if over_peer else None,
        "worst_over_peer": max(over_peer, default=None),
    }


def _worst(points: Iterable[Point], figure: str, extra: str) -> list[Row]:
    long = [p for p in points if p.is_long and (getattr(p, figure) or 0) > 1]
    ranked = sorted(long, key=lambda p: -getattr(p, figure))
    return [
        _columns(point, "microseconds", figure, extra, "kernel")
        for op in dict.fromkeys(p.op for p in ranked)
        for point in [p for p in ranked if p.op == op][:_LISTED]
    ]


def _columns(point: Point, *names: str) -> Row:
    return {name: getattr(point, name) for name in ("op", "form", "shape", *names)}
