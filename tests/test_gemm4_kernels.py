"""Runs each compiled GEMM kernel, in each way that the planner deals work to it."""

import itertools
import re
import sys

import pytest
import torch
from products import FITS, HALVES, assert_grouped, check_grouped, offsets, run_cases

import wavefit as wf
from probes import kernel_names
from support import (
    DTYPES,
    ROOT,
    Guarded,
    assert_product,
    assert_same_bits,
    c_gemm,
    decode,
    guarded_copy,
    random_weight,
    relative_error,
    run,
    running_on,
)

SHAPES = list(
    itertools.product(
        [1, 3, 8, 13, 27, 40, 64, 70], [50, 1000, 3300, 6500, 13000, 30000], [320, 999, 2080, 4160]
    )
)


def smallest_of_each_kind(arch=None):
    found = {}
    for (m, n, k), dtype in itertools.product(sorted(SHAPES, key=lambda s: s[1] * s[2]), DTYPES):
        plan = wf.plan("gemm4", (m, n, k), dtype, arch=arch)
        several = tuple(plan.parameters.get(name, 1) > 1 for name in ("slices", "splits", "phases"))
        found.setdefault((plan.kernel, several), (m, n, k, dtype))
    return found


def test_the_shapes_reach_every_tensor_core_kernel():
    """Those that take several weights are in test_merged_gemm4.py."""
    listed = {name for name in kernel_names() if re.match(r"gemm4_(?!merged)\w*mma", name)}
    reached = {kernel for arch in ("sm_80", "sm_90") for kernel, _ in smallest_of_each_kind(arch)}
    assert listed
    assert listed <= reached


@pytest.mark.gpu
def test_every_kernel_is_right_and_repeats_its_bits():
    for m, n, k, dtype in smallest_of_each_kind().values():
        q = random_weight((n, k), "cuda", nested=dtype != torch.float16)
        a, bias = (
            torch.randn(m, k, device="cuda").to(dtype),
            torch.randn(n, device="cuda").to(dtype),
        )
        out = Guarded((m, n), dtype, "cuda")
        wf.gemm_4bit(a, q, bias, out=out.view)
        assert_product(out.view, a, q, bias)
        out.assert_guards_intact()
        assert_same_bits(wf.gemm_4bit(a, q, bias), out.view)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [1, 63, 65, 250, 260, 264, 272, 288, 320, 1031])
def test_every_phase_meets_its_activations(k):
    for n, m in ((64, 1), (65, 9), (127, 32), (2050, 5), (4099, 20), (4099, 100)):
        q = random_weight((n, k), "cuda", nested=m > 5, block_size=64 if m != 9 else 256)
        values, bias = torch.randn(m, k, device="cuda").half(), torch.randn(n, device="cuda")
        for strides, offset in ((None, 0), ((k + 8, 1), 3), ((2 * k + 1, 2), 0)):
            a, out = guarded_copy(values, strides, offset), Guarded((m, n), values.dtype, "cuda")
            c_gemm(a, q, bias, out.view)
            assert_product(out.view, a, q, bias)
            out.assert_guards_intact()


@pytest.mark.parametrize("transpose", [True, False])
def test_fp32_inputs_take_tiles_with_and_without_split_k(place, transpose):
    found = set()
    with running_on(place) as device:
        for m, n, k in ((9, 40, 1100), (33, 130, 60), (60, 300, 50), (250, 260, 30), (70, 70, 700)):
            q = random_weight((n, k) if transpose else (k, n), device)
            a, bias = torch.randn(m, k, device=device), torch.randn(n, device=device)
            w = decode(q).double()
            expected = a.double() @ (w.T if transpose else w) + bias
            assert relative_error(wf.gemm_4bit(a, q, bias, transpose=transpose), expected) < 1e-5
            plan = wf.plan("gemm4", (m, n, k), "fp32", transpose=transpose, arch="sm_90")
            found.add(plan.parameters["splits"] > 1)
    assert found == {False, True}


# The experts' tokens, those past the last, N and K.
FEW_TOKENS_EACH = [
    ([1], 0, 64, 63),
    ([0, 0, 1], 1, 333, 1031),
    ([17, 0, 1, 8, 9, 0], 0, 4133, 63),
    ([17, 0, 1, 8, 9, 0], 9, 2085, 250),
    ([17, 0, 1, 8, 9, 0], 1, 333, 288),
    ([3] * 40, 19, 700, 512),
    ([0, 1, 2] * 50, 19, 555, 264),
    ([0] * 638 + [40], 0, 64, 512),
    ([1, 0] * 319 + [9], 3, 259, 48),
]


@pytest.mark.parametrize(("sizes", "tail", "n", "k"), FEW_TOKENS_EACH)
def test_hopper_streams_experts_with_few_tokens(sizes, tail, n, k):
    options = {"groups": len(sizes), "four_bit": True, "arch": "sm_90"}
    assert "phased" in wf.plan("grouped", (sum(sizes) + tail, n, k), **options).kernel
    assert "hopper" in wf.plan("grouped", (9 * len(sizes), n, k), **options).kernel


@pytest.mark.gpu
@pytest.mark.parametrize("fit", FITS)
def test_experts_with_few_tokens_each_get_their_own(fit):
    cases = []
    for index, (sizes, tail, n, k) in enumerate(FEW_TOKENS_EACH):
        options = {
            "weight": {"nested": index % 2 == 0},
            "tail": tail,
            "fits": (fit, "tight", fit),
            "dtype": HALVES[index // 2 % 2],
            "bias_dtype": (torch.float32, None, torch.float16)[index % 3],
        }
        cases.append((("cuda", "m", sizes, 0, n, k), options))
    run_cases(check_grouped, cases)


@pytest.mark.gpu
def test_streamed_experts_give_nan_for_bad_offsets():
    a, q = torch.randn(12, 256, device="cuda").half(), random_weight((4, 128, 256), "cuda")
    for ends in ([-3, 7, 7, 12], [3, 7, 2, 12], [0, 7, 7, 99]):
        assert wf.grouped_gemm(a, q, offsets(ends, "cuda")).isnan().all()
    y = wf.grouped_gemm(a, q, offsets([0, 7, 7, 12], "cuda"))
    assert_grouped(y, a, decode(q).mT, [0, 7, 7, 12], weights=a.dtype)


@pytest.mark.gpu
@pytest.mark.subprocess
@pytest.mark.parametrize("arch", ["sm_80", "sm_86"])
def test_the_plans_of_older_chips_run_here_too(arch):
    selection = "repeats_its_bits or (batch_invariant and cuda)"
    files = [__file__, ROOT / "tests/test_gemm4.py"]
    result = run(
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-s",
        *files,
        "-k",
        selection,
        WAVEFIT_ARCH=arch,
        WAVEFIT_LOG="1",
    )
    assert f"on {arch}: gemm4_mma_m32" in result.stderr
    assert "wgmma" not in result.stderr
