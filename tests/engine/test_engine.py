"""The real vLLM, which must generate what `from_pretrained` does. scripts/test-vllm runs these."""

import csv
import json
import re
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from foreign_checkpoints import VARIANTS, Variant, gptq, gptq_config
from generate import NEW_TOKENS, PROMPTS, SMALL
from tiny_models import saved, tiny_model

import wavefit as wf
from support import ROOT, run

# Two ranks can cut every block of FP8, and they share the one KV head.
LLAMA = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
}
# Half of a smaller weight would be padded to the size of the whole.
WIDE = {"moe_intermediate_size": 256, "head_dim": 128}


def converted(architecture, scheme, folder, sizes=None, **options):
    model = tiny_model(architecture, torch.float32, **sizes or {})
    saved(wf.torch.convert(model, scheme, **options), folder)


def act_order(architecture, orders, folder, sizes=None):
    writer = partial(gptq, group=32, sym=False, orders=orders)
    config = gptq_config(group_size=32, sym=False, desc_act=True)
    Variant(architecture, writer, config, sizes=sizes or {}).write(folder)


LLAMAS = {
    "nf4": partial(converted, "llama", "nf4", sizes=LLAMA),
    "gptq": partial(act_order, "llama", "own", sizes=LLAMA),
    "fp8": partial(converted, "llama", "fp8", sizes=LLAMA, scaling="block"),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def start(folder, check=True, **settings):
    script = Path(__file__).with_name("generate.py")
    arguments = folder, json.dumps(settings), folder / "result"
    return run(sys.executable, script, *arguments, check=check)


def serve(folder, **settings):
    start(folder, **settings)
    return json.loads((folder / "result").read_text())


def opened(folder, *scheme, dtype=torch.float32, **options):
    return wf.torch.from_pretrained(folder, *scheme, dtype=dtype, **options)


@torch.no_grad()
def assert_generates_as(found, model, tolerance=1e-3):
    """Greedy tokens alone could hide a small error, so their probabilities count too."""
    for prompt, tokens, logprobs in zip(PROMPTS, found["tokens"], found["logprobs"], strict=True):
        expected, scores = [], []
        for _ in range(NEW_TOKENS):
            best = model(torch.tensor([prompt + expected])).logits[0, -1].log_softmax(0).max(0)
            expected.append(best.indices.item())
            scores.append(best.values.item())
        assert tokens == expected
        assert logprobs == pytest.approx(scores, abs=tolerance)


def assert_is_shared(found, model, ranks):
    weights = [w for w in model.parameters() if isinstance(w, wf.torch.QuantizedWeight)]
    shares = [held / sum(w.nbytes for w in weights) for held in found["bytes"]]
    assert len(shares) == ranks
    assert all(0.95 < share * ranks < 1.2 for share in shares)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", LLAMAS)
def test_a_stored_llama(name, ranks, tmp_path):
    LLAMAS[name](tmp_path)
    found, model = serve(tmp_path, tensor_parallel_size=ranks), opened(tmp_path)
    # A difference in the last bit of an input can change how it is rounded to FP8.
    assert_generates_as(found, model, 0.1 if name == "fp8" else 1e-3)
    assert_is_shared(found, model, ranks)


@pytest.mark.parametrize(
    ("write", "by_experts"),
    [
        pytest.param(
            partial(converted, "qwen3_moe", "int4", sizes=WIDE), True, id="qwen3, by experts"
        ),
        pytest.param(
            partial(act_order, "qwen3_moe", "shared", sizes=WIDE), False, id="qwen3, act-order"
        ),
        pytest.param(partial(converted, "qwen2_moe", "nf4"), False, id="shared experts, biases"),
        pytest.param(VARIANTS["gpt-oss"].write, False, id="gpt-oss"),
    ],
)
def test_experts_on_two_ranks(write, by_experts, tmp_path):
    write(tmp_path)
    found = serve(tmp_path, tensor_parallel_size=2, enable_expert_parallel=by_experts)
    assert_generates_as(found, model := opened(tmp_path))
    assert_is_shared(found, model, 2)


def test_a_plain_checkpoint_is_quantised_as_it_loads_and_never_reloaded(tmp_path):
    saved(tiny_model("mixtral", torch.float32), tmp_path)
    options = {"scheme": "int4", "group_size": 32, "skip": ["o_proj"]}
    found = serve(tmp_path, additional_config={"wavefit": options}, probes=["refusals"])
    assert_generates_as(found, model := opened(tmp_path, **options))
    assert_is_shared(found, model, 1)
    assert ["takes neither new weights" in each for each in found["refusals"]] == [True] * 4


def test_a_compiled_model_shares_its_cache_only_with_the_same_formats(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    folder, counts = tmp_path / "model", []
    for block_size in (64, 64, 128):  # their configs are the same
        converted("llama", "nf4", folder, LLAMA, quantize_head=True, block_size=block_size)
        found = serve(folder, enforce_eager=False)
        assert_generates_as(found, opened(folder, compute_dtype=torch.float32))
        counts.append(len(list(tmp_path.glob("cache/torch_compile_cache/*"))))
    assert counts == [1, 1, 2]


def test_compiled_experts_with_act_order_on_two_ranks_in_16_bits(tmp_path):
    act_order("qwen3_moe", "shared", tmp_path, WIDE)
    settings = {"tensor_parallel_size": 2, "dtype": "float16", "enforce_eager": False}
    found = serve(tmp_path, **settings, probes=["graphs"])
    assert_generates_as(found, model := opened(tmp_path), 0.05)
    assert_is_shared(found, model, 2)
    assert found["graphs"] > 1


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("gptq by row", {"load_format": "dummy"}, "does not work with --load-format dummy"),
        ("modelopt mixed", {"kv_cache_dtype": "fp8"}, "does not apply the checkpoint's scales"),
        (
            "ct mxfp4 experts",
            {"enable_lora": True},
            "does not work with LoRA on a model of experts",
        ),
    ],
)
def test_a_setting_that_would_go_wrong_is_refused(name, settings, words, tmp_path):
    VARIANTS[name].write(tmp_path)
    result = start(tmp_path, check=False, **settings)
    assert result.returncode
    assert words in result.stderr


