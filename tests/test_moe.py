import ctypes
from functools import partial

import numpy as np
import pytest
import torch
from expert_layers import EIGHT_BITS, KINDS, Layer, expert_loop
from scaled import fp8_types
from torch.multiprocessing.reductions import StorageWeakRef

import wavefit as wf
import wavefit.torch
from support import TARGETS, Guarded, assert_same_bits, guarded_copy, relative_error, running_on
from wavefit._library import lib
from wavefit._moe import Experts, Options
from wavefit._moe import Layer as Described
from wavefit._torch_arrays import TORCH

ACTIVATIONS = [
    {},
    {"interleaved": True},
    {"activation": "geglu"},
    {"activation": "geglu_tanh"},
    {"activation": "relu2"},
    {"activation": "clamped_swiglu", "interleaved": True},
    {"activation": "clamped_swiglu", "alpha": 1.1, "limit": 0.5},
]
FEW, MANY = 3, 40  # tokens, on either side of the choice of kernels for four experts
differentiable = wf.torch.functional.moe


def check(place, tokens, top=2, **fields):
    with running_on(place) as device:
        layer = Layer(device=device, fp8=fp8_types(place)[0], **fields)
        routed = layer.tokens(tokens, top)
        out = Guarded(routed[0].shape, layer.dtype, device)
        layer(*routed, out=out.view)
    layer.assert_right(out.view, *routed)
    out.assert_guards_intact()


@pytest.mark.parametrize("tokens", [1, 4, 11, MANY])
@pytest.mark.parametrize("kind", KINDS)
def test_every_format(place, kind, tokens):
    dtype = torch.float16 if tokens in (4, 11) else torch.bfloat16
    check(place, tokens, kind=kind, dtype=dtype, biases=tokens != 1, hidden=192, inner=128)


@pytest.mark.parametrize("kind", KINDS)
def test_fp32_on_the_cpu(kind):
    check("cpu", 9, kind=kind.replace("preshuffled", "dense"), dtype=torch.float32, biases=True)


@pytest.mark.parametrize("tokens", [FEW, MANY])
@pytest.mark.parametrize("options", ACTIVATIONS, ids=str)
def test_every_activation(place, options, tokens):
    check(place, tokens, kind="mxfp4", options=options, biases=True, inner=96)


@pytest.mark.parametrize(("hidden", "inner"), [(72, 40), (200, 48), (67, 33), (1096, 16)])
@pytest.mark.parametrize("kind", ["dense", "int4 g32 zeros fp16"])
def test_odd_sizes(place, kind, hidden, inner):
    for tokens in (1, FEW, MANY):
        check(place, tokens, top=3, kind=kind, hidden=hidden, inner=inner, biases=True)


@pytest.mark.parametrize(("hidden", "inner"), [(128, 64), (67, 33)])
@pytest.mark.parametrize("kind", ["dense", "dense transposed"])
def test_a_gate_apart_from_up(place, kind, hidden, inner):
    fields = {"kind": kind, "hidden": hidden, "inner": inner, "biases": True, "gate_apart": True}
    check(place, FEW, **fields)
    check_gradients(place, **fields)
    if place == "cpu":
        check_gradients(place, dtype=torch.float32, **fields)


def test_a_gate_alone_may_train_under_autocast(device):
    layer = Layer(device=device, gate_apart=True)
    routed, gate = layer.tokens(MANY), layer.arguments["gate"].requires_grad_()
    [expected] = torch.autograd.grad(layer(*routed, differentiable).sum(), gate)
    layer.arguments["gate"] = wide = gate.detach().float().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        y = layer(*routed, differentiable)
    assert_same_bits(torch.autograd.grad(y.sum(), wide)[0], expected.float())
    exact = layer.values["gate"].requires_grad_()
    layer.reference(*routed).sum().backward()
    assert relative_error(expected, exact.grad) <= layer.limit


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("experts", "top", "hidden", "inner"),
    [(128, 8, 2048, 768), (8, 2, 2880, 1472), (40, 17, 512, 320), (16, 1, 4096, 1024)],
)
def test_sizes_of_models(kind, experts, top, hidden, inner):
    layer = Layer(kind, "cuda", experts=experts, hidden=hidden, inner=inner, biases=top == 2)
    for tokens in (1, 2, 5, 16, 33, 100, 257, 3000):
        routed = layer.tokens(tokens, top)
        layer.assert_right(layer(*routed), *routed)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"activation": "clamped_swiglu", "interleaved": True}])
