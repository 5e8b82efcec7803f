"""Checkpoints in other formats, and broken ones."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import edit_config, saved, tiny_model

import wavefit as wf
from wavefit.torch import from_pretrained

Q = "model.layers.0.self_attn.q_proj.weight"
EXPERTS = "model.layers.0.block_sparse_moe.experts"
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    saved(tiny_model("mixtral"), root / "plain")
    saved(tiny_model("mixtral"), root / "sharded", max_shard_size="300KB")
    for scheme in ("nf4", "fp8"):
        options = {"scaling": "block"} if scheme == "fp8" else {}
        saved(wf.torch.convert(tiny_model("mixtral"), scheme, **options), root / scheme)
    return root


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda kind: shutil.copytree(originals / kind, tmp_path / "model")


def refused(folder, message, *args, error=ValueError, **options):
    with pytest.raises(error, match=re.escape(message)):
        from_pretrained(folder, *args, **options)


def edit_tensors(folder, changes):
    """A change is a tensor, a function of the old one, or None to drop it."""
    tensors = load_file(folder / "model.safetensors")
    for key, change in changes.items():
        tensors[key] = change(tensors[key]).contiguous() if callable(change) else change
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "says int4, but no weight is quantised"),
        ({"bits": 3, "group_size": 128, "desc_act": False}, "the GPTQ 3-bit format"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "the bitsandbytes 8-bit format"),
        ({"quant_method": "not-yet-invented"}, "the not-yet-invented format"),
        ({"bits": 4, "group_size": 64}, "the MLX format"),
        ({"quant_algo": "NVFP4_AWQ"}, "the ModelOpt NVFP4_AWQ format"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "the FP8 [1, 32] block format"),
        ({"quant_method": "wavefit", "format_version": 2}, "2, but this wavefit reads 1: upgrade"),
        ({"quant_method": "wavefit"}, "format_version None"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "af4"}, "bnb_4bit_quant_type is 'af4'"),
        ({"load_in_4bit": True}, "says fp4, but no weight is quantised"),
        ({}, "has no quant_method"),
        ("nf4", "must be an object"),
    ],
)
def test_what_the_config_declares(copy_of, fields, message):
    folder = copy_of("plain")
    edit_config(folder, quantization_config=fields)
    refused(folder, message)


@pytest.mark.parametrize(
    ("key", "form"),
    [("a.qweight", "GPTQ or AWQ"), ("a.SCB", "bitsandbytes 8-bit"), ("up_proj_blocks", "mxfp4")],
)
def test_a_format_that_only_the_keys_show(copy_of, key, form):
    folder = copy_of("plain")
    edit_tensors(folder, {key: torch.zeros(1)})
    refused(folder, f"the {form} format")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["model-Q4_K_M.gguf"], "the GGUF format"),
        (["config.json", "model.gguf"], "the GGUF format"),
        (["config.json", "pytorch_model.bin"], "PyTorch's pickle format"),
        (["adapter_config.json", "adapter_model.safetensors"], "a PEFT adapter"),
    ],
)
def test_other_kinds_of_file(tmp_path, files, message):
    for file in files:
        (tmp_path / file).write_text("{}")
    refused(tmp_path, message)
    refused(tmp_path / files[-1], "GGUF" if "GGUF" in message else files[-1])


@pytest.mark.parametrize("file", ["config.json", INDEX, "*00002-of*"])
def test_a_missing_file(copy_of, file):
    folder = copy_of("sharded")
    (path,) = folder.glob(file)
    path.unlink()
    name = "model.safetensors" if file == INDEX else path.name
    refused(folder, f"has no {name}", error=FileNotFoundError)


@pytest.mark.parametrize("kept", [0, 0.001, 0.9])
@pytest.mark.parametrize("file", ["config.json", "generation_config.json", INDEX, "*00002-of*"])
def test_a_truncated_file(copy_of, file, kept):
    (path,) = copy_of("sharded").glob(file)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(ValueError, match=f"{path.name}.* is (truncated|not valid JSON)"):
        from_pretrained(path.parent)


@pytest.mark.parametrize(
    ("shard", "message"),
    [("../model.safetensors", "files beside it"), (3, "weight_map"), (None, "does not have it")],
)
def test_a_wrong_index(copy_of, shard, message):
    folder = copy_of("sharded")
    shards = json.loads((folder / INDEX).read_text())["weight_map"]
    shards[Q] = shard or min(set(shards.values()) - {shards[Q]})
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    refused(folder, message)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("plain", {Q: None}, f"{Q!r} is missing"),
        ("plain", {"model.norm.weight": None}, "'model.norm.weight' is missing"),
        ("plain", {Q: lambda w: w[:64]}, "has shape [64, 128], but the config gives [128, 128]"),
        ("plain", {Q: lambda w: w.to(torch.float8_e4m3fn)}, f"'{Q}_scale_inv' is missing"),
        ("plain", {Q: lambda w: w.int()}, "is I32"),
        ("plain", {f"{EXPERTS}.2.w3.weight": None}, "3 entries like '.experts.*.w3.weight'"),
        ("plain", {f"{EXPERTS}.2.w2.weight": lambda w: w[1:]}, "has shape [127, 256]"),
        ("plain", {f"{EXPERTS}.2.w1.weight": lambda w: w.t()}, "has shape [128, 256]"),
        ("nf4", {Q: None}, f"{Q!r} is missing"),
        ("nf4", {f"{Q}.absmax": None}, f"'{Q}.absmax' is missing"),
        ("nf4", {f"{Q}.quant_state.bitsandbytes__nf4": None}, "bitsandbytes__nf4' (or"),
        ("nf4", {Q: lambda w: w[1:]}, "has 8191 bytes, but needs 8192"),
        ("nf4", {f"{EXPERTS}.packed_up.weight.absmax": lambda s: s[1:]}, "has 4095 values"),
        ("fp8", {f"{Q}_scale_inv": None}, f"'{Q}_scale_inv' is missing"),
        ("fp8", {f"{Q}_scale_inv": torch.ones(2, 2)}, "has shape [2, 2]"),
        ("fp8", {f"{Q}_scale_inv": torch.ones(128)}, "has shape [128]"),
        ("fp8", {f"{EXPERTS}.1.w1.weight_scale_inv": lambda s: s[:1]}, "has shape [1, 1]"),
        ("fp8", {Q: lambda w: w.bfloat16()}, "is BF16, but a weight with scales must be FP8"),
        ("fp8", {f"{EXPERTS}.1.w1.weight_scale_inv": None}, "1.w1.weight_scale_inv' is missing"),
        ("fp8", {f"{EXPERTS}.1.w2.weight_scale_inv": torch.ones(128, 1)}, "has shape [128, 1]"),
    ],
)
def test_inconsistent_tensors(copy_of, kind, changes, message):
    folder = copy_of(kind)
    edit_tensors(folder, changes)
    refused(folder, message, "nf4" if kind == "plain" else None)


@pytest.mark.parametrize("kind", ["plain", "nf4", "fp8"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 384}, "has shape"),
        ({"num_key_value_heads": 1}, "but the config gives [64, 128]"),
        ({"num_hidden_layers": 2}, "model.layers.1."),
    ],
)
def test_a_config_of_another_model(copy_of, kind, changes, message):
    folder = copy_of(kind)
    edit_config(folder, **changes)
    refused(folder, message)


def test_arguments(originals):
    refused(originals / "absent", "there is no folder", error=FileNotFoundError)
    refused(originals / "plain", "scheme is 'int3'", "int3")
    refused(originals / "plain", "no module of that name", "nf4", skip="lm_haed")
    refused(originals / "plain", "give a scheme instead", quantization_config={"bits": 4})
    refused(originals / "plain", "GGUF", gguf_file="a.gguf")
    refused(originals / "plain", "there is no offload_folder", "nf4", device_map={"": "disk"})
    refused(originals / "nf4", "scheme is 'fp8', but", "fp8")
    with pytest.raises(TypeError, match="model is a Linear"):
        wf.torch.save_pretrained(torch.nn.Linear(1, 1), originals)
