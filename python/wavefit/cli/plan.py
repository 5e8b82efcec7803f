"""Show which kernel a problem gets, and why. This needs no GPU."""

import argparse
from dataclasses import asdict

import wavefit
from wavefit._tuning import TuningRow
from wavefit.cli import candidates
from wavefit.cli.arguments import (
    OPS,
    SHAPE_HELP,
    Problem,
    add_problem_options,
    parse_shape,
    refuse_idle_options,
)
from wavefit.cli.bounds import bounds
from wavefit.cli.output import Row, print_record, print_rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", choices=OPS)
    parser.add_argument("shape", type=parse_shape, help=SHAPE_HELP)
    parser.add_argument("--arch", help="such as sm_90 or gfx950; by default this machine's")
    parser.add_argument(
        "--draw",
        action="store_true",
        help="a portable GEMM's tiles in shared memory, and their banks",
    )
    parser.add_argument(
        "--bounds",
        action="store_true",
        help="on AMD, the share of the card's rates that the kernel's instructions allow",
    )
    add_problem_options(parser)
    candidates.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    problem = Problem.from_arguments(args, args.op, args.shape)
    refuse_idle_options(args, [problem])
    choices = candidates.choices(args, problem, args.arch)
    if args.candidates:
        if args.draw or args.bounds:
            raise ValueError("--draw and --bounds show one plan, so choose it with --set")
        print_rows([_summary(each.row, each.plan) for each in choices if each.row], args.format)
        return 0
    plan = choices[0].plan
    drawing = {"drawing": plan.draw().splitlines()} if args.draw else {}
    counted = bounds(problem, plan) if args.bounds else {}
    print_record(problem.label() | asdict(plan) | drawing | counted, args.format)
    return 0


def _summary(row: TuningRow, plan: wavefit.Plan) -> Row:
    return {
        "kernel": row.kernel,
        "settings": row.settings,
        "workgroups": plan.workgroups,
        "estimated_microseconds": row.estimate,
    }