@pytest.mark.parametrize("kind", ["dense", "nf4", "int4 g64 fp32", "mxfp4", "nvfp4", *EIGHT_BITS])
def test_the_epilogue_gives_the_bits_that_training_does(kind, options):
    for hidden, inner, tokens in ((128, 16, 300), (2048, 1392, 150), (1024, 768, 9000)):
        layer = Layer(
            kind, "cuda", experts=9, hidden=hidden, inner=inner, biases=True, options=options
        )
        x, indices, weights = layer.tokens(tokens, 3)
        indices[::7, 1] = -1
        y = layer(x, indices, weights)
        layer.assert_right(y, x, indices, weights)
        assert_same_bits(y, layer(x.requires_grad_(), indices, weights, differentiable).detach())


FOUR_BITS = ["nf4", "fp4", "int4", "int4 g32 zeros fp16", "int4 g64 fp32", "mxfp4", "nvfp4"]


def many_tiles(kind, hidden=1088, inner=576, **fields):
    """A layer with enough tiles for Hopper's kernel in both products."""
    return Layer(kind, "cuda", experts=48, hidden=hidden, inner=inner, biases=True, **fields)


def kernels_of(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result = call()
        torch.cuda.synchronize()
    return result, [event.name for event in profile.events() if event.name.startswith("moe_")]


@pytest.mark.gpu
@pytest.mark.parametrize("options", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("kind", FOUR_BITS)
def test_hoppers_kernel_for_few_tokens(hopper, kind, options):
    for dtype in (torch.bfloat16, torch.float16):
        inner = 832 if options.get("activation") == "relu2" else 576  # which has no gate's rows
        layer = many_tiles(kind, inner=inner, dtype=dtype, options=options)
        for tokens in (30, 180):
            routed = layer.tokens(tokens, 4)
            out = Guarded(routed[0].shape, dtype, "cuda")
            _, kernels = kernels_of(partial(layer, *routed, out=out.view))
            assert sum("hopper" in name for name in kernels) == 2
            layer.assert_right(out.view, *routed)
            out.assert_guards_intact()


@pytest.mark.gpu
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("hidden", "inner"), [(1096, 400), (72, 1456), (5000, 16), (1000, 200)])
def test_tiles_that_are_not_whole(hidden, inner, interleaved):
    for kind in ("int4 g32 zeros fp16", "int4 by row"):
        layer = many_tiles(kind, hidden, inner, options={"interleaved": interleaved})
        routed = layer.tokens(77, 3)
        layer.assert_right(layer(*routed), *routed)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["nf4", "int4", "mxfp4"])
