"""A call that gets each instance of the portable GEMM, on a simulated card of one compute unit."""

import re
from typing import NamedTuple

import torch
from products import check_gemm, check_grouped

import wavefit as wf

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
COLUMNS = {"wide": 256, "square": 128, "narrow": 32}
PORTABLE = re.compile(r"gemm_(wide|square|narrow)_")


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
        options = {
            "layout": {"d": "n", "l": "t"}[right] + {"d": "t", "l": "n"}[left],
            "dtype": TYPES[self.dtype],
            "batch_invariant": True,
        }
        with wf.simulate(target, compute_units=1) as report:
            if self.kind == "4bit":
                check_grouped("cpu", None, [0], m, n, depth, weight={"nested": False}, **options)
            else:
                fits = "padded", "odd" if self.kind == "realigning" else "padded", "tight"
                check_gemm("cpu", m, n, depth + (self.kind != "") * 3, fits=fits, **options)
        assert report.kernels == [self.name]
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
