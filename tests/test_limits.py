"""Sizes at and past the limits, and views that no call may write."""

import itertools
import random
import tracemalloc

import numpy as np
import pytest
import torch

import wavefit as wf
from support import TARGETS, run_python

HALF = np.float16


def huge(*shape):
    return np.broadcast_to(HALF(1), shape)


def weight(rows):
    return wf.quantize_4bit(np.ones((rows, 32), HALF))


@pytest.mark.parametrize(
    ("call", "plan"),
    [
        (lambda: wf.transpose(huge(2**19, 2**19 + 1)), ("transpose", (2**19, 2**19 + 1))),
        (
            lambda: wf.cast_transpose(huge(2**38 + 1, 1), 1, "fp8"),
            ("cast_transpose", (2**38 + 1, 1)),
        ),
        (lambda: wf.quantize_8bit(huge(2**38 + 1), "fp8"), ("quantize8", (2**38 + 1,))),
        (lambda: wf.quantize_4bit(huge(2**36 + 1)), ("quantize4", (2**36 + 1,))),
        (lambda: wf.gemm_4bit(huge(2**31, 32), weight(1)), ("gemm4", (2**31, 1, 32))),
        (lambda: wf.gemm_4bit(huge(2**30, 32), weight(33)), ("gemm4", (2**30, 33, 32))),
        (lambda: wf.gemm(huge(2**31 - 1, 1), huge(1, 1)), ("gemm", (2**31 - 1, 1, 1))),
        (lambda: wf.gemm(huge(2**30 + 1, 1), huge(1, 25)), ("gemm", (2**30 + 1, 25, 1))),
        (lambda: wf.scaled_gemm(huge(4, 2**28, 8), huge(33, 8)), ("scaled", (2**30, 33, 8))),
        (lambda: wf.gemm_list([huge(2**14, 1)] * 129, [huge(1, 2**14)] * 129), None),
    ],
)
def test_a_refusal_comes_before_any_allocation(call, plan):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"2\^\d\d"):
            call()
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
    if plan is not None:  # so the library has that limit too
        with pytest.raises(ValueError, match=r"2\^\d\d"):
            wf.plan(*plan, arch="cpu")


@pytest.mark.parametrize("rows", [2**32, 2**32 + 1, 2**38])
def test_a_tall_stack_of_matrices_is_covered_or_refused(rows):
    for arch in ("sm_90", "gfx950"):
        with pytest.raises(ValueError, match="tiles"):
            wf.plan("cast_transpose", (rows, 1, 1), arch=arch)
        assert wf.plan("cast_transpose", (rows, 1), arch=arch).workgroups > 1000


@pytest.mark.parametrize("arch", [*TARGETS, "sm_90", "cpu"])
def test_any_size_gets_a_plan_or_a_refusal(arch):
    generator = random.Random(arch)
    sizes = [0, 1, 3, *(2**e + d for e in (7, 16, 24, 26, 31, 32, 35, 38, 62) for d in (-1, 0, 1))]
    ops = ["gemm", "grouped", "scaled", "gemm4", "quantize4", "dequantize4", "quantize8"]
    planned = 0
    for op, _ in itertools.product([*ops, "transpose", "cast_transpose"], range(300)):
        shape = [generator.choice(sizes[: generator.choice([3, 9, 30])]) for _ in range(3)]
        try:
            plan = wf.plan(op, shape, "fp8" if op == "scaled" else "fp16", arch=arch)
        except ValueError:
            continue
        planned += 1
        assert 0 <= plan.workgroups < 2**32, (op, shape)
        assert 0 <= plan.workspace_bytes < 2**60, (op, shape)
    assert planned > 1000


@pytest.mark.parametrize("strides", [(0, 1), (1, 1), (4, 1), (2, 3)])
def test_an_out_that_overlaps_itself_is_refused(device, strides):
    a = torch.ones(8, 32, dtype=torch.float16, device=device)
    out = torch.zeros(64, dtype=a.dtype, device=device).as_strided((8, 8), strides)
    offs = torch.tensor([8], dtype=torch.int32, device=device)
    for call in (
        lambda: wf.gemm(a, a.T, out=out),
        lambda: wf.gemm_list([a], [a.T], out=[out]),
        lambda: wf.grouped_gemm(a, a.T[None], offs, out=out),
        lambda: wf.scaled_gemm(a, a, out=out),
        lambda: wf.gemm_4bit(a, wf.quantize_4bit(a), out=out),
        lambda: wf.transpose(a[:, :8], out=out),
    ):
        with pytest.raises(ValueError, match=r"overlap|apart"):
            call()
    assert not out.any()


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (0, 2, 3)])
def test_an_empty_array_of_nibbles_is_transposed(shape):
    expected = (*shape[:-2], 2 * shape[-1], shape[-2] // 2)
    assert wf.transpose(np.zeros(shape, np.uint8), bits=4).shape == expected
    assert wf.transpose(torch.zeros(shape, dtype=torch.uint8), bits=4).shape == expected


@pytest.mark.subprocess
@pytest.mark.parametrize("op", ["gemm4", "scaled", "gemm"])
def test_bench_needs_little_memory_beside_the_weight(op):
    code = f"""import resource, numpy
from wavefit.cli import main
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assert main("bench {op} 1x16384x4096 --device cpu".split()) == 0
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)"""
    kilobytes = int(run_python(code).stdout.split()[-1])
    assert kilobytes * 1024 < 12 * 16384 * 4096
