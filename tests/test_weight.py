"""A quantised layer's `weight`, as the code around a model reads, writes and moves it."""

import copy
import io

import pytest
import torch
from tiny_models import logits, tiny_model
from torch import nn

import wavefit as wf
from support import assert_same_bits, relative_error
from wavefit.torch import Linear4bit, LinearFP8, QuantizedWeight

ROUNDING = {"nf4": 0.11, "fp8": 0.04, "int8": 0.01}


@pytest.fixture(params=ROUNDING)
def scheme(request):
    return request.param


def converted(scheme, device="cpu", dtype=torch.float32, **options):
    return wf.torch.convert(nn.Sequential(nn.Linear(160, 48)).to(device, dtype), scheme, **options)


@pytest.fixture
def layer(scheme, device):
    return converted(scheme, device)[0]


def assert_multiplies_by(layer, values, scheme):
    x = torch.randn(16, 160, device=values.device)
    assert relative_error(layer.weight, values) < ROUNDING[scheme]
    assert relative_error(layer(x) - layer.bias, x @ values.T) < ROUNDING[scheme] + 0.03


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reading_gives_its_values(layer, mode):
    weight, values = layer.weight, layer.dequantize(torch.float32)
    assert isinstance(weight, QuantizedWeight)
    assert isinstance(weight, nn.Parameter)
    assert (weight.shape, weight.dtype, weight.numel()) == ((48, 160), torch.float32, 7680)
    assert weight.nbytes < 7680 * 1.1
    x = torch.randn(3, 160, device=weight.device)
    reads = [
        lambda w: w.float().norm(),
        lambda w: w.data.abs().max(),
        lambda w: w.T[3:9].sum(0),
        lambda w: w.detach().view(-1)[5:50] * 2,
        lambda w: torch.cat([w, w]),
        lambda w: nn.functional.linear(x, w),
        lambda w: torch.zeros_like(w) + w.double().mean(),
        lambda w: torch.tensor(w.tolist()),
        lambda w: torch.tensor(w.cpu().numpy()),
    ]
    with mode():
        for read in reads:
            assert torch.equal(read(weight), read(values))


def test_gradients_pass_a_weight_that_is_used_as_a_tensor(layer):
    x = torch.randn(3, 160, device=layer.weight.device, requires_grad=True)
    (x @ layer.weight.T).sum().backward()
    assert relative_error(x.grad[0], layer.dequantize(torch.float32).sum(0)) < 1e-6


WRITES = {
    "assign": lambda layer, new: setattr(layer, "weight", nn.Parameter(new)),
    "copy_": lambda layer, new: layer.weight.copy_(new),
    "data.copy_": lambda layer, new: layer.weight.data.copy_(new),
    "load": lambda layer, new: layer.load_state_dict({"weight": new, "bias": layer.bias}),
}


@pytest.mark.parametrize("write", WRITES)
def test_new_values_take_effect(layer, scheme, write):
    new = torch.randn(48, 160, device=layer.weight.device)
    with torch.no_grad():
        WRITES[write](layer, new)
    assert_multiplies_by(layer, new, scheme)
    assert isinstance(layer.weight, QuantizedWeight)


def test_scaling_and_filling_take_effect(layer, scheme):
    values = layer.dequantize(torch.float32)
    layer.weight.mul_(6).div_(2)
    assert relative_error(layer.weight, 3 * values) < 1e-6
    assert_multiplies_by(layer, 3 * values, scheme)
    nn.init.zeros_(layer.weight)
    assert not layer.weight.any()


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.add_(1e-3),
        lambda w: w.data.sub_(torch.ones_like(w)),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: w.T[:4].zero_(),
        lambda w: setattr(w, "data", torch.ones_like(w)),
        lambda w: torch.add(w, 1, out=w),
        lambda w: torch._foreach_add_([w], 1),
        lambda w: w.requires_grad_(),
        nn.init.normal_,
    ],
)
def test_other_writes_are_refused(layer, write):
    before = layer.dequantize(torch.float32)
    with pytest.raises(RuntimeError, match="quantised weight"):
        write(layer.weight)
    assert_same_bits(layer.dequantize(torch.float32), before)


