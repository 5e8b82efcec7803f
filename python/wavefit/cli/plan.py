"""Show which kernel a problem gets, and why. This needs no GPU."""

import argparse
from dataclasses import asdict

from wavefit.cli.arguments import OPS, SHAPE_HELP, Problem, add_problem_options, parse_shape
from wavefit.cli.output import print_record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", choices=OPS)
    parser.add_argument("shape", type=parse_shape, help=SHAPE_HELP)
    parser.add_argument("--arch", help="such as sm_90 or gfx950; by default this machine's")
    add_problem_options(parser)


def run(args: argparse.Namespace) -> int:
    problem = Problem.from_arguments(args, args.op, args.shape)
    print_record(problem.label() | asdict(problem.plan(args.arch)), args.format)
    return 0
