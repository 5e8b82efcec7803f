"""What release 0.1.0 stored still opens. That release wrote all of data/release_0_1_0."""

import json
import pickle

import pytest
import torch
from safetensors.torch import load_file

import wavefit as wf
from support import ROOT, assert_same_bits, relative_error, run_python
from wavefit._tuning import read_table
from wavefit.torch._pickles import _MOVED

DATA = ROOT / "tests/data/release_0_1_0"
EXPECTED = load_file(DATA / "expected.safetensors")
TOKENS = torch.arange(2, 10)[None]
BOTH = pytest.mark.parametrize("scheme", ["nf4", "fp8"])


def assert_same_weights(model, name):
    keys = [key for key in EXPECTED if key.startswith(f"{name}/")]
    assert len(keys) >= 4
    for key in keys:
        values = model.get_submodule(key.partition("/")[2]).dequantize(torch.float32)
        assert_same_bits(values.flatten()[::97].contiguous(), EXPECTED[key])


def assert_same_model(model, name):
    assert_same_weights(model, name)
    assert relative_error(model(TOKENS).logits, EXPECTED[name]) < 0.02


@BOTH
def test_pickled_layers_and_their_state_dict(scheme):
    name = f"layers_{scheme}"
    model, other = (torch.load(DATA / f"{name}.pt", weights_only=False) for _ in range(2))
    state = torch.load(DATA / f"state_{scheme}.pt")
    assert model[0].quantized is model[2].quantized
    assert model[5].quantized is None
    assert state.keys() <= model.state_dict().keys()
    other[3].weight.zero_()
    other.load_state_dict(state)
    for each in (model, other):
        assert_same_weights(each, name)
        assert relative_error(each(EXPECTED["x"]), EXPECTED[name]) < 0.02


@BOTH
def test_a_pickled_transformers_model(scheme, tmp_path):
    model = torch.load(DATA / f"model_{scheme}.pt", weights_only=False)
    assert_same_model(model, f"model_{scheme}")
    model.save_pretrained(tmp_path)
    assert_same_model(wf.torch.from_pretrained(tmp_path), f"model_{scheme}")


@pytest.mark.subprocess
@pytest.mark.parametrize("name", ["layers_nf4", "model_fp8"])
def test_a_pickle_opens_with_nothing_imported_beforehand(name):
    code = f"""
import sys, torch
model = torch.load({str(DATA / f"{name}.pt")!r}, weights_only=False)
assert any(getattr(m, "quantized", None) for m in model.modules())
assert ("transformers" in sys.modules) == {name.startswith("model")}
"""
    run_python(code)


@pytest.mark.parametrize("old", _MOVED)
def test_every_class_that_moved_is_found(old):
    module, name = old.split(".")
    assert isinstance(pickle.loads(f"cwavefit.torch.{module}\n{name}\n.".encode()), type)


@pytest.mark.subprocess
def test_an_integration_may_be_imported_first():
    """As it is by the pickle of a quantised model's config."""
    run_python("import wavefit.integrations.transformers.quantizer")


@pytest.mark.parametrize("name", ["bitsandbytes", "block_fp8", "row_fp8", "int8_experts"])
def test_a_checkpoint(name):
    assert_same_model(wf.torch.from_pretrained(DATA / name), name)


@pytest.mark.subprocess
def test_a_tuning_table_selects_the_same_launches():
    cases = json.loads((DATA / "tuning_plans.json").read_text())
    rows, warnings = read_table(DATA / "tuning.csv")
    assert warnings == []
    selected = [(c, row.kernel, row.settings.split()) for c, row in zip(cases, rows, strict=True)]
    code = f"""
from wavefit.cli.problem_files import parse_problem
for line, (case, kernel, settings) in enumerate({selected}, 2):
    plan = parse_problem(*case["problem"]).plan(case["arch"])
    assert f"tuning.csv:{{line}} " in " ".join(plan.reasons), case
    assert plan.kernel == kernel, case
    assert set(settings) <= {{f"{{key}}={{value}}" for key, value in plan.parameters.items()}}, case
    # With no settings, the tile is the planner's to choose.
    assert not settings or [plan.workgroups, plan.threads] == case["launch"][:2], case
"""
    assert run_python(code, WAVEFIT_TUNING=str(DATA / "tuning.csv")).stderr == ""
