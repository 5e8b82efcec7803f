"""Time the planner's candidates on a GPU, and write the quickest to a table for WAVEFIT_TUNING."""

import argparse
import math
import time
from pathlib import Path

from wavefit._tuning import TuningRow, read_table
from wavefit.cli.arguments import (
    SHAPE_HELP,
    TUNABLE,
    Problem,
    add_problem_options,
    parse_count,
    parse_shape,
    refuse_idle_options,
)
from wavefit.cli.devices import add_device_option, choose_device
from wavefit.cli.model_shapes import model_problems
from wavefit.cli.output import Row, print_rows, say
from wavefit.cli.problem_files import read_workloads
from wavefit.cli.tuning_file import update_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("op", nargs="?", choices=TUNABLE, help="with a file, the operation to tune it for")
    add("shapes", nargs="*", type=parse_shape, help=SHAPE_HELP)
    add("-o", "--output", type=Path, required=True, help="the table; what it has is kept")
    add("--workloads", type=Path, help="a CSV file with the columns op, dtype, shape and detail")
    add("--config", type=Path, help="a model's config.json, for the shapes of its layers")
    add("--tp", type=parse_count, default=1, help="its tensor-parallel degree; default 1")
    add(
        "--tokens",
        type=parse_shape,
        default=(1, 8, 16, 32, 64, 128, 256, 1024, 4096),
        help="its values of M, such as 1,16,256",
    )
    add("--candidates", type=parse_count, default=8, help="the most for a shape; default 8")
    add("--seconds", type=parse_count, default=math.inf, help="starts no shape after this long")
    add("--again", action="store_true", help="times shapes that the table has a row for, too")
    add_device_option(parser)
    add_problem_options(parser)


def run(args: argparse.Namespace) -> int:
    # These import NumPy, which other commands do without.
    from wavefit.cli import tuner
    from wavefit.cli.workloads import Workload

    problems, done = _problems(args), _keys_so_far(args.output)
    device = choose_device(args.device)
    if device.arch == "cpu":
        raise ValueError("tuning needs a GPU, since the CPU has one kernel for every shape")
    for problem in problems:
        problem.plan(device.arch)  # refuses a bad problem before any time is spent
    update_table(args.output, [])
    if args.again:
        done.clear()

    deadline, report, status = time.monotonic() + args.seconds, [], 0
    for index, problem in enumerate(problems):
        if time.monotonic() > deadline:
            say(f"The time is up, with {len(problems) - index} left. Run this again to go on.")
            break
        progress = f"[{index + 1}/{len(problems)}] {' '.join(problem.label().values())}:"
        workload = Workload(problem, device.torch_device, device.arch)
        with workload.selected():
            case = workload.case()
            candidates = tuner.list_candidates(case)
            if len(candidates) < 2:
                say(progress, "there is nothing to choose")
            elif candidates[0].key in done:
                say(progress, "the table has it already")
            else:
                chosen = tuner.shortlist(candidates, args.candidates)
                say(progress, f"trying {len(chosen)} of {len(candidates)} candidates")
                outcome = tuner.tune(workload, case, chosen, f"measured on {device.name}")
                for row in outcome.wrong:
                    say(progress, f"{row.kernel} {row.settings} gives a WRONG result")
                    status = 1
                if outcome.row is not None:
                    done.add(outcome.row.key)
                    update_table(args.output, [outcome.row])
                    report.append(_summary(outcome.row))
    if report or args.format == "json":
        print_rows(report, args.format)
    return status


def _problems(args: argparse.Namespace) -> list[Problem]:
    problems = [Problem.from_arguments(args, args.op, shape) for shape in args.shapes]
    if problems and not args.config:
        refuse_idle_options(args, problems)
    if args.workloads:
        problems += [p for p in read_workloads(args.workloads) if args.op in (None, p.op)]
    if args.config:
        problems += model_problems(args)
    if not problems:
        raise ValueError("there is nothing to tune; give shapes, --workloads or --config")
    return list(dict.fromkeys(problems))


def _keys_so_far(path: Path) -> set[tuple[str, ...]]:
    if not path.exists() or (path.is_file() and path.stat().st_size == 0):
        return set()
    rows, warnings = read_table(path)
    if warnings:
        raise ValueError(f"{warnings[0]}; mend that, or choose another output")
    return {row.key for row in rows}


def _summary(row: TuningRow) -> Row:
    names = ("op", "dtype", "shape", "detail", "kernel", "settings")
    times = {name: float(getattr(row, name)) for name in ("microseconds", "default_microseconds")}
    return {name: getattr(row, name) for name in names} | times
