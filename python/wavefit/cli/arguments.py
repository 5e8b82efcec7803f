"""The problem that `plan`, `simulate` and `bench` take."""

import argparse
import re
from dataclasses import dataclass
from typing import Any

import wavefit
from wavefit import _abi

OPS = ("gemm4", "quantize4", "dequantize4", "transpose", "cast_transpose", "quantize8")
SHAPE_HELP = "MxNxK for gemm4, else the input's"


def parse_shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*[0-9]{1,18}(\s*[xX,]\s*[0-9]{1,18})*\s*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 1x4096x4096")
    return tuple(int(size) for size in re.findall("[0-9]+", text))


def parse_perm(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*[0-9](\s*[.,]\s*[0-9])*\s*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a permutation such as 0,2,1")
    return tuple(int(axis) for axis in re.findall("[0-9]", text))


def add_problem_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--dtype",
        default="bf16",
        help="of the input: bf16 (the default), fp16, fp32; fp8 or int8 to transpose",
    )
    add("--code", choices=("nf4", "fp4"), default="nf4")
    add("--block-size", type=int, default=64, help="weights for each scale; default 64")
    add("--plain", action="store_true", help="fp32 scales instead of nested ones")
    add("--untransposed", action="store_true", help="gemm4 as a x W, with a weight of KxN")
    add("--batch-invariant", action="store_true", help="the same bits for every M")
    add("--extra-workgroup", choices=("on", "off"), help="overrides the rule for resonant grids")
    add("--perm", type=parse_perm, help="for transpose; by default the last two axes swap")
    add("--scaling", choices=tuple(_abi.SCALINGS), default="row", help="for quantize8")


@dataclass(frozen=True)
class Problem:
    op: str
    shape: tuple[int, ...]
    dtype: str = "bf16"
    code: str = "nf4"
    block_size: int = 64
    nested: bool = True
    transpose: bool = True
    batch_invariant: bool = False
    extra_workgroup: bool | None = None
    perm: tuple[int, ...] | None = None
    scaling: str = "row"

    @classmethod
    def from_arguments(cls, args: argparse.Namespace, op: str, shape: tuple[int, ...]) -> "Problem":
        extra = {"on": True, "off": False}.get(args.extra_workgroup)
        weight = args.code, args.block_size, not args.plain, not args.untransposed
        return cls(
            op, shape, args.dtype, *weight, args.batch_invariant, extra, args.perm, args.scaling
        )

    @property
    def gemm_options(self) -> dict[str, Any]:
        return {
            name: getattr(self, name)
            for name in ("transpose", "batch_invariant", "extra_workgroup")
        }

    def plan(self, arch: str | None) -> wavefit.Plan:
        options = {
            name: getattr(self, name) for name in ("block_size", "nested", "perm", "scaling")
        }
        return wavefit.plan(
            self.op, self.shape, self.dtype, arch=arch, **options, **self.gemm_options
        )

    def label(self) -> dict[str, str]:
        return {"op": self.op, "shape": "x".join(map(str, self.shape)), "dtype": self.dtype}
