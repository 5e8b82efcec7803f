"""The commands for someone who has a card: `check`, `--set` and `--candidates`."""

import json
import sys

import pytest

import wavefit as wf
from support import ROOT, run
from wavefit.cli import check
from wavefit.cli.arguments import OPS


def test_check_runs_every_operation_and_writes_a_report(command, device, tmp_path):
    report = tmp_path / "report.md"
    rows = json.loads(command(f"check --quick --device {device} -o {report} --json").out)
    others = {"gemm_list", "merged_gemm4", "rms_norm", "swiglu", "attention"}
    assert {row["op"] for row in rows} == {*OPS, *others}
    assert all(row["result"] == "ok" and row["microseconds"] > 0 for row in rows)
    text = report.read_text()
    assert f"{len(rows)} problems, 0 wrong or failed" in text
    assert text.count("| ok |") == len(rows)
    assert str(tmp_path) not in text


def test_a_failure_is_reported_and_the_rest_still_runs(command, monkeypatch, tmp_path):
    problems = (("gemm", "int8", "", "8x8x8"), ("gemm", "bf16", "", "8x8x8"))
    monkeypatch.setattr(check, "_PROBLEMS", problems)
    monkeypatch.chdir(tmp_path)
    rows = json.loads(command("check --device cpu --json", status=1).out)
    assert [row["result"].split(":")[0] for row in rows] == ["failed", "ok"]
    (report,) = tmp_path.iterdir()
    assert "2 problems, 1 wrong or failed" in report.read_text()


def test_check_refuses_a_report_that_it_could_not_write(command, tmp_path):
    assert "no file can be written" in command(f"check -o {tmp_path}/no/report.md", status=2).err


def test_set_takes_the_best_candidate_that_has_the_settings(command):
    line = "plan gemm 4096x4096x4096 --arch gfx950 --json"
    assert json.loads(command(line).out)["parameters"]["padding_b"] == 32
    plan = json.loads(command(f"{line} --set padded=0").out)
    assert plan["kernel"] == "gemm_wide_dd_swizzled_bf16"
    assert plan["parameters"]["padding_a"] == plan["parameters"]["padding_b"] == 0


def test_candidates_start_with_the_planners_choice(command):
    rows = json.loads(command("plan gemm 64x4096x4096 --arch gfx942 --candidates 3 --json").out)
    assert len({(row["kernel"], row["settings"]) for row in rows}) == 3
    assert rows[0]["kernel"] == wf.plan("gemm", (64, 4096, 4096), arch="gfx942").kernel


@pytest.mark.parametrize("layout", ["nt", "nn", "tn"])
def test_the_swizzled_kernels_are_right_and_have_no_conflicts(command, layout):
    line = f"simulate gemm 256x256x192 --layout {layout} --set padded=0 --candidates 1 --json"
    (row,) = json.loads(command(line).out)
    assert "swizzled" in row["kernels"]
    assert (row["result"], row["bank_conflicts"]) == ("ok", 0)


@pytest.mark.gpu
def test_bench_times_each_candidate_of_the_card_itself():
    line = "-m wavefit bench gemm4 1x28672x4096 --candidates 3 --json"
    rows = json.loads(run(sys.executable, *line.split(), WAVEFIT_ARCH="sm_80").stdout)
    assert len({(row["kernel"], row["settings"]) for row in rows}) == 3


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("plan gemm 64x64x64 --extra-workgroup on", "--extra-workgroup applies only to gemm4"),
        ("plan gemm4 1x64x64 --code int4 --plain", "--plain applies only to nf4 and fp4"),
        ("simulate transpose 64x64 --layout nn", "--layout applies only to gemm"),
        ("bench gemm4 1x64x64 --fast-accum", "--fast-accum applies only to"),
        ("bench gemm 8x8x8 --device cpu --set splits=2", "has no settings to choose"),
        ("bench --sweep --set splits=2", "do not apply to --models or --sweep"),
        ("plan gemm 64x64x64 --arch gfx950 --set slices=2", "settings are kernel, tile_m"),
        ("plan gemm 64x64x64 --arch gfx950 --set splits=9", "but it can be 1 here"),
    ],
)
def test_an_option_that_does_not_apply_is_an_error(command, line, words):
    assert words in command(line, status=2).err


def test_each_pair_of_the_manual_turns_one_technique_off(command):
    page = (ROOT / "docs/checking.md").read_text().partition("## Timing the five techniques")[2]
    lines = [line for line in page.splitlines() if line.startswith("wavefit bench")]
    assert len(lines) == 10
    for on, off in zip(lines[::2], lines[1::2], strict=True):
        arch = "gfx1100" if "extra-workgroup" in off else "gfx950"
        first, second = (
            command(f"{line.replace('wavefit bench', 'plan')} --arch {arch}").out
            for line in (on, off)
        )
        assert off.startswith(on)
        assert first != second, off
