import contextlib
import csv
import json
import os
import re
import time
from dataclasses import replace
from unittest import mock

import pytest

import wavefit as wf
from wavefit.cli import main, sweep
from wavefit.cli.arguments import GEMMS, Problem
from wavefit.cli.devices import choose_device
from wavefit.cli.sweep import measure, peers
from wavefit.cli.sweep.points import Timing
from wavefit.cli.sweep.walks import FORMS, Walk, boundaries, default_walks, describe_form
from wavefit.cli.sweep.worker import Worker

H100 = wf.Device("cuda:0", "H100", "sm_90", 132, 0)
ALL_FORMS = [Problem(op, (), **options) for op, forms in FORMS.items() for options in forms]


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(Worker, "call", lambda _, function, *arguments: function(*arguments))


@pytest.mark.parametrize("op", GEMMS)
def test_the_default_walks_have_the_awkward_shapes(op):
    shapes = {p.shape for walk in default_walks(op, H100) for p in walk.problems()}
    for tokens in (1, 16, 128, 1024, 4096):
        weights = [(n, k) for m, n, k in shapes if m == tokens]
        assert any(n % 2 and k % 2 for n, k in weights)
        for axis in (0, 1):
            alignments = {w[axis] & -w[axis] for w in weights if w[1 - axis] % 256 == 0}
            assert alignments >= {1, 2, 8, 16, 32, 64, 128}


def test_boundaries_lie_where_the_plan_changes():
    walk = Walk(Problem("gemm4", (1, 14336, 4096)), 0)
    plans = [
        [walk.at(m).plan("sm_90") for m in pair]
        for pair in boundaries(walk, H100, range(1, 999), 9)
    ]
    kernels = [walk.at(m).plan("sm_90").kernel for m in range(1, 100)]
    first_change = next(m for m in range(1, 99) if kernels[m] != kernels[0])
    assert (first_change, first_change + 1) in boundaries(walk, H100, range(1, 999), 9)
    assert sum(low.kernel != high.kernel for low, high in plans) >= 3


@pytest.mark.caching
@pytest.mark.parametrize("form", ALL_FORMS, ids=lambda p: f"{p.op} {describe_form(p)}")
def test_each_form_is_checked_and_timed(form, device, monkeypatch):
    if device == "cpu":  # where bitsandbytes would spend many seconds compiling
        monkeypatch.setattr(peers, "_bitsandbytes", lambda: None)
    for shape in ((200, 131, 77), (32, 128, 256)):
        problem = replace(form, shape=shape[1:] if form.op == "transpose" else shape)
        timing = measure.time_problem(problem, choose_device(device), False)
        assert timing.result == "ok"
        assert timing.microseconds > 0
    assert timing.peer_microseconds or form.scaling == "block"


@pytest.mark.parametrize("fault", ["last row", "last column", "unwritten row"])
def test_a_wrong_result_is_found_and_has_no_time(fault, monkeypatch):
    right = wf.gemm

    def wrong(a, b, out, **options):
        kept = out[1].clone()
        right(a, b, out=out, **options)
        if fault == "unwritten row":
            out[1] = kept
        else:
            (out[-1] if fault == "last row" else out[:, -1]).mul_(1.2)

    monkeypatch.setattr(wf, "gemm", wrong)
    timing = measure.time_problem(Problem("gemm", (300, 40, 64)), choose_device("cpu"), False)
    assert (timing.result, timing.microseconds) == ("WRONG", None)


def test_a_peer_that_faults_costs_its_process_but_not_the_time(in_process, monkeypatch):
    stream = mock.Mock(**{"synchronize.side_effect": RuntimeError("misaligned address")})
    pools, prepare, _ = measure.equipment("cpu")
    monkeypatch.setattr(measure, "equipment", lambda _: (pools, prepare, stream))
    monkeypatch.setattr(measure.torch.cuda, "stream", contextlib.nullcontext)
    with mock.patch.object(Worker, "stop") as stop:
        timing = sweep.time_in(Worker(), Problem("gemm", (8, 40, 64)), choose_device("cpu"))
    assert (timing.result, timing.peer, timing.peer_microseconds) == ("ok", "the peer faults", None)
    assert timing.microseconds > 0
    stop.assert_called_once()


