import copy

import pytest
import torch
from scaled import SCALINGS
from test_linear4bit import through_a_file
from torch import nn

import wavefit as wf
from support import assert_same_bits, relative_error

LinearFP8 = wf.torch.LinearFP8
FP8 = torch.float8_e4m3fn


def checkpoint(device, **changes):
    """Of a FineGrainedFP8 layer, whose blocks' scales differ widely."""
    state = {
        "weight": torch.randn(136, 200).to(FP8),
        "weight_scale_inv": torch.tensor([[0.5, 4], [0.125, 1]]),
        "bias": torch.randn(136),
    }
    return {key: x.to(device) for key, x in (state | changes).items() if x is not None}


def values(state):
    scale = state["weight_scale_inv"].double()
    if scale.shape == (2, 2):
        scale = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:136, :200]
    return state["weight"].double() * scale


@pytest.fixture
def layer(device):
    return LinearFP8.from_quantized(*checkpoint(device).values())


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 200, device=device).bfloat16()


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize(("weight_dtype", "limit"), [("fp8", 0.05), ("int8", 0.015)])
def test_a_new_layer_quantises_the_weight_loaded_into_it(device, x, weight_dtype, limit, scaling):
    dense = nn.Linear(200, 136, device=device)
    layer = LinearFP8(200, 136, device=device, weight_dtype=weight_dtype, scaling=scaling)
    for _ in range(2):  # before it is first quantised, and after
        dense.reset_parameters()
        layer.load_state_dict(dense.state_dict())
        y = layer(x)
        assert y.dtype == x.dtype
        assert relative_error(y, dense(x.float())) < limit
        assert relative_error(layer.dequantize(), dense.weight) < limit
    shape = {"tensor": (), "row": (136, 1), "block": (2, 2)}[scaling]
    assert layer.weight_scale_inv.shape == shape


@pytest.mark.parametrize("scale", [torch.tensor(0.5), torch.rand(136, 1), None])
@pytest.mark.parametrize("target", ["same", "meta"])
def test_a_checkpoint_is_saved_as_it_was_loaded(device, x, scale, target):
    state = checkpoint(device, **{} if scale is None else {"weight_scale_inv": scale})
    model = nn.Sequential(LinearFP8(200, 136, device="meta" if target == "meta" else device))
    model.load_state_dict(
        {f"0.{key}": value for key, value in state.items()}, assign=target == "meta"
    )
    x8, scale_x = wf.quantize_8bit(x, FP8, scaling="1x128" if scale is None else "row")
    rounded = x8.double() * scale_x.repeat_interleave(128 if scale is None else 200, -1)[..., :200]
    assert relative_error(model(x), rounded @ values(state).t() + state["bias"]) < 2.5e-3
    saved = model[0].state_dict()
    assert saved.keys() == state.keys()
    for key, value in state.items():
        assert_same_bits(saved[key], value)


def test_transformers_layer_and_ours_load_each_others_state():
    from transformers.integrations.finegrained_fp8 import FP8Linear

    theirs = FP8Linear(200, 136, block_size=(128, 128), activation_scheme="static", has_bias=True)
    state = checkpoint("cpu", activation_scale=torch.tensor(0.01))
    theirs.load_state_dict(state)
    ours = LinearFP8(200, 136)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    assert_same_bits(ours.dequantize(), values(state).float())
    assert_same_bits(theirs.weight.detach(), state["weight"])


@pytest.mark.parametrize("dtype", [FP8, torch.int8])
def test_a_static_scale_saturates_large_inputs(device, dtype):
    eye, scale = torch.eye(16, device=device).to(dtype), torch.ones((), device=device)
    layer = LinearFP8.from_quantized(eye, scale, activation_scale=scale / 4)
    x = torch.zeros(16, device=device)
    x[:4] = torch.tensor([1.1, -1000, 1e30, 0.5])
    expected = [1.125, -112, 112, 0.5] if dtype == FP8 else [1, -31.75, 31.75, 0.5]
    assert layer(x)[:4].tolist() == expected
    for broken in (torch.inf, -torch.inf, torch.nan):
        y = layer(torch.stack([x, x.index_fill(0, torch.tensor(9, device=device), broken)]))
        assert y[0, :4].tolist() == expected
        assert y[1].isnan().all()


def test_the_weight_is_held_once(layer):
    inner = [getattr(layer.weight, name) for name in layer.weight.__tensor_flatten__()[0]]
    held = [*inner, layer.bias, *layer.buffers(), layer.quantized.data]
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in held}
    assert sum(storages.values()) == layer.quantized.nbytes + 4 * (4 + 136)


