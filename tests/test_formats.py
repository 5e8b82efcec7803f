"""The registry of checkpoint formats."""

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import logits, saved, tiny_model

import wavefit as wf
from support import assert_same_bits, run_python
from wavefit.formats import registry
from wavefit.formats.base import Format, Weight


class Renamed(Format):
    """int8 under names of its own, with no entry called `weight`, as GPTQ has none."""

    @classmethod
    def read_config(cls, fields, config, name):
        return cls("int8") if fields.get("quant_method") == "renamed" else None

    @classmethod
    def write_config(cls, model):
        return {"quant_method": "renamed"}

    def key_of(self, entry):
        return entry.replace(".qweight", ".weight")

    def entries(self, tensors, key):
        names = [key.replace(".weight", ending) for ending in (".qweight", ".scales")]
        return [name for name in names if name in tensors and name != key]

    def read(self, tensors, key, shape=None):
        return Weight(*(tensors[name] for name in self.entries(tensors, key)))

    def write(self, state_dict, key):
        state_dict[key.replace(".weight", ".qweight")] = state_dict.pop(key)
        state_dict[key.replace(".weight", ".scales")] = state_dict.pop(f"{key}_scale_inv")


def test_a_format_needs_only_a_class_and_a_registration(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(registry, "FORMATS", [Renamed, *registry.FORMATS])
        model = wf.torch.convert(tiny_model("llama"), "int8")
        folder = saved(model, tmp_path)
        tensors = load_file(folder / "model.safetensors")
        assert tensors["model.layers.0.mlp.up_proj.qweight"].dtype == torch.int8
        assert "model.layers.0.mlp.up_proj.weight" not in tensors
        assert_same_bits(logits(wf.torch.from_pretrained(folder)), logits(model))
    with pytest.raises(ValueError, match="the renamed format"):
        wf.torch.from_pretrained(folder)


@pytest.mark.subprocess
def test_the_formats_need_neither_transformers_nor_the_layers():
    run_python(
        "import sys, wavefit.formats.registry\n"
        "assert not {'transformers', 'wavefit.torch'} & set(sys.modules)"
    )
