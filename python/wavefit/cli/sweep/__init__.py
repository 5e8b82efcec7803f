"""`wavefit bench --sweep`: looks for cliffs along M, N and K."""

import argparse
import importlib.util
import math
import time
from collections.abc import Iterator
from pathlib import Path

import wavefit
from wavefit.cli.arguments import TUNABLE, Problem, given_options, parse_count, refuse_idle_options
from wavefit.cli.devices import choose_device, synchronize
from wavefit.cli.output import say
from wavefit.cli.sweep import report
from wavefit.cli.sweep.points import FAULTING_PEER, Point, Timing, read_points, recorded
from wavefit.cli.sweep.walks import Walk, default_walks, rounded, walks_around
from wavefit.cli.sweep.worker import Worker

OPTIONS = ("output", "plot", "load", "seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("looking for cliffs").add_argument
    add(
        "--sweep",
        nargs="*",
        choices=TUNABLE,
        metavar="OP",
        help=f"walks M, N and K of {', '.join(TUNABLE)}, or of those named, or around the shapes",
    )
    add("-o", "--output", type=Path, help="a CSV file that gets each row as it is measured")
    add("--plot", type=Path, help="an image of the speeds; needs matplotlib")
    add("--load", type=Path, help="reports on an earlier output instead of measuring")
    add("--seconds", type=parse_count, help="starts no shape after this long")


def run(args: argparse.Namespace) -> int:
    ops = checked_operations(args, args.sweep)
    if args.plot and not args.plot.parent.is_dir():
        raise ValueError(f"--plot is {str(args.plot)!r}, but its folder does not exist")
    if args.load:
        if args.shapes or args.output:
            raise ValueError("--load measures nothing, so it takes no shapes and no --output")
        points = list(recorded(read_points(args.load, ops), Point, None, args.format))
    else:
        points = _measure(args, ops)
    report.print_report(points, args.format)
    if args.plot and importlib.util.find_spec("matplotlib") is None:
        say("There is no plot, since matplotlib is not installed. --load draws one later.")
    elif args.plot and points:
        from wavefit.cli.sweep.plot import draw

        draw(points, args.plot)
    return 0 if all(point.result == "ok" for point in points) else 1


def checked_operations(args: argparse.Namespace, listed: list[str]) -> list[str]:
    if args.op not in (None, "all", *TUNABLE):
        raise ValueError(f"the operation is {args.op}, but a sweep takes {', '.join(TUNABLE)}")
    named = list(dict.fromkeys([*([args.op] if args.op in TUNABLE else []), *listed]))
    if args.shapes and len(named) != 1:
        raise ValueError("a sweep around shapes takes one operation")
    if (given := given_options(args)) and not args.shapes:
        raise ValueError(f"{given[0]} applies only to a sweep around shapes")
    return named or list(TUNABLE)


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise ValueError("--sweep and --models need PyTorch, which has the peers")


def _measure(args: argparse.Namespace, ops: list[str]) -> list[Point]:
    require_torch()
    deadline = time.monotonic() + (args.seconds or math.inf)
    with Worker() as worker:
        device = worker.call(choose_device, args.device)
        if args.shapes:
            centres = [Problem.from_arguments(args, ops[0], shape) for shape in args.shapes]
            refuse_idle_options(args, centres)
            walks = [walk for centre in centres for walk in walks_around(centre, device)]
        else:
            walks = [walk for op in ops for walk in default_walks(op, device)]
        points = _walk(walks, device, worker, deadline)
        return list(recorded(points, Point, args.output, args.format))


def _walk(
    walks: list[Walk], device: wavefit.Device, worker: Worker, deadline: float
) -> Iterator[Point]:
    timings: dict[Problem, Timing] = {}
    on_walks = {problem for walk in walks for problem in walk.problems()}

    def timed(problem: Problem) -> Timing:
        if problem not in timings:
            timings[problem] = time_in(worker, problem, device)
        return timings[problem]

    start = time.monotonic()
    for index, walk in enumerate(walks):
        elapsed = time.monotonic() - start
        say(f"[{index + 1}/{len(walks)}, {elapsed:.0f} s] {walk}: {len(walk.sizes)} shapes")
        previous = None
        for problem in walk.problems():
            if time.monotonic() > deadline:
                say(f"The time is up, with {len(walks) - index} walks not finished.")
                return
            even = rounded(problem)
            if even not in on_walks and even not in timings:
                yield Point.of(device, even, None, timed(even), timed(even), None)
            previous = Point.of(device, problem, walk, timed(problem), timed(even), previous)
            yield previous


def recover(worker: Worker, device: wavefit.Device, error: Exception) -> str:
    """Makes the worker fit for the next problem, and gives the failed one's result."""
    worker.stop_unless(synchronize, device)  # a GPU's fault spoils its whole process
    return f"failed: {type(error).__name__}: {error}".splitlines()[0]


def time_in(
    worker: Worker, problem: Problem, device: wavefit.Device, beside_floor: bool = False
) -> Timing:
    try:
        timing = worker.call(_time, problem, device, beside_floor)
    except Exception as error:
        timing = Timing(result=recover(worker, device, error))
    if timing.peer == FAULTING_PEER:
        worker.stop()
    if timing.result != "ok":
        say(f"{' '.join(problem.label().values())}: {timing.result}")
    return timing


# Only the worker imports PyTorch, which takes seconds.
def _time(problem: Problem, device: wavefit.Device, beside_floor: bool) -> Timing:
    from wavefit.cli.sweep.measure import time_problem

    return time_problem(problem, device, beside_floor)
