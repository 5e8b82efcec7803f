"""The C++ operators of bindings/torch, and the eager calls that reach them."""

import asyncio
import gc
import re
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from operators import CASES, FP8, F, normal, with_gradients
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import wavefit as wf
from support import ROOT, assert_same_bits, guarded_copy, random_weight, run
from wavefit import _library
from wavefit.torch.ops import native, scaled

BINDING = ROOT / "bindings/torch"
LINEAR = [name for name in CASES if name.startswith(("4bit", "scaled"))]


class Watching(TorchDispatchMode):
    """Under a mode, every call goes through its operator."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.namespace != "wavefit_native"
        return operator(*args, **kwargs or {})


@pytest.fixture
def no_binding(monkeypatch):
    """From its call on, a GEMM that goes through ctypes raises KeyError."""

    def forbid():
        for name in ("gemm", "gemm_4bit", "gemm_8bit", "scaled_gemm"):
            monkeypatch.delitem(_library.WITH_WORKSPACE, name)

    return forbid


@pytest.fixture
def no_operators(monkeypatch):
    def forbid():
        for name in ("gemm", "gemm_4bit", "gemm_8bit", "scaled_gemm", "unshuffle"):
            monkeypatch.setattr(native, name, lambda *_: None)

    return forbid


def layer(scheme, device="cpu"):
    model = nn.Sequential(nn.Linear(64, 24, device=device, dtype=torch.bfloat16))
    return wf.torch.convert(model, scheme)[0]


@pytest.mark.skipif(shutil.which("c++") is None, reason="there is no C++ compiler")
def test_the_declarations_are_those_of_pytorch_2_10(tmp_path):
    """A C function cannot be declared with two types, and the version hides later ones."""
    names = re.findall(r"^\w+ (\w*torch_\w+)\(", (BINDING / "shim.h").read_text(), re.M)
    assert {"aoti_torch_get_current_cuda_stream", "torch_library_impl"} < set(names)
    lines = [
        "#include <torch/csrc/stable/c/shim.h>",
        *(f"using {name}_type = decltype({name});" for name in names),
        '#include "shim.h"',
        "static_assert(wavefit::torch::kAbiVersion == TORCH_VERSION_2_10_0);",
    ]
    (tmp_path / "check.cpp").write_text("\n".join(lines))
    flags = ["-std=c++20", "-DUSE_CUDA", "-DTORCH_TARGET_VERSION=0x020A000000000000"]
    headers = [f"-I{Path(torch.__file__).parent / 'include'}", f"-iquote{BINDING}"]
    run("c++", "-fsyntax-only", *flags, *headers, tmp_path / "check.cpp")


def test_the_library_needs_no_library_of_pytorch():
    needed = run("readelf", "-d", wf.cmake_prefix() / "lib/libwavefit_torch.so").stdout
    assert "[libwavefit.so.0]" in needed
    assert not re.search(r"\[lib(torch|c10|python)", needed)


@pytest.mark.parametrize("name", ["gemm", "gemm-linear", "gemm-fp32", *LINEAR])
def test_an_operator_serves_the_call_with_the_bits_of_the_binding(
    device, name, monkeypatch, no_binding, no_operators
):
    case = CASES[name](device)
    no_operators()
    expected = with_gradients(case.call, case.inputs)
    monkeypatch.undo()
    no_binding()
    with Watching():
        watched = with_gradients(case.call, case.inputs)
    for x, y, z in zip(with_gradients(case.call, case.inputs), watched, expected, strict=True):
        assert_same_bits(x, z)
        assert_same_bits(y, z)


def test_the_plain_functions_and_8_bit_inputs_reach_the_operators(device, no_binding):
    a, w, q = normal(device, 5, 64), normal(device, 8, 64), random_weight((8, 64), device)
    (a8, scale_a), (w8, scale_b) = wf.quantize_8bit(a, FP8), wf.quantize_8bit(w, FP8)
    expected = [
        wf.gemm(a, w.t(), bias=w[:, 0]),
        wf.gemm_4bit(a, q, bias=w[:, 0]),
        wf.scaled_gemm(a8, w8, scale_a, scale_b, out_dtype="fp16"),
    ]
    with Watching():
        assert_same_bits(wf.gemm(a, w.t(), w[:, 0]), expected[0])
    no_binding()
    assert_same_bits(wf.gemm(a, w.t(), w[:, 0]), expected[0])
    assert_same_bits(wf.gemm_4bit(a, q, w[:, 0]), expected[1])
    assert_same_bits(F.scaled_gemm(a8, w8, scale_a, scale_b, out_dtype="fp16"), expected[2])


def test_the_backward_pass_of_an_8_bit_layer_needs_no_binding(device, monkeypatch, no_binding):
    model, x = layer("fp8", device), normal(device, 3, 64).requires_grad_()
    grad = normal(device, 3, 24)
    expected = wf.gemm(grad, model.weight.dequantize().bfloat16())
    no_binding()
    monkeypatch.delattr(scaled, "unshuffle")
    assert_same_bits(torch.autograd.grad(model(x), x, grad)[0], expected)


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_a_simulated_call_borrows_its_workspace(target, no_binding):
    a, b = normal("cpu", 5, 67), normal("cpu", 67, 9)
    with wf.simulate(target):
        expected = wf.gemm(a, b, bias=None)
        no_binding()
        assert wf.plan("gemm", (5, 9, 67), arch=target).workspace_bytes > 0
        assert_same_bits(wf.gemm(a, b), expected)


@pytest.mark.parametrize("scheme", ["nf4", "fp8"])
@pytest.mark.parametrize("view", [torch._neg_view, lambda x: guarded_copy(x, offset=1)])
def test_a_view_gives_what_its_copy_does(device, scheme, view):
    model, x = layer(scheme, device), view(normal(device, 3, 64))
    model.bias.data = view(model.bias.data)
    with torch.no_grad():
        found = model(x)
        model.bias.data = model.bias.data.clone()
        assert_same_bits(found, model(x.clone()))


def test_another_task_is_not_simulated():
    model, x = layer("nf4"), normal("cpu", 1, 64)

    async def elsewhere():
        model(x)

    async def main():
        other = asyncio.create_task(elsewhere())
        with wf.simulate("gfx950") as report:
            await other
            assert not report.kernels
            model(x)
            assert report.kernels

    asyncio.run(main())


@pytest.mark.parametrize("name", ["gemm", "4bit", "scaled-static", "scaled-bf16"])
@pytest.mark.parametrize("refused", [False, True])
def test_a_call_releases_every_tensor(name, refused):
    case = CASES[name]("cpu")
    a, *rest = case.inputs
    a = a[:, 1:].clone() if refused else a
    gc.collect()
    tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor]
    before = [x._use_count() for x in tensors]
    if refused:
        with pytest.raises(ValueError, match="shape"):
            case.call(a, *rest)
    else:
        storage = weakref.ref(case.call(a, *rest).untyped_storage())
        assert storage() is None
    assert [x._use_count() for x in tensors] == before


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["nf4", "fp8"])
def test_a_call_releases_its_workspace_and_a_refused_result(scheme):
    model = wf.torch.convert(nn.Sequential(nn.Linear(14336, 256)).cuda().bfloat16(), scheme)
    x, before = normal("cuda", 16, 14336), torch.cuda.memory_allocated()
    model(x)
    with pytest.raises(ValueError, match="shape"):
        model(x.view(32, -1))
    assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
@pytest.mark.caching
def test_a_full_device_raises_pytorchs_own_error():
    model, x = layer("nf4", "cuda"), normal("cuda", 1 << 22, 64)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            model(x)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["nf4", "fp8"])
def test_a_call_runs_on_the_current_stream(scheme, no_binding):
    model, x = layer(scheme, "cuda"), normal("cuda", 3, 64)
    expected, late = model(x), torch.zeros_like(x)
    no_binding()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        y = model(late.copy_(x))
    torch.cuda.synchronize()
    assert_same_bits(y, expected)


@pytest.mark.parametrize("scheme", ["nf4", "fp8"])
def test_a_weight_that_changed_before_the_backward_pass_is_refused(scheme):
    model = layer(scheme)
    y = model(normal("cpu", 3, 64).requires_grad_())
    model.stored.tensors["packed"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("scheme", ["nf4", "fp8"])
def test_a_layers_gradient_has_gradients(scheme):
    model, x = layer(scheme), normal("cpu", 3, 64)

    def penalty(x):
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0]

    with Watching():
        expected = with_gradients(penalty, [x])
    for found, watched in zip(with_gradients(penalty, [x]), expected, strict=True):
        assert_same_bits(found, watched)


def test_arguments_that_are_no_tensors_are_named():
    a, q = normal("cpu", 2, 64), random_weight((8, 64), "cpu")
    with pytest.raises(TypeError, match="bias is a list"):
        F.gemm_4bit(a, q, [1.0] * 8)
    with pytest.raises(TypeError, match="b is a ndarray"):
        wf.gemm(a.half(), a.half().t().numpy())
    with pytest.raises(TypeError, match="packed is a ndarray"):
        F.gemm_4bit(a, wf.quantize_4bit(a.float().numpy()))
