"""FP8 on the mma.sync of sm_89 and sm_120, whose sums keep about 13 bits."""

import re
from functools import partial

import pytest
import torch

import wavefit as wf
from support import NATIVE, ROOT, run, run_python
from wavefit._tuning import Trial

FP8 = torch.float8_e4m3fn
TILES = [*((tokens, blocks) for tokens in (16, 32, 64) for blocks in (False, True)), (128, False)]


def error_of(m, n, k, kernel="", *, positive=False, blocks=False, device="cpu", **options):
    a, w = (torch.randn(rows, k, device=device) for rows in (m, n))
    a, w = ((x.abs() if positive else x).to(FP8) for x in (a, w))
    shapes = ((m, -(-k // 128)), (-(-n // 128), -(-k // 128))) if blocks else ((m, 1), (n, 1))
    scale_a, scale_w = (torch.rand(shape, device=device) + 0.5 for shape in shapes)
    whole_a, whole_w = scale_a, scale_w
    if blocks:
        whole_a = scale_a.repeat_interleave(128, 1)[:, :k]
        whole_w = scale_w.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
    expected = (a.double() * whole_a) @ (w.double() * whole_w).T
    call = partial(wf.scaled_gemm, a, w, scale_a, scale_w, out_dtype=torch.float32, **options)
    found = Trial(kernel, "splits=1").run(call)
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("arch", ["sm_89", "sm_120"])
def test_the_planner_takes_it_within_99_kb(arch):
    for m in (16, 100, 4096):
        for scaling in ("row", "block"):
            plan = wf.plan("scaled", (m, 4096, 4096), "fp8", scaling=scaling, arch=arch)
            assert "promoting" in plan.kernel
            assert plan.shared_bytes <= 99 * 1024
    fast = partial(wf.plan, "scaled", (4096, 4096, 4096), "fp8", fast_accum=True, arch=arch)
    assert "fast" in fast().kernel
    assert "promoting" in fast(batch_invariant=True).kernel
    assert "promoting" not in wf.plan("scaled", (64, 4096, 4096), "fp8", arch="sm_86").kernel


@pytest.mark.parametrize(("tokens", "blocks"), TILES)
def test_every_tile_on_an_odd_shape(tokens, blocks):
    kernel = f"gemm_scaled_m{tokens}_promoting_e4m3" + "_blocks" * blocks
    with wf.simulate("sm_89", compute_units=2) as report:
        assert error_of(tokens - 3, 70, 304, kernel, blocks=blocks) < 1e-3
    assert report.kernels == [kernel]
    assert report.bank_conflicts == 0


def test_promotion_keeps_a_long_sum_of_positive_operands():
    with wf.simulate("sm_89", compute_units=1):
        assert error_of(9, 8, 18432, "gemm_scaled_m16_promoting_e4m3", positive=True) < 2.5e-3


def test_without_promotion_the_loss_shows():
    fast = partial(error_of, 9, 8, kernel="gemm_scaled_m128_fast_e4m3", fast_accum=True)
    with wf.simulate("sm_89", compute_units=1):
        assert fast(256) < 1e-3
        assert fast(1024, positive=True) > 4e-3


def test_it_compiles_for_sm_89_with_no_spills(tmp_path):
    cache = (NATIVE / "CMakeCache.txt").read_text()
    nvcc = re.search(r"^WAVEFIT_NVCC:\w+=(.*)", cache, re.MULTILINE)[1]
    source = NATIVE / "modules/gemm_scaled_fp8_mma.cu"
    flags = "-std=c++20", "-O3", "--fmad=false", "-Xptxas=-v", "-cubin", "-arch=sm_89"
    report = run(nvcc, *flags, f"-I{ROOT / 'src'}", source, "-o", tmp_path / "kernels").stderr
    assert re.findall(r"(\d+) bytes spill stores", report) == ["0"] * 8


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_an_h100_confirms_the_register_layout():
    code = """
from test_fp8_mma import TILES, error_of
for tokens, blocks in TILES:
    kernel = f"gemm_scaled_m{tokens}_promoting_e4m3" + "_blocks" * blocks
    print(error_of(3 * tokens - 3, 700, 1104, kernel, blocks=blocks, device="cuda"))
print(error_of(300, 700, 1104, "gemm_scaled_m128_fast_e4m3", device="cuda", fast_accum=True))
"""
    prefix = f"import sys; sys.path.insert(0, {str(ROOT / 'tests')!r})\n"
    errors = run_python(prefix + code, WAVEFIT_ARCH="sm_89").stdout.split()
    assert len(errors) == 8
    assert max(map(float, errors)) < 1e-3
