"""A `device_map` that keeps quantised layers on the CPU or a disk."""

import gc
from mmap import PAGESIZE

import accelerate
import peft
import pytest
import torch
from foreign_checkpoints import read_tensors
from tiny_models import saved, tiny_model, tokens

import wavefit as wf
from support import ROOT, assert_same_bits
from wavefit.torch import QuantizedWeight, from_pretrained

pytestmark = pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")

DATA = ROOT / "tests/data"


@torch.no_grad()
def logits(model, device):
    return model(tokens(device) % 8).logits


def offloading(model, device, place):
    """All but the final norm, which makes `device` the one that computes."""
    body = model.base_model_prefix
    names = [f"{body}.{name}" for name, _ in model.base_model.named_children()] + ["lm_head"]
    own = {f"{body}.{name}": device for name in model.base_model._parameters}
    return own | {
        name: device if name.endswith(("norm", "norm_f", "ln_f")) else place for name in names
    }


def weights_of(model):
    return [p for p in model.parameters() if isinstance(p, QuantizedWeight)]


def mapped_bytes(folder):
    gc.collect()
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0] for line in maps if f"{folder}/" in line and "deleted" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in (x.split("-") for x in spans))


@pytest.fixture(
    params=[
        ("cpu", "disk"),
        *(pytest.param((0, place), marks=pytest.mark.gpu) for place in ("cpu", "disk")),
    ],
    ids=str,
)
def places(request):
    """Where the model computes, and where its weights are kept."""
    return request.param


