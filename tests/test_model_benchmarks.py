"""benchmarks/models.py, at its tiny size."""

import csv
import importlib
import io
import sys

import pytest
import torch

from support import ROOT

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it would take the GPU's stream")


@pytest.fixture(autouse=True)
def benchmarks_are_importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr("whole_models.comparison._TURNS", 1)


@pytest.mark.parametrize(
    ("model", "options"),
    [("llama", "--batches 2"), ("experts", ""), ("mlp", "--scalings row tensor")],
)
def test_the_sides_agree_and_compile_once(model, options, monkeypatch, tmp_path, capsys):
    compile_ = torch.compile
    # Tracing is what can go wrong here, and generating C++ would take a minute.
    monkeypatch.setattr(torch, "compile", lambda f, **kw: compile_(f, **kw, backend="aot_eager"))
    output = tmp_path / "models.csv"
    line = f"models.py {output} --tiny --profile --only {model} {options}"
    monkeypatch.setattr(sys, "argv", line.split())
    assert importlib.import_module("models").main() == 0
    rows = list(csv.DictReader(output.read_text().splitlines()))
    assert {row["mode"] for row in rows} == (
        {"generate"} if model == "llama" else {"eager", "compiled"}
    )
    for row in rows:
        assert row["compiled_graphs"] == ("1" if row["mode"] == "compiled" else "0")
        assert (row["difference"] == "") == (row["contender"] == "wavefit")
        assert float(row["difference"] or 0) < (0.1 if "tensor" in row["case"] else 0.02)
    assert ("aten::" if model == "llama" else "wavefit::") in capsys.readouterr().out


def test_a_side_that_disagrees_or_fails_is_marked_and_the_rest_are_timed():
    from whole_models.comparison import Case, Comparison

    def giving(value):
        return lambda wrap: lambda: [torch.ones(4), torch.full((4,), value)]

    sides = {"wavefit": giving(1.0), "off": giving(1.1), "nan": giving(torch.nan)}
    sides |= {"broken": giving("x"), "alike": giving(1.001)}
    file = io.StringIO()
    comparison = Comparison(file, ["eager"], profile=False)
    comparison.run("model", Case("case", sides, tokens=1, limit=0.01))
    results = [row["result"] for row in csv.DictReader(file.getvalue().splitlines())]
    assert results == ["ok", "DISAGREES", "DISAGREES", "failed: TypeError", "ok"]
    assert comparison.failures == 3
