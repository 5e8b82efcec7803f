"""A call that gets each instance of the portable GEMM, on a simulated card of one compute unit."""

import re
from typing import NamedTuple

import torch
from products import assert_matmul, check_gemm, operand

import wavefit as wf
from support import decode, random_weight

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
COLUMNS = {"wide": 256, "square": 128, "narrow": 32}
PORTABLE = re.compile(r"gemm_(large|wide|square|narrow)_")


class Instance(NamedTuple):
    size: str
    axes: str
    kind: str
    dtype: str = "bf16"

    @property
    def name(self):
        return "_".join(filter(None, ["gemm", *self]))

    def run(self, target, depth, edges=True):
        """Checks one tile's result and gives the report. The left operand is `b`."""
        short = 8 if self.kind and edges else 0
        m, n = COLUMNS[self.size] - short, 128
        left, right = self.axes
        layout = {"d": "n", "l": "t"}[right] + {"d": "t", "l": "n"}[left]
        dtype = TYPES[self.dtype]
        if self.kind == "4bit":
            transpose = left == "d"  # blocks of 32 keep few tokens off AMD's small-M kernel
            q = random_weight(
                (1, n, depth) if transpose else (1, depth, n),
                "cpu",
                dtype,
                nested=False,
                block_size=32,
            )
            a = operand((1, m, depth), dtype, "cpu", layout[0])
            with wf.simulate(target, compute_units=1) as report:
                y = wf.grouped_gemm(a, q, transpose=transpose)
            assert_matmul(y, a, decode(q).mT if transpose else decode(q), weights=dtype)
        else:
            fits = "padded", "odd" if self.kind == "realigning" else "padded", "tight"
            with wf.simulate(target, compute_units=1) as report:
                check_gemm(
                    "cpu", m, n, depth + 3 * bool(self.kind), layout=layout, fits=fits, dtype=dtype
                )
        # That one does nothing unless the scales are beyond fp16.
        kernels = [name for name in report.kernels if not name.startswith("gemm_4bit_fp32")]
        assert kernels == [self.name], (self.name, report.kernels)
        return report


def instances(target):
    sizes = ["wide", "square"] if not target.startswith("gfx1") else ["square"]
    forms = [
        *(
            (size, axes, kind)
            for size in sizes
            for axes in ("dd", "dl", "ll")
            for kind in ("", "checked")
        ),
        *(("square", axes, "4bit") for axes in ("dd", "dl", "ld", "ll")),
        *(
            ("narrow", axes, kind)
            for axes in ("dd", "ld")
            for kind in ("", "checked", "realigning", "4bit")
        ),
    ]
    return [Instance(*form, dtype) for form in forms for dtype in TYPES]
