"""Show which kernel a problem gets, and why. This needs no GPU."""

import argparse
from dataclasses import asdict

from wavefit.cli.arguments import OPS, SHAPE_HELP, Problem, add_problem_options, parse_shape
from wavefit.cli.output import print_record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", choices=OPS)
    parser.add_argument("shape", type=parse_shape, help=SHAPE_HELP)
    parser.add_argument("--arch", help="such as sm_90 or gfx950; by default this machine's")
    parser.add_argument(
        "--draw",
        action="store_true",
        help="a portable GEMM's tiles in shared memory, and their banks",
    )
    add_problem_options(parser)


def run(args: argparse.Namespace) -> int:
    problem = Problem.from_arguments(args, args.op, args.shape)
    plan = problem.plan(args.arch)
    drawing = {"drawing": plan.draw().splitlines()} if args.draw else {}
    print_record(problem.label() | asdict(plan) | drawing, args.format)
    return 0
