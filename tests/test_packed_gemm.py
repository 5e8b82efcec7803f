"""Every GEMM that takes a packed weight, against float64."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from packed_weights import FORMATS, LIMITS, random_plain

import wavefit as wf
from support import TARGETS
from wavefit._tuning import Trial

HALVES = [torch.bfloat16, torch.float16]
each_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)


def at(place):
    """The device of the operands, and the context that runs the kernels."""
    if place in TARGETS:
        return "cpu", wf.simulate(place, compute_units=2)
    return place, nullcontext()


def assert_near(found, expected):
    assert found.shape == expected.shape
    error, limit = found.double() - expected, LIMITS[found.dtype]
    assert error.norm() <= limit * expected.norm()
    assert (error.norm(dim=-1) <= 2 * limit * expected.norm(dim=-1)).all()


def check(place, form, m, n, k, dtype, *, transpose=True, extras=False, gain=1, **options):
    device, context = at(place)
    plain = random_plain((n, k) if transpose else (k, n), device, **form)
    a = (torch.randn(m, k, device=device) * gain).to(dtype)
    w, q = plain.values(), plain.pack()
    expected = a.double() @ (w.T if transpose else w)
    if extras:
        bias, out = torch.randn(n, device=device), torch.randn(m, n, device=device).to(dtype)
        options |= {"bias": bias, "out": out, "accumulate": True}
        expected += bias.double() + out.double()
    with context:
        assert_near(wf.gemm_4bit(a, q, transpose=transpose, **options), expected)


@each_format
def test_few_tokens(form, place):
    check(place, form, 1, 80, 384, torch.bfloat16)
    check(place, form, 11, 37, 203, torch.float16, extras=True)
    check(place, form, 3, 48, 136, torch.float32, extras=True)


@each_format
@pytest.mark.parametrize("where", ["sm_80", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_tile_of_tokens(form, where):
    for dtype in HALVES:
        for m in (8, 16, 41):
            check(where, form, m, 40, 264, dtype)


@each_format
def test_many_tokens_in_both_directions(form, place):
    check(place, form, 130, 40, 136, torch.bfloat16, extras=True)
    check(place, form, 9, 140, 70, torch.float16, transpose=False, extras=True)
    check(place, form, 20, 67, 45, torch.float32, transpose=False)


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("dtype", HALVES)
def test_larger_layers(form, dtype):
    for m in (1, 7, 16, 24, 64, 100, 700):
        for n, k in ((1024, 2048), (2880, 1472), (333, 4099)):
            for transpose in (True, False):
                check("cuda", form, m, n, k, dtype, transpose=transpose, extras=m % 2 == 0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["int4", "int8 g32 zeros", "nvfp4"])
@pytest.mark.parametrize(("m", "transpose"), [(3, True), (48, True), (300, True), (200, False)])
def test_every_candidate(name, m, transpose):
    plain = random_plain((1200, 1100), "cuda", **FORMATS[name])
    w, q = plain.values(), plain.pack()
    a = torch.randn(m, w.shape[transpose], device="cuda").half()
    call, trial = partial(wf.gemm_4bit, a, q, transpose=transpose), Trial()
    trial.run(call)
    assert len(trial.candidates()) > 5
    for row in trial.candidates():
        assert_near(
            Trial(row.kernel, row.settings).run(call), a.double() @ (w.T if transpose else w)
        )


@pytest.mark.parametrize("name", ["int4", "int8 g32 zeros", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(("exponent", "gain"), [(-22, 2**13), (17, 2**-11)])
def test_fp16_inputs_take_weights_beyond_fp16(name, exponent, gain, place):
    form = FORMATS[name] | {"exponent": exponent}
    check(place, form, 2, 32, 128, torch.float16, gain=gain)
    check(place, form, 130, 32, 64, torch.float16, gain=gain)
    check(place, form, 20, 32, 64, torch.float16, gain=gain, transpose=False)


@pytest.mark.parametrize(("name", "bits"), [("int4", 0xFF), ("mxfp4", 0xFF), ("nvfp4", 0x7F)])
@pytest.mark.usefixtures("unchecked_values")
def test_a_scale_that_is_nan_spoils_its_column(name, bits, place):
    device, context = at(place)
    plain = random_plain((32, 128), device, **FORMATS[name])
    plain.scales[5].view(torch.uint8)[:2] = bits
    q = plain.pack()
    for m in (1, 130):
        for dtype in HALVES:
            with context if m == 1 and dtype is HALVES[0] else at(place)[1]:
                y = wf.gemm_4bit(torch.randn(m, 128, device=device).to(dtype), q)
            assert y[:, 5].isnan().all()


@each_format
@pytest.mark.parametrize("sizes", [(2, 0, 9, 1), (70, 3, 0, 480)], ids=["few", "many"])
def test_experts(form, sizes, place):
    if place in TARGETS and max(sizes) > 100 and form["code"] != "int4":
        pytest.skip("the simulated main loop does not depend on the format")
    device, _ = at(place)
    plain = random_plain((4, 72, 104), device, **form)
    w, q = plain.values(), plain.pack()
    ends = torch.tensor(sizes, device=device).cumsum(0).int()
    for transpose, dtype in ((True, torch.bfloat16), (False, torch.float16), (True, torch.float32)):
        b = w.mT if transpose else w
        a = torch.randn(sum(sizes) + 2, b.shape[1], device=device).to(dtype)
        bias = torch.randn(4, b.shape[2], device=device).to(dtype)
        rows = a.double()[:-2].split(sizes)
        expected = torch.cat([x @ b[e] + bias[e] for e, x in enumerate(rows)])
        with at(place)[1]:
            found = wf.grouped_gemm(a, q, ends, bias, transpose=transpose)
        assert_near(found[:-2], expected)
        assert not found[-2:].any()


@pytest.mark.parametrize("name", ["int4 act-order", "nvfp4"])
@pytest.mark.parametrize("transpose", [True, False])
def test_batches(name, transpose, place):
    device, context = at(place)
    plain = random_plain((3, 40, 200), device, **FORMATS[name])
    b, q = plain.values().mT if transpose else plain.values(), plain.pack()
    a = torch.randn(3, 10, b.shape[1], device=device).bfloat16()
    with context:
        assert_near(wf.grouped_gemm(a, q, transpose=transpose), a.double() @ b)


@pytest.mark.parametrize("where", [*TARGETS, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bad_offsets_give_nan(where):
    device, context = at(where)
    q = random_plain((2, 32, 128), device, code="int4").pack()
    a, ends = torch.randn(6, 128, device=device).bfloat16(), torch.tensor([4, 3], device=device)
    with context:
        assert wf.grouped_gemm(a, q, ends.int()).isnan().all()


@each_format
@pytest.mark.parametrize("m", [2, 150])
def test_merged_weights(form, m, place):
    if place in TARGETS and m > 100 and form["code"] != "mxfp4":
        pytest.skip("each weight is then multiplied by itself")
    device, context = at(place)
    plains = [random_plain((n, 256), device, **form) for n in (40, 40, 16)]
    qs, a = [each.pack() for each in plains], torch.randn(m, 256, device=device).bfloat16()
    biases = [torch.randn(len(each.codes), device=device) for each in plains]
    ys = [a.double() @ w.values().T + bias for w, bias in zip(plains, biases, strict=True)]
    with context as report:
        assert_near(wf.merged_gemm_4bit(a, qs, biases), torch.cat(ys, 1))
        gated = wf.merged_gemm_4bit(a, qs[:2], biases[:2], activation="swiglu")
    expected = torch.nn.functional.silu(ys[0]) * ys[1]
    assert (gated - expected).norm() < 6e-3 * expected.norm()
    if report and m == 2 and not form.get("ordered"):
        assert len(report.kernels) == 2


@pytest.mark.parametrize("name", ["int4 g64 fp32", "mxfp4"])
def test_batch_invariance(name, device):
    q = random_plain((300, 1024), device, **FORMATS[name]).pack()
    a = torch.randn(200, 1024, device=device).bfloat16()
    whole = wf.gemm_4bit(a, q, batch_invariant=True)
    for m in (1, 20, 64):
        assert torch.equal(wf.gemm_4bit(a[:m], q, batch_invariant=True), whole[:m])


@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 64), (3, 0, 64), (3, 5, 0)])
@pytest.mark.parametrize("transpose", [True, False])
def test_empty_operands(m, n, k, transpose, place):
    for name in ("int4 act-order", "nvfp4"):
        check(place, FORMATS[name], m, n, k, torch.bfloat16, transpose=transpose, extras=True)
