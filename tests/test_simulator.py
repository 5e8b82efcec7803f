"""The 4-bit kernels in the simulator, and the simulator's own interface."""

import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import wavefit as wf
from support import (
    AMD_TARGETS,
    DTYPES,
    TARGETS,
    Guarded,
    assert_product,
    assert_same_bits,
    decode,
    random_weight,
    with_packed_offset,
)


@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=30)
@given(
    m=st.integers(1, 5) | st.integers(1, 40),
    n=st.integers(1, 70),
    k=st.integers(0, 1300) | st.integers(1, 30).map(lambda k: 64 * k),
    dtype=st.sampled_from(DTYPES),
    code=st.sampled_from(["nf4", "fp4"]),
    block_size=st.sampled_from([32, 64, 64, 2048]),
    nested=st.booleans(),
    packed_offset=st.sampled_from([0, 0, 0, 1]),
    transpose=st.sampled_from([True, True, True, False]),
)
def test_4_bit_operations_are_right(
    target, m, n, k, dtype, code, block_size, nested, packed_offset, transpose
):
    w = torch.randn((n, k) if transpose else (k, n)).to(dtype)
    a, bias, out = torch.randn(m, k).to(dtype), torch.randn(n), Guarded((m, n), dtype, "cpu")
    options = {"code": code, "block_size": block_size, "nested": nested}
    with wf.simulate(target):
        q = with_packed_offset(wf.quantize_4bit(w, **options), packed_offset)
        dense = wf.dequantize_4bit(q)
        wf.gemm_4bit(a, q, bias, out=out.view, transpose=transpose)
    assert_same_bits(decode(q), decode(wf.quantize_4bit(w, **options)))
    assert_same_bits(dense, decode(q).to(dtype))
    assert_product(out.view, a, q, bias, transpose)
    out.assert_guards_intact()


@pytest.mark.parametrize("target", AMD_TARGETS)
def test_rdna_multiplies_by_dot2(target):
    q, a = random_weight((8, 1024), "cpu"), torch.randn(1, 1024).bfloat16()
    with wf.simulate(target) as report:
        wf.gemm_4bit(a, q)
    assert report.instructions.get("v_dot2_f32_bf16", 0) == (
        8 * 16 if target.startswith("gfx1") else 0
    )


@pytest.mark.parametrize("arch", AMD_TARGETS)
def test_a_resonant_grid_gets_one_more_workgroup(arch):
    dtype = "f32" if arch.startswith("gfx9") else "bf16"  # or CDNA's matrix units would take it
    plan = wf.plan("gemm4", (1, 4096, 4096), dtype, arch=arch)
    assert (plan.workgroups, plan.threads, plan.parameters["tile_n"]) == (1025, 128, 4)
    assert any("multiple of 256" in reason for reason in plan.reasons)
    for n, workgroups in [(11008, 2752), (1024, 256), (2045, 513), (2049, 513), (28672, 7169)]:
        assert wf.plan("gemm4", (1, n, 4096), "f32", arch=arch).workgroups == workgroups
    assert wf.plan("gemm4", (1, 4096, 4096), arch=arch, extra_workgroup=False).workgroups == 1024


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_nvidia_plans_get_none(arch):
    plan = wf.plan("gemm4", (1, 2048, 4096), "f32", arch=arch)
    assert (plan.workgroups % 256, plan.parameters["extra_workgroup"]) == (0, 0)


@pytest.mark.parametrize("extra", [None, False])
def test_the_extra_workgroup_writes_nothing(extra):
    q, a = random_weight((4096, 64), "cpu"), torch.randn(1, 64).bfloat16()
    with wf.simulate("gfx1201") as report:
        y = wf.gemm_4bit(a, q, extra_workgroup=extra)
    assert (report.workgroups, report.idle_workgroups) == (
        (1025, 1) if extra is None else (1024, 0)
    )
    assert_product(y, a, q)


def test_a_simulation_covers_its_block_and_its_thread_only():
    x = torch.ones(64, 64)
    with wf.simulate("gfx942") as outer:
        wf.transpose(x)
        with wf.simulate("sm_80") as inner:
            wf.transpose(x)
            assert wf.plan("transpose", (64, 64)).arch == "sm_80"
        thread = threading.Thread(target=wf.transpose, args=[x])
        thread.start()
        thread.join()
        assert outer.workgroups == 1
        wf.transpose(x)
    wf.transpose(x)
    assert (len(outer.kernels), len(inner.kernels)) == (2, 1)
    assert outer.instructions["global_load_dwordx4"] == inner.instructions["LDG.E.128"] == 32


@pytest.mark.parametrize("target", ["sm_90", "cpu", "gfx906"])
def test_a_target_that_cannot_be_simulated_is_refused(target):
    with pytest.raises(ValueError, match=f"target is '{target}'"), wf.simulate(target):
        pass
