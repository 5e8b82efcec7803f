"""Which layers `convert` and `from_pretrained` quantise, and what they say of the rest."""

import json
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import (
    edit_config,
    logits,
    saved,
    tiny_config,
    tiny_model,
    tokens,
    with_bitsandbytes,
)
from torch import nn
from transformers.integrations.flash_attention import get_target_dtype

import wavefit as wf
from support import assert_same_bits, relative_error, run_python
from wavefit.torch import Linear4bit, convert, from_pretrained


def names_of(model, kind):
    return {name for name, module in model.named_modules() if type(module) is kind}


def left_dense(model):
    return {name.rpartition(".")[2] for name in names_of(model, nn.Linear)}


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        x = x.to(self.first.weight.dtype) @ self.first.weight.T
        return self.second(x) / self.second.weight.norm()


def test_a_model_that_reads_its_weights_gets_their_values():
    model, x = Reader(), torch.randn(8, 32)
    expected = model(x)
    assert left_dense(convert(model, "int8")) == set()
    assert relative_error(model(x), expected) < 0.02


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {}),
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}),  # slices its weights
        ("falcon", {}),
        ("falcon_mamba", {}),  # multiplies by them
        ("rwkv", {}),  # divides them in place
    ],
)
def test_real_architectures_convert_load_and_reopen(tmp_path, architecture, changes):
    plain = tiny_model(architecture, torch.float32, **changes)
    loaded = from_pretrained(saved(plain, tmp_path / "plain"), "nf4")
    reopened = from_pretrained(saved(loaded, tmp_path / "nf4"))
    converted = convert(from_pretrained(tmp_path / "plain"), "nf4")
    assert len(names_of(loaded, Linear4bit)) >= 4
    for name in names_of(loaded, Linear4bit):
        plain.get_submodule(name).weight.data = loaded.get_submodule(name).dequantize()
    for model in (loaded, reopened, converted):
        assert left_dense(model) <= {"head", "lm_head"}
        assert relative_error(logits(model), logits(plain)) < 1e-4


def test_a_checkpoints_quantised_weight_that_the_model_reads_has_its_values(tmp_path):
    theirs = with_bitsandbytes(saved(tiny_model("falcon_mamba"), tmp_path / "plain"))
    ours = from_pretrained(saved(theirs, tmp_path / "nf4"))
    name = "backbone.layers.0.mixer.dt_proj"
    stored = wf.Weight4bit.from_state_dict(theirs.state_dict(), f"{name}.weight")
    assert_same_bits(ours.get_submodule(name).weight * 1, wf.dequantize_4bit(stored))
    assert logits(ours).isfinite().all()


@pytest.mark.parametrize("scheme", ["nf4", "fp8"])
def test_t5_keeps_its_feed_forward_output_dense(scheme):
    sizes = {"vocab_size": 96, "d_model": 64, "d_ff": 128, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
    expected = model(tokens(), decoder_input_ids=tokens()).logits
    convert(model, scheme, compute_dtype=torch.bfloat16)
    assert left_dense(model) == {"wo", "lm_head"}
    assert relative_error(model(tokens(), decoder_input_ids=tokens()).logits, expected) < 0.3


def test_a_layer_that_the_architecture_keeps_in_fp32_is_left():
    model = tiny_model("llama")
    model._keep_in_fp32_modules = ["down_proj"]
    assert left_dense(convert(model)) == {"down_proj", "lm_head"}


@pytest.mark.parametrize("kept", ["experts", "down_proj"])
def test_experts_that_the_architecture_keeps_in_fp32_are_left_whole(kept, tmp_path, monkeypatch):
    model = tiny_model("mixtral")
    monkeypatch.setattr(type(model), "_keep_in_fp32_modules", [kept])
    model._keep_in_fp32_modules = [kept]
    loaded = from_pretrained(saved(model, tmp_path), "nf4")
    for each in (convert(model), loaded):
        layer = each.model.layers[0]
        assert set(dict(layer.mlp.experts.named_parameters())) == {"gate_up_proj", "down_proj"}
        assert isinstance(layer.self_attn.q_proj, Linear4bit)


def test_flash_attention_narrows_fp32_queries_to_the_models_type():
    attention = convert(tiny_model("llama")).model.layers[0].self_attn
    assert get_target_dtype(torch.zeros(1), attention) is torch.bfloat16


@pytest.mark.parametrize("scheme", ["nf4", "fp8", "int8"])
def test_an_input_of_integers_is_refused(scheme):
    model = convert(nn.Sequential(nn.Linear(32, 32)), scheme, compute_dtype=torch.bfloat16)
    with pytest.raises(TypeError, match="uint8"):
        model(torch.ones(3, 32, dtype=torch.uint8))


@pytest.mark.parametrize(
    ("options", "dense"),
    [
        ({}, {"lm_head"}),
        ({"skip": ["down_proj"]}, {"down_proj", "lm_head"}),
        ({"skip": []}, {"lm_head"}),
        ({"skip": "down_proj", "quantize_head": True}, {"down_proj"}),
    ],
)
def test_skip_adds_to_the_head_which_has_to_be_asked_for(tmp_path, options, dense):
    loaded = from_pretrained(saved(tiny_model("qwen2"), tmp_path / "plain"), "nf4", **options)
    reopened = from_pretrained(saved(loaded, tmp_path / "nf4"))
    for model in (convert(tiny_model("qwen2"), **options), loaded, reopened):
        assert left_dense(model) == dense


@pytest.mark.parametrize(
    ("task", "head"),
    [
        ("SequenceClassification", "score"),
        ("TokenClassification", "score"),
        ("QuestionAnswering", "qa_outputs"),
    ],
)
def test_a_tasks_head_stays_dense_and_learns(tmp_path, task, head):
    peft = pytest.importorskip("peft")
    model = getattr(transformers, f"AutoModelFor{task}").from_config(tiny_config("qwen2"))
    for each in (from_pretrained(saved(model, tmp_path), "nf4"), convert(model)):
        assert left_dense(each) == {head}
        config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=[head])
        adapted = peft.get_peft_model(each, config)
        adapted(tokens())[0].sum().backward()
        assert each.get_submodule(head).modules_to_save["default"].weight.grad.any()


