"""Llama 4, DBRX and JetMoE, whose experts transformers does not give the usual form."""

import copy
import pickle

import pytest
import torch
import transformers
from tiny_models import logits, saved, tiny_model, tokens

from support import assert_same_bits, relative_error
from wavefit.torch import convert, from_pretrained
from wavefit.torch.nn.experts import quantized_experts

pytestmark = [
    pytest.mark.filterwarnings("ignore:wavefit cannot quantise .*self_attention"),
    pytest.mark.parametrize("architecture", ["llama4_text", "dbrx", "jetmoe"]),
]


def loud_model(architecture):
    """As they start, the experts add too little for a mistake in them to show."""
    model = tiny_model(architecture, torch.float32)
    for name, weight in model.named_parameters():
        if any(part in name for part in ("experts", "_linear", "router")) and weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.1)
    return model


def test_they_compute_what_the_original_does_with_the_same_values(device, architecture):
    original = loud_model(architecture).to(device)
    model = convert(copy.deepcopy(original), "nf4")
    assert len(quantized_experts(model)) == model.config.num_hidden_layers
    found = logits(model)
    assert_same_bits(logits(pickle.loads(pickle.dumps(model))), found)
    model.dequantize()
    assert {n: type(m) for n, m in model.named_modules()} == {
        n: type(m) for n, m in original.named_modules()
    }
    for name, weight in original.named_parameters():
        assert relative_error(model.get_parameter(name), weight) < 0.12
    assert relative_error(found, logits(model)) < 1e-4


@pytest.mark.parametrize("scheme", ["nf4", "int4", "fp8"])
def test_they_are_quantised_on_loading_and_saved(tmp_path, architecture, scheme):
    original = loud_model(architecture).bfloat16()
    model = from_pretrained(saved(original, tmp_path / "plain"), scheme, scaling="row")
    assert quantized_experts(model)
    converted = convert(from_pretrained(tmp_path / "plain"), scheme)
    again = from_pretrained(saved(model, tmp_path / "quantised"))
    for each in (converted, again):
        assert_same_bits(logits(each), logits(model))
    again.dequantize()
    plain = transformers.AutoModelForCausalLM.from_pretrained(saved(again, tmp_path / "dense"))
    assert_same_bits(logits(plain), logits(again))


def test_skipped_ones_and_failures_leave_them_as_they_were(tmp_path, architecture):
    model = loud_model(architecture)
    before, skip = (
        copy.deepcopy(model.state_dict()),
        {"llama4_text": "experts"}.get(architecture, "mlp"),
    )
    assert not quantized_experts(from_pretrained(saved(model, tmp_path), "nf4", skip=skip))
    assert not quantized_experts(convert(copy.deepcopy(model), skip=skip))
    with pytest.raises(ValueError, match="meta"):
        convert(model.to("meta"))
    assert {k: v.shape for k, v in model.state_dict().items()} == {
        k: v.shape for k, v in before.items()
    }


def test_dense_ones_follow_experts_implementation(device, tmp_path, architecture):
    folder, inputs, found = saved(loud_model(architecture), tmp_path), tokens(device), []
    for choice in ("eager", "wavefit"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float16, experts_implementation=choice
        ).to(device)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model(inputs, labels=inputs).loss.backward()
        names = {event.name for event in profile.events()}
        assert any("wavefit::" in name for name in names) == (choice == "wavefit")
        assert ("wavefit::moe" in names) == (choice == "wavefit")
        found.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        )
    assert relative_error(*found) < 5e-3


def test_they_compile_as_one_graph(architecture):
    if architecture == "jetmoe":
        pytest.skip("its router reads a tensor on the host")
    model, x = convert(tiny_model(architecture)), torch.randn(2, 5, 128).bfloat16()
    block = model.get_submodule(next(iter(quantized_experts(model))).rpartition(".")[0])
    torch.compiler.reset()
    with torch.no_grad():
        assert_same_bits(
            torch.compile(block, fullgraph=True, backend="aot_eager")(x)[0], block(x)[0]
        )


def test_the_routers_loss_is_still_found(architecture):
    model = convert(loud_model(architecture))
    found = model(tokens(), labels=tokens(), output_router_logits=True).loss
    model.dequantize()
    assert (
        relative_error(found, model(tokens(), labels=tokens(), output_router_logits=True).loss)
        < 1e-5
    )
