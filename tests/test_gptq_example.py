"""examples/gptq.cpp, on files that are written as GPTQ's own tools write them."""

import json

import numpy as np
import pytest
import torch
from packed_weights import random_plain
from safetensors.torch import save_file

from support import run

pytestmark = pytest.mark.subprocess
N, K = 48, 224


@pytest.fixture
def program(examples):
    if not (examples / "gptq_cpp").exists():
        pytest.skip("nlohmann-json is not installed")
    return examples / "gptq_cpp"


def words_of(fields, bits):
    """Packs the last axis, lowest bits first."""
    shifts = torch.arange(0, 32, bits)
    return (fields.long().unflatten(-1, (-1, len(shifts))) << shifts).sum(-1)


def gptq_layer(*, bits=4, group=32, sym=False, v1=True, ordered=False, scale=torch.float16):
    """Its config, its tensors, and its values."""
    plain = random_plain(
        (N, K), code=f"int{bits}", group=group, zeros=not sym, ordered=ordered, scale=scale
    )
    zeros = torch.full(plain.scales.shape, 2 ** (bits - 1)) if sym else plain.zeros
    if not sym:
        zeros[::3] = 0  # which borrows from its neighbour in v1
    qzeros = words_of(zeros.T, bits) - v1 * words_of(torch.ones(32 // bits), bits)
    tensors = {
        "qweight": words_of(plain.codes, bits).T.int(),
        "qzeros": qzeros.int(),
        "scales": plain.scales.T,
        "bias": (torch.randn(N) / 8).to(scale),
    }
    if ordered:
        tensors["g_idx"] = (plain.order.argsort() // plain.group).int()
    config = {"quant_method": "gptq", "bits": bits, "group_size": group or -1, "sym": sym}
    return config | {"checkpoint_format": "gptq" if v1 else "gptq_v2"}, tensors, plain.values()


def write(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    entries = {f"proj.{name}": x.contiguous() for name, x in tensors.items() if x is not None}
    save_file(entries, folder / "model.safetensors")


def error_of(program, folder):
    result = run(program, folder, "proj", check=False)
    assert result.returncode == 1
    return result.stderr


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"v1": False, "scale": torch.bfloat16},
        {"ordered": True, "group": 64},
        {"sym": True, "group": None},
        {"bits": 8, "group": 128, "scale": torch.float32},
        {"bits": 8, "v1": False, "ordered": True},
    ],
    ids=str,
)
def test_it_decodes_and_runs_a_layer(program, device, form, tmp_path):
    config, tensors, values = gptq_layer(**form)
    write(tmp_path, config, tensors)
    environment = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    output = run(program, tmp_path, "proj", tmp_path / "values", **environment).stdout
    assert f"correct on {device}" in output
    found = torch.from_numpy(np.fromfile(tmp_path / "values", np.float32))
    assert torch.equal(found.view(N, K), values.float())


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"bits": 3}, {}, "bits is 3"),
        ({"bits": "four"}, {}, "no GPTQ config"),
        ({"quant_method": "awq"}, {}, "quant_method is awq"),
        ({"checkpoint_format": "marlin"}, {}, "the format is marlin"),
        ({"group_size": 0}, {}, "group_size must be positive"),
        ({"group_size": 64}, {}, "proj.scales has shape [7,48]"),
        ({"dynamic": {"proj": {"bits": 8}}}, {}, "`dynamic`"),
        ({}, {"qzeros": None}, "has no tensor proj.qzeros"),
        ({}, {"qweight": torch.zeros(28, N)}, "proj.qweight is F32"),
        ({}, {"qweight": torch.zeros(28).int()}, "must have two axes"),
        ({}, {"qweight": torch.zeros(0, N).int()}, "is empty"),
        ({}, {"g_idx": torch.arange(K).int()}, "must give each group 32 columns"),
    ],
)
def test_a_bad_layer_gets_a_clear_error(program, settings, changes, message, tmp_path):
    config, tensors, _ = gptq_layer()
    write(tmp_path, config | settings, tensors | changes)
    assert message in error_of(program, tmp_path)


def test_a_damaged_file_gets_a_clear_error(program, tmp_path):
    assert "cannot open" in error_of(program, tmp_path)
    write(tmp_path, *gptq_layer()[:2])
    path = tmp_path / "model.safetensors"
    whole = path.read_bytes()
    for damaged, message in [
        (whole[:5], "is no safetensors file"),
        (b"version https://git-lfs", "is no safetensors file"),
        (whole[:-200], "is too short for"),
        (whole.replace(b"[28,48]", b"[29,48]"), "shape does not match its bytes"),
        (whole.replace(b"data_offsets", b"data_offsetz"), "is malformed"),
    ]:
        path.write_bytes(damaged)
        assert message in error_of(program, tmp_path)