def test_a_second_scheme_and_options_with_no_use_are_not_passed_over(tmp_path):
    plain = saved(tiny_model("qwen2"), tmp_path / "plain")
    model = from_pretrained(plain, "nf4")
    assert convert(model, "nf4") is model
    for arguments, cause in (
        ({"scheme": "fp8"}, "already in nf4"),
        ({"block_size": 128}, "already quantised with block_size=64"),
    ):
        with pytest.raises(ValueError, match=cause):
            convert(model, **arguments)
    with pytest.raises(ValueError, match="already quantised with block_size=64"):
        from_pretrained(saved(model, tmp_path / "nf4"), "nf4", block_size=128)
    for option in ({"skip": "q_proj"}, {"scaling": "row"}, {"compute_dtype": torch.float16}):
        with pytest.raises(ValueError, match=f"{next(iter(option))} is set, but"):
            from_pretrained(plain, **option)
    with pytest.warns(UserWarning, match="scaling is for 'fp8' and 'int8'"):
        convert(tiny_model("qwen2"), "nf4", scaling="block")


@pytest.mark.parametrize("model_class", [None, transformers.AutoModelForCausalLM])
def test_a_lost_head_is_not_drawn_at_random(tmp_path, model_class):
    file = saved(tiny_model("qwen2"), tmp_path) / "model.safetensors"
    tensors = {key: x.clone() for key, x in load_file(file).items() if "lm_head" not in key}
    save_file(tensors, file)
    edit_config(tmp_path, architectures=None)
    with pytest.raises(ValueError, match=r"'lm_head\.weight' is missing"):
        from_pretrained(tmp_path, "nf4", model_class=model_class)


def test_large_weights_that_stay_dense_are_named(tmp_path):
    model = tiny_model("jetmoe")  # whose attention has experts too
    for call in (lambda: from_pretrained(saved(model, tmp_path), "nf4"), lambda: convert(model)):
        with pytest.warns(UserWarning, match=r"experts\.input_linear.* stay dense"):
            call()
    with warnings.catch_warnings(action="error", category=UserWarning):
        convert(tiny_model("jetmoe"), skip="experts")
        convert(tiny_model("mixtral"))


@pytest.mark.subprocess
def test_a_checkpoints_own_class_is_taken_if_it_is_trusted(tmp_path):
    folder = saved(tiny_model("qwen2"), tmp_path / "model")
    (folder / "own.py").write_text(
        "import transformers\n"
        "class Qwen2ForCausalLM(transformers.Qwen2ForCausalLM):\n    is_own = True\n"
    )
    edit_config(folder, auto_map={"AutoModelForCausalLM": "own.Qwen2ForCausalLM"})
    code = """import json, wavefit as wf
models = [wf.torch.from_pretrained("model", "nf4", trust_remote_code=t) for t in (True, False)]
print(json.dumps([hasattr(model, "is_own") for model in models]))"""
    output = run_python(code, cwd=tmp_path, HF_MODULES_CACHE=str(tmp_path / "modules")).stdout
    assert json.loads(output) == [True, False]


def test_hooks_stay_and_can_still_be_removed():
    model, calls = nn.Sequential(nn.Linear(32, 32)), []
    handles = [
        model[0].register_forward_pre_hook(lambda *_: calls.append("before")),
        model[0].register_forward_hook(lambda *_: calls.append("after")),
        model[0].register_full_backward_hook(lambda *_: calls.append("backward")),
    ]
    convert(model)(torch.randn(2, 32, requires_grad=True)).sum().backward()
    for handle in handles:
        handle.remove()
    model(torch.randn(2, 32))
    assert calls == ["before", "after", "backward"]