def test_a_cliff_is_listed_and_a_failure_does_not_end_the_sweep(
    in_process, monkeypatch, tmp_path, capsys
):
    output, written = tmp_path / "sweep.csv", []

    def timed(problem, device, beside_floor):
        written.append(len(output.read_text().splitlines()))
        if problem.shape == (4, 254, 256):
            raise RuntimeError("a fault\nand its details")
        return Timing("ok", microseconds={(4, 256, 255): 90.0}.get(problem.shape, 30.0))

    monkeypatch.setattr(sweep, "_time", timed)
    assert main(f"bench gemm 4x256x256 --sweep --device cpu -o {output}".split()) == 1
    report = capsys.readouterr().out
    rows = {(row["walk"], row["shape"]): row for row in csv.DictReader(output.open())}
    assert rows["4xNx256", "4x254x256"]["result"] == "failed: RuntimeError: a fault"
    assert rows["4x256xK", "4x256x255"]["over_rounded"] == "3.0"
    assert float(rows["4x256xK", "4x256x255"]["step"]) == pytest.approx(3 * 254 / 255, abs=1e-3)
    assert rows["4x256xK", "4x256x256"]["step"] == "3.0"
    assert rows["4x256xK", "4x256x248"]["step"] == "1.0"
    assert ("", "4x256x512") in rows
    assert written[-1] >= len(rows) - 1
    assert "1 wrong or failed" in report
    assert "1 cost more than 1.4" in report
    assert main(f"bench --sweep --load {output}".split()) == 1
    assert capsys.readouterr().out == report
    main(f"bench --sweep --load {output} --csv".split())
    assert capsys.readouterr().out == output.read_text()

    text, saved = output.read_text(), tmp_path / "saved.csv"
    semicolons = re.sub(r"(\d)\.(\d)", r"\1,\2", text.replace(",", ";"))
    for variant in (
        "\ufeffMy card;\r\n\r\n" + semicolons.replace("\n", ";a note\r\n"),
        text.replace(",gemm,", ",GEMM,").replace(",ok", ",OK"),
        text.replace(",gemm,", ", gemm ,").replace("device,op", "Device, OP"),
    ):
        saved.write_text(variant, "utf-8")
        assert main(f"bench --sweep --load {saved}".split()) == 1
        assert capsys.readouterr().out == report
    saved.write_text(text.replace(",gemm,", ",gem,"))
    assert main(f"bench --sweep --load {saved}".split()) == 2
    assert "saved.csv:2: op is 'gem'" in capsys.readouterr().err


@pytest.mark.subprocess
def test_a_sweep_runs_and_plots(device, tmp_path, capsys):
    plot = tmp_path / "sweep.png"
    assert main(f"bench gemm 8x64x64 --sweep --device {device} --json --plot {plot}".split()) == 0
    rows = json.loads(capsys.readouterr().out)
    assert {row["walk"] for row in rows} == {"Mx64x64", "8xNx64", "8x64xK", ""}
    times = {row["shape"]: row["microseconds"] for row in rows}
    odd = next(row for row in rows if row["shape"] == "8x255x64")
    assert odd["over_rounded"] == pytest.approx(times["8x255x64"] / times["8x256x256"], abs=1e-3)
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.subprocess
def test_the_worker_outlives_errors_crashes_and_hangs():
    with Worker() as worker:
        first = worker.call(os.getpid)
        with pytest.raises(ValueError, match="invalid literal"):
            worker.call(int, "x")
        assert worker.call(os.getpid) == first
        with pytest.raises(RuntimeError, match="ended with status 3"):
            worker.call(os._exit, 3)
        second = worker.call(os.getpid)
        worker.stop_unless(int, "x")
        assert worker.call(os.getpid) not in (first, second)
    with Worker(0.1) as worker, pytest.raises(RuntimeError, match="no answer"):
        worker.call(time.sleep, 60)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("quantize4 --sweep", "a sweep takes"),
        ("all 1x2x3 --sweep", "takes one operation"),
        ("--sweep --layout nn", "--layout applies only"),
        ("gemm 0x2x3 --sweep", "is empty"),
        ("gemm 2x3 --sweep", "takes M, N and K"),
        ("transpose 2x3x4 --sweep", "two axes"),
        ("--sweep --plot no/such/folder.png", "does not exist"),
        (f"--sweep --load {__file__}", "with the columns device, op"),
        ("--plot a.png", "--plot needs --sweep"),
    ],
)
def test_a_bad_sweep_gets_one_line(in_process, capsys, line, cause):
    assert main(f"bench {line} --device cpu".split()) == 2
    error = capsys.readouterr().err
    assert cause in error
    assert error.count("\n") == 1