def assert_offloading_changes_nothing(folder, scheme, places, tmp_path):
    device, place = places
    model = from_pretrained(folder, scheme, device_map={"": device})
    options = {"device_map": offloading(model, *places), "offload_folder": tmp_path / "offload"}
    offloaded = from_pretrained(folder, scheme, **options)
    for _ in range(2):
        assert_same_bits(logits(offloaded, device), logits(model, device))
        assert [w.is_meta for w in weights_of(offloaded)] == [True] * len(weights_of(model))
    sizes = [x.nbytes for w in weights_of(model) for x in w._stored.tensors.values()]
    pages = sum(-(-size // PAGESIZE) for size in sizes if size > PAGESIZE and place == "disk")
    assert mapped_bytes(tmp_path / "offload") == pages * PAGESIZE

    expected, found = (saved(m, tmp_path / name) for name, m in (("a", model), ("b", offloaded)))
    assert (found / "config.json").read_text() == (expected / "config.json").read_text()
    expected, found = read_tensors(expected), read_tensors(found)
    # transformers repeats a tied head that is offloaded.
    assert found.keys() | {"lm_head.weight"} == expected.keys() | {"lm_head.weight"}
    for key, x in expected.items():
        assert_same_bits(found[key], x)
    assert all(w.is_meta for w in weights_of(offloaded))
    del offloaded
    assert mapped_bytes(tmp_path / "offload") == 0


@pytest.mark.parametrize(
    ("architecture", "scheme"),
    [
        ("llama", "nf4"),
        ("qwen2", "fp8"),
        ("gpt2", "int4"),
        ("hrm_text", "int8"),
        ("qwen3_moe", "nf4"),
        ("gpt_oss", "mxfp4"),
        ("dbrx", "nvfp4"),
    ],
)
def test_quantising_while_loading(tmp_path, places, architecture, scheme):
    folder = saved(tiny_model(architecture), tmp_path / "plain")
    assert_offloading_changes_nothing(folder, scheme, places, tmp_path)


@pytest.mark.parametrize(
    "name", ["quantizers/ct-w4a16-asym-actorder", "release_0_1_0/bitsandbytes", "experts_v1"]
)
def test_a_quantised_checkpoint(tmp_path, places, name):
    assert_offloading_changes_nothing(DATA / name, None, places, tmp_path)


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_static_scales(tmp_path, places, offload_buffers):
    model = wf.torch.convert(tiny_model("qwen2"), "fp8", scaling="tensor")
    for layer in filter(lambda m: isinstance(m, wf.torch.LinearFP8), model.modules()):
        layer.activation_scale = torch.tensor(0.02)
    options = {"offload_folder": tmp_path / "offload", "offload_buffers": offload_buffers}
    folder = saved(model, tmp_path / "fp8")
    offloaded = from_pretrained(folder, device_map=offloading(model, *places), **options)
    assert_same_bits(logits(offloaded, places[0]), logits(model.to(places[0]), places[0]))


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3_moe"])
def test_removing_the_hooks_brings_the_quantised_weights_back(tmp_path, architecture):
    folder = saved(tiny_model(architecture), tmp_path / "plain")
    model = from_pretrained(folder, "nf4", device_map={"": "disk"}, offload_folder=tmp_path / "o")
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    expected = weights_of(from_pretrained(folder, "nf4"))
    for weight, other in zip(weights_of(model), expected, strict=True):
        assert_same_bits(weight.dequantize(), other.dequantize())


def test_tied_weights_that_are_kept_in_memory_are_saved_once(tmp_path):
    model = wf.torch.convert(tiny_model("llama"), "nf4")
    expected = read_tensors(saved(model, tmp_path / "a"))
    kept = dict.fromkeys(("lm_head.weight", "model.embed_tokens.weight"), model.lm_head.weight.data)
    device_map = offloading(model, "cpu", "disk")
    accelerate.dispatch_model(model, device_map, state_dict=kept, offload_dir=tmp_path / "offload")
    found = read_tensors(saved(model, tmp_path / "b"))
    assert found.keys() == expected.keys()
    assert_same_bits(found["model.embed_tokens.weight"], kept["lm_head.weight"])


def test_a_planned_map_generates_the_same_tokens(tmp_path):
    plain = tiny_model("qwen2", num_hidden_layers=6)
    folder, room = saved(plain, tmp_path / "plain"), {"cpu": plain.get_memory_footprint() // 5}
    options = {"device_map": "auto", "max_memory": room, "offload_folder": tmp_path / "offload"}
    model = wf.torch.for_inference(from_pretrained(folder, "nf4", **options))
    assert set(model.hf_device_map.values()) == {"cpu", "disk"}
    assert 0 < sum(w.nbytes for w in weights_of(model) if not w.is_meta) < room["cpu"]
    written = sum(file.stat().st_size for file in (tmp_path / "offload").iterdir())
    assert written < 2 * plain.lm_head.weight.nbytes  # and so no dense copy of a layer
    expected = from_pretrained(folder, "nf4").generate(tokens(), max_new_tokens=4)
    assert torch.equal(model.generate(tokens(), max_new_tokens=4), expected)


@pytest.mark.parametrize("scheme", ["nf4", "int4", "fp8"])
def test_accelerate_offloads_a_model_with_an_adapter(tmp_path, places, scheme):
    model = wf.torch.convert(tiny_model("qwen2"), scheme).to(places[0])
    device_map = {f"base_model.model.{k}": x for k, x in offloading(model, *places).items()}
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    expected = logits(model, places[0])
    accelerate.dispatch_model(model.cpu(), device_map, offload_dir=tmp_path)
    assert all(w.is_meta for w in weights_of(model))
    assert_same_bits(logits(model, places[0]), expected)
    with pytest.raises(
        ValueError, match=r"cannot be merged .* while quantised layers are offloaded"
    ):
        model.merge_and_unload()


def test_refusals_leave_the_model_as_it_was(tmp_path):
    folder = saved(tiny_model("qwen2"), tmp_path / "plain")
    config = peft.LoraConfig()
    adapter = saved(peft.get_peft_model(tiny_model("qwen2"), config), tmp_path / "adapter")
    model = from_pretrained(folder, "nf4", device_map={"": "disk"}, offload_folder=tmp_path / "o")
    for call in (
        model.dequantize,
        lambda: peft.get_peft_model(model, config),
        lambda: peft.PeftModel.from_pretrained(model, adapter),
        lambda: model.load_adapter(adapter),
    ):
        with pytest.raises(ValueError, match="while quantised layers are offloaded"):
            call()
    assert_same_bits(logits(model, "cpu"), logits(from_pretrained(folder, "nf4"), "cpu"))
