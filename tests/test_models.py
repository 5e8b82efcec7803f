"""A real model, and the demo. WAVEFIT_TEST_MODEL may name another model, or a folder."""

import copy
import json
import math
import os
import sys

import pytest
import torch
import transformers
from recorded_graphs import Graphs, assert_same_logits, prepared_copy, prompt
from tiny_models import saved, with_bitsandbytes

import wavefit as wf
from support import DTYPES, ROOT, relative_error, run
from wavefit.cli import main

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE_MODEL = "HuggingFaceTB/SmolLM2-135M"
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


@pytest.fixture(scope="module")
def saved_by_bitsandbytes(tmp_path_factory):
    """Its model, the folder, and English text. The model is in fp32, which a CPU is quick at."""
    name = os.environ.get("WAVEFIT_TEST_MODEL", BASE_MODEL)
    tokenizer = pretrained(transformers.AutoTokenizer, name)
    model = with_bitsandbytes(name, bnb_4bit_use_double_quant=True)
    folder = saved(model, tmp_path_factory.mktemp("nf4"))
    for module in model.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = torch.float32
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.float()
    text = " ".join((ROOT / "LICENSE").read_text().split())
    # Out of training, bitsandbytes repacks its weights for some CPUs.
    return model.train(), folder, tokenizer(text, return_tensors="pt").input_ids[:, :2048]


def loss_of(model, tokens):
    return model(tokens.to(model.device), labels=tokens.to(model.device)).loss


@torch.no_grad()
@pytest.mark.slow
def test_the_perplexity_is_that_of_bitsandbytes(device, saved_by_bitsandbytes):
    theirs, folder, tokens = saved_by_bitsandbytes
    expected = math.exp(loss_of(theirs, tokens))
    # Rounding the whole model to bf16 moves this by a few tenths of a percent, more on less text.
    for dtype, limit in ((torch.float32, 0.001), (torch.bfloat16, 0.005)):
        ours = wf.torch.from_pretrained(folder, dtype=dtype, compute_dtype=dtype, device_map=device)
        found = math.exp(loss_of(ours, tokens))
        print(f"perplexity {found:.4f} in {dtype}, and {expected:.4f} with bitsandbytes")
        assert found == pytest.approx(expected, rel=limit)


@pytest.mark.slow
def test_qlora_learns_as_with_bitsandbytes(device, saved_by_bitsandbytes):
    peft = pytest.importorskip("peft")
    theirs, folder, tokens = saved_by_bitsandbytes

    def losses(model):
        torch.manual_seed(0)
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-3)
        for _ in range(4):
            loss = loss_of(model, tokens[:, :32])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()
        model.unload()

    found = list(losses(wf.torch.from_pretrained(folder, device_map=device)))
    expected = list(losses(theirs))
    print(f"losses {found}, and {expected} with bitsandbytes")
    assert found[-1] < 0.7 * found[0]
    assert found == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("scheme", ["nf4", "fp8"])
@pytest.mark.filterwarnings("error:generate")
def test_a_prepared_model_gives_the_same_logits(scheme, device, monkeypatch):
    graphs, name = Graphs(monkeypatch), os.environ.get("WAVEFIT_TEST_MODEL", DEMO_MODEL)
    model = pretrained(transformers.AutoModelForCausalLM, name, dtype=torch.bfloat16)
    wf.torch.convert(model.to(device), scheme)
    inputs = prompt(device, [9])
    options = {"do_sample": False, "tolerance": 1}
    found, expected = assert_same_logits(prepared_copy(model), model, inputs, **options)
    # Rounding to 16 bits moves the plain model's own logits this far from those in fp32.
    with torch.no_grad():
        exact = torch.nn.Module.float(model)(expected.sequences[:, :-1]).logits[0, 8:]
    # A shift of all of a step's logits changes no probability, and varies widely with rounding.
    ours, theirs, exact = (
        logits - logits.mean(-1, keepdim=True)
        for logits in (torch.cat(found.logits), torch.cat(expected.logits), exact)
    )
    print(f"{relative_error(ours, theirs):.4f}, and in fp32 {relative_error(theirs, exact):.4f}")
    assert relative_error(ours, exact) < 2 * relative_error(theirs, exact) < 0.3
    assert graphs.take_steps() == {"FusedStep"}


def test_the_command_answers_and_times_itself(capsys):
    pretrained(transformers.AutoConfig, DEMO_MODEL)
    line = ["generate", DEMO_MODEL, "What is the capital of France?", "--tokens", "12"]
    assert main(line) == 0
    streamed = capsys.readouterr()
    assert "Paris" in streamed.out
    assert "tokens per second" in streamed.err
    assert main([*line, "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert row["text"] == streamed.out.strip()
    assert row["tokens_per_second"] == row["tokens"] / row["seconds"]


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
def test_the_demo_fails_if_the_model_does_not_load(tmp_path):
    result = run(sys.executable, ROOT / "examples/demo.py", tmp_path, check=False)
    assert result.returncode == 1
    assert "could not be loaded" in result.stderr