def test_any_routing_of_many_tiles(kind):
    layer = many_tiles(kind)
    for tokens in (24, 128):
        x, indices, weights = layer.tokens(tokens, 8)
        for other in (indices.clamp(max=5), indices * 3 - 20, indices * 0 + 47, indices * 0 - 1):
            y = layer(x, other, weights)
            layer.assert_right(y, x, other, weights)
            assert_same_bits(y, layer(x, other, weights))
        clean = layer(x, indices, weights)
        x[0] = torch.nan
        y = layer(x, indices, weights)
        assert y[0].isnan().all()
        assert_same_bits(y[1:], clean[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["nf4", "int4 g32 zeros fp16"])
def test_the_most_slots_that_hoppers_kernel_takes(hopper, kind):
    layer = Layer(kind, "cuda", experts=128, hidden=384, inner=256)
    for tokens, launches in ((129, 2), (256, 2), (257, 0)):
        x, indices, weights = layer.tokens(tokens, 8)
        for own in (indices, indices * 0 + 127):
            y, kernels = kernels_of(partial(layer, x, own, weights))
            assert sum("hopper" in name for name in kernels) == launches
            layer.assert_right(y, x, own, weights)


@pytest.mark.parametrize("kind", EIGHT_BITS)
def test_each_token_is_rounded_by_its_own_scale(place, kind):
    with running_on(place) as device:
        layer = Layer(kind, device, fp8=fp8_types(place)[0], hidden=384, inner=256)
        x, indices, weights = layer.tokens(MANY)
        indices[::3, 0] = -1
        x *= torch.logspace(-6, 3, MANY, device=device)[:, None]
        x[7] = 0
        clean = layer(x, indices, weights)
        layer.assert_right(clean, x, indices, weights)
        x[1, 5], x[2, 300] = torch.nan, torch.inf
        y = layer(x, indices, weights)
    assert not y[1:3].isfinite().any()
    assert_same_bits(y[3:], clean[3:])


def test_long_runs_of_slots_are_sorted(place):
    check(place, {"cuda": 40000, "sm_80": 2100}.get(place, 200), 8, experts=9, hidden=32, inner=32)


@pytest.mark.parametrize("tokens", [1, 2, 20, MANY])
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_skipped_and_repeated_indices(place, tokens, index_type):
    with running_on(place) as device:
        layer = Layer("int4", device, experts=6, biases=True)
        x, indices, weights = layer.tokens(tokens, 3)
        info = torch.iinfo(index_type)
        # The last would be expert 1 if only its low half were read.
        choices = [2, 2, 2, 2, 2, 5, -1, 6, info.min, info.max, info.max // 2 + 2]
        choices = torch.tensor(choices, dtype=index_type, device=device)
        indices = choices[torch.randint_like(indices, len(choices))]
        indices[0] = 2
        indices[1:2] = -1
        weights[(indices < 0) | (indices >= 6)] = torch.nan
        y = layer(x, indices, weights)
    layer.assert_right(y, x, indices, weights)
    assert not y[1:2].any()


@pytest.mark.parametrize("kind", ["dense", "nf4", "mxfp4"])
def test_one_expert_may_have_all_of_few_tokens(place, kind):
    with running_on(place) as device:
        layer = Layer(kind, device, experts=24)
        x, indices, weights = layer.tokens(17)
        y = layer(x, indices.fill_(5), weights)
    layer.assert_right(y, x, indices, weights)


@pytest.mark.parametrize("tokens", [FEW, MANY])
def test_a_token_does_not_spoil_others(place, tokens):
    with running_on(place) as device:
        layer = Layer(device=device)
        x, indices, weights = layer.tokens(tokens)
        clean = layer(x, indices, weights)
        x[0] = torch.nan
        y = layer(x, indices, weights)
    assert y[0].isnan().all()
    assert_same_bits(y[1:], clean[1:])


def test_no_tokens_and_no_slots(place):
    with running_on(place) as device:
        layer = Layer(device=device)
        assert layer(*layer.tokens(0)).shape == (0, layer.hidden)
        y = layer(*layer.tokens(5, top=0))
    assert_same_bits(y, torch.zeros(5, layer.hidden, dtype=layer.dtype))


@pytest.mark.parametrize("tokens", [FEW, MANY])
def test_views_and_types_of_routing_weights(place, tokens):
    with running_on(place) as device:
        layer = Layer("nf4", device)
        x, indices, weights = layer.tokens(tokens)
        x, indices = guarded_copy(x, offset=1), indices.T.contiguous().T
        y = layer(x, indices, weights.half())
    layer.assert_right(y, x, indices, weights.half())


@pytest.mark.parametrize("kind", ["dense", "nf4", "int4", "fp8 blocks"])
def test_batch_invariance(device, kind):
    layer = Layer(kind, device, hidden=1024, inner=512)
    routed = layer.tokens(300)
    whole = layer(*routed, batch_invariant=True)
    for count in (1, 17):
        assert_same_bits(layer(*(x[:count] for x in routed), batch_invariant=True), whole[:count])


@pytest.mark.parametrize(("tokens", "launches"), [(1, 2), (FEW, 3)])
@pytest.mark.parametrize("target", TARGETS)
def test_few_tokens_take_few_launches(target, tokens, launches):
    layer = Layer("int4")
    with wf.simulate(target) as report:
        layer(*layer.tokens(tokens))
    assert len(report.kernels) == launches


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 700])
@pytest.mark.parametrize("kind", ["dense", "nf4", "mxfp4", "fp8 blocks"])
def test_one_graph_serves_every_routing(kind, tokens):
    layer = Layer(kind, "cuda", experts=16, hidden=512, inner=256)
    held, graph = layer.tokens(tokens, 4), torch.cuda.CUDAGraph()
    layer(*held)
    with torch.cuda.graph(graph):
        y = layer(*held)
    for crowded in (False, True):
        for own, new in zip(held, layer.tokens(tokens, 4), strict=True):
            own.copy_(new)
        if crowded:
            held[1].fill_(3)
        graph.replay()
        layer.assert_right(y, *held)
        assert_same_bits(y, layer(*held))


