"""Layers that hold packed weights, and rounding a model to them."""

import copy
import json
import math
import pickle

import pytest
import torch
from packed_weights import E2M1, FORMATS, random_plain
from safetensors.torch import load_file
from tiny_models import logits, saved, tiny_model
from torch import nn

import wavefit as wf
from support import assert_same_bits, relative_error
from wavefit.torch import Linear4bit, LinearPacked, convert, from_pretrained
from wavefit.torch.nn.shards import Part

NAMES = ["int4", "int4 act-order", "int8 g32 zeros", "mxfp4", "nvfp4"]
SCHEMES = ["int4", "mxfp4", "nvfp4"]
each_format = pytest.mark.parametrize("name", NAMES)


def layer_of(name, device="cpu", shape=(40, 384)):
    plain = random_plain(shape, device, **FORMATS[name])
    layer = LinearPacked.from_quantized(plain.pack(), torch.randn(shape[0], device=device))
    return layer.float(), plain.values().float()


def values(layer):
    return layer.dequantize(torch.float32)


@each_format
def test_gradients_autocast_and_compilation(device, name):
    layer, w = layer_of(name, device)
    assert (layer.weight.shape, layer.weight.dtype) == (w.shape, torch.float32)
    x = torch.randn(2, 3, 384, device=device, requires_grad=True)
    expected = x @ w.T + layer.bias
    for call in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        y = call(x)
        assert relative_error(y, expected) < 1e-5
        grad_x, grad_bias = torch.autograd.grad(y, [x, layer.bias], expected.detach())
        assert relative_error(grad_x, expected @ w) < 1e-5
        assert relative_error(grad_bias, expected.sum((0, 1))) < 1e-5
    with torch.autocast(device, torch.bfloat16):
        assert_same_bits(layer(x), wf.linear(x.bfloat16(), layer.quantized, layer.bias))
    torch.compiler.reset()


@each_format
def test_a_call_needs_no_python_binding(device, name, monkeypatch):
    layer, w = layer_of(name, device)
    monkeypatch.delattr("wavefit.torch.ops.four_bit._bound_gemm_4bit")
    x = torch.randn(1, 384, device=device)
    assert relative_error(layer(x), x @ w.T + layer.bias) < 1e-5


@each_format
def test_copies_casts_and_moves_keep_the_values(device, name):
    layer, w = layer_of(name, device)
    meta = LinearPacked(384, 40, device="meta")
    meta.load_state_dict(layer.state_dict(), assign=True)
    fresh = LinearPacked(384, 40, device=device)
    fresh.load_state_dict({key: x.cpu() for key, x in layer.state_dict().items()})
    copies = copy.deepcopy(layer).half().cpu().to(device), pickle.loads(pickle.dumps(layer))
    for other in (meta, fresh, *copies):
        assert torch.equal(values(other), w)
        assert other.weight.data_ptr() != layer.weight.data_ptr()
        assert (other.code, other.group_size) == (layer.code, layer.group_size)
    assert layer.to("meta")(torch.empty(2, 384, device="meta")).shape == (2, 40)


@each_format
def test_a_load_is_in_place_and_a_dense_one_keeps_the_format(device, name):
    (layer, _), (other, w) = layer_of(name, device), layer_of(name, device)
    weight, address, form = layer.weight, layer.weight.data_ptr(), layer.stored.form
    layer.load_state_dict(other.state_dict())
    assert torch.equal(values(layer), w)
    dense = torch.randn_like(w)
    layer.load_state_dict({"weight": dense, "bias": layer.bias})
    assert relative_error(values(layer), dense) < (0.01 if "int8" in name else 0.13)
    assert layer.weight is weight
    assert (weight.data_ptr(), layer.stored.form) == (address, form)


@each_format
def test_after_a_load_of_another_format_the_old_bytes_give_nan(device, name):
    (layer, _), (other, w) = layer_of(name, device), layer_of("int4 g64 fp32", device)
    old = layer.quantized
    layer.load_state_dict(other.state_dict())
    assert torch.equal(values(layer), w)
    for rows in (1, 40):
        assert wf.linear(torch.ones(rows, 384, device=device).bfloat16(), old).isnan().all()


@each_format
def test_multiplying_by_a_number(name):
    layer, w = layer_of(name)
    layer.weight.div_(-4)
    assert torch.equal(values(layer), w / -4)
    layer.weight.mul_(3)
    assert relative_error(values(layer), w * -0.75) < (0.2 if name == "mxfp4" else 4e-3)
    layer.weight.mul_(0)
    assert not values(layer).any()


@each_format
def test_shards(name):
    layer, w = layer_of(name)
    assert torch.equal(values(layer.shard(Part(0, (21, 19), 1))), w[21:])
    if layer.stored.form.has_order:
        with pytest.raises(ValueError, match="act-order cannot be cut along K"):
            layer.shard(Part(1, (96, 288), 0))
        return
    assert torch.equal(values(layer.shard(Part(1, (128, 256), 1))), w[:, 128:])
    with pytest.raises(ValueError, match=f"groups; pass multiple={layer.group_size}"):
        layer.shard(Part(1, (8, 376), 0))


def test_each_layer_takes_only_its_own_kind_of_weight():
    packed, nf4 = layer_of("int4")[0], wf.quantize_4bit(torch.randn(40, 384))
    with pytest.raises(TypeError, match="q is a Weight4bit, which a LinearPacked cannot hold"):
        LinearPacked.from_quantized(nf4)
    with pytest.raises(TypeError, match="q is a PackedWeight, which a Linear4bit cannot hold"):
        Linear4bit.from_quantized(packed.quantized)
    with pytest.raises(ValueError, match=r"'weight\.packed_state' is missing"):
        packed.load_state_dict(nf4.state_dict("weight"), strict=False)


