"""The dense, grouped and list products name what is wrong, and write nothing."""

import pytest
import torch

import wavefit as wf
from support import random_weight, running_on


def assert_refused(call, arguments, change, error, cause):
    with pytest.raises(error, match=cause):
        call(**arguments | change(arguments))
    assert all(out.eq(1).all() for out in arguments["out"])


def ones(device, *shape):
    return torch.ones(shape, dtype=torch.bfloat16, device=device)


def huge(x, *shape):
    return x["bias"].flatten()[0].expand(shape)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda x: {"a": x["a"][..., :7]}, ValueError, r"b has shape \[2, 8, 8\].*K = 7"),
        (lambda x: {"a": x["a"][..., :7], "out": None}, ValueError, "K = 7"),
        (lambda x: {"a": x["a"][0, 0, 0]}, ValueError, r"a has shape \[\]"),
        (lambda x: {"b": x["b"][[0, 1, 1]], "out": None}, ValueError, "axes must broadcast"),
        (lambda x: {"a": x["a"].float()}, TypeError, "a is fp32, but must be bf16 or fp16"),
        (lambda x: {"b": x["b"].half()}, TypeError, "b is fp16, but must be bf16 like a"),
        (lambda x: {"b": x["b"].to("meta")}, ValueError, "b is on meta"),
        (lambda x: {"b": [1]}, TypeError, "b is a list"),
        (lambda x: {"bias": x["bias"][:5]}, ValueError, r"bias has shape \[5\].*\[2, 3, 8\]"),
        (lambda x: {"bias": x["bias"].char()}, TypeError, "bias is int8"),
        (lambda x: {"bias": x["out"]}, ValueError, "out overlaps bias"),
        (lambda x: {"out": x["out"][:1]}, ValueError, r"out has shape \[1, 3, 8\].*\[2, 3, 8\]"),
        (lambda x: {"out": x["out"].char()}, TypeError, "out is int8"),
        (lambda x: {"a": x["out"]}, ValueError, "out overlaps a"),
        (lambda x: {"out": x["out"][0].expand(2, 3, 8)}, ValueError, "elements must lie apart"),
        (lambda x: {"out": x["out"].as_strided((2, 3, 8), (16, 8, 1))}, ValueError, "lie apart"),
        (lambda x: {"out_dtype": "fp32"}, TypeError, "out is bfloat16, but out_dtype is float32"),
        (lambda x: {"out_dtype": "int8"}, TypeError, "out_dtype is int8"),
        (lambda x: {"out": None, "accumulate": True}, ValueError, "no out to add to"),
        (lambda x: {"a": huge(x, 2**31, 8), "out": None}, ValueError, "M is 2147483648"),
        (
            lambda x: {"a": huge(x, 2**18, 1), "b": huge(x, 1, 2**18), "out": None},
            ValueError,
            r"limit is 2\^35",
        ),
        (lambda x: {"a": huge(x, 2**30, 1, 1), "b": huge(x, 1, 1)}, ValueError, "rounded up to 8"),
    ],
)
def test_gemm_refuses(device, change, error, cause):
    shapes = {"a": (2, 3, 8), "b": (2, 8, 8), "bias": (8,), "out": (2, 3, 8)}
    arguments = {name: ones(device, *shape) for name, shape in shapes.items()}
    assert_refused(wf.gemm, arguments, change, error, cause)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda x: {"a": x["a"][0]}, ValueError, "a has shape .* two or three axes"),
        (lambda x: {"b": x["b"][None]}, ValueError, "b has shape .* two or three axes"),
        (lambda x: {"a": x["a"][:, :7], "out": None}, ValueError, "K = 7"),
        (lambda x: {"a": x["a"].expand(3, 6, 8), "offs": None}, ValueError, "must have 3 groups"),
        (lambda x: {"a": x["a"].expand(2, 6, 8)}, ValueError, "offs is given"),
        (lambda x: {"offs": None, "out": None}, ValueError, "offs is missing"),
        (lambda x: {"offs": x["offs"][:1]}, ValueError, r"offs has shape \[1\].*\[2\]"),
        (lambda x: {"offs": x["offs"].long()}, TypeError, "offs is int64, but must be int32"),
        (lambda x: {"offs": [3, 6]}, TypeError, "offs is a list"),
        (lambda x: {"offs": x["out"][0, :4].view(torch.int32)}, ValueError, "out overlaps offs"),
        (lambda x: {"b": x["b"][0], "offs": x["offs"].new_zeros(4097)}, ValueError, "4097 groups"),
        (lambda x: {"b": x["b"].half()}, TypeError, "b is fp16"),
        (lambda x: {"bias": x["bias"].t()}, ValueError, r"bias has shape \[8, 2\].*\[2, 8\] or"),
        (lambda x: {"out": x["out"][:5]}, ValueError, r"out has shape \[5, 8\]"),
        (lambda x: {"scale_a": x["bias"]}, ValueError, "scale_a is given"),
        (lambda x: {"b": wf.quantize_4bit(x["b"][0])}, ValueError, "must have three axes"),
        (
            lambda x: {"b": wf.quantize_4bit(x["b"][..., :4])},
            ValueError,
            "transposed weight.*K = 8",
        ),
        (lambda x: {"a": x["a"].float()}, TypeError, "a is fp32"),
    ],
)
def test_grouped_gemm_refuses(device, change, error, cause):
    shapes = {"a": (6, 8), "b": (2, 8, 8), "bias": (2, 8), "out": (6, 8)}
    arguments = {name: ones(device, *shape) for name, shape in shapes.items()}
    arguments["offs"] = torch.tensor([3, 6], dtype=torch.int32, device=device)
    assert_refused(wf.grouped_gemm, arguments, change, error, cause)


