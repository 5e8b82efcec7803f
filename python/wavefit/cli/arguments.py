"""The problem that `plan`, `simulate`, `bench` and `tune` take."""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import wavefit
from wavefit import _abi
from wavefit._packed_format import FP4_GROUPS, PACKED_CODES, USUAL_GROUP

GEMMS = ("gemm", "grouped", "scaled", "gemm4")
TUNABLE = (*GEMMS, "transpose")
OPS = (*GEMMS, "quantize4", "dequantize4", "transpose", "cast_transpose", "quantize8")
SHAPE_HELP = "MxNxK for a GEMM, else the input's"


def parse_shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*[0-9]{1,18}(\s*[xX,]\s*[0-9]{1,18})*\s*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 1x4096x4096")
    return tuple(int(size) for size in re.findall("[0-9]+", text))


def parse_count(text: str) -> int:
    if not re.fullmatch(r"\s*0*[1-9][0-9]{0,8}\s*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def parse_perm(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*[0-9](\s*[.,]\s*[0-9])*\s*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a permutation such as 0,2,1")
    return tuple(int(axis) for axis in re.findall("[0-9]", text))


def add_problem_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--dtype",
        help="of the input, such as bf16, fp16, fp32, fp8, e5m2 or int8; bf16, or fp8 for scaled",
    )
    add("--code", choices=_abi.CODES, default="nf4", help="of a quantised weight; default nf4")
    add("--block-size", type=int, help="weights for each scale; default 64, or 128 for integers")
    add("--zeros", action="store_true", help="an integer weight with zero points")
    add("--plain", action="store_true", help="fp32 scales instead of nested ones")
    add("--untransposed", action="store_true", help="a x W, with a 4-bit weight of KxN")
    add("--batch-invariant", action="store_true", help="the same bits for every M")
    add("--extra-workgroup", choices=("on", "off"), help="overrides the rule for resonant grids")
    add(
        "--layout",
        choices=("nn", "nt", "tn", "tt"),
        default="nt",
        help="of a and b: n is row-major and t column-major; default nt",
    )
    add("--batches", type=int, default=1, help="for gemm")
    add("--groups", type=int, default=8, help="for grouped; default 8")
    add(
        "--ragged",
        choices=("m", "n", "k", "none"),
        default="m",
        help="the axis that the groups divide; default m",
    )
    add("--skewed", action="store_true", help="groups of uneven sizes")
    add("--four-bit", action="store_true", help="grouped with 4-bit experts")
    add("--always-check", action="store_true", help="keeps bounds checks that are not needed")
    add("--perm", type=parse_perm, help="for transpose; by default the last two axes swap")
    add("--scaling", choices=(*_abi.SCALINGS, "block"), help="of 8-bit operands; default row")
    add("--fast-accum", action="store_true", help="accumulates FP8 in the matrix units")
    add(
        "--preshuffled",
        action=argparse.BooleanOptionalAction,
        help="the weight; the default for scaled, and for 8-bit experts",
    )


@dataclass(frozen=True)
class Problem:
    op: str
    shape: tuple[int, ...]
    dtype: str = "bf16"
    code: str = "nf4"
    block_size: int | None = None
    nested: bool = True
    transpose: bool = True
    batch_invariant: bool = False
    extra_workgroup: bool | None = None
    perm: tuple[int, ...] | None = None
    scaling: str = "row"
    layout: str = "nt"
    batches: int = 1
    groups: int = 8
    ragged: str | None = "m"
    skewed: bool = False
    four_bit: bool = False
    always_check: bool = False
    preshuffled: bool | None = None
    fast_accum: bool = False
    zeros: bool = False
    bias: bool = False
    accumulate: bool = False
    """Only `bench --models` times these two."""

    @classmethod
    def from_arguments(cls, args: argparse.Namespace, op: str, shape: tuple[int, ...]) -> "Problem":
        special = {
            "op": op,
            "shape": shape,
            "dtype": args.dtype or ("fp8" if op == "scaled" else "bf16"),
            "scaling": args.scaling or "row",
            "nested": not args.plain,
            "transpose": not args.untransposed,
            "extra_workgroup": {"on": True, "off": False}.get(args.extra_workgroup),
            "ragged": None if args.ragged == "none" else args.ragged,
            "bias": False,
            "accumulate": False,
        }
        given: dict[str, Any] = vars(args) | special
        return cls(**{field.name: given[field.name] for field in fields(cls)})

    @property
    def is_packed(self) -> bool:
        return self.code in PACKED_CODES

    @property
    def has_4bit_weight(self) -> bool:
        return self.op.endswith("4") or (self.op == "grouped" and self.four_bit)

    @property
    def has_8bit_operands(self) -> bool:
        return self.op in ("scaled", "grouped") and not re.search("16|32|half", self.dtype)

    @property
    def weights_per_scale(self) -> int:
        if self.block_size is not None:
            return self.block_size
        return FP4_GROUPS.get(self.code, USUAL_GROUP) if self.is_packed else 64

    def plan(self, arch: str | None) -> wavefit.Plan:
        unplanned = ("skewed", "bias")
        options = {name: value for name, value in vars(self).items() if name not in unplanned}
        return wavefit.plan(**options, arch=arch)

    def label(self) -> dict[str, str]:
        return {"op": self.op, "shape": "x".join(map(str, self.shape)), "dtype": self.dtype}


def _only(*ops: str) -> tuple[str, Callable[[Problem], bool]]:
    return ", ".join(ops), lambda problem: problem.op in ops


# What each option applies to, in words and as a test.
_USES: dict[tuple[str, ...], tuple[str, Callable[[Problem], bool]]] = {
    ("--code", "--block-size"): ("a 4-bit weight", lambda p: p.has_4bit_weight),
    ("--zeros",): ("int4 and int8", lambda p: p.has_4bit_weight and p.code.startswith("int")),
    ("--plain",): ("nf4 and fp4", lambda p: p.has_4bit_weight and not p.is_packed),
    ("--untransposed",): ("a 4-bit GEMM", lambda p: p.has_4bit_weight and p.op in GEMMS),
    ("--extra-workgroup",): ("gemm4 in nf4 or fp4", lambda p: p.op == "gemm4" and not p.is_packed),
    ("--batch-invariant",): _only(*GEMMS),
    ("--layout", "--always-check"): _only("gemm", "grouped", "scaled"),
    ("--batches",): _only("gemm"),
    ("--groups", "--ragged", "--skewed", "--four-bit"): _only("grouped"),
    ("--perm",): _only("transpose"),
    ("--scaling",): ("8-bit operands", lambda p: p.has_8bit_operands or p.op == "quantize8"),
    ("--fast-accum",): ("a GEMM of 8-bit operands", lambda p: p.has_8bit_operands),
    ("--preshuffled",): (
        "scaled, and grouped without --four-bit",
        lambda p: p.op in ("scaled", "grouped") and not p.has_4bit_weight,
    ),
}


def given_options(args: argparse.Namespace) -> list[str]:
    """Those of a problem that do not have their defaults."""
    plain = argparse.ArgumentParser()
    add_problem_options(plain)
    defaults = vars(plain.parse_args([])).items()
    return [f"--{name.replace('_', '-')}" for name, value in defaults if vars(args)[name] != value]


def refuse_idle_options(args: argparse.Namespace, problems: Sequence[Problem]) -> None:
    """An option that none of the problems would heed is a mistake."""
    for option in given_options(args):
        for options, (words, applies) in _USES.items():
            if option in options and not any(map(applies, problems)):
                raise ValueError(f"{option} applies only to {words}")
