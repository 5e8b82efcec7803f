"""Check an operation's result, then time it beside the floor that memory sets."""

import argparse
import importlib.util
import sys

import wavefit
from wavefit.cli.arguments import OPS, add_problem_options, format_shape, parse_shape
from wavefit.cli.output import Row, print_rows

# Layers of Llama 3 8B, and on the CPU of SmolLM2-135M.
_GPU_WEIGHTS = [(4096, 4096), (28672, 4096), (4096, 14336)]
_CPU_WEIGHTS = [(1536, 576), (576, 1536)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", nargs="?", choices=OPS, default="gemm4")
    parser.add_argument(
        "shapes",
        nargs="*",
        type=parse_shape,
        help="MxNxK for gemm4, else the weight's; by default some real layers",
    )
    add_problem_options(parser)
    parser.add_argument("--code", choices=("nf4", "fp4"), default="nf4")
    parser.add_argument("--device", help="such as cpu or cuda:0; by default the first GPU, if any")


def run(args: argparse.Namespace) -> int:
    from wavefit.cli.workloads import (
        Workload,
        measure,
    )  # imports NumPy, which other commands do without

    device = _choose_device(args.device)
    shapes = args.shapes or _default_shapes(args.op, device)
    work = [
        Workload(args.op, shape, args.dtype, args.code, args.block_size, not args.plain, device.id)
        for shape in shapes
    ]
    plans = [
        wavefit.plan(args.op, shape, args.dtype, arch=device.arch, block_size=args.block_size)
        for shape in shapes
    ]
    for shape in shapes:
        if 0 in shape:
            raise ValueError(
                f"the shape {format_shape(shape)} is empty, so there is nothing to time"
            )
    rows: list[Row] = []
    for workload, plan in zip(work, plans, strict=True):
        shape = format_shape(workload.shape)
        print(f"[{len(rows) + 1}/{len(work)}] {args.op} {shape} on {device.name}", file=sys.stderr)
        rows.append(
            {
                "op": args.op,
                "shape": shape,
                "dtype": args.dtype,
                "device": device.id,
                "kernel": plan.kernel,
            }
            | measure(workload)
        )
    print_rows(rows, args.format)
    return 0 if all(row["result"] == "ok" for row in rows) else 1


def _choose_device(wanted: str | None) -> wavefit.Device:
    backends = wavefit.backends()
    devices = {device.id: device for backend in backends for device in backend.devices}
    if wanted is None:
        gpus = [name for name in devices if name != "cpu"]
        if gpus and not _torch_has_gpu():
            print("Timing a GPU needs PyTorch built for it, so this is the CPU.", file=sys.stderr)
            return devices["cpu"]
        return devices[gpus[0] if gpus else "cpu"]
    device = devices.get(wanted) or devices.get(f"{wanted}:0")
    if device is None:
        why = [
            f" ({problem})" for b in backends if wanted.startswith(b.name) for problem in b.problems
        ]
        raise ValueError(
            f"--device is {wanted!r}, but this machine has {', '.join(devices)}{''.join(why)}"
        )
    if device.id != "cpu" and not _torch_has_gpu():
        raise ValueError(f"--device is {wanted!r}, but timing a GPU needs PyTorch built for it")
    return device


def _torch_has_gpu() -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()


def _default_shapes(op: str, device: wavefit.Device) -> list[tuple[int, ...]]:
    weights = _CPU_WEIGHTS if device.id == "cpu" else _GPU_WEIGHTS
    return [(m, *weight) for weight in weights for m in (1, 16)] if op == "gemm4" else list(weights)
