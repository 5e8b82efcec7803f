"""Operators, plain operations and modules under torch.compile, and in CUDA graphs."""

import numpy as np
import pytest
import torch
from operators import CASES, FP8, ONE_OF_EACH, ends_on, normal, with_gradients
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import wavefit as wf
from support import assert_same_bits, random_weight, relative_error

SCHEMES = {
    "nf4": {"scheme": "nf4"},
    "fp8": {"scheme": "fp8", "scaling": "block"},
    "int8": {"scheme": "int8"},
    "training": {"scheme": "fp8", "trainable": True},
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def assert_all_same(found, expected):
    for x, y in zip(found, expected, strict=True):
        assert_same_bits(x, y)


def mlp(device, name, dtype=torch.bfloat16):
    model = nn.Sequential(nn.Linear(160, 136), nn.ReLU(), nn.Linear(136, 160, bias=False))
    return wf.torch.convert(model.to(device, dtype), **SCHEMES[name])


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_one_graph_serves_every_count_of_tokens(device, name):
    case, counter = CASES[name](device), CompileCounterWithBackend("aot_eager")
    call = compiled(case.call, counter, dynamic=True)
    a, *rest = case.inputs
    for inputs in ([a, *rest], [torch.cat([a, -a[:3]]), *rest]):
        assert_all_same(with_gradients(call, inputs), with_gradients(case.call, inputs))
    assert counter.frame_count == 1


def plain_operations(x, w, offs, given):
    q = wf.quantize_4bit(w, code="fp4", block_size=32)
    x8, scale_x = wf.quantize_8bit(x, "fp8", scaling="1x128")
    w8, scale_w = wf.quantize_8bit(w, FP8, scaling="128x128")
    p = wf.preshuffle(w8)
    return [
        wf.transpose(w, (2, 0, 1)),
        wf.transpose(x.view(torch.uint8), bits=4, nibble_order="low"),
        *wf.cast_transpose(x, 3.0, "e5m2"),
        wf.dequantize_4bit(q),
        wf.gemm_4bit(x.float(), given, batch_invariant=True),
        wf.gemm(x, w[0].t(), out_dtype="fp32"),
        wf.grouped_gemm(x, w.mT, offs),
        wf.grouped_gemm(x, q, offs),
        wf.grouped_gemm(x8, p, offs, scale_a=scale_x, scale_b=scale_w),
        wf.grouped_gemm(x8, w8.mT, offs, scale_a=scale_x, scale_b=scale_w),
        wf.scaled_gemm(x8, w8[1], scale_x, scale_w[1]),
        wf.scaled_gemm(x.half(), w[1].half()),
        wf.unshuffle(p),
        *wf.gemm_list([x, w[0]], [w[2].t(), x.t()]),
    ]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_plain_operations_trace_and_ignore_autocast(device, dynamic):
    x, w = normal(device, 24, 160).requires_grad_(), normal(device, 3, 40, 160)
    inputs = x, w, ends_on(device), random_weight((8, 160), device)
    with torch.autocast(device, torch.float16, enabled=not dynamic):
        found = compiled(plain_operations, dynamic=dynamic)(*inputs)
    expected = plain_operations(*inputs)
    assert_all_same(found, expected)
    assert [y.requires_grad for y in found] == [y.requires_grad for y in expected]


def test_the_plain_operations_write_to_out_when_traced(device):
    a, b, q = normal(device, 24, 32), normal(device, 3, 32, 8), random_weight((8, 32), device)
    offs, workspace = ends_on(device), torch.empty(1 << 20, dtype=torch.uint8, device=device)

    def write(outs):
        wf.gemm(a, b[0], out=outs[0], workspace=workspace)
        wf.grouped_gemm(a, b, offs, out=outs[1], accumulate=True)
        wf.gemm_4bit(a, q, out=outs[2])
        wf.gemm_list([a], [b[1]], out=[outs[3]])
        return wf.transpose(a[:8, :24], out=outs[4])

    found = [normal(device, 24, 8, dtype=torch.float32), *normal(device, 4, 24, 8)]
    found, expected = [x.clone() for x in found], [x.clone() for x in found]
    assert compiled(write)(found) is found[4]
    write(expected)
    assert max(map(relative_error, found, expected)) < 1e-3
    with pytest.raises(ValueError, match="out has shape"):
        torch.compile(write, backend="eager")([normal(device, 2, 24, 8)])


@pytest.mark.parametrize("name", SCHEMES)
def test_layers_compile_once_for_all_under_checkpointing_and_autocast(device, name):
    counter = CompileCounterWithBackend("aot_eager")

    def block(model, x):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(model, x, use_reentrant=False)

    def gradients(call, model, x):
        leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
        y = call(model, x)
        assert y.dtype == torch.bfloat16
        return [y.detach(), *torch.autograd.grad(y, leaves, torch.ones_like(y))]

    call = compiled(block, counter, dynamic=True)
    for tokens in (5, 9, 20):
        model = mlp(device, name, torch.float32)
        x = torch.randn(2, tokens, 160, device=device, requires_grad=True)
        assert_all_same(gradients(call, model, x), gradients(block, model, x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", ["nf4", "fp8"])
def test_cuda_graphs_would_copy_no_part_of_a_weight(name):
    """Inductor copies each input that is not marked static, before every replay."""
    copied = []

    def backend(graph, inputs):
        for node, x in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
            if not node.meta["tensor_dict"].get("_dynamo_static_input_type"):
                copied.append(x.shape)
        return graph

    compiled(mlp("cpu", name), backend)(normal("cpu", 2, 160))
    assert copied == [(2, 160)]


def test_the_compiler_keeps_no_dequantised_weight_for_the_backward_pass():
    call, saved = compiled(mlp("cpu", "fp8"), "aot_eager_decomp_partition"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        call(normal("cpu", 2, 160).requires_grad_())
    assert {x.dtype for x in saved if x.numel() >= 136 * 160} == {torch.uint8}


def test_a_layer_that_is_still_dense_quantises_at_a_graph_break():
    layer, x = wf.torch.Linear4bit(64, 8), torch.randn(2, 64)
    y = torch.compile(layer, backend="eager")(x)
    assert layer.quantized is not None
    assert_same_bits(y, layer(x))


def test_numpy_arrays_stay_numpy_arrays_in_a_compiled_function():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    y = torch.compile(lambda x: wf.transpose(x), backend="eager")(x)
    assert isinstance(y, np.ndarray)
    assert np.array_equal(y, x.T)


def test_a_model_can_be_exported():
    model, x = nn.Sequential(mlp("cpu", "nf4"), mlp("cpu", "fp8")), normal("cpu", 4, 160)
    assert_same_bits(torch.export.export(model, (x,)).module()(x), model(x))


def test_inductor_matches_eager(device):
    model = nn.Sequential(*(mlp(device, name) for name in SCHEMES))
    experts = CASES["grouped-m"](device)
    x, *rest = normal(device, 24, 160), *experts.inputs[1:]

    def call(x, *rest):
        return experts.call(model(x)[:, :32], *rest)

    found, expected = (with_gradients(f, [x, *rest]) for f in (compiled(call, "inductor"), call))
    assert max(map(relative_error, found, expected)) < 2e-2  # an FP8 value may round the other way


@pytest.mark.gpu
@pytest.mark.caching
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_captured_forward_and_backward_pass_follow_their_inputs(name):
    case = CASES[name]("cuda")
    grad = torch.randn_like(case.call(*case.inputs))

    def step():
        leaves = [x.detach().requires_grad_() for x in case.inputs]
        y = case.call(*leaves)
        return [y.detach(), *torch.autograd.grad(y, leaves, grad)]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step()
    for _ in range(2):
        for x in case.inputs:
            x.normal_()
        graph.replay()
        assert_all_same(found, step())


@pytest.mark.gpu
@pytest.mark.caching
@pytest.mark.parametrize("name", SCHEMES)
def test_reduce_overhead_replays_a_graph(name):
    model = mlp("cuda", name)
    call = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    with torch.no_grad():
        for _ in range(4):
            x = normal("cuda", 4, 160)
            assert relative_error(call(x), model(x)) < 2e-2
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
