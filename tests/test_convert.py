"""What `convert` makes of whole models, and what both kinds of layer share."""

import gc
import weakref

import pytest
import torch
from tiny_models import logits, tiny_model
from torch import nn

import wavefit as wf
from support import assert_same_bits, relative_error

QUANTIZED = (wf.torch.Linear4bit, wf.torch.LinearFP8)
BOTH = pytest.mark.parametrize("scheme", ["nf4", "fp8"])


def converted(scheme, device="cpu", dtype=torch.float32):
    return wf.torch.convert(nn.Sequential(nn.Linear(96, 40)).to(device, dtype), scheme)


@pytest.mark.parametrize(("scheme", "limit"), [("nf4", 1e-5), ("fp8", 0.06), ("int8", 0.02)])
def test_gpt2s_layers_are_transposed_and_its_tied_head_is_left(device, scheme, limit):
    model, exact = (tiny_model("gpt2", torch.float32).to(device) for _ in range(2))
    exact.load_state_dict(model.state_dict())
    wf.torch.convert(model, scheme, skip=[])
    layers = {name: m for name, m in model.named_modules() if isinstance(m, QUANTIZED)}
    assert len(layers) == 4
    assert model.lm_head.weight is model.transformer.wte.weight
    for name, layer in layers.items():
        dense = exact.get_submodule(name)
        assert relative_error(layer.dequantize().t(), dense.weight) < 0.1
        dense.weight.data = layer.dequantize().t()
    assert relative_error(logits(model), logits(exact)) < limit


@pytest.mark.parametrize("options", [{}, {"trainable": True}])
def test_tied_8_bit_layers_stay_tied(options):
    first, tied = nn.Linear(32, 32), nn.Linear(32, 32)
    tied.weight = first.weight
    model = wf.torch.convert(nn.Sequential(first, tied), "fp8", **options)
    assert model[0].weight is model[1].weight
    model[1].bias, x = model[0].bias, torch.randn(3, 32)
    assert_same_bits(model[1](x), model[0](x))


@BOTH
def test_no_dense_weight_is_kept(scheme):
    model = nn.Sequential(nn.Linear(32, 32))
    dense = weakref.ref(model[0].weight)
    wf.torch.convert(model, scheme)
    gc.collect()
    assert dense() is None


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"scheme": "fp8", "scaling": "column"}, ValueError, "scaling is 'column'"),
        ({"scheme": "int8", "trainable": True}, ValueError, "trainable is set"),
        ({"compute_dtype": torch.int8}, TypeError, "compute_dtype is int8"),
    ],
)
def test_bad_options_are_refused(options, error, cause):
    with pytest.raises(error, match=cause):
        wf.torch.convert(nn.Sequential(nn.Linear(4, 4)), **options)


def test_inputs_that_peft_widened_still_compute_in_16_bits(device):
    model, x = converted("nf4", device, torch.bfloat16), torch.randn(3, 96, device=device)
    q, bias = model[0].quantized, model[0].bias
    bias.data = bias.data.float()
    assert_same_bits(model(x), wf.gemm_4bit(x.bfloat16(), q, bias).float())
    assert_same_bits(model.float()(x), wf.gemm_4bit(x, q, bias))


def test_packed_bytes_that_were_cast_as_numbers_are_still_saved_whole():
    layer = wf.torch.Linear4bit(64, 8, quant_storage=torch.bfloat16)
    packed = layer.quantize().packed.clone()
    layer.weight.data = layer.weight.data.float()
    assert_same_bits(layer.state_dict()["weight"], packed)


@BOTH
def test_a_layer_goes_to_meta_and_comes_back(device, scheme):
    model, x = converted(scheme, device), torch.randn(3, 96, device=device)
    expected, state = model(x), model.state_dict()
    assert model.to("meta")(x.to("meta")).shape == (3, 40)
    with pytest.raises(ValueError, match="the weight is on meta"):
        model(x)
    model.to_empty(device=device).load_state_dict(state)
    assert_same_bits(model(x), expected)


@BOTH
def test_a_layer_first_called_under_inference_mode_can_train(scheme):
    layer = wf.torch.Linear4bit(96, 40) if scheme == "nf4" else wf.torch.LinearFP8(96, 40)
    x = torch.randn(3, 96)
    with torch.inference_mode():
        layer(x)
    layer(x.requires_grad_()).sum().backward()
    assert relative_error(x.grad[0], layer.dequantize().sum(0)) < 1e-2


@BOTH
def test_a_repeated_shape_with_another_layout_or_type_is_not_mistaken(device, scheme):
    layer = converted(scheme, device)[0].requires_grad_(False)
    x = torch.randn(4, 96, device=device).bfloat16().half()
    expected = layer(x)
    shifted = torch.empty(385, dtype=x.dtype, device=device)[1:].view(4, 96).copy_(x)
    for view in (x.t().contiguous().t(), shifted, torch._neg_view(-x)):
        assert relative_error(layer(view), expected) < 1e-3
    assert relative_error(layer(x.bfloat16()), expected) < 8e-3
    with pytest.raises(ValueError, match="95"):
        layer(x[:, :95].contiguous())
