"""Mixture-of-experts layers, against transformers' own loop over experts in float64."""

import copy
import io

import pytest
import torch
from tiny_models import MIXTURES, logits, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode

import wavefit as wf
import wavefit.torch
from support import assert_same_bits, relative_error, run_python
from wavefit.torch import convert_experts, is_experts

KINDS = [None, "nf4", "fp8", "int8"]
# 8-bit products also round their inputs.
LIMITS = {None: 0.015, "nf4": 0.015, "fp4": 0.015, "fp8": 0.07, "int8": 0.025}


def layer_of(architecture, device, kind=None, dtype=torch.bfloat16, **options):
    model = tiny_model(architecture, dtype, experts_implementation="wavefit").to(device)
    layer = next(filter(is_experts, model.modules()))
    return layer if kind is None else convert_experts(layer, kind, **options)


def exact_copy(layer):
    """With the values that quantised weights stand for."""
    exact = copy.deepcopy(layer)
    for name, packed in (("gate_up_proj", "packed_up"), ("down_proj", "packed_down")):
        if hasattr(exact, packed):
            weight = getattr(exact, packed).dequantize(torch.float32)
            delattr(exact, packed)
            setattr(exact, name, torch.nn.Parameter(weight.mT if layer.is_transposed else weight))
    exact.config._experts_implementation = "eager"
    return exact.double()


def inputs_for(layer, device, tokens=37, k=3, dtype=torch.bfloat16):
    indices = torch.rand(tokens, layer.num_experts).argsort(1)[:, :k]
    indices[indices == 1] = 2  # one expert gets nothing, and some tokens name another twice
    x, weights = torch.randn(tokens, 128).to(dtype), torch.rand(tokens, k)
    return x.to(device), indices.to(device), weights.to(device)


def results(layer, x, indices, weights, call=None):
    """The output and every gradient."""
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    wanted = {name: p for name, p in layer.named_parameters() if p.requires_grad}
    wanted |= {"x": x, "weights": weights}
    y = (layer if call is None else call)(x, indices, weights)
    grad = torch.arange(y.numel(), device=y.device).view(y.shape) * 7 % 17 - 8
    found = torch.autograd.grad(y, list(wanted.values()), grad.to(y.dtype))
    return dict(zip(wanted, found, strict=True)) | {"y": y.detach()}


def assert_close(found, expected, limit):
    for name, value in found.items():
        assert relative_error(value, expected[name]) < limit, name


def assert_exact_enough(layer, x, indices, weights, limit):
    found = results(layer, x, indices, weights)
    assert found["y"].dtype == x.dtype
    assert_close(found, results(exact_copy(layer), x.double(), indices, weights.double()), limit)
    return found


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("architecture", MIXTURES)
def test_outputs_and_gradients(device, architecture, kind):
    layer = layer_of(architecture, device, kind)
    found = assert_exact_enough(layer, *inputs_for(layer, device), LIMITS[kind])
    assert ("down_proj" in found) == (kind is None)
    assert ("down_proj_bias" in found) == (architecture == "gpt_oss")
    if kind is None:  # or else each step would copy it
        assert found["gate_up_proj"].stride() == layer.gate_up_proj.stride()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (None, {}),
        ("fp4", {"block_size": 128, "nested": False}),
        ("fp8", {"scaling": "block"}),
        ("fp8", {"scaling": "tensor"}),
    ],
)
def test_float16_and_other_formats(device, kind, options):
    layer = layer_of("gpt_oss", device, kind, torch.float16, **options)
    assert_exact_enough(layer, *inputs_for(layer, device, dtype=torch.float16), LIMITS[kind])


@pytest.mark.parametrize("kind", ["nf4", "fp8"])
@pytest.mark.parametrize("architecture", ["mixtral", "gpt_oss"])
def test_quantised_weights_are_near_the_dense_ones(device, architecture, kind):
    layer = layer_of(architecture, device)
    exact = exact_copy(convert_experts(copy.deepcopy(layer), kind))
    for name in ("gate_up_proj", "down_proj"):
        assert relative_error(getattr(exact, name), getattr(layer, name)) < 0.11


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("architecture", ["mixtral", "gpt_oss"])
def test_indices_out_of_range_are_skipped(device, architecture, kind):
    layer = layer_of(architecture, device, kind)
    x, indices, weights = inputs_for(layer, device)
    skipped = torch.rand(indices.shape, device=device) < 0.4
    skipped[5] = True
    outside = torch.tensor([layer.num_experts, 2**32, -1], device=device)
    found = results(
        layer, x, torch.where(skipped, outside, indices), weights.masked_fill(skipped, torch.nan)
    )
    expected = results(exact_copy(layer), x.double(), indices, weights.double() * ~skipped)
    expected["weights"] *= ~skipped
    assert_close(found, expected, LIMITS[kind])
    assert not found["y"][5].any()
    assert not found["weights"][skipped].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [0, 3])
def test_no_work_gives_zeros(device, kind, tokens):
    layer = layer_of("gpt_oss", device, kind)
    x, indices, weights = inputs_for(layer, device, tokens)
    found = results(layer, x, indices + layer.num_experts, weights)
    assert found["y"].shape == x.shape
    assert not any(value.any() for value in found.values())


