"""Layers stay dense where a model uses their weights itself, or needs them in fp32."""

import pytest
import torch
import transformers
from tiny_models import logits, saved, tiny_model, tokens, with_bitsandbytes
from torch import nn
from transformers.integrations.flash_attention import get_target_dtype

import wavefit as wf
from support import assert_same_bits, relative_error


def names_of(model, kind):
    return {name for name, module in model.named_modules() if type(module) is kind}


def last_parts(names):
    return {name.rpartition(".")[2] for name in names}


class Caller(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self.second(self.first(x.to(self.first.weight.device)))

    def initialize(self):
        nn.init.zeros_(self.second.weight)


class Multiplier(Caller):
    def forward(self, x):
        return self.second(x @ self.first.weight.T)


class Heir(Multiplier):
    @torch.no_grad()
    def forward(self, x):
        return super().forward(x)


class Caster(Caller):
    @property
    def dtype(self):
        return self.first.weight.dtype

    def cast(self, x):
        return x.to(self.dtype)

    def forward(self, x):
        return self.second(self.first(self.cast(x)))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Caller(), Caller()])

    def forward(self, x):
        return sum(block(x) / block.second.weight.norm() for block in self.blocks)


@pytest.mark.parametrize(
    ("kind", "dense"),
    [
        (Caller, set()),
        (Multiplier, {"first"}),
        (Heir, {"first"}),
        (Caster, {"first"}),
        (Stack, {"blocks.0.second", "blocks.1.second"}),
    ],
)
def test_only_layers_whose_weights_the_forward_pass_reads_are_left(kind, dense):
    model, x = kind(), torch.randn(8, 32)
    expected = model(x)
    assert names_of(wf.torch.convert(model, "int8"), nn.Linear) == dense
    assert relative_error(model(x), expected) < 0.02


@pytest.mark.parametrize(
    ("architecture", "dense"),
    [
        ("llama", set()),
        ("bloom", set()),
        ("falcon_mamba", {"dt_proj"}),
        ("rwkv", {"output", "value"}),
    ],
)
def test_real_architectures_convert_load_and_reopen(tmp_path, architecture, dense):
    plain = tiny_model(architecture, torch.float32)
    loaded = wf.torch.from_pretrained(saved(plain, tmp_path / "plain"), "nf4")
    reopened = wf.torch.from_pretrained(saved(loaded, tmp_path / "nf4"))
    converted = wf.torch.convert(wf.torch.from_pretrained(tmp_path / "plain"), "nf4")
    for name in names_of(loaded, wf.torch.Linear4bit):
        plain.get_submodule(name).weight.data = loaded.get_submodule(name).dequantize()
    for model in (loaded, reopened, converted):
        assert last_parts(names_of(model, nn.Linear)) - {"head", "lm_head"} == dense
        assert relative_error(logits(model), logits(plain)) < 1e-4


def test_bloom_is_left_where_it_slices_its_weights():
    model = wf.torch.convert(tiny_model("bloom", slow_but_exact=True, pretraining_tp=2))
    assert last_parts(names_of(model, nn.Linear)) == {"dense", "dense_4h_to_h", "lm_head"}
    assert logits(model).isfinite().all()


def test_a_checkpoints_quantised_weight_that_the_model_reads_is_dequantised(tmp_path):
    theirs = with_bitsandbytes(saved(tiny_model("falcon_mamba"), tmp_path / "plain"))
    ours = wf.torch.from_pretrained(saved(theirs, tmp_path / "nf4"))
    name = "backbone.layers.0.mixer.dt_proj"
    stored = wf.Weight4bit.from_state_dict(theirs.state_dict(), f"{name}.weight")
    assert_same_bits(ours.get_submodule(name).weight.detach(), wf.dequantize_4bit(stored))
    assert logits(ours).isfinite().all()


@pytest.mark.parametrize("scheme", ["nf4", "fp8"])
def test_t5_keeps_its_feed_forward_output_dense(scheme):
    sizes = {"vocab_size": 96, "d_model": 64, "d_ff": 128, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
    expected = model(tokens(), decoder_input_ids=tokens()).logits
    wf.torch.convert(model, scheme, compute_dtype=torch.bfloat16)
    assert last_parts(names_of(model, nn.Linear)) == {"wo", "lm_head"}
    assert relative_error(model(tokens(), decoder_input_ids=tokens()).logits, expected) < 0.3


def test_a_layer_that_the_architecture_keeps_in_fp32_is_left():
    model = tiny_model("llama")
    model._keep_in_fp32_modules = ["down_proj"]
    assert last_parts(names_of(wf.torch.convert(model), nn.Linear)) == {"down_proj", "lm_head"}


@pytest.mark.parametrize("kept", ["experts", "down_proj"])
def test_experts_that_the_architecture_keeps_in_fp32_are_left_whole(kept, tmp_path, monkeypatch):
    model = tiny_model("mixtral")
    monkeypatch.setattr(type(model), "_keep_in_fp32_modules", [kept])
    model._keep_in_fp32_modules = [kept]
    loaded = wf.torch.from_pretrained(saved(model, tmp_path), "nf4")
    for each in (wf.torch.convert(model), loaded):
        layer = each.model.layers[0]
        assert set(dict(layer.mlp.experts.named_parameters())) == {"gate_up_proj", "down_proj"}
        assert isinstance(layer.self_attn.q_proj, wf.torch.Linear4bit)


def test_flash_attention_narrows_fp32_queries_to_the_models_type():
    attention = wf.torch.convert(tiny_model("llama")).model.layers[0].self_attn
    assert get_target_dtype(torch.zeros(1), attention) is torch.bfloat16


@pytest.mark.parametrize("scheme", ["nf4", "fp8", "int8"])
def test_an_input_that_was_cast_to_the_type_of_the_bytes_is_refused(scheme):
    model = nn.Sequential(nn.Linear(32, 32))
    layer = wf.torch.convert(model, scheme, compute_dtype=torch.bfloat16)[0]
    with pytest.raises(TypeError, match="uint8"):
        layer(torch.randn(3, 32).to(layer.weight.dtype))
