import copy
import io

import pytest
import torch
from torch import nn

import wavefit as wf
from support import assert_product, assert_same_bits, decode, random_weight, relative_error

Linear4bit = wf.torch.Linear4bit


@pytest.fixture
def layer(device):
    return Linear4bit.from_quantized(
        random_weight((48, 100), device), torch.randn(48, device=device)
    )


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 100, device=device)


def test_a_new_layer_quantises_the_weight_that_was_loaded_into_it(device, x):
    dense = nn.Linear(100, 48, device=device)
    layer = Linear4bit(
        100, 48, quant_type="nf4", quant_storage=torch.bfloat16, block_size=32, device=device
    )
    for _ in range(2):  # before it is first quantised, and after
        dense.reset_parameters()
        layer.load_state_dict(dense.state_dict())
        assert_product(layer(x), x, wf.quantize_4bit(dense.weight, block_size=32), dense.bias)
        stored = layer.state_dict()["weight"]
        assert (stored.dtype, stored.shape) == (torch.bfloat16, (1200, 1))


@pytest.mark.gpu
def test_a_move_to_the_gpu_quantises_and_a_move_back_keeps_the_weight():
    layer = Linear4bit(100, 48).cuda()
    assert layer.quantized.device == layer.weight.device == layer.bias.device
    on_gpu = decode(layer.quantized)
    assert_same_bits(decode(layer.cpu().quantized), on_gpu)
    assert layer(torch.ones(100)).device.type == "cpu"


def test_casts_leave_the_packed_bytes_and_scales_alone(device, x):
    q = random_weight((48, 100), device, nested=False).stored_as(torch.bfloat16)
    layer = Linear4bit.from_quantized(q, torch.randn(48, device=device))
    nn.Sequential(layer).half().to(torch.float16)
    assert layer.bias.dtype == layer.weight.dtype == torch.float16
    assert_same_bits(layer.state_dict()["weight"], q.packed)
    assert_product(layer(x.half()), x.half(), q, layer.bias)


def test_compute_dtype_is_used_and_the_inputs_type_comes_back(layer, x):
    layer.compute_dtype = torch.bfloat16
    assert_same_bits(layer(x), wf.gemm_4bit(x.bfloat16(), layer.quantized, layer.bias).float())


def test_gradients_reach_the_input_and_the_bias(layer, x):
    x.requires_grad_()
    grad = torch.randn(2, 3, 48, device=x.device)
    layer(x).backward(grad)
    assert relative_error(x.grad, grad.double() @ decode(layer.quantized).double()) < 1e-5
    assert torch.allclose(layer.bias.grad, grad.sum((0, 1)), atol=1e-5)


@pytest.mark.parametrize("target", ["same", "meta"])
def test_a_state_dict_round_trips(device, layer, x, target):
    other = nn.Sequential(Linear4bit(100, 48, device="meta" if target == "meta" else device))
    state = nn.Sequential(layer).state_dict()
    other.load_state_dict(state, assign=target == "meta")
    assert_same_bits(other(x), layer(x))
    assert other.state_dict().keys() == state.keys()
    assert (other[0].weight.data_ptr() == layer.weight.data_ptr()) == (target == "meta")


def test_a_bad_state_dict_leaves_the_layer_as_it_was(layer, x):
    before, state = layer(x), layer.state_dict()
    with pytest.raises(ValueError, match=r"'weight\.absmax' is missing"):
        layer.load_state_dict(
            {key: value for key, value in state.items() if key != "weight.absmax"}
        )
    with pytest.raises(ValueError, match=r"'weight' has shape \[100, 48\]"):
        layer.load_state_dict(state | random_weight((100, 48), x.device).state_dict("weight"))
    assert_same_bits(layer(x), before)


def through_a_file(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
def test_a_duplicate_is_whole_and_apart(layer, x, duplicate):
    expected, twin = layer(x), duplicate(layer)
    layer.weight.zero_()
    assert_same_bits(twin(x), expected)
    assert twin.weight.data_ptr() == twin.quantized.packed.data_ptr()
    assert list(dict(twin.named_parameters())) == ["weight", "bias"]


def test_convert_swaps_layers_in_place_and_keeps_what_was_shared(device, x):
    shared, tied = nn.Linear(100, 100), nn.Linear(100, 100, bias=False)
    tied.weight = shared.weight
    model = nn.Sequential(shared, nn.ReLU(), nn.Sequential(shared, tied)).to(device).eval()
    bias, expected = shared.bias, wf.quantize_4bit(shared.weight, code="fp4")
    assert wf.torch.convert(model, "fp4") is model
    assert model[0] is model[2][0]
    assert model[0].quantized is model[2][1].quantized
    assert model[0].bias is bias
    assert not model[0].training
    assert_product(model[0](x), x, expected, bias)


def test_convert_leaves_what_must_stay_dense():
    model = nn.ModuleDict(
        {
            "embedding": nn.Embedding(10, 8),
            "head": nn.Linear(8, 10),
            "encoder": nn.TransformerEncoderLayer(8, 2, 16),
            "kept": nn.Sequential(nn.Linear(8, 8)),
            "kept_not": nn.Linear(8, 8),
        }
    )
    model["head"].weight = model["embedding"].weight
    wf.torch.convert(model, skip="kept")
    assert [name for name, module in model.named_modules() if isinstance(module, Linear4bit)] == [
        "encoder.linear1",
        "encoder.linear2",
        "kept_not",
    ]


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"scheme": "int3"}, ValueError, "scheme is 'int3'"),
        ({"skip": ["lm_head"]}, ValueError, "skip has 'lm_head'"),
        ({}, TypeError, r"1\.weight is float64"),
        ({"model": nn.Linear(4, 4)}, ValueError, "lone nn.Linear"),
    ],
)
def test_a_refused_conversion_changes_nothing(arguments, error, cause):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).double())
    with pytest.raises(error, match=cause):
        wf.torch.convert(**{"model": model} | arguments)
    assert type(model[0]) is nn.Linear
