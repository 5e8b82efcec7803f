"""Every layer and a whole model, forward and backward, on each simulated target."""

import pytest
import torch
from operators import with_gradients
from tiny_models import tiny_model, tokens
from torch import nn

import wavefit as wf
from support import TARGETS, assert_same_bits, relative_error

SCHEMES = {
    "nf4": {"scheme": "nf4"},
    "fp8": {"scheme": "fp8"},
    "fp8-block": {"scheme": "fp8", "scaling": "block"},
    "fp8-tensor": {"scheme": "fp8", "scaling": "tensor"},
    "int8": {"scheme": "int8"},
    "fp8-training": {"scheme": "fp8", "trainable": True},
}
# gfx942 rounds the inputs to another 8-bit type than the CPU does.
LIMIT = 0.06

pytestmark = pytest.mark.parametrize("target", TARGETS)


def assert_as_on_the_cpu(target, call, inputs, limit=LIMIT):
    expected = with_gradients(call, inputs)
    with wf.simulate(target, compute_units=2) as report:
        found = with_gradients(call, inputs)
    assert sum(kernel.startswith("gemm") for kernel in report.kernels) >= 2
    assert max(map(relative_error, found, expected)) < limit


@pytest.mark.parametrize("name", SCHEMES)
def test_a_layer_runs_and_is_stored_the_same_everywhere(target, name):
    def converted():
        torch.manual_seed(0)
        return wf.torch.convert(nn.Sequential(nn.Linear(160, 48)).bfloat16(), **SCHEMES[name])

    with wf.simulate(target):
        model = converted()
    assert_as_on_the_cpu(target, model, [torch.randn(9, 160).bfloat16()])
    for key, tensor in converted().state_dict().items():
        assert_same_bits(model.state_dict()[key], tensor)


def test_a_static_scale_means_the_same_everywhere(target):
    w8, scale = wf.quantize_8bit(torch.randn(48, 160), "e4m3fn")
    layer = wf.torch.LinearFP8.from_quantized(w8, scale, activation_scale=torch.tensor(0.01))
    assert_as_on_the_cpu(target, layer, [torch.randn(9, 160).bfloat16()], 0.005)


@pytest.mark.parametrize("name", ["nf4", "fp8", "fp8-block"])
def test_a_mixture_of_experts_runs(target, name):
    sizes = {"intermediate_size": 64, "num_local_experts": 2}  # so every token takes both
    model = wf.torch.convert(tiny_model("mixtral", **sizes), **SCHEMES[name])
    embedded = model.get_input_embeddings()(tokens()[:1, :4])
    assert_as_on_the_cpu(target, lambda x: model(inputs_embeds=x).logits, [embedded], 0.15)
