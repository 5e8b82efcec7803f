"""Several 4-bit weights in one call, and the residual in the epilogue."""

import random
import re
from functools import partial

import pytest
import torch
from products import guarded

import wavefit as wf
from probes import kernel_names
from support import (
    DTYPES,
    ERROR_LIMITS,
    TARGETS,
    assert_product,
    decode,
    random_weight,
    relative_error,
    running_on,
)
from wavefit._tuning import Trial


def weight_and_bias(n, k, device, dtype, biased, **options):
    """Weights of unlike sizes, so that one's scales do not pass for another's."""
    q = random_weight((n, k), device, dtype, **options)
    q = wf.quantize_4bit(wf.dequantize_4bit(q) * (0.5 + torch.rand(1).item()) / k**0.5, **options)
    return q, torch.randn(n, device=device).to(dtype) if biased else None


def check_merged(device, dtype, m, sizes, k, biased=False, **options):
    a = torch.randn(m, k, device=device).to(dtype)
    pairs = [weight_and_bias(n, k, device, dtype, biased and n % 3, **options) for n in sizes]
    y = guarded(wf.merged_gemm_4bit, a, *zip(*pairs, strict=True))
    for part, (q, bias) in zip(y.split(sizes, 1), pairs, strict=True):
        assert_product(part, a, q, bias)


def check_swiglu(device, dtype, m, n, k, biased=False, **options):
    a = torch.randn(m, k, device=device).to(dtype)
    pairs = [weight_and_bias(n, k, device, dtype, biased, **options) for _ in "gu"]
    y = guarded(wf.merged_gemm_4bit, a, *zip(*pairs, strict=True), activation="swiglu")
    gate, up = (a.double() @ decode(q).double().T + (bias if biased else 0) for q, bias in pairs)
    exact = torch.nn.functional.silu(gate) * up
    assert (y.shape, y.dtype) == (exact.shape, dtype)
    assert relative_error(y, exact) <= 3 * ERROR_LIMITS[dtype]


def check_residual(device, dtype, m, n, k, transpose=True):
    a, out = (torch.randn(m, size, device=device).to(dtype) for size in (k, n))
    q, _ = weight_and_bias(*((n, k) if transpose else (k, n)), device, dtype, False)
    bias = torch.randn(n, device=device)
    added = out.double() + bias
    guarded(wf.gemm_4bit, a, q, bias, out=out, accumulate=True, transpose=transpose)
    assert_product(out, a, q, added, transpose)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("target", TARGETS)
def test_few_tokens_take_one_launch(target, dtype):
    for m in (1, 5):
        with wf.simulate(target, compute_units=3) as report:
            check_merged("cpu", dtype, m, [37, 18, 5], 320, biased=True)
            check_swiglu("cpu", dtype, m, 41, 576, biased=m > 1)
        ours = [name for name in report.kernels if name.startswith("gemm")]
        assert len(ours) == 2
        assert all(name.startswith(("gemm4_merged", "gemm_codebook_wave")) for name in ours)


def tensor_core_kernels(method):
    """Each one's name, the tokens of its tile, and its type."""
    types = {"bf16": torch.bfloat16, "fp16": torch.float16}
    names = (re.fullmatch(rf"gemm4_merged_{method}_m(\d+)_(\w+)", name) for name in kernel_names())
    found = [(name[0], int(name[1]), types[name[2]]) for name in names if name]
    assert len(found) == {"mma": 6, "wgmma": 8}[method]
    return found


def check_kernel(device, kernel, tokens, dtype):
    """A trial takes the kernel that it names, if that is a candidate."""
    for check, sizes in ((check_merged, [37, 18, 33]), (check_swiglu, 41)):
        trial = Trial(kernel)
        trial.run(partial(check, device, dtype, tokens - 1, sizes, 320, biased=True))
        assert kernel in {row.kernel for row in trial.candidates()}


def test_every_mma_kernel_is_right():
    for kernel, tokens, dtype in tensor_core_kernels("mma"):
        with wf.simulate("sm_80", compute_units=2) as report:
            check_kernel("cpu", kernel, tokens, dtype)
        assert [name for name in report.kernels if name.startswith("gemm")] == [kernel] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["mma", "wgmma"])
