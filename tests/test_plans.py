import pytest
from hypothesis import given
from hypothesis import strategies as st

import wavefit as wf
from support import BLOCK_SIZES, run_python

SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}
SIZES = (
    st.integers(1, 300) | st.integers(1, 2**18) | st.integers(1, 4096).map(lambda size: 64 * size)
)


@pytest.mark.parametrize("arch", SHARED_KIB)
@given(
    m=st.integers(1, 64) | st.integers(1, 2**17),
    n=SIZES,
    k=SIZES,
    dtype=st.sampled_from(["bf16", "fp16", "f32"]),
    block_size=st.sampled_from(BLOCK_SIZES),
    batch_invariant=st.booleans(),
)
def test_every_problem_gets_a_plan_that_fits(arch, m, n, k, dtype, block_size, batch_invariant):
    plan = wf.plan(
        "gemm4", (m, n, k), dtype, arch=arch, block_size=block_size, batch_invariant=batch_invariant
    )
    assert plan.shared_bytes <= SHARED_KIB[arch] * 1024
    assert plan.threads <= 1024
    assert plan.workspace_bytes <= 32e6
    p = plan.parameters
    covered = plan.workgroups * p["tile_m"] * p["tile_n"] >= p.get("panel_m", m) * p.get(
        "panel_n", n
    )
    persistent = arch == "sm_90" and not plan.kernel.startswith("gemm4") and plan.workgroups > 66
    assert covered or persistent
    assert arch == "sm_90" or "wgmma" not in plan.kernel
    assert plan.reasons


@pytest.mark.parametrize("arch", ["sm_86", "sm_90"])
@given(n=SIZES, k=SIZES)
def test_batch_invariant_plans_add_in_one_order(arch, n, k):
    plans = [
        wf.plan("gemm4", (m, n, k), arch=arch, batch_invariant=True) for m in (1, 9, 17, 64, 5000)
    ]
    # Hopper's main loops and its chained kernel all add in the order of K.
    orders = {
        p.parameters.get("splits", 1)
        if p.kernel.startswith("gemm_hopper")
        else (p.kernel.rsplit("_", 2)[0], p.parameters["slices"], p.parameters["splits"])
        for p in plans
    }
    assert len(orders) == 1


@pytest.mark.parametrize(
    ("shape", "options", "kernel", "reason"),
    [
        ((1, 4096, 4096), {"dtype": "f32"}, "gemm4_simt", "fp32"),
        ((1, 4096, 4096), {"block_size": 32}, "gemm4_mma_ragged", "blocks of 32"),
        ((1, 4096, 4097), {"arch": "sm_80"}, "gemm4_mma_ragged", "32 different offsets"),
        ((1, 4096, 4097), {}, "gemm4_wgmma_phased", "copies the activations"),
        ((64, 14336, 4104), {}, "gemm4_wgmma_phased", "8 different offsets"),
        ((64, 512, 4097), {}, "gemm_hopper_shifted", "shifted in shared memory"),
        ((64, 28672, 4096), {}, "gemm4_wgmma_m64", "100% of 1 x 132"),
        ((64, 4096, 14336), {}, "gemm4_wgmma", "K is split"),
        (
            (1, 4097, 4096),
            {"transpose": False, "arch": "sm_80"},
            "gemm4_untransposed",
            "untransposed",
        ),
        ((1, 4096, 4096), {"transpose": False, "arch": "sm_80"}, "gemm_", "untransposed"),
        ((4096, 4096, 4096), {"arch": "sm_80"}, "gemm_", "decoded into the workspace"),
        ((100, 4096, 4096), {"arch": "sm_80"}, "gemm4_mma", "least estimated time"),
        ((100, 4096, 4096), {"arch": "gfx942"}, "gemm_", "arithmetic is the limit"),
        ((4096, 4096, 4096), {}, "gemm_hopper", "compared by their estimates"),
        ((4096, 4096, 4097), {}, "gemm_hopper_shifted", "shifted in shared memory"),
        ((4096, 4096, 4097), {"arch": "sm_80"}, "gemm_", "decoded into the workspace"),
        ((4096, 4096, 50257), {"transpose": False}, "gemm_", "rows at a time"),
        ((0, 4096, 4096), {}, "none", "nothing to compute"),
        ((1, 4096, 4096), {"arch": "cpu"}, "gemm4_cpu", "CPU"),
    ],
)
def test_a_plan_gives_its_reason(shape, options, kernel, reason):
    plan = wf.plan("gemm4", shape, **{"arch": "sm_90"} | options)
    assert plan.kernel.startswith(kernel)
    assert any(reason in text for text in plan.reasons)


@pytest.mark.parametrize("count", [2**31, 2**31 + 1, 2**36])
def test_plans_past_2_to_the_31_elements_count_in_64_bits(count):
    assert wf.plan("dequantize4", (count,), "f32", arch="sm_90").workgroups == -(-count // 4096)
    assert wf.plan("quantize4", (count,), "f32", arch="sm_90").workspace_bytes > count // 16


@pytest.mark.parametrize(
    "shape", [(2**31 - 1, 16, 33), (1, 2**26, 1024), (1, 1024, 2**26), (512, 2**26, 1)]
)
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_the_largest_products_have_plans(shape, dtype):
    assert wf.plan("gemm4", shape, dtype, arch="sm_90").workgroups > 0
    on_amd = wf.plan("gemm4", shape, dtype, arch="gfx942")
    assert 0 < on_amd.workgroups * on_amd.threads < 2**32


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"op": "conv"}, ValueError, "op is 'conv'"),
        ({"arch": "sm_70"}, ValueError, "arch is 'sm_70'.*sm_80"),
        ({"shape": (1, 2)}, ValueError, "takes M, N and K"),
        ({"shape": (1, -2, 3)}, ValueError, "each size must be from 0"),
        ({"shape": (1, 2**30, 3)}, ValueError, "N is 1073741824"),
        ({"shape": (1, 2**20, 2**20)}, ValueError, r"limit is 2\^36"),
        ({"shape": (2**20, 2**20, 1)}, ValueError, r"limit is 2\^35"),
        ({"dtype": "fp8"}, TypeError, "dtype is float8_e4m3fn"),
    ],
)
def test_a_bad_problem_is_refused(arguments, error, cause):
    with pytest.raises(error, match=cause):
        wf.plan(**{"op": "gemm4", "shape": (1, 2, 3)} | arguments)


def test_the_environment_sets_the_architecture_and_the_log():
    code = "import wavefit as wf; print(wf.plan('gemm4', (1, 64, 64)).arch)"
    assert run_python(code, WAVEFIT_ARCH="sm_80").stdout == "sm_80\n"
    assert "WAVEFIT_ARCH is 'hopper'" in run_python(code, check=False, WAVEFIT_ARCH="hopper").stderr
    code = "import numpy, wavefit as wf; w = numpy.ones((2, 3), 'f')\n"
    code += "wf.gemm_4bit(w, wf.quantize_4bit(w))"
    assert "gemm4 [2, 2, 3] fp32 on cpu: gemm4_cpu" in run_python(code, WAVEFIT_LOG="1").stderr
    assert run_python(code, WAVEFIT_LOG="0").stderr == ""
