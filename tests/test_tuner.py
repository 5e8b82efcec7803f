"""`wavefit tune` on a simulated target, with a clock that the tests control."""

import argparse
import itertools
import json

import pytest
import torch

import wavefit as wf
from support import running_on
from wavefit._torch_arrays import TORCH
from wavefit._tuning import Trial, read_table
from wavefit.cli import main, tune, tuner
from wavefit.cli.problem_files import parse_problem, read_workloads
from wavefit.cli.workloads import Workload

SHAPES = "gemm4 2x32x256 3x16x256"


@pytest.fixture
def clock(monkeypatch):
    """Holds what gives a candidate's samples, from its place in the order of preparation."""
    state = {"samples": lambda index: [10.0, 10.1, 10.2, 10.1], "rows": []}
    real_tune = tuner.tune

    def tune_by_clock(*arguments):
        order = itertools.count()

        def prepare(row, calls):
            index = next(order)
            state["rows"].append(row)
            calls[0]()
            return lambda: state["samples"](index)

        return real_tune(*arguments, prepare)

    monkeypatch.setattr(tuner, "tune", tune_by_clock)
    monkeypatch.setattr("wavefit.cli.workloads.cold_copies", lambda *_: range(1))
    monkeypatch.setattr(tune, "choose_device", lambda _: wf.Device("cpu", "Card", "sm_80", 108, 0))
    with wf.simulate("sm_80"):
        yield state


@pytest.fixture
def table(tmp_path):
    return tmp_path / "table.csv"


def run_tune(line, table):
    return main(["tune", *line.split(), "--candidates", "3", "-o", str(table)])


def test_a_clear_gain_becomes_a_row(clock, table, capsys):
    clock["samples"] = lambda index: [(10, 11, 8)[index] + noise for noise in (0, 0.1, 0.1, 0.2)]
    assert run_tune(f"{SHAPES} --json", table) == 0
    rows, warnings = read_table(table)
    assert (len(rows), warnings) == (2, [])
    for row, quickest in zip(rows, clock["rows"][2::3], strict=True):
        assert (row.key, row.kernel, row.settings) == (
            quickest.key,
            quickest.kernel,
            quickest.settings,
        )
        assert (row.units, row.source) == ("108", "measured on Card")
        assert (row.microseconds, row.default_microseconds) == ("8.10", "10.10")
    output = capsys.readouterr()
    assert [row["shape"] for row in json.loads(output.out)] == SHAPES.split()[1:]
    assert "[2/2] gemm4 3x16x256" in output.err
    assert list(table.parent.iterdir()) == [table]


@pytest.mark.parametrize("rival", [[9.9] * 4, [7.0, 8.0, 9.0, 12.0]], ids=["small", "noisy"])
def test_a_gain_within_the_noise_keeps_the_default(clock, table, rival):
    clock["samples"] = lambda index: rival if index else [10.0] * 4
    assert run_tune("gemm4 2x32x256", table) == 0
    assert [(row.kernel, row.settings) for row in read_table(table)[0]] == [("default", "")]


def test_a_wrong_candidate_never_wins(clock, table, monkeypatch, capsys):
    right, calls = wf.gemm_4bit, itertools.count()

    def product(*arguments, **options):
        y = right(*arguments, **options)
        if next(calls) == 2:  # after the listing, and the check of the default
            y[-1, -1] += 9
        return y

    monkeypatch.setattr(wf, "gemm_4bit", product)
    assert run_tune("gemm4 2x32x256", table) == 1
    assert capsys.readouterr().err.count("WRONG") == 1
    assert len(clock["rows"]) == 2


def test_it_resumes_after_an_interruption(clock, table):
    def samples(index):
        if len(clock["rows"]) > 3:
            raise KeyboardInterrupt
        return [10.0] * 4

    clock["samples"] = samples
    assert run_tune(SHAPES, table) == 130
    (first,), _ = read_table(table)
    clock.update(samples=lambda index: [20.0] * 4, rows=[])
    assert run_tune(SHAPES, table) == 0
    assert {row.shape for row in clock["rows"]} == {"3x16x256"}
    assert read_table(table)[0][0] == first
    assert run_tune(f"{SHAPES} --again", table) == 0
    assert [row.microseconds for row in read_table(table)[0]] == ["20.00"] * 2


def test_a_failed_write_leaves_the_old_table(clock, table, monkeypatch, capsys):
    assert run_tune("gemm4 2x32x256", table) == 0
    before = table.read_bytes()

    def disk_full(_):
        raise OSError("no space left")

    monkeypatch.setattr("os.fsync", disk_full)
    assert run_tune(SHAPES, table) == 2
    assert "no space left" in capsys.readouterr().err
    assert (table.read_bytes(), list(table.parent.iterdir())) == (before, [table])


def test_a_file_that_it_cannot_read_is_not_overwritten(table, capsys):
    table.write_text("my notes\n")
    assert run_tune(SHAPES, table) == 2
    assert "table.csv:1: there is no header" in capsys.readouterr().err
    assert table.read_text() == "my notes\n"