def last_is(x, name, array):
    return {name: [*x[name][:-1], array]}


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda x: {"b": x["b"][:2]}, ValueError, "b has 2 entries, but a has 3"),
        (lambda x: {"a": x["a"][0]}, TypeError, "a is a Tensor, but must be a list"),
        (lambda x: last_is(x, "b", None), TypeError, "entry 2: b is a NoneType"),
        (lambda x: last_is(x, "b", x["b"][2][:3]), ValueError, "entry 2: b has shape .*K = 4"),
        (lambda x: last_is(x, "a", x["a"][2][None]), ValueError, "entry 2: a .* two axes"),
        (lambda x: last_is(x, "a", x["a"][2].half()), TypeError, "entry 2: a is fp16.*first a"),
        (lambda x: {"bias": [None, x["a"][0][:3], None]}, ValueError, "entry 1: bias has shape"),
        (lambda x: last_is(x, "out", x["out"][0]), ValueError, "entry . overlaps out of entry"),
        (lambda x: last_is(x, "b", x["out"][1]), ValueError, "entry 1 overlaps b of entry 2"),
        (lambda x: {"a": x["a"] * 1366, "b": x["b"] * 1366, "out": None}, ValueError, "is 4096"),
    ],
)
def test_gemm_list_refuses(device, change, error, cause):
    arguments = {name: [ones(device, 4, 4) for _ in range(3)] for name in ("a", "b", "out")}
    assert_refused(wf.gemm_list, arguments, change, error, cause)


@pytest.mark.parametrize("gpu", [pytest.param("cuda", marks=pytest.mark.gpu), "gfx942"])
def test_a_short_or_overlapping_workspace_is_refused(gpu):
    with running_on(gpu) as device:
        memory = ones(device, 1 << 20)
        a, b, out = memory[:512].view(8, 64)[:, ::2], ones(device, 32, 8), ones(device, 8, 8)
        offs = torch.tensor([8], dtype=torch.int32, device=device)
        for call in (
            lambda workspace: wf.gemm(a, b, out=out, workspace=workspace),
            lambda workspace: wf.grouped_gemm(a, b[None], offs, out=out, workspace=workspace),
            lambda workspace: wf.gemm_list([a], [b], out=[out], workspace=workspace),
        ):
            with pytest.raises(ValueError, match="workspace has 20 bytes, but this call needs"):
                call(ones(device, 10))
            with pytest.raises(ValueError, match="workspace overlaps a"):
                call(memory)
        assert out.eq(1).all()


@pytest.mark.gpu
def test_mixed_devices_are_refused():
    a, b, offs = ones("cuda", 8, 8), ones("cuda", 1, 8, 8), torch.tensor([8], dtype=torch.int32)
    for call, cause in [
        (lambda: wf.gemm(a, b.cpu()), "b is on cpu, but a is on cuda:0"),
        (lambda: wf.gemm(a, b, out=b.cpu()), "out is on cpu"),
        (lambda: wf.grouped_gemm(a, b, offs), "offs is on cpu"),
        (lambda: wf.grouped_gemm(a, random_weight((1, 8, 8), "cpu"), offs), "a is on cuda:0"),
        (lambda: wf.gemm_list([a, a.cpu()], [a, a]), "entry 1: a is on cpu"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