@pytest.mark.parametrize("kind", ["dense", "nf4", "int4 act-order", "fp8 blocks"])
def test_the_workspace_that_c_asks_for_serves_fewer_tokens(device, kind):
    layer, asked = Layer(kind, device, experts=8, hidden=512, inner=256), ctypes.c_size_t()
    routed = layer.tokens(600)
    both = (Experts(layer.arguments[x], layer.arguments[f"{x}_scale"]) for x in ("up", "down"))
    described = Described(*routed, *both, Options())
    operands = *described._operands, None, TORCH.describe(routed[0], "out")
    assert lib.wavefit_moe_workspace(*operands, None, asked) == 0
    workspace = Guarded((asked.value,), torch.uint8, device, offset=3)
    for count in (600, 599, 130, 20, 1):
        fewer = [x[:count] for x in routed]
        layer.assert_right(layer(*fewer, workspace=workspace.view), *fewer)
    workspace.assert_guards_intact()


def test_numpy():
    layer = Layer(dtype=torch.float16)
    routed = layer.tokens(5)
    y = wf.moe(*(x.numpy() for x in (*routed, layer.arguments["up"], layer.arguments["down"])))
    assert isinstance(y, np.ndarray)
    assert_same_bits(torch.from_numpy(y), layer(*routed))


def check_gradients(place, tokens=MANY, moe=differentiable, **fields):
    with running_on(place) as device:
        layer = Layer(device=device, fp8=fp8_types(place)[0], **fields)
        x, indices, weights = layer.tokens(tokens)
        indices[indices == 1] = -1
        names = [n for n in layer.values if "bias" in n or layer.kind.startswith("dense")]
        leaves = [x, weights, *(layer.arguments[name] for name in names)]
        for leaf in leaves:
            leaf.requires_grad_()
        grad = torch.randn_like(x)
        found = torch.autograd.grad(layer(x, indices, weights, moe), leaves, grad)
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    values = layer.values | dict(zip(names, wide[2:], strict=True))
    y = expert_loop(wide[0], indices, wide[1], **values, **layer.options)
    expected = torch.autograd.grad(y, wide, grad.double())
    for name, leaf, own, right in zip(
        ["x", "weights", *names], leaves, found, expected, strict=True
    ):
        assert (own.shape, own.dtype) == (leaf.shape, leaf.dtype)
        assert relative_error(own, right) <= layer.limit, name


@pytest.mark.parametrize("kind", ["dense", "dense transposed", "nf4", "int4", *EIGHT_BITS[1:]])
def test_gradients(place, kind):
    check_gradients(place, kind=kind, biases=True)


@pytest.mark.parametrize("options", ACTIVATIONS, ids=str)
def test_gradients_of_activations(device, options):
    # Rounding must not move a value across a clamp.
    check_gradients("cpu", dtype=torch.float32, options=options, hidden=67, inner=33, biases=True)
    if "limit" not in options:
        check_gradients(device, FEW, dtype=torch.float16, options=options)


@pytest.mark.parametrize("kind", ["dense", "nf4", "fp8 blocks"])
def test_compiled(device, kind):
    torch.compiler.reset()
    compiled = torch.compile(differentiable, fullgraph=True, backend="aot_eager")
    check_gradients(device, kind=kind, moe=compiled, biases=True)
    if kind == "dense":
        check_gradients(device, moe=compiled, gate_apart=True)


def test_backward_keeps_only_the_rows_before_the_activation():
    layer, kept = Layer(), []
    x, indices, weights = layer.tokens(MANY)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        layer(x.requires_grad_(), indices, weights, differentiable)
    given = {
        t.data_ptr() for t in (x, indices, weights, *layer.arguments.values()) if t is not None
    }
    assert [t.shape for t in kept if t.data_ptr() not in given] == [(2 * MANY, 2 * layer.inner)]


def test_the_kept_rows_are_freed_before_the_last_gradient(monkeypatch):
    layer, kept, were_freed = Layer(), [], []
    down = layer.arguments["down"].requires_grad_()
    find = wavefit.torch.ops.moe.grouped_gradient
    monkeypatch.setattr(
        wavefit.torch.ops.moe,
        "grouped_gradient",
        lambda *args: were_freed.append(kept[0].expired()) or find(*args),
    )
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(StorageWeakRef(t.untyped_storage())) or t.detach(), lambda t: t
    ):
        y = layer(*layer.tokens(MANY), differentiable).sum()
    first, second = (torch.autograd.grad(y, down, retain_graph=keep)[0] for keep in (True, False))
    assert_same_bits(first, second)
    assert were_freed == [False, True]


