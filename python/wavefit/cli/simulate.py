"""Run a GPU's kernels in the wave simulator, check the result, and report on them."""

import argparse
from dataclasses import asdict

import wavefit
from wavefit.cli import candidates
from wavefit.cli.arguments import (
    OPS,
    SHAPE_HELP,
    Problem,
    add_problem_options,
    parse_shape,
    refuse_idle_options,
)
from wavefit.cli.output import print_record, print_rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", choices=OPS)
    parser.add_argument("shape", type=parse_shape, help=SHAPE_HELP)
    parser.add_argument(
        "--arch",
        default="gfx950",
        help="such as gfx942, gfx1201 or sm_80; default gfx950",
    )
    add_problem_options(parser)
    candidates.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from wavefit.cli.workloads import Workload  # imports NumPy, which other commands do without

    problem = Problem.from_arguments(args, args.op, args.shape)
    refuse_idle_options(args, [problem])
    records = []
    for choice in candidates.choices(args, problem, args.arch):
        case = Workload(problem, "cpu", args.arch, choice.trial).case()
        with wavefit.simulate(args.arch) as report:
            result = case.call()
        facts = {"arch": args.arch} | choice.settings() | asdict(report.totals())
        records.append(problem.label() | facts | case.judge(result))
    if args.candidates:
        names = ("settings", "workgroups", "bank_conflicts", "error", "result")
        rows = [{"kernels": " ".join(r["kernels"])} | {n: r[n] for n in names} for r in records]
        print_rows(rows, args.format)
    else:
        print_record(records[0], args.format)
    return 0 if all(record["result"] == "ok" for record in records) else 1
