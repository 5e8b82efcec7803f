"""Check and time every operation on this machine, and write one report to attach to an issue."""

import argparse
import importlib.metadata
import os
import platform
import time
from collections.abc import Sequence
from pathlib import Path

import wavefit
from wavefit.cli.arguments import OPS, Problem, parse_shape
from wavefit.cli.devices import add_device_option, arch_to_plan_for, choose_device
from wavefit.cli.output import Row, markdown_table, print_rows, replace_file, say
from wavefit.cli.problem_files import parse_problem
from wavefit.cli.sweep import recover
from wavefit.cli.sweep.worker import Worker

# The operation, its type, a detail as in a tuning table, an odd shape and some real ones.
_PROBLEMS = (
    ("gemm", "bf16", "nt", "33x70x129 16x14336x4096 4096x4096x4096"),
    ("gemm", "fp16", "nn", "130x257x72 4096x4096x4096"),
    ("gemm", "bf16", "tn", "70x129x300 4096x4096x4096"),
    ("gemm_list", "bf16", "", "50x72x136 1024x4096x4096"),
    ("grouped", "bf16", "groups=8 skewed", "150x72x136 4096x2048x2048"),
    ("grouped", "bf16", "groups=8 skewed wgrad", "150x72x136 4096x2048x2048"),
    ("grouped", "bf16", "groups=32 skewed 4bit", "50x40x192 64x1536x2048"),
    ("grouped", "fp8", "groups=8 skewed blockwise", "150x136x200 4096x2048x2048"),
    ("scaled", "fp8", "rowwise", "19x140x300 1x7168x18432 32x8192x8192 4096x4096x4096"),
    ("scaled", "fp8", "blockwise", "19x140x300 32x8192x8192 4096x4096x4096"),
    ("scaled", "int8", "rowwise plain", "19x140x300 32x8192x8192 4096x4096x4096"),
    ("gemm4", "bf16", "nf4", "3x70x129 1x14336x4096 16x14336x4096 4096x4096x4096"),
    ("gemm4", "fp16", "fp4 plain", "19x70x192 32x4096x4096"),
    ("gemm4", "fp32", "nf4", "19x70x192 1x4096x4096"),
    ("gemm4", "bf16", "nf4 untransposed", "19x96x70 1024x4096x4096"),
    ("gemm4", "fp16", "int4 zeros", "19x70x384 1x14336x4096 32x14336x4096 1024x4096x4096"),
    ("gemm4", "bf16", "int4 block=32", "5x70x136 8x14336x4096"),
    ("gemm4", "bf16", "int8", "5x70x384 8x14336x4096"),
    ("gemm4", "bf16", "mxfp4", "5x70x160 8x14336x4096"),
    ("gemm4", "bf16", "nvfp4", "5x70x160 8x14336x4096"),
    ("merged_gemm4", "bf16", "", "3x72x192 1x14336x4096"),
    ("rms_norm", "bf16", "", "3x999 4096x4096"),
    ("swiglu", "bf16", "", "3x999 4096x4096"),
    ("attention", "bf16", "", "2x2x77 8x8x2048"),
    ("quantize4", "bf16", "nf4", "64x65 4096x4096"),
    ("dequantize4", "bf16", "nf4", "64x65 4096x4096"),
    ("dequantize4", "bf16", "int4", "30x384 4096x4096"),
    ("quantize8", "bf16", "rowwise", "130x200 4096x7168"),
    ("transpose", "int8", "", "133x257 8192x8192 8191x8191"),
    ("transpose", "bf16", "perm=0.2.3.1", "5x3x17x19 64x3x256x256"),
    ("cast_transpose", "bf16", "", "33x70 4096x4096"),
)
_FIGURES = ("microseconds", "floor_microseconds", "ratio", "error")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, help="the report; by default a new file in this folder")
    add("--quick", action="store_true", help="only the small shapes, as on the CPU")
    add_device_option(parser)


def run(args: argparse.Namespace) -> int:
    output = args.output or Path(time.strftime("wavefit-check-%Y%m%d-%H%M%S.md"))
    if output.is_dir() or not os.access(output.parent, os.W_OK):
        raise ValueError(f"--output is {str(output)!r}, where no file can be written")
    with Worker() as worker:
        device = worker.call(choose_device, args.device)
        problems = _problems(args.quick or device.id == "cpu")
        rows = []
        for index, (problem, detail) in enumerate(problems):
            say(f"[{index + 1}/{len(problems)}] {' '.join(problem.label().values())} {detail}")
            rows.append({**problem.label(), "detail": detail, **_outcome(worker, problem, device)})
    bad = sum(row["result"] != "ok" for row in rows)
    verdict = f"{len(rows)} problems, {bad} wrong or failed."
    replace_file(output, _report(device, verdict, rows))
    print_rows(rows, args.format)
    say(f"{verdict} The report is {output}.")
    return 1 if bad else 0


def _problems(only_small: bool) -> list[tuple[Problem, str]]:
    return [
        (
            parse_problem(op, dtype, shape, detail)
            if op in OPS
            else Problem(op, parse_shape(shape), dtype),
            detail,
        )
        for op, dtype, detail, shapes in _PROBLEMS
        for shape in shapes.split()[: 1 if only_small else None]
    ]


def _outcome(worker: Worker, problem: Problem, device: wavefit.Device) -> Row:
    """A crash, a hang or an error is a result too."""
    try:
        return worker.call(_measure, problem, device)
    except Exception as error:
        return dict.fromkeys(("kernel", *_FIGURES)) | {"result": recover(worker, device, error)}


def _measure(problem: Problem, device: wavefit.Device) -> Row:
    from wavefit.cli.decoder_workloads import DecoderWorkload

    kernel = problem.plan(arch_to_plan_for(device)).kernel if problem.op in OPS else None
    return {"kernel": kernel} | DecoderWorkload(problem, device.torch_device, device.arch).measure()


def _report(device: wavefit.Device, verdict: str, rows: Sequence[Row]) -> str:
    torch = [each.version for each in importlib.metadata.distributions(name="torch")]
    facts = {
        "wavefit": wavefit.__version__,
        "device": f"{device.name}, {device.arch}, {device.compute_units} compute units",
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "PyTorch": torch[0] if torch else "not installed",
        "tuning table": "yes" if os.environ.get("WAVEFIT_TUNING") else "no",
    }
    return "\n\n".join(
        (
            "# wavefit check",
            verdict,
            "\n".join(f"- {name}: {value}" for name, value in facts.items()),
            "Each result was compared with float64. The floor is a plain read or copy of as many "
            "bytes, so a large GEMM is far above it.",
            markdown_table(rows),
        )
    )
