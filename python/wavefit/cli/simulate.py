"""Run a GPU's kernels in the wave simulator, check the result, and report on them."""

import argparse
from dataclasses import asdict

import wavefit
from wavefit.cli.arguments import OPS, SHAPE_HELP, Problem, add_problem_options, parse_shape
from wavefit.cli.output import print_record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", choices=OPS)
    parser.add_argument("shape", type=parse_shape, help=SHAPE_HELP)
    parser.add_argument(
        "--arch", default="gfx950", help="gfx942, gfx950 (the default), gfx1100, gfx1201 or sm_80"
    )
    add_problem_options(parser)


def run(args: argparse.Namespace) -> int:
    from wavefit.cli.workloads import Workload  # imports NumPy, which other commands do without

    problem = Problem.from_arguments(args, args.op, args.shape)
    problem.plan(args.arch)  # refuses a bad problem before anything is allocated
    case = Workload(problem, "cpu", args.arch).case()
    with wavefit.simulate(args.arch) as report:
        result = case.call()
    verdict = case.judge(result)
    print_record(
        problem.label() | {"arch": args.arch} | asdict(report.totals()) | verdict, args.format
    )
    return 0 if verdict["result"] == "ok" else 1
