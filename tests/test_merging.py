"""PEFT's adapters are merged into quantised layers whole, or refused by name."""

import copy
import os
import types
from unittest import mock

import pytest
import torch
import transformers
from tiny_models import logits, saved, tiny_model, tokens

import wavefit as wf
from support import assert_same_bits, relative_error
from wavefit.torch import Linear4bit, convert, from_pretrained

peft = pytest.importorskip("peft")

TARGETS = ["q_proj", "down_proj"]


def trained(model, spread=0.02):
    """By less than a step of the quantisation, as most training is."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * spread
    return model.eval()


def with_lora(scheme="nf4", architecture="qwen2", device="cpu", **options):
    base = convert(tiny_model(architecture, torch.float32).to(device), scheme)
    config = peft.LoraConfig(**{"target_modules": TARGETS} | options)
    return trained(peft.get_peft_model(base, config))


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("qwen2", {}),
        ("qwen2", {"use_dora": True}),
        ("qwen2", {"lora_bias": True, "target_modules": ["q_proj", "v_proj"]}),
        ("qwen2", {"target_modules": "all-linear"}),
        ("gpt2", {"target_modules": ["c_fc"]}),
        ("gpt_oss", {"target_modules": ["q_proj"]}),
    ],
)
def test_a_merge_keeps_the_adapter_and_is_saved(device, tmp_path, architecture, options):
    model = with_lora("nf4", architecture, device, **options)
    expected = logits(model)
    with model.disable_adapter():
        assert relative_error(logits(model), expected) > 3e-3
    merged = model.merge_and_unload()
    assert not any("lora" in key for key in merged.state_dict())
    again = from_pretrained(saved(merged, tmp_path), device_map=device)
    for each in (merged, again):
        assert relative_error(logits(each), expected) < 1e-4
    assert count(convert(merged), Linear4bit) == count(
        convert(tiny_model(architecture)), Linear4bit
    )


@pytest.mark.parametrize("scheme", ["nf4", "fp8", "int8"])
def test_a_merge_adds_to_the_exact_values_and_unmerging_gives_the_bytes_back(scheme):
    model = with_lora(scheme)
    layer = model.get_submodule("base_model.model.model.layers.0.self_attn.q_proj")
    before = copy.deepcopy(model.state_dict())
    expected = layer.base_layer.dequantize() + layer.get_delta_weight("default")
    model.merge_adapter()
    assert relative_error(layer.base_layer.weight, expected) < 1e-6
    model.unmerge_adapter()
    assert model.state_dict().keys() == before.keys()
    for key, tensor in model.state_dict().items():
        assert_same_bits(tensor, before[key])


@pytest.mark.parametrize("fault", ["memory", "nan"])
def test_a_merge_that_fails_half_way_leaves_the_model_as_it_was(fault, monkeypatch):
    model = with_lora()
    layers = [m for m in model.modules() if isinstance(m, peft.tuners.lora.LoraLayer)]
    expected, modules = logits(model), list(model.modules())
    last = layers[-1].lora_A["default"].weight.data
    kept = last.clone()
    if fault == "nan":
        last.fill_(torch.nan)
    else:
        free = iter([2**40, 2**10])
        monkeypatch.setattr(
            "psutil.virtual_memory", lambda: types.SimpleNamespace(available=next(free))
        )
    with pytest.raises(MemoryError if fault == "memory" else ValueError, match=r"memory|NaNs"):
        model.merge_and_unload(safe_merge=True)
    last.copy_(kept)
    assert list(model.modules()) == modules
    assert not any(layer.merged for layer in layers)
    assert_same_bits(logits(model), expected)


# What a method cannot do without.
OPTIONS = {
    "ADALORA": {"total_step": 10},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "C3A": {"block_size": 16},
    "VBLORA": {"vector_length": 16},
    "FOURIERFT": {"n_frequency": 100},
    "WAVEFT": {"n_frequency": 100},
}
# These train something other than linear layers, or need other adapters or data first.
NO_LINEAR_TUNERS = {"LN_TUNING", "TRAINABLE_TOKENS", "XLORA", "POLY", "SHADOW", "ADAPTION_PROMPT"}
METHODS = [
    str(getattr(kind, "value", kind))
    for kind, config in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()
    if "target_modules" in config.__dataclass_fields__ and kind not in NO_LINEAR_TUNERS
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", METHODS)
@mock.patch.dict(os.environ)  # BOFT leaves CXX set
def test_every_method_does_as_on_the_dense_model_or_is_refused_by_name(method):
    def outputs(base):
        torch.manual_seed(1)
        config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
        model = peft.get_peft_model(base, config(target_modules=TARGETS, **OPTIONS.get(method, {})))
        return logits(trained(model)), logits(model.merge_and_unload())

    base = convert(
        tiny_model("llama", torch.float32, num_hidden_layers=1, mlp_bias=True, attention_bias=True)
    )
    before = logits(base)
    try:
        expected = outputs(copy.deepcopy(base).dequantize())
    except (ValueError, NotImplementedError, ImportError, RuntimeError) as error:
        pytest.skip(f"PEFT cannot do that to a dense model either: {error}")
    try:
        found = outputs(base)
    except ValueError as error:
        refusal = str(error)
    else:
        assert max(map(relative_error, found, expected)) < 1e-3
        return
    assert f"{method} rewrites the base weight" in refusal or "Target module Linear4bit" in refusal
    assert_same_bits(logits(base), before)


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_a_start_that_rewrites_the_base_weight_is_refused(start):
    base = convert(tiny_model("qwen2"))
    expected = logits(base)
    with pytest.raises(ValueError, match=f"init_lora_weights is '{start}'"):
        peft.get_peft_model(base, peft.LoraConfig(target_modules=TARGETS, init_lora_weights=start))
    assert_same_bits(logits(base), expected)


@pytest.mark.parametrize(("architecture", "target"), [("qwen2", "q_proj"), ("gpt2", "c_fc")])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_converting_a_peft_model_leaves_its_adapters_to_train(architecture, target):
    config = peft.LoraConfig(target_modules=[target], task_type="CAUSAL_LM")
    model = trained(peft.get_peft_model(tiny_model(architecture, torch.float32), config))
    adapters = [p for p in model.parameters() if p.requires_grad]
    convert(model)
    assert count(model, Linear4bit) == count(convert(tiny_model(architecture)), Linear4bit)
    model(tokens(), labels=tokens()).loss.backward()
    assert [id(p) for p in model.parameters() if p.grad is not None] == list(map(id, adapters))
    expected = logits(model)
    assert relative_error(logits(model.merge_and_unload()), expected) < 1e-4


def test_trainer_refuses_a_converted_model_whose_layers_cannot_learn(tmp_path):
    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to="none")
    with pytest.raises(ValueError, match="purely quantized"):
        transformers.Trainer(wf.torch.convert(tiny_model("qwen2")), arguments)
    transformers.Trainer(wf.torch.convert(tiny_model("qwen2"), "fp8", trainable=True), arguments)
