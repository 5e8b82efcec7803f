"""Check an operation's result, then time it beside the floor that memory sets, or its peer."""

import argparse
from dataclasses import replace

import wavefit
from wavefit._packed_format import PACKED_CODES
from wavefit.cli import candidates, models, sweep
from wavefit.cli.arguments import (
    GEMMS,
    OPS,
    SHAPE_HELP,
    Problem,
    add_problem_options,
    parse_shape,
    refuse_idle_options,
)
from wavefit.cli.devices import add_device_option, arch_to_plan_for, choose_device
from wavefit.cli.output import Row, print_rows, say

# Layers of Llama 3 8B, and on the CPU of SmolLM2-135M.
_GPU_WEIGHTS = [(4096, 4096), (28672, 4096), (4096, 14336)]
_CPU_WEIGHTS = [(1536, 576), (576, 1536)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", nargs="?", choices=(*OPS, "all"), help="default gemm4")
    parser.add_argument(
        "shapes", nargs="*", type=parse_shape, help=f"{SHAPE_HELP}; by default some real layers"
    )
    add_device_option(parser)
    add_problem_options(parser)
    candidates.add_arguments(parser)
    sweep.add_arguments(parser)
    models.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.models is not None and args.sweep is not None:
        raise ValueError("--models and --sweep choose their shapes in different ways, so give one")
    if candidates.is_asked(args) and (args.models is not None or args.sweep is not None):
        raise ValueError("--set and --candidates do not apply to --models or --sweep")
    if args.models is not None:
        return models.run(args)
    _refuse(args, models.OPTIONS, "--models")
    if args.sweep is not None:
        return sweep.run(args)
    _refuse(args, sweep.OPTIONS, "--sweep")
    from wavefit.cli.workloads import Workload  # imports NumPy, which other commands do without

    device = choose_device(args.device)
    problems = _problems(args, device)
    refuse_idle_options(args, problems)
    runs = [
        (variant, choice)
        for problem in problems
        for variant in _variants(problem, device)
        for choice in candidates.choices(args, variant, arch_to_plan_for(device))
    ]
    rows: list[Row] = []
    for problem, choice in runs:
        workload = Workload(problem, device.torch_device, device.arch, choice.trial)
        label, plan = problem.label(), choice.plan
        say(f"[{len(rows) + 1}/{len(runs)}] {problem.op} {label['shape']} on {device.name}")
        facts = {"device": device.id, "kernel": plan.kernel, "workgroups": plan.workgroups}
        rows.append(label | facts | choice.settings() | workload.measure())
    print_rows(rows, args.format)
    return 0 if all(row["result"] == "ok" for row in rows) else 1


def _refuse(args: argparse.Namespace, options: tuple[str, ...], needed: str) -> None:
    for name in options:
        if vars(args)[name] is not None:
            raise ValueError(f"--{name} needs {needed}")


def _problems(args: argparse.Namespace, device: wavefit.Device) -> list[Problem]:
    if args.op == "all" and args.shapes:
        raise ValueError(
            "'all' takes no shapes, since they mean different things to its operations"
        )
    weights = _CPU_WEIGHTS if device.id == "cpu" else _GPU_WEIGHTS
    many = 128 if device.id == "cpu" else 2048
    tokens = {"gemm": (16, many), "grouped": (16, many), "scaled": (16, many), "gemm4": (1, 16)}
    gemms = {op: [(m, *weight) for weight in weights for m in tokens[op]] for op in GEMMS}
    every = [op for op in OPS if op != "quantize4" or args.code not in PACKED_CODES]
    return [
        Problem.from_arguments(args, op, shape)
        for op in (every if args.op == "all" else [args.op or "gemm4"])
        for shape in args.shapes or gemms.get(op, weights)
    ]


def _variants(problem: Problem, device: wavefit.Device) -> list[Problem]:
    """Where the planner adds a workgroup of its own accord, it is also timed without."""
    added = problem.plan(arch_to_plan_for(device)).parameters.get("extra_workgroup")
    if added and problem.extra_workgroup is None:
        return [problem, replace(problem, extra_workgroup=False)]
    return [problem]