def test_gradients_reach_the_input_and_the_bias(layer, x):
    x.requires_grad_()
    grad = torch.randn(2, 3, 136, device=x.device).bfloat16()
    layer(x).backward(grad)
    assert relative_error(x.grad, grad.double() @ values(layer.state_dict())) < 4e-3
    assert torch.allclose(layer.bias.grad, grad.float().sum((0, 1)), atol=1e-5)


def test_casts_leave_the_bytes_and_scales_alone(layer):
    before = layer.dequantize(torch.float32)
    layer.weight_scale_inv.mul_(1 + 2**-20)
    expected = layer.dequantize(torch.float32)
    nn.Sequential(layer).half().to(torch.bfloat16).type(torch.float16).share_memory()
    assert layer.bias.dtype == layer.dequantize().dtype == torch.float16
    assert_same_bits(layer.dequantize(torch.float32), expected)
    assert not torch.equal(before, expected)


@pytest.mark.gpu
def test_moves_keep_the_weight_and_what_shares_it():
    first, tied = nn.Linear(200, 136), nn.Linear(200, 136)
    tied.weight = first.weight
    model = wf.torch.convert(nn.ModuleList([first, tied]), "fp8")
    before = model[0].dequantize()
    assert model.cuda()[0].quantized is model[1].quantized
    assert model[1](torch.ones(200, device="cuda")).is_cuda
    assert_same_bits(model.cpu()[1].dequantize(), before)
    assert LinearFP8(8, 8).cuda().quantized is not None
    assert LinearFP8(8, 8, trainable=True).cuda().quantized is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
def test_a_duplicate_is_whole_and_apart(layer, x, duplicate):
    expected, twin = layer(x), duplicate(layer)
    layer.weight.zero_()
    layer.weight_scale_inv.zero_()
    assert_same_bits(twin(x), expected)
    assert twin.weight.data_ptr() == twin.quantized.data.data_ptr()


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"weight_scale_inv": None}, ValueError, "'weight_scale_inv' is missing"),
        ({"weight_scale_inv": torch.ones(5, 7)}, ValueError, r"_inv' has shape \[5, 7\]"),
        ({"weight_scale_inv": torch.ones(2, 2).byte()}, TypeError, "_inv' is uint8"),
        ({"weight": torch.ones(136, 200)}, TypeError, "'weight' is float32"),
        ({"weight": torch.ones(200, 136).to(FP8)}, ValueError, r"'weight' has shape \[200, 136\]"),
        ({"activation_scale": torch.ones(2)}, ValueError, "'activation_scale' has shape"),
    ],
)
def test_a_bad_state_dict_leaves_the_layer_as_it_was(device, layer, x, changes, error, cause):
    before = layer(x)
    with pytest.raises(error, match=cause):
        layer.load_state_dict(checkpoint(device, **changes))
    assert_same_bits(layer(x), before)


@pytest.mark.parametrize("tokens", [(2, 37), (), (0,)])
def test_training_gives_the_gradients_of_a_dense_layer(device, tokens):
    dense = nn.Linear(200, 136, device=device)
    layer = LinearFP8(200, 136, device=device, trainable=True)
    layer.load_state_dict(dense.state_dict())
    x = torch.randn(*tokens, 200, device=device, requires_grad=True)
    grad = 1e-7 * torch.randn(*tokens, 136, device=device)  # which only a scale keeps from zero
    found, expected = (
        [y := m(x), *torch.autograd.grad(y, [x, *m.parameters()], grad)] for m in (layer, dense)
    )
    for ours, exact in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (exact.shape, exact.dtype)
        assert torch.equal(ours, exact) or relative_error(ours, exact) < 0.08


def test_a_model_trains_in_fp8_and_is_then_frozen(device):
    teacher = nn.Linear(32, 16, device=device).requires_grad_(False)
    model = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 16)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)  # made before, and still right
    wf.torch.convert(model, "fp8", trainable=True)
    assert not model(torch.zeros(4, 32, device=device)).isnan().any()
    x = torch.randn(128, 32, device=device)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), teacher(x)).backward()
        optimizer.step()
    for layer in model:
        layer.quantize()
    assert model[0].state_dict()["weight"].dtype == FP8
    assert relative_error(model(x), teacher(x)) < 0.1


def test_int8_cannot_train():
    with pytest.raises(TypeError, match="weight_dtype is int8"):
        LinearFP8(8, 8, weight_dtype="int8", trainable=True)