@pytest.mark.parametrize("k", [384, 203])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_value_is_the_nearest_that_its_scale_allows(device, scheme, k):
    dense = nn.Linear(k, 400, device=device)
    dense.weight.data *= torch.logspace(-2, 1, 400, device=device)[:, None]
    dense.weight.data[3] = 0
    w = dense.weight.detach().double()
    q = convert(nn.Sequential(dense), scheme)[0].quantized
    parts = q.unpack()
    scales = parts.scales.double().repeat_interleave(q.block_size, 1)[:, :k]
    grid = torch.arange(-8, 8) if scheme == "int4" else torch.cat([E2M1, -E2M1])
    if scheme != "int4":
        scales = 2 ** (scales - 127) if scheme == "mxfp4" else scales * parts.global_scale[:, None]
    least = (scales[..., None] * grid.to(device) - w[..., None]).abs().amin(-1)
    found = wf.dequantize_4bit(q, dtype=torch.float32)
    assert ((found - w).abs() <= least + 1e-5 * scales.abs()).all()
    assert relative_error(found, w) < 0.13
    dense.weight.data = found
    assert relative_error(convert(nn.Sequential(dense), scheme)[0].dequantize(), found) < 0.01


@pytest.mark.parametrize(
    ("k", "asked", "size"), [(256, None, 128), (576, None, 64), (576, 128, 128), (200, -1, 200)]
)
def test_the_group_size(k, asked, size):
    assert convert(nn.Sequential(nn.Linear(k, 8)), "int4", group_size=asked)[0].group_size == size


def test_bad_options_and_weights():
    model = nn.Sequential(nn.Linear(128, 8))
    with pytest.raises(ValueError, match="group_size is 48, but must be a multiple of 32"):
        convert(model, "int4", group_size=48)
    with pytest.warns(UserWarning, match="group_size is for 'int4'"):
        convert(copy.deepcopy(model), "mxfp4", group_size=64)
    with pytest.raises(ValueError, match="already quantised with group_size=128"):
        convert(convert(copy.deepcopy(model), "int4"), "int4", group_size=32)
    model.append(nn.Linear(8, 8))[1].weight.data[1, 1] = math.inf
    with pytest.raises(ValueError, match=r"1\.weight holds inf, which nvfp4 cannot"):
        convert(model, "nvfp4")
    assert type(model[0]) is nn.Linear
    with pytest.raises(ValueError, match="the weight is on meta"):
        LinearPacked(8, 8, device="meta").quantize()


def config_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("architecture", "scheme", "options", "method"),
    [
        *[("qwen2", scheme, {}, "compressed-tensors") for scheme in SCHEMES],
        ("mixtral", "nvfp4", {}, "compressed-tensors"),
        ("deepseek_v3", "int4", {"group_size": -1}, "compressed-tensors"),
        ("gpt_oss", "mxfp4", {"skip": ["self_attn", "router"]}, "mxfp4"),
        ("gpt_oss", "int4", {}, "wavefit"),
        ("gpt2", "mxfp4", {}, "wavefit"),
        ("qwen2", "int4", {"group_size": 96}, "wavefit"),
    ],
)
def test_a_rounded_model_is_saved_and_reopened(
    device, tmp_path, architecture, scheme, options, method
):
    dense = tiny_model(architecture)
    loaded = from_pretrained(saved(dense, tmp_path / "dense"), scheme, device_map=device, **options)
    converted = convert(dense.to(device), scheme, **options)
    for name, model in (("loaded", loaded), ("converted", converted)):
        assert config_of(saved(model, tmp_path / name))["quant_method"] == method
        again = from_pretrained(tmp_path / name, device_map=device)
        assert_same_bits(logits(again), logits(loaded))


def test_the_config_names_each_group_and_what_stays_dense(tmp_path):
    model = tiny_model("mixtral", intermediate_size=192, num_local_experts=2)
    convert(model, "nvfp4", skip=["experts", "k_proj", "v_proj", "o_proj"])
    config = config_of(saved(convert(model, "int4", skip=["q_proj", "k_proj"]), tmp_path))
    moe, attention = "model.layers.0.block_sparse_moe", "model.layers.0.self_attn"
    assert config["format"] == "mixed-precision"
    assert set(config["ignore"]) == {"lm_head", f"{moe}.gate", f"{attention}.k_proj"}
    assert {x["weights"]["group_size"]: x["targets"] for x in config["config_groups"].values()} == {
        16: [f"{attention}.q_proj"],
        64: [r"re:.*\.experts\.\d+\."],
        None: ["Linear"],
    }
    stored = load_file(tmp_path / "model.safetensors")[f"{moe}.experts.1.w3.weight_packed"]
    assert (stored.dtype, stored.shape) == (torch.int32, (192, 16))
    assert_same_bits(logits(from_pretrained(tmp_path)), logits(model))


def test_experts_on_the_meta_device_take_a_state_dict():
    model = convert(tiny_model("mixtral"), "nvfp4")
    experts = model.model.layers[0].mlp.experts.packed_up
    hollow = copy.deepcopy(experts).to("meta")
    assert hollow.state_dict().keys() == experts.state_dict().keys()
    hollow.load_state_dict(experts.state_dict(), assign=True)
    assert torch.equal(hollow.dequantize(), experts.dequantize())