def test_a_cast_changes_the_type_and_no_byte(layer):
    before, address = copy.deepcopy(layer.state_dict()), layer.weight.data_ptr()
    layer.weight.data = layer.weight.data.to(torch.float16)  # as PEFT casts
    assert layer.weight.dtype == torch.float16
    assert layer.bfloat16().weight.dtype == torch.bfloat16
    assert layer.weight.data_ptr() == address
    for key in before.keys() - {"bias"}:
        assert_same_bits(layer.state_dict()[key], before[key])


def test_loading_copies_in_place_and_shares_nothing(layer, scheme, device):
    other, weight = converted(scheme, device)[0], layer.weight
    names = weight.__tensor_flatten__()[0]
    addresses = [getattr(weight, name).data_ptr() for name in names]
    expected = other.dequantize()
    layer.load_state_dict(other.state_dict())
    other.weight.zero_()
    assert layer.weight is weight
    assert [getattr(weight, name).data_ptr() for name in names] == addresses
    assert_same_bits(layer.dequantize(), expected)


@pytest.mark.parametrize("scaling", ["row", "block"])
def test_scales_that_were_cut_short_are_not_taken_for_one_of_the_tensor(scaling):
    layer = converted("fp8", scaling=scaling)[0]
    state, before = layer.state_dict(), layer.dequantize()
    with pytest.raises(ValueError, match=r"'weight_scale_inv' has shape \[1, 1\]"):
        layer.load_state_dict(state | {"weight_scale_inv": state["weight_scale_inv"][:1, :1]})
    assert_same_bits(layer.dequantize(), before)


def test_copies_and_pickles_are_whole_and_apart(layer):
    file, expected = io.BytesIO(), layer.dequantize()
    torch.save(layer, file)
    file.seek(0)
    twins = copy.deepcopy(layer), torch.load(file, weights_only=False)
    layer.weight.zero_()
    for twin in twins:
        assert isinstance(twin.weight, nn.Parameter)
        assert_same_bits(twin.dequantize(), expected)


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        y = call()
    return graph, y


@pytest.mark.gpu
@pytest.mark.caching
def test_a_captured_graph_reads_the_weights_that_were_loaded_since(scheme):
    model, other = converted(scheme, "cuda"), converted(scheme, "cuda")
    x = torch.randn(4, 160, device="cuda")
    model(x)
    graph, y = captured(lambda: model(x))
    model.load_state_dict(other.state_dict())
    graph.replay()
    assert_same_bits(y, other(x).detach())

    # It cannot read another format, and shows that.
    options = {"nested": False} if scheme == "nf4" else {"scaling": "block"}
    other = converted(scheme, "cuda", **options)
    model.load_state_dict(other.state_dict())
    graph.replay()
    assert y.isnan().all()
    assert_same_bits(model(x), other(x))


@pytest.mark.gpu
@pytest.mark.caching
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("kind", [Linear4bit, LinearFP8])
def test_a_first_call_within_a_capture_is_refused(kind):
    layer, x = kind(160, 48, device="cuda"), torch.randn(4, 160, device="cuda")
    dense = layer.weight.clone()
    with pytest.raises(RuntimeError, match=r"call quantize\(\) first"):
        captured(lambda: layer(x))
    assert relative_error(layer(x) - layer.bias, x @ dense.T) < 0.2


@pytest.mark.parametrize("architecture", ["qwen2", "mixtral"])
def test_pytorchs_and_pefts_tools_see_a_whole_model(scheme, architecture):
    peft = pytest.importorskip("peft")
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    def adapted(scheme):
        model = tiny_model(architecture)
        model = model if scheme is None else wf.torch.convert(model, scheme)
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model, other = adapted(scheme), adapted(scheme)
    assert model.get_nb_trainable_parameters() == adapted(None).get_nb_trainable_parameters()
    state = get_model_state_dict(model)
    assert state.keys() == model.state_dict().keys()
    set_model_state_dict(other, state)
    assert_same_bits(logits(other), logits(model))


def test_accelerate_moves_it(layer, device):
    from accelerate.utils import set_module_tensor_to_device

    expected = layer.dequantize()
    for place in ("cpu", device):
        set_module_tensor_to_device(layer, "weight", place)
        assert layer.quantized.device.type == place
    assert_same_bits(layer.dequantize(), expected)
