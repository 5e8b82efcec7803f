"""Show which kernel a problem gets, and why. This needs no GPU."""

import argparse
from dataclasses import asdict

import wavefit
from wavefit.cli.arguments import OPS, add_problem_options, format_shape, parse_shape
from wavefit.cli.output import print_json, print_rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", choices=OPS)
    parser.add_argument("shape", type=parse_shape, help="MxNxK for gemm4, else the weight's")
    add_problem_options(parser)
    parser.add_argument("--arch", help="such as sm_90; by default this machine's")
    parser.add_argument("--untransposed", action="store_true", help="a x W, with a weight of KxN")
    parser.add_argument("--batch-invariant", action="store_true", help="the same bits for every M")


def run(args: argparse.Namespace) -> int:
    plan = wavefit.plan(
        args.op,
        args.shape,
        args.dtype,
        arch=args.arch,
        block_size=args.block_size,
        nested=not args.plain,
        transpose=not args.untransposed,
        batch_invariant=args.batch_invariant,
    )
    facts = {"op": args.op, "shape": format_shape(args.shape), "dtype": args.dtype, **asdict(plan)}
    if args.format == "json":
        print_json(facts)
        return 0
    facts["parameters"] = " ".join(f"{name}={value}" for name, value in plan.parameters.items())
    facts["reasons"] = "; ".join(plan.reasons)
    if args.format == "csv":
        print_rows([facts], "csv")
        return 0
    facts["reasons"] = f"\n{'':17}".join(plan.reasons)
    for name, value in facts.items():
        print(f"{name:17}{value}".rstrip())
    return 0