def test_the_cpu_has_nothing_to_tune(table, capsys):
    assert run_tune(f"{SHAPES} --device cpu", table) == 2
    assert "needs a GPU" in capsys.readouterr().err
    assert not table.exists()


@pytest.mark.gpu
@pytest.mark.caching
def test_a_real_card(table):
    assert run_tune("gemm4 16x1024x2048", table) == 0
    (row,), _ = read_table(table)
    assert row.source == f"measured on {torch.cuda.get_device_name()}"
    assert 0 < float(row.microseconds) <= float(row.default_microseconds)


@pytest.mark.parametrize(
    "cells",
    [
        ("gemm", "bf16", "9x40x520", ""),
        ("grouped", "fp16", "30x24x64", "groups=2"),
        ("scaled", "fp8", "9x40x520", "blockwise"),
        ("gemm4", "bf16", "9x40x320", ""),
        ("transpose", "fp8", "2x130x250", "perm=0.2.1"),
        ("transpose", "bf16", "128x128", ""),
    ],
    ids=" ".join,
)
def test_the_candidates_are_all_right(place, cells):
    """And the references work on PyTorch's tensors, as they must on a GPU."""
    with running_on(place) as device:
        workload = Workload(parse_problem(*cells), device)
        workload.framework = TORCH
        case = workload.case()
        rows = tuner.list_candidates(case)
        assert case.judge(case.call())["result"] == "ok"
        for row in rows[:: max(len(rows) // (3 if device != place else 60), 1)]:
            assert tuner._is_right(case, Trial(row.kernel, row.settings)), row


def test_a_workloads_file(tmp_path):
    path = tmp_path / "workloads.csv"
    lines = [
        "Op;name;dtype;shape;detail",
        "gemm4;up;fp16;1x64x128;fp4 block=32 plain",
        ";;;;",
        "grouped;moe;bf16;300x16x32;groups=4 skewed wgrad",
        "scaled;down;FP8;8x16x256;blockwise",
    ]
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    four_bit, gradient, scaled = read_workloads(path)
    assert (four_bit.code, four_bit.block_size, four_bit.nested) == ("fp4", 32, False)
    assert (gradient.shape, gradient.ragged, gradient.groups) == ((16, 32, 300), "k", 4)
    assert (scaled.dtype, scaled.scaling) == ("fp8", "block")
    path.write_text("\n".join([*lines, "gemm;bad;bf16;8x16;"]))
    with pytest.raises(ValueError, match=r"workloads.csv:6: shape has 2 sizes"):
        read_workloads(path)


# fmt: off
LLAMA_8B = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256, "torch_dtype": "bfloat16",
}
DEEPSEEK_R1 = {
    "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048,
    "num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 256, "n_shared_experts": 1,
    "num_experts_per_tok": 8, "first_k_dense_replace": 3, "vocab_size": 129280,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
# fmt: on


def problems_of(config, tmp_path, options):
    (tmp_path / "config.json").write_text(json.dumps(config))
    parser = argparse.ArgumentParser()
    tune.add_arguments(parser)
    line = [*options.split(), "--config", str(tmp_path / "config.json"), "-o", "unused"]
    return tune._problems(parser.parse_args(line))


def test_the_layers_of_a_dense_model(tmp_path):
    problems = problems_of({"text_config": LLAMA_8B}, tmp_path, "gemm4 --tp 2 --tokens 4")
    assert [(p.op, *p.shape) for p in problems] == [
        *(("gemm4", 4, n, k) for n, k in [(3072, 4096), (4096, 2048), (14336, 4096), (4096, 7168)]),
        ("gemm", 4, 64128, 4096),
    ]


def test_the_layers_of_deepseek(tmp_path):
    problems = problems_of(DEEPSEEK_R1, tmp_path, "--tp 8 --tokens 32")
    scaled = {
        p.shape[1:] for p in problems if (p.op, p.dtype, p.scaling) == ("scaled", "fp8", "block")
    }
    attention = {(2112, 7168), (3072, 1536), (4096, 512), (7168, 2048)}
    assert scaled == attention | {(512, 7168), (7168, 256), (4608, 7168), (7168, 2304)}
    experts = [(p.shape, p.groups, p.dtype) for p in problems if p.op == "grouped"]
    assert experts == [((256, 512, 7168), 256, "fp8"), ((256, 7168, 256), 256, "fp8")]


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        (LLAMA_8B, "--tp 3", "num_attention_heads is 32, which --tp 3 does not divide"),
        (LLAMA_8B | {"hidden_size": "wide"}, "", "hidden_size is 'wide'"),
        (LLAMA_8B | {"quantization_config": {"quant_method": "awq"}}, "", "name the op"),
        ({}, "", "hidden_size is missing"),
        ([], "", "not a JSON object"),
    ],
)
def test_a_config_that_will_not_do(tmp_path, config, options, cause):
    with pytest.raises(ValueError, match=f"config.json: .*{cause}"):
        problems_of(config, tmp_path, options)