def test_downs_gradient_at_once_or_from_its_operands(device):
    layer = Layer(device=device)
    x, indices, weights = layer.tokens(MANY)
    indices[::5] = -1
    both = (Experts(layer.arguments[name]) for name in ("up", "down"))
    described = Described(x, indices, weights, *both, Options())
    saved = x.new_empty(2 * MANY, 2 * layer.inner)
    grad = described.forward(saved)
    whole = torch.empty_like(layer.arguments["down"])
    described.backward(saved, grad, [*[None] * 4, whole, *[None] * 5])
    outputs, inputs = (x.new_empty(2 * MANY, size) for size in (layer.hidden, layer.inner))
    offs = x.new_empty(layer.experts, dtype=torch.int32)
    described.backward(saved, grad, [*[None] * 7, outputs, inputs, offs])
    assert_same_bits(wf.grouped_gemm(outputs.T, inputs, offs), whole)
    with pytest.raises(ValueError, match="down_inputs"):
        described.backward(saved, grad, [*[None] * 7, outputs, None, offs])
    with pytest.raises(ValueError, match="up has no gate"):
        described.backward(saved, grad, [*[None] * 6, whole, *[None] * 3])


def test_gradients_with_no_tokens(device):
    layer = Layer(device=device, biases=True)
    leaves = [layer.arguments[name].requires_grad_() for name in layer.values]
    for gradient in torch.autograd.grad(layer(*layer.tokens(0), differentiable).sum(), leaves):
        assert not gradient.any()


def apart(arguments):
    return dict(zip(("gate", "up"), arguments["up"].chunk(2, 1), strict=True))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a: {"x": a["x"][None]}, ValueError, r"must be \[T, H\]"),
        (lambda a: {"x": a["x"][:, :64]}, ValueError, "down has shape"),
        (lambda a: {"x": a["x"].half()}, TypeError, "like x"),
        (lambda a: {"indices": a["indices"].float()}, TypeError, "int32 or int64"),
        (lambda a: {"indices": a["indices"][1:]}, ValueError, "indices has shape"),
        (lambda a: {"weights": a["weights"][:, :1]}, ValueError, "weights has shape"),
        (lambda a: {"up": a["up"][1:]}, ValueError, "up has shape"),
        (lambda a: {"down": a["down"][0]}, ValueError, "three axes"),
        (lambda a: {"up": a["up"].to(torch.int8)}, ValueError, "up: the scale is missing"),
        (lambda a: {"down_scale": torch.ones(4)}, ValueError, "down: a scale is given"),
        (lambda a: {"up_bias": torch.ones(4, 3)}, ValueError, "up: the bias has shape"),
        (lambda a: {"activation": "relu"}, ValueError, "activation is 'relu'"),
        (lambda a: {"activation": "relu2"}, ValueError, "up has shape"),
        (lambda a: {"gate": a["up"]}, ValueError, "up has shape"),
        (lambda a: apart(a) | {"gate": a["up"]}, ValueError, "gate has shape"),
        (lambda a: apart(a) | {"gate": apart(a)["up"].half()}, TypeError, "like the other rows"),
        (lambda a: apart(a) | {"up": wf.quantize_4bit(apart(a)["up"])}, ValueError, "its own"),
        (lambda a: apart(a) | {"interleaved": True}, ValueError, "gate is given apart"),
        (lambda a: apart(a) | {"activation": "relu2"}, ValueError, "squared ReLU has none"),
        (lambda a: {"limit": 3}, ValueError, "only the clamped SwiGLU"),
        (lambda a: {"activation": "clamped_swiglu", "limit": 0}, ValueError, "positive"),
        (lambda a: {"workspace": torch.empty(8, dtype=torch.uint8)}, ValueError, "workspace"),
    ],
)
def test_refusals(change, error, message):
    layer = Layer()
    arguments = dict(zip(("x", "indices", "weights"), layer.tokens(FEW), strict=True))
    arguments |= layer.arguments
    out = torch.ones_like(arguments["x"])
    with pytest.raises(error, match=message):
        wf.moe(**arguments | change(arguments), out=out)
    assert out.eq(1).all()
