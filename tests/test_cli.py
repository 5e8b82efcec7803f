import csv
import io
import json

import pytest

import wavefit as wf
from wavefit._torch_arrays import TORCH
from wavefit.cli.output import print_rows
from wavefit.cli.problem_files import parse_problem
from wavefit.cli.workloads import Workload


def test_info_accounts_for_every_back_end(command):
    backends = json.loads(command("info --json").out)["backends"]
    assert [backend["name"] for backend in backends] == ["cpu", "cuda", "hip"]
    table = command("info").out
    for backend in backends:
        facts = [device["name"] for device in backend["devices"]] + backend["problems"]
        assert facts
        assert all(fact in table for fact in facts)
    assert next(csv.DictReader(io.StringIO(command("info --csv").out)))["id"] == "cpu"


def test_plan_prints_the_same_plan_in_every_form(command):
    line = "plan gemm4 16x4096x14336 --arch sm_90 --dtype fp16"
    plan = wf.plan("gemm4", (16, 4096, 14336), "fp16", arch="sm_90")
    assert json.loads(command(f"{line} --json").out)["parameters"] == plan.parameters
    assert next(csv.DictReader(io.StringIO(command(f"{line} --csv").out)))["kernel"] == plan.kernel
    assert all(reason in command(line).out for reason in plan.reasons)


@pytest.mark.caching
@pytest.mark.parametrize(
    "problem",
    [
        "gemm4 3x70x129 1x1x1",
        "gemm4 3x70x129 --code int4 --zeros --block-size 32",
        "gemm4 3x70x129 --code int8 --untransposed --dtype fp16",
        "grouped 50x24x64 --four-bit --code nvfp4",
        "dequantize4 30x99 --code mxfp4",
        "gemm 33x70x129 1x1x1 --layout tn --batches 2",
        "grouped 50x24x40 --groups 5 --skewed",
        "grouped 50x24x64 --four-bit --untransposed --dtype fp16",
        "grouped 20x24x90 --ragged k --layout tn",
        "grouped 20x24x90 --ragged n",
        "grouped 20x24x90 --ragged none --groups 2",
        "scaled 5x140x300 1x1x1 --scaling block",
        "scaled 5x40x70 --dtype int8 --no-preshuffled",
        "scaled 5x40x70 --dtype fp16",
        "grouped 50x24x200 --dtype fp8 --scaling block --skewed",
        "grouped 9x24x40 --dtype e5m2 --ragged none --no-preshuffled --fast-accum",
        "quantize4 64x65 --code fp4",
        "dequantize4 999 --plain",
        "transpose 5x6x7 --perm 2,0,1 --dtype fp8",
        "cast_transpose 33x70",
        "quantize8 130x200 --scaling 128x128",
    ],
)
def test_bench_checks_and_times(command, device, problem):
    for row in json.loads(command(f"bench {problem} --device {device} --json").out):
        assert row["result"] == "ok"
        assert row["ratio"] == pytest.approx(row["microseconds"] / row["floor_microseconds"])


@pytest.mark.parametrize(
    "problem",
    ["gemm 20x24x32", "gemm4 1x8x64", "transpose 128x128 --dtype int8", "cast_transpose 9x9"],
)
def test_simulate_checks_and_reports(command, problem):
    report = json.loads(command(f"simulate {problem} --arch gfx1201 --json").out)
    assert report["result"] == "ok"
    assert report["kernels"][-1].startswith(problem.split()[0])
    assert all(
        name in command(f"simulate {problem} --arch gfx1201").out for name in report["instructions"]
    )


def test_bench_fails_on_a_wrong_result(command, monkeypatch):
    right = wf.gemm_4bit
    monkeypatch.setattr(wf, "gemm_4bit", lambda *args, **kwargs: right(*args, **kwargs) * 1.01)
    assert "WRONG" in command("bench gemm4 8x64x64 --device cpu", status=1).out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("plan gemm4 1x2", "takes M, N and K"),
        ("plan gemm4 1x2x3 --arch sm_1", "known architectures"),
        ("plan gemm4 1x2x3 --block-size 3", "power of two"),
        ("plan grouped 1x2x3 --groups 5000", "limit is 4096"),
        ("plan gemm 1x2x3 --dtype fp32", "must be bf16 or fp16"),
        ("bench gemm4 0x2x3", "is empty"),
        ("bench --device tpu", "--device is 'tpu'"),
    ],
)
def test_a_bad_request_gets_one_line(command, line, cause):
    error = command(line, status=2).err
    assert cause in error
    assert error.count("\n") == 1


def test_text_in_csv_stays_text(capsys):
    print_rows([{"text": "=1+1", "number": -1.5}], "csv")
    assert capsys.readouterr().out == "text,number\n'=1+1,-1.5\n"


@pytest.mark.parametrize(
    "cells",
    [
        ("scaled", "int8", "5x140x300", "blockwise"),
        ("grouped", "fp8", "20x24x64", "groups=3"),
        ("grouped", "bf16", "20x24x64", "groups=3 4bit"),
        ("grouped", "bf16", "20x24x64", "groups=3 ragged=n"),
        ("quantize4", "fp16", "64x65", ""),
        ("dequantize4", "bf16", "999", "plain"),
        ("cast_transpose", "bf16", "33x70", ""),
        ("quantize8", "fp32", "130x200", "blockwise"),
    ],
    ids=" ".join,
)
def test_the_references_take_tensors_as_a_gpu_needs(cells):
    workload = Workload(parse_problem(*cells), "cpu")
    workload.framework = TORCH
    case = workload.case()
    assert case.judge(case.call())["result"] == "ok"


@pytest.mark.parametrize(
    ("options", "message"),
    [("--tokens 0", "--tokens is 0"), ("--temperature -1", "at least 0"), ("", "not be loaded")],
)
def test_generate_says_what_is_wrong(options, message, command, tmp_path):
    assert message in command(f"generate {tmp_path} hello {options}", status=2).err
