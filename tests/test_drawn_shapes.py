"""`wavefit bench --models`, and the script that fits the cost models to its problems."""

import csv
import json
import random
import runpy
import shutil
from pathlib import Path

import pytest
from offers import candidates

import wavefit as wf
from wavefit.cli import main
from wavefit.cli.arguments import TUNABLE
from wavefit.cli.models import Result
from wavefit.cli.models.draws import GPU_LIMITS, draw
from wavefit.cli.sweep.worker import Worker

SCRIPT = Path(__file__).parent.parent / "scripts" / "fit-costs"


def problems(op, seed, count=None):
    return [drawn.problem for drawn in draw([op], seed, count, GPU_LIMITS)]


@pytest.mark.parametrize("op", TUNABLE)
def test_a_seed_fixes_the_problems_and_another_gives_others(op):
    first = problems(op, 0, 40)
    assert len(set(first)) == 40
    assert problems(op, 0, 50)[:40] == first
    assert len(set(first) & set(problems(op, 1, 40))) < 5


def test_the_default_draw_has_every_kind_of_product_and_each_has_a_plan():
    drawn = draw(TUNABLE, 0, None, GPU_LIMITS)
    assert sum(d.problem.op in ("gemm", "scaled", "grouped") for d in drawn) == 500
    assert {d.use for d in drawn} >= {
        "forward",
        "dgrad",
        "wgrad",
        "lora wgrad",
        "batched",
        "6 axes",
    }
    for option in ("bias", "accumulate", "batch_invariant", "fast_accum", "zeros"):
        assert any(getattr(d.problem, option) for d in drawn), option
    assert all(d.problem.plan("sm_90").workgroups > 0 for d in drawn)


@pytest.mark.caching
def test_the_command_checks_and_times_each_problem(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Worker, "call", lambda _, function, *arguments: function(*arguments))
    path = tmp_path / "drawn.csv"
    words = ["--models", "gemm", "transpose", "--count", "4", "--device", device, "-o", str(path)]
    assert main(["bench", *words]) == 0
    assert "8 problems, 0 wrong or failed" in capsys.readouterr().out
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert [row["op"] for row in rows] == ["gemm"] * 4 + ["transpose"] * 4
    for row in rows:
        ratio = float(row["microseconds"]) / float(row["peer_microseconds"])
        assert float(row["over_peer"]) == pytest.approx(ratio, abs=1e-3)


@pytest.mark.parametrize(
    ("ours", "peer", "misses"),
    [(12, 10, True), (10.9, 10, False), (2.4, 2, False), (9, None, False)],
)
def test_a_goal_is_missed_by_both_a_ratio_and_half_a_microsecond(ours, peer, misses):
    result = Result(*"dgmufsk", ours, "torch", peer, peer and ours / peer, 1.1, 0.0, "ok")
    assert result.misses_goal == misses


@pytest.mark.parametrize(
    "words", [["--seed", "3"], ["--models", "--sweep"], ["gemm", "8x8x8", "--models"]]
)
def test_options_that_do_not_apply_are_refused(words, capsys):
    assert main(["bench", *words]) == 2
    assert "--models" in capsys.readouterr().err


def test_a_fit_recovers_the_constants_that_gave_its_timings(tmp_path):
    script, path = runpy.run_path(str(SCRIPT)), tmp_path / "times.jsonl"
    with path.open("w") as file:
        for problem in problems("transpose", 1, 40):
            rows = candidates(lambda problem=problem: problem.plan("sm_90"))
            times = [(row.kernel, row.settings, row.estimate) for row in rows]
            print(json.dumps({"problem": vars(problem), "times": times}), file=file)
    timings = script["Timings"].read([path])
    source, constants = next(m for m in script["models"]() if m[0].parent.name == "transpose")
    shipped, noise = constants.copy(), random.Random(0)

    def error():
        return abs(timings.estimates() / timings.microseconds - 1).mean()

    try:
        constants *= [noise.uniform(1.1, 1.5) for _ in shipped]
        assert error() > 0.05
        script["fit"](timings, [constants])
        assert error() < 0.01
    finally:
        constants[:] = shipped

    copy = Path(shutil.copy(source, tmp_path))
    script["write"](copy, shipped)
    assert copy.read_text() == source.read_text()
    script["write"](copy, 2 * shipped)
    assert copy.read_text() != source.read_text()


@pytest.mark.parametrize("code", ["nf4", "int4"])
def test_the_router_takes_the_least_estimate_of_every_route(code):
    kinds = set()
    for m in (1, 64, 512, 8192):
        rows = candidates(lambda m=m: wf.plan("gemm4", (m, 4096, 4096), arch="sm_90", code=code))
        assert rows[0].estimate == min(row.estimate for row in rows)
        if m == 64:
            kinds = {row.kernel.split("_")[1] for row in rows}
    assert kinds > {"hopper", "decode"}
