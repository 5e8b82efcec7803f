"""PEFT's LoRA over quantised layers."""

import re
import sys

import pytest
import torch
import transformers
from tiny_models import logits, saved, tiny_model, tokens, with_bitsandbytes, with_tokenizer

import wavefit as wf
from support import ROOT, assert_same_bits, relative_error, run
from wavefit.torch import from_pretrained

peft = pytest.importorskip("peft")

Q = "model.layers.0.self_attn.q_proj"


def adapted(model, **options):
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options
    model = peft.prepare_model_for_kbit_training(model)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def randomised(model):
    """As if trained, by well over a step of the quantisation."""
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


def losses_of(model, folder, device, **options):
    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
        max_steps=8,
        learning_rate=1e-2,
        logging_steps=1,
        save_steps=8,
        report_to="none",
        use_cpu=device == "cpu",
        disable_tqdm=True,
        **options,
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens()]
    trainer = transformers.Trainer(model=model, args=arguments, train_dataset=rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_the_loss_falls_as_with_bitsandbytes(device, tmp_path):
    theirs = with_bitsandbytes(saved(tiny_model("llama"), tmp_path / "plain"))
    ours = from_pretrained(saved(theirs, tmp_path / "nf4"), device_map=device)
    ours, theirs = adapted(ours), adapted(theirs)
    peft.set_peft_model_state_dict(ours, peft.get_peft_model_state_dict(theirs))
    calls = []
    ours.get_base_model().get_submodule(Q).register_forward_pre_hook(lambda *_: calls.append(1))
    found = losses_of(ours, tmp_path / "ours", device)
    assert len(calls) == 2 * len(found)  # as activations are checkpointed
    assert found[-1] < found[0] / 2
    assert found == pytest.approx(losses_of(theirs, tmp_path / "theirs", "cpu"), abs=0.05)


@pytest.mark.filterwarnings("ignore:.*target_parameters")
@pytest.mark.parametrize(
    ("architecture", "scheme", "bf16"),
    [("qwen2", "fp8", False), ("gpt2", "nf4", False), ("qwen3_moe", "nf4", True)],
)
def test_trained_adapters_are_saved_and_loaded(device, tmp_path, architecture, scheme, bf16):
    folder = saved(tiny_model(architecture), tmp_path / "plain")
    model = adapted(from_pretrained(folder, scheme, device_map=device))
    losses = losses_of(model, tmp_path, device, bf16=bf16)
    assert losses[-1] < losses[0] - 0.4
    base = peft.prepare_model_for_kbit_training(from_pretrained(folder, scheme, device_map=device))
    again = peft.PeftModel.from_pretrained(base, tmp_path / "checkpoint-8")
    assert again.peft_config["default"].base_model_name_or_path == str(folder)
    with torch.autocast(device, torch.bfloat16, enabled=bf16):
        assert_same_bits(logits(again).float(), logits(model.eval()).float())


@pytest.mark.parametrize("how", ["loaded", "converted"])
def test_float32_inputs_compute_in_16_bits(device, tmp_path, how):
    model = tiny_model("qwen2").to(device)
    if how == "loaded":
        model = from_pretrained(saved(model, tmp_path), "nf4", device_map=device)
    else:
        wf.torch.convert(model, "nf4")
    layer = peft.prepare_model_for_kbit_training(model).get_submodule(Q)
    assert layer.bias.dtype == torch.float32
    x = torch.randn(3, 128, device=device)
    assert_same_bits(layer(x), wf.gemm_4bit(x.bfloat16(), layer.quantized, layer.bias).float())


def test_transformers_own_calls_for_adapters(device, tmp_path):
    folder = saved(tiny_model("qwen2"), tmp_path / "plain")
    model, again = (from_pretrained(folder, "nf4", device_map=device) for _ in range(2))
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj", "down_proj"]))
    assert relative_error(logits(randomised(model)), logits(again)) > 0.1
    again.load_adapter(saved(model, tmp_path / "adapter"))
    assert relative_error(logits(again), logits(model)) < 0.02


@pytest.mark.parametrize(("architecture", "target"), [("gpt2", "c_fc"), ("gpt_oss", "q_proj")])
def test_merging_into_the_dequantised_model_does_not_round(device, tmp_path, architecture, target):
    folder = saved(tiny_model(architecture, torch.float32), tmp_path / "plain")
    base = from_pretrained(folder, "nf4", device_map=device)
    model = randomised(adapted(base, target_modules=[target]))
    with pytest.raises(ValueError, match="is under an adapter"):
        model.dequantize()
    dense = from_pretrained(folder, "nf4", device_map=device).dequantize()
    merged = peft.PeftModel.from_pretrained(dense, saved(model, tmp_path / "adapter"))
    saved(merged.merge_and_unload(), tmp_path / "merged")
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(device)
    assert relative_error(logits(plain), logits(model)) < 0.01


def test_adapters_start_in_full_precision():
    model = adapted(wf.torch.convert(tiny_model("qwen2"), "fp8"))
    a = model.get_base_model().get_submodule(Q).lora_A["default"].weight
    assert not torch.equal(a, a.bfloat16().float())


@pytest.mark.subprocess
def test_the_example(tmp_path):
    folder = with_tokenizer(saved(tiny_model("llama"), tmp_path / "tiny"))
    script = ROOT / "examples/qlora.py"
    output = run(sys.executable, script, folder, "--steps", 6, "--length", 16, cwd=tmp_path).stdout
    first, last = map(float, re.search(r"Loss: (\S+) at first, (\S+) at last", output).groups())
    assert last < first - 0.5
    assert (tmp_path / "qlora-output/adapter/adapter_model.safetensors").exists()
    merged = from_pretrained(tmp_path / "qlora-output/merged")
    assert type(merged.get_submodule(Q)) is torch.nn.Linear
