"""A real model, and the demo. WAVEFIT_TEST_MODEL may name another model, or a folder."""

import copy
import os
import sys

import pytest
import torch
import transformers

import wavefit as wf
from support import DTYPES, ROOT, relative_error, run

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Weights that take four bits each can be read from memory four times as quickly as before."


def pretrained(loader, name, **options):
    try:
        return loader.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {str(error)[:80]}")


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_model_matches_itself_with_dequantised_weights(device, dtype):
    name = os.environ.get("WAVEFIT_TEST_MODEL", DEMO_MODEL)
    model = pretrained(transformers.AutoModel, name, dtype=dtype).to(device)
    exact = copy.deepcopy(model).float()
    wf.torch.convert(model, "nf4")
    layers = {
        key: layer for key, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)
    }
    assert len(layers) > 10
    for key, layer in layers.items():
        exact.get_submodule(key).weight.data = wf.dequantize_4bit(
            layer.quantized, dtype=torch.float32
        )
    rounded = copy.deepcopy(exact)
    for parameter in rounded.parameters():
        parameter.data = parameter.data.to(dtype)

    tokens = pretrained(transformers.AutoTokenizer, name)(TEXT, return_tensors="pt").input_ids.to(
        device
    )
    for length in (2, tokens.shape[1]):
        with torch.no_grad():
            ours, theirs, truth = (
                m(tokens[:, :length]).last_hidden_state for m in (model, rounded, exact)
            )
        # As close to the fp32 model as the dequantised model of the same type is.
        assert relative_error(ours, truth) <= 2 * relative_error(theirs, truth) + 2e-5


@pytest.mark.subprocess
def test_the_demo_writes_text():
    pretrained(transformers.AutoConfig, DEMO_MODEL)
    prompt = "What is the capital of France?"
    output = run(
        sys.executable, ROOT / "examples/demo.py", "--prompt", prompt, "--tokens", 12
    ).stdout
    assert "Paris" in output
    assert "tokens per second" in output
    assert "269.0 MB before, 111.7 MB after" in output


@pytest.mark.subprocess
def test_the_demo_falls_back_to_a_benchmark(tmp_path):
    output = run(sys.executable, ROOT / "examples/demo.py", tmp_path).stdout
    assert "could not be loaded" in output
    assert "floor_microseconds" in output
