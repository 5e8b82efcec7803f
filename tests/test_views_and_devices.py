"""Two faults that any binding invites: a view read as if contiguous, and the wrong device."""

import pytest
import torch

import wavefit as wf
from support import assert_same_bits

F = wf.torch.functional
OPERATIONS = {
    "transpose": lambda wf, x: [wf.transpose(x)],
    "cast_transpose": lambda wf, x: wf.cast_transpose(x, 2.0, "fp8"),
    "quantize_8bit": lambda wf, x: wf.quantize_8bit(x, "int8"),
    "quantize_4bit": lambda wf, x: [wf.dequantize_4bit(wf.quantize_4bit(x))],
    "preshuffle": lambda wf, x: [wf.preshuffle(x).data],
    "gemm_4bit": lambda wf, x: [wf.gemm_4bit(x, wf.quantize_4bit(x[0]))],
    "gemm": lambda wf, x: [wf.gemm(x, x.mT)],
    "grouped_gemm": lambda wf, x: [wf.grouped_gemm(x, x.mT)],
    "gemm_list": lambda wf, x: wf.gemm_list(x.unbind(), x.mT.unbind()),
    "scaled_gemm": lambda wf, x: [wf.scaled_gemm(x, x[0])],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_second_row_gives_what_its_copy_does(device, name):
    # Small integers, whose sums are exact in any order.
    view = torch.randint(-4, 5, (3, 4, 6), device=device).bfloat16()[:, ::2]
    expected = OPERATIONS[name](wf, view.contiguous())
    through_operators = OPERATIONS[name](F, view.detach().requires_grad_())
    for found in (OPERATIONS[name](wf, view), through_operators):
        for x, y in zip(found, expected, strict=True):
            assert_same_bits(x.detach(), y)


def int8_layer(device):
    weight = torch.randint(-127, 128, (8192, 7392), dtype=torch.int8, device=device)
    return wf.torch.LinearFP8.from_quantized(weight, torch.rand(8192, 1, device=device))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two CUDA devices")
def test_an_int8_product_runs_on_its_operands_device():
    layer, x = int8_layer("cuda:0"), torch.randn(56, 7392, device="cuda:0").half() / 64
    expected = layer(x)
    assert_same_bits(layer.to("cuda:1")(x.to("cuda:1")), expected)
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="is on"):
        layer(x)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["nf4", "int8"])
@pytest.mark.parametrize(("of_layer", "of_input"), [("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_layer_refuses_an_input_on_another_device(scheme, of_layer, of_input, requires_grad):
    model = torch.nn.Sequential(torch.nn.Linear(64, 16, bias=False, device=of_layer))
    x = torch.ones(2, 64, device=of_input, requires_grad=requires_grad)
    with pytest.raises(ValueError, match="is on"):
        wf.torch.convert(model, scheme)(x)
