"""The dense, grouped and list products in graphs, on streams, and on the plans of older chips."""

import sys

import pytest
import torch
from products import assert_grouped, assert_matmul, offsets, operand

import wavefit as wf
from support import ROOT, assert_same_bits, assert_streams_agree, decode, random_weight, run

pytestmark = pytest.mark.gpu


def random(*shape, order="n"):
    return operand(shape, torch.bfloat16, "cuda", order)


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


@pytest.mark.caching
@pytest.mark.parametrize("form", ["m", "k", "4-bit"])
@pytest.mark.parametrize("check", ["0", "1"])
def test_a_graph_follows_its_offsets(form, check, monkeypatch):
    monkeypatch.setenv("WAVEFIT_CHECK", check)
    a, b = random(900, 256), random(4, 256, 384, order="t")
    a, b = (a.t(), random(900, 384)) if form == "k" else (a, b)
    q = random_weight((4, 384, 256), "cuda") if form == "4-bit" else None
    offs = offsets([1, 2, 3, 4], "cuda")
    graph, y = captured(lambda: wf.grouped_gemm(a, q or b, offs))
    for ends in ([225, 450, 675, 900], [0, 0, 899, 899], [0, 0, 0, 0], [131, 133, 600, 777]):
        offs.copy_(torch.tensor(ends))
        graph.replay()
        assert_grouped(y, a, decode(q).mT if q else b, ends, weights=q and a.dtype)


@pytest.mark.caching
def test_a_split_k_replays_with_a_dirty_workspace_and_captures_hold_no_memory():
    a, b = random(4, 7168), random(7168, 1024, order="t")
    assert wf.plan("gemm", (4, 1024, 7168)).parameters["splits"] > 1
    workspace, out = torch.empty(1 << 24, dtype=torch.uint8, device="cuda"), random(4, 1024)
    held = []
    for replays in (100, 1, 1, 1):
        graph, _ = captured(lambda: wf.gemm(a, b, out=out, workspace=workspace))
        for _ in range(replays):
            workspace.random_()
            graph.replay()
        assert_same_bits(out, wf.gemm(a, b))
        del graph
        held.append(torch.cuda.memory_allocated())
    assert held[-1] <= held[0]


@pytest.mark.caching
def test_a_captured_list_needs_nothing_from_the_host():
    a, b = [random(10 + 7 * i, 64) for i in range(60)], [random(64, 72) for _ in range(60)]
    workspace = torch.empty(1 << 20, dtype=torch.uint8, device="cuda")
    graph, results = captured(lambda: wf.gemm_list(a, b, workspace=workspace))
    wf.gemm_list(a[::-1], b, workspace=workspace)
    a[59].normal_()
    graph.replay()
    for y, x, w in zip(results, a, b, strict=True):
        assert_matmul(y, x, w)


def test_two_streams_share_no_scratch():
    inputs, b = [random(4, 7168), random(4, 7168)], random(7168, 1024, order="t")
    assert_streams_agree(lambda a: wf.gemm(a, b), inputs)


@pytest.mark.parametrize(("m", "size"), [(8, 2048), (640, 2048), (600, 1001)])
@pytest.mark.parametrize("op", ["gemm", "grouped", "list", "4-bit"])
def test_a_chain_of_calls_waits_for_each_link(op, m, size):
    w = random(2, size, size) / size**0.5
    q, start, offs = wf.quantize_4bit(w[0]), random(m, size), offsets([m // 3, m], "cuda")
    shared = {"workspace": torch.empty(1 << 25, dtype=torch.uint8, device="cuda")}
    link = {
        "gemm": lambda x, y: wf.gemm(x, w[0], out=y, **shared),
        "grouped": lambda x, y: wf.grouped_gemm(x, w, offs, out=y, **shared),
        "list": lambda x, y: wf.gemm_list(x.chunk(2), w.unbind(), out=y.chunk(2), **shared),
        "4-bit": lambda x, y: wf.gemm_4bit(x, q, out=y, transpose=False, **shared),
    }[op]

    def chain(between):
        buffers = [start.clone(), torch.empty_like(start)]
        torch.cuda._sleep(5_000_000)  # so that the launches queue up and start early
        for i in range(8):
            link(buffers[i % 2], buffers[1 - i % 2])
            between()
        return buffers[0]

    assert_same_bits(chain(lambda: None), chain(torch.cuda.synchronize))


@pytest.mark.subprocess
def test_the_portable_main_loop_passes_the_same_tests():
    files = [ROOT / f"tests/test_{name}.py" for name in ("gemm", "gemm_sweeps", "grouped")]
    selection = ["-m", "gpu and not subprocess", *files, __file__]
    result = run(
        sys.executable, "-m", "pytest", "-qs", *selection, WAVEFIT_ARCH="sm_80", WAVEFIT_LOG="1"
    )
    assert "on sm_80: gemm_" in result.stderr
    assert "on sm_90" not in result.stderr