def test_a_lora_adapter(tmp_path):
    converted("llama", "nf4", tmp_path, LLAMA)
    config = peft.LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(opened(tmp_path), config).eval()
    adapter = saved(model, tmp_path / "adapter")
    assert_generates_as(serve(tmp_path, enable_lora=True, adapter=str(adapter)), model)


def test_a_cut_through_a_block_is_refused_at_start_up(tmp_path):
    converted("llama", "fp8", tmp_path, LLAMA | {"intermediate_size": 384}, scaling="block")
    result = start(tmp_path, check=False, tensor_parallel_size=2)
    assert result.returncode
    words = "multiples of 128, but a rank takes 192. Use --tensor-parallel-size 1"
    assert words in result.stdout + result.stderr


def test_it_acts_only_when_it_is_asked_for(tmp_path):
    saved(model := tiny_model("llama", torch.float32), tmp_path)
    found = serve(tmp_path, quantization=None)
    assert_generates_as(found, model)
    assert not found["is_active"]


def small_flags(**changes):
    flags = []
    for name, value in (SMALL | changes).items():
        flags += ["--" + name.replace("_", "-")]
        flags += [] if value is True else [value if isinstance(value, str) else json.dumps(value)]
    return flags


def test_a_server_answers_a_chat_request(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    name, log = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "log"
    command = [Path(sys.executable).with_name("vllm"), "serve", name, "--quantization", "wavefit"]
    command += small_flags(host="127.0.0.1", port=port, kv_cache_memory_bytes=2**25)
    question = {"role": "user", "content": "What is the capital of France?"}
    body = {"model": name, "messages": [question], "temperature": 0, "max_tokens": 8}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None, log.read_text()
                time.sleep(1)
            answer = json.load(direct.open(request))
        finally:
            server.terminate()
    assert "Paris" in answer["choices"][0]["message"]["content"]
    assert "WavefitLoader" in log.read_text()


def test_the_manuals_commands_are_accepted():
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from wavefit.integrations.vllm.options import Options

    parser = make_arg_parser(FlexibleArgumentParser())
    lines = re.findall("^vllm serve (.*)", (ROOT / "docs/serving.md").read_text(), re.MULTILINE)
    commands = [parser.parse_args(shlex.split(line)) for line in lines]
    assert {each.quantization for each in commands} == {"wavefit"}
    options = [Options.parse(each.additional_config.get("wavefit", {})) for each in commands]
    assert [each.recipe.scheme for each in options if each.recipe] == ["int4"]


def test_the_benchmark_times_both_kinds_of_kernel(tmp_path):
    saved(tiny_model("llama", torch.float32, num_hidden_layers=1), tmp_path)
    sizes = "--sequences", 1, 2, "--prompt", 4, "--tokens", 3, "--repeats", 1
    script, engine = ROOT / "benchmarks/serving.py", json.dumps(SMALL)
    output = run(sys.executable, script, tmp_path, *sizes, "--engine", engine, "--csv").stdout
    rows = list(csv.DictReader(output.splitlines()))
    found = [(row["sequences"], row["kernels"], row["quantization"]) for row in rows]
    assert found == [(n, *each) for n in "12" for each in (("wavefit", "wavefit"), ("vllm", ""))]
    for row in rows:  # a batch takes longer than the two gaps between a sequence's tokens
        seconds = 3 * int(row["sequences"]) / float(row["tokens_per_second"])
        assert 0 < 2e-3 * float(row["ms_between_tokens"]) < seconds