def test_no_gate_and_a_norm_after_each_expert(device):
    layer = layer_of("mixtral", device)
    layer.has_gate, layer.has_post_expert_norm = False, True
    layer.up_proj = torch.nn.Parameter(layer.gate_up_proj[:, :256].detach().clone())
    del layer.gate_up_proj
    shifts = torch.randn(4, 128, device=device)
    layer._apply_post_expert_norm = lambda rows, experts: rows.tanh() + shifts[experts]
    x, indices, weights = inputs_for(layer, device)
    indices[::2, 0] = 4

    expected = torch.zeros(x.shape, device=device)
    for expert in range(4):
        rows = layer.act_fn(x.float() @ layer.up_proj[expert].float().T)
        rows = (rows @ layer.down_proj[expert].float().T).tanh() + shifts[expert]
        expected += rows * (weights * (indices == expert)).sum(1, keepdim=True)
    assert relative_error(layer(x, indices, weights), expected) < 0.01
    assert relative_error(convert_experts(layer, "int8")(x, indices, weights), expected) < 0.03


def test_float32(device):
    layer = layer_of("mixtral", device, dtype=torch.float32)
    inputs = inputs_for(layer, device, dtype=torch.float32)
    if device == "cpu":
        assert_exact_enough(layer, *inputs, 1e-4)
    else:
        with pytest.raises(TypeError, match=r"weights are torch\.float32.*or autocast"):
            layer(*inputs)
    with torch.autocast(device, torch.bfloat16):
        assert_exact_enough(layer, *inputs, 0.015)
    assert_exact_enough(convert_experts(layer), *inputs, 0.015)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_it_is_deterministic_with_one_call_and_no_atomics(device, architecture):
    layer = layer_of(architecture, device)
    inputs = inputs_for(layer, device, 300)
    first = results(layer, *inputs)
    with Recorder() as recorder:
        second = results(layer, *inputs)
    for name, value in first.items():
        assert_same_bits(second[name].contiguous(), value.contiguous())
    assert recorder.names.count("moe") == 1
    unwanted = ("index_add", "index_put", "scatter_add", "_local_scalar_dense", "nonzero")
    assert not [name for name in recorder.names if any(part in name for part in unwanted)]


@pytest.mark.parametrize(
    ("architecture", "kind"), [("qwen3_moe", None), ("gpt_oss", "nf4"), ("mixtral", "fp8")]
)
def test_it_compiles_as_one_graph(device, architecture, kind):
    torch.compiler.reset()
    layer = layer_of(architecture, device, kind)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for tokens in (37, 300):  # the second makes the count a symbol
        x, indices, weights = inputs_for(layer, device, tokens)
        indices[::3, 1] = layer.num_experts
        found = results(layer, x, indices, weights, compiled)
        assert_close(found, results(layer, x, indices, weights), LIMITS[kind])


@pytest.mark.gpu
@pytest.mark.caching
@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_follows_new_routes(kind):
    layer = layer_of("gpt_oss", "cuda", kind)
    inputs, stream = inputs_for(layer, "cuda"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results(layer, *inputs)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        replayed = results(layer, *inputs)
    for held, new in zip(inputs, inputs_for(layer, "cuda"), strict=True):
        held.copy_(new)
    graph.replay()
    for name, value in results(layer, *inputs).items():
        assert torch.equal(replayed[name], value), name


@pytest.mark.parametrize("architecture", MIXTURES)
def test_a_model_switches_to_it(device, architecture):
    model = tiny_model(architecture, experts_implementation="eager").to(device)
    expected = logits(model)
    model.set_experts_implementation("wavefit")
    with Recorder() as recorder:
        found = logits(model)
    assert recorder.names.count("moe") == 1
    assert relative_error(found, expected) < 0.02


def test_convert_takes_the_experts_that_it_is_not_told_to_skip(device):
    model = tiny_model("mixtral", num_hidden_layers=2).to(device)
    wf.torch.convert(model, "nf4", skip=["lm_head", "layers.0.mlp"])
    first, second = filter(is_experts, model.modules())
    assert first.down_proj.dtype == torch.bfloat16
    assert second.packed_down.quantized.shape == (4, 128, 256)
    model.set_experts_implementation("eager")  # which the quantised layer does not follow
    assert logits(model).isfinite().all()


@pytest.mark.parametrize("kind", ["nf4", "fp8"])
def test_it_survives_copies_casts_and_moves(device, kind):
    layer = layer_of("mixtral", device, kind)
    inputs = inputs_for(layer, device)
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    other = layer_of("mixtral", device, kind)
    other.load_state_dict(layer.state_dict())
    moved = copy.deepcopy(layer).cpu().half().float().to(device, torch.bfloat16)
    for same in (torch.load(file, weights_only=False), other, moved):
        assert_same_bits(same(*inputs), layer(*inputs))
    with pytest.raises(ValueError, match=r"has shape \[4, 512, 128\], but the layer's is \[12, "):
        layer_of("qwen3_moe", device, kind).load_state_dict(layer.state_dict())


def test_refusals():
    layer = layer_of("mixtral", "cpu")
    x, indices, weights = inputs_for(layer, "cpu")
    for arguments, message in [
        ((x[None], indices, weights), r"x has shape \[1, 37, 128\]"),
        ((x, indices[1:], weights), r"indices has shape \[36, 3\], but must be \[37, top\]"),
        ((x, indices, weights[:, :2]), r"weights has shape \[37, 2\]"),
        ((x, weights, weights), "must be int32 or int64"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer(*arguments)
        with pytest.raises((TypeError, ValueError), match=r"have shape|must be int32"):
            wf.torch.routed_experts(*arguments, 4, None, None, None)
    with pytest.raises(TypeError, match="module is a Linear"):
        convert_experts(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="'int3'"):
        convert_experts(layer, "int3")


@pytest.mark.subprocess
def test_it_registers_without_importing_transformers():
    run_python(
        "import sys, wavefit.torch\n"
        "assert not {'transformers', 'peft'} & set(sys.modules)\n"
        "from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS\n"
        "assert 'wavefit' in ALL_EXPERTS_FUNCTIONS"
    )
