"""Quantised layers under FSDP2, against one process."""

import functools
import json
import re
import socket
import sys

import fsdp_worlds
import peft
import pytest
from tiny_models import logits, saved, tiny_model, with_tokenizer

import wavefit as wf
from support import ROOT, relative_error, run

pytestmark = pytest.mark.subprocess


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    @functools.cache
    def on(device):
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
        command = sys.executable, fsdp_worlds.__file__, device, tmp_path_factory.mktemp(device)
        output = run(*command, OMP_NUM_THREADS="1", **hidden)
        return json.loads(output.stdout.splitlines()[-1])

    return on


@pytest.mark.parametrize(
    ("kind", "world", "check"),
    [
        pytest.param(kind, world, check, marks=[pytest.mark.gpu] * (kind == "cuda"))
        for kind, worlds in fsdp_worlds.WORLDS.items()
        for world in worlds
        for check in fsdp_worlds.checks_of(kind, world)
    ],
)
def test_processes_agree_with_one(outcomes, kind, world, check):
    found = [rank.get(check, "an earlier check failed") for rank in outcomes(kind)[str(world)]]
    assert found == ["passed"] * world, "\n".join(set(found))


def example(processes, folder, *arguments):
    """What it printed, and its losses."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", processes
    loopback = "--master-addr", "127.0.0.1", "--master-port", port
    output = run(
        *(*torchrun, *loopback, ROOT / "examples/qlora_fsdp.py", "tiny", "--length", 64),
        *arguments,
        cwd=folder,
        CUDA_VISIBLE_DEVICES="",
        GLOO_SOCKET_IFNAME="lo",
    ).stdout
    return output, list(map(float, re.findall(r"Step \d+: loss (\S+)", output)))


@pytest.mark.slow
def test_the_example_resumes_on_another_number_of_processes(tmp_path):
    with_tokenizer(saved(tiny_model("llama"), tmp_path / "tiny"))
    _, expected = example(1, tmp_path, "--steps", 6, "--output", "alone")
    output, first = example(2, tmp_path, "--steps", 3)
    _, rest = example(3, tmp_path, "--steps", 6)
    assert first + rest == pytest.approx(expected, abs=0.02)
    assert expected[-1] < expected[0] - 0.5
    own, whole = map(float, re.search(r"holds (\S+) MB of the (\S+) MB", output).groups())
    assert own == pytest.approx(whole / 2, rel=0.02)
    base = wf.torch.from_pretrained(tmp_path / "tiny", "nf4")
    before = logits(base)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "qlora-fsdp-output/adapter")
    assert relative_error(logits(adapted), before) > 0.1
