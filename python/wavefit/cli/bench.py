"""Check an operation's result, then time it beside the floor that memory sets."""

import argparse
import importlib.util
import sys
from dataclasses import replace

import wavefit
from wavefit.cli.arguments import (
    OPS,
    PRODUCTS,
    SHAPE_HELP,
    Problem,
    add_problem_options,
    parse_shape,
)
from wavefit.cli.output import Row, print_rows

# Layers of Llama 3 8B, and on the CPU of SmolLM2-135M.
_GPU_WEIGHTS = [(4096, 4096), (28672, 4096), (4096, 14336)]
_CPU_WEIGHTS = [(1536, 576), (576, 1536)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", nargs="?", choices=(*OPS, "all"), default="gemm4")
    parser.add_argument(
        "shapes", nargs="*", type=parse_shape, help=f"{SHAPE_HELP}; by default some real layers"
    )
    parser.add_argument("--device", help="such as cpu, cuda:0 or hip:0; by default the first GPU")
    add_problem_options(parser)


def run(args: argparse.Namespace) -> int:
    from wavefit.cli.workloads import Workload  # imports NumPy, which other commands do without

    device = _choose_device(args.device)
    problems = [
        variant for problem in _problems(args, device) for variant in _variants(problem, device)
    ]
    rows: list[Row] = []
    for problem in problems:
        workload = Workload(problem, device.torch_device)
        label = problem.label()
        print(
            f"[{len(rows) + 1}/{len(problems)}] {problem.op} {label['shape']} on {device.name}",
            file=sys.stderr,
        )
        plan = problem.plan(device.arch)
        facts = {"device": device.id, "kernel": plan.kernel, "workgroups": plan.workgroups}
        rows.append(label | facts | workload.measure())
    print_rows(rows, args.format)
    return 0 if all(row["result"] == "ok" for row in rows) else 1


def _problems(args: argparse.Namespace, device: wavefit.Device) -> list[Problem]:
    if args.op == "all" and args.shapes:
        raise ValueError(
            "'all' takes no shapes, since they mean different things to its operations"
        )
    weights = _CPU_WEIGHTS if device.id == "cpu" else _GPU_WEIGHTS
    many = 128 if device.id == "cpu" else 2048
    tokens = {"gemm": (16, many), "grouped": (16, many), "gemm4": (1, 16)}
    products = {op: [(m, *weight) for weight in weights for m in tokens[op]] for op in PRODUCTS}
    return [
        Problem.from_arguments(args, op, shape)
        for op in (OPS if args.op == "all" else [args.op])
        for shape in args.shapes or products.get(op, weights)
    ]


def _variants(problem: Problem, device: wavefit.Device) -> list[Problem]:
    """Where the planner adds a workgroup of its own accord, it is also timed without."""
    added = problem.plan(device.arch).parameters.get("extra_workgroup")
    if added and problem.extra_workgroup is None:
        return [problem, replace(problem, extra_workgroup=False)]
    return [problem]


def _choose_device(wanted: str | None) -> wavefit.Device:
    # PyTorch goes first, so that wavefit finds its copy of the HIP runtime.
    can_time_gpu = wanted != "cpu" and _torch_has_gpu()
    backends = wavefit.backends()
    devices = {device.id: device for backend in backends for device in backend.devices}
    if wanted is None:
        gpus = [name for name in devices if name != "cpu"]
        if gpus and not can_time_gpu:
            print("Timing a GPU needs PyTorch built for it, so this is the CPU.", file=sys.stderr)
        return devices[gpus[0] if gpus and can_time_gpu else "cpu"]
    device = devices.get(wanted) or devices.get(f"{wanted}:0")
    if device is None:
        why = [
            f" ({problem})" for b in backends if wanted.startswith(b.name) for problem in b.problems
        ]
        raise ValueError(
            f"--device is {wanted!r}, but this machine has {', '.join(devices)}{''.join(why)}"
        )
    if device.id != "cpu" and not can_time_gpu:
        raise ValueError(f"--device is {wanted!r}, but timing a GPU needs PyTorch built for it")
    return device


def _torch_has_gpu() -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()
