"""Quantising while loading peaks at the quantised model plus two of its largest tensors."""

import json
from dataclasses import replace

import pytest
import torch
from foreign_checkpoints import VARIANTS
from tiny_models import saved, tiny_model

import wavefit as wf
from support import run_python

# The kernel's high-water mark of resident memory counts everything: tensors, pages of mapped
# files, Python's objects and what malloc keeps. A small load first brings in the code.
MEASURE = """
import json, sys, torch, transformers, wavefit as wf

def resident(field):
    return 1024 * next(int(line.split()[1]) for line in open("/proc/self/status") if field in line)

def peak_of(load):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, model = torch.cuda.memory_allocated(), load()
        return torch.cuda.max_memory_allocated() - before, model
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before, model = resident("VmRSS"), load()
    return resident("VmHWM") - before, model

def afterwards():
    model = transformers.AutoModelForCausalLM.from_pretrained("large", device_map=device)
    return wf.torch.convert(model, scheme)

wf.torch.from_pretrained("small", scheme, device_map=device)
peak, model = peak_of(lambda: wf.torch.from_pretrained("large", scheme, device_map=device))
size = sum(tensor.nbytes for tensor in model.state_dict().values())
print(json.dumps([peak, scheme and peak_of(afterwards)[0], size]))
"""


@pytest.mark.subprocess
@pytest.mark.caching
@pytest.mark.parametrize(
    ("architecture", "scheme", "sizes"),
    [
        ("gpt_oss", "nf4", {"num_local_experts": 8, "intermediate_size": 1024}),
        ("gpt_oss", "nvfp4", {"num_local_experts": 8, "intermediate_size": 1024}),
        ("qwen3_moe", "fp8", {"num_experts": 32, "moe_intermediate_size": 384}),
    ],
)
@pytest.mark.slow
def test_the_peak(device, tmp_path, architecture, scheme, sizes):
    saved(tiny_model(architecture), tmp_path / "small")
    with torch.device("meta"):
        large = tiny_model(architecture, hidden_size=512, num_hidden_layers=3, **sizes)
    for parameter in large.to_empty(device="cpu").parameters():
        parameter.data.fill_(0.01)
    saved(large, tmp_path / "large")
    largest = max(parameter.nbytes for parameter in large.parameters())

    code = f"device, scheme = {device!r}, {scheme!r}\n{MEASURE}"
    peak, peak_of_converting, size = json.loads(run_python(code, cwd=tmp_path).stdout)
    print(f"peak {peak}, model {size}, largest tensor {largest}, converting {peak_of_converting}")
    assert size / 2 < peak <= size + 2 * largest < peak_of_converting


@pytest.mark.subprocess
@pytest.mark.caching
@pytest.mark.parametrize(
    "name", ["gptq experts, shared orders", "auto-round awq", "ct nvfp4 experts", "gpt-oss"]
)
@pytest.mark.slow
def test_the_peak_of_a_quantised_checkpoint(device, tmp_path, name):
    """Its largest tensor counts as it is stored, and not as it would be if it were dense."""
    variant = VARIANTS[name]
    variant.write(tmp_path / "small")
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "moe_intermediate_size": 2048}
    if variant.architecture == "qwen2":
        sizes["intermediate_size"] = 16384
    replace(variant, sizes=sizes).write(tmp_path / "large")
    model = wf.torch.from_pretrained(tmp_path / "large")
    largest = max(parameter.nbytes for parameter in model.parameters())

    code = f"device, scheme = {device!r}, None\n{MEASURE}"
    peak, _, size = json.loads(run_python(code, cwd=tmp_path).stdout)
    print(f"peak {peak}, model {size}, largest tensor {largest}")
    assert size / 2 < peak <= size + 2 * largest