def test_every_tensor_core_kernel_is_right_on_a_card(method):
    arch = wf.plan("gemm", (1, 1, 1)).arch
    if not arch.startswith("sm_90" if method == "wgmma" else "sm_"):
        pytest.skip(f"{arch} has no {method}")
    for kernel, tokens, dtype in tensor_core_kernels(method):
        check_kernel("cuda", kernel, tokens, dtype)


def test_other_calls_take_a_launch_for_each_weight(place):
    with running_on(place) as device:
        check_merged(device, torch.bfloat16, 70, [16, 7], 64, biased=True)
        check_merged(device, torch.float16, 2, [9], 64)
        check_swiglu(device, torch.bfloat16, 70, 19, 64, biased=True)
        check_swiglu(device, torch.float16, 3, 32, 37, block_size=32)


def test_weights_of_unlike_formats(place):
    with running_on(place) as device:
        a = torch.randn(2, 128, device=device).half()
        formats = [{}, {"code": "fp4"}, {"nested": False, "block_size": 128}]
        weights = [random_weight((16, 128), device, torch.half, **each) for each in formats]
        for part, q in zip(wf.merged_gemm_4bit(a, weights).split(16, 1), weights, strict=True):
            assert_product(part, a, q)


def test_the_residual_is_added_before_the_rounding(place):
    with running_on(place) as device:
        for dtype in DTYPES:
            check_residual(device, dtype, 3, 20, 2048)
        check_residual(device, torch.float16, 70, 16, 64)
        check_residual(device, torch.bfloat16, 2, 70, 99)
        check_residual(device, torch.float32, 2, 9, 33, transpose=False)


def test_drawn_shapes(device):
    draws, most = random.Random(0), 300 if device == "cpu" else 20000
    for _ in range(12 if device == "cpu" else 150):
        dtype, m = draws.choice(DTYPES[:2]), draws.choice([1, 2, 8, 9, 16, 31, 64, 65, 200])
        k = 64 * draws.randint(1, 8 if device == "cpu" else 70) - draws.choice([0, 0, 0, 0, 1])
        sizes = [int(most ** draws.random()) + 32 for _ in range(draws.randint(2, 3))]
        options = {"biased": draws.random() < 0.5, "nested": draws.random() < 0.7}
        check_merged(device, dtype, m, sizes, k, **options)
        check_swiglu(device, dtype, m, sizes[0], k, **options)
        check_residual(device, dtype, m, sizes[1], k)


def test_empty_operands(place):
    with running_on(place) as device:
        q, none = (wf.quantize_4bit(torch.ones(n, 64, device=device)) for n in (2, 0))
        a = torch.ones(1, 64, device=device)
        assert wf.merged_gemm_4bit(a, [none, q]).tolist() == [[64, 64]]
        assert wf.merged_gemm_4bit(a[:0], [q, q], activation="swiglu").shape == (0, 2)


A = torch.ones(1, 64)
Q, WIDER, DEEPER = (wf.quantize_4bit(torch.ones(shape)) for shape in ((8, 64), (9, 64), (8, 128)))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: wf.merged_gemm_4bit(A, [Q] * 4), "there are 4 weights, but there must be from 1"),
        (lambda: wf.merged_gemm_4bit(A, []), "there are 0 weights"),
        (lambda: wf.merged_gemm_4bit(A, [Q, DEEPER]), "entry 1: a has shape .* must be K = 128"),
        (lambda: wf.merged_gemm_4bit(A, [Q, Q], [None]), "there are 1 biases, but 2 weights"),
        (lambda: wf.merged_gemm_4bit(A, [Q, Q], [A[0], None]), "entry 0: bias has shape"),
        (lambda: wf.merged_gemm_4bit(A, [Q], activation="swiglu"), "SwiGLU takes two"),
        (lambda: wf.merged_gemm_4bit(A, [Q, WIDER], activation="swiglu"), "up has N = 9, but gate"),
        (lambda: wf.merged_gemm_4bit(A, [Q], activation="relu"), "activation is 'relu'"),
        (lambda: wf.gemm_4bit(A, Q, accumulate=True), "there is no out to add to"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(ValueError, match=words):
        call()
