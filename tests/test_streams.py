"""Streams, graphs, threads and more than one device."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import wavefit as wf
from support import (
    assert_product,
    assert_same_bits,
    assert_streams_agree,
    decode,
    random_weight,
    run_python,
)


@pytest.fixture
def split_problem():
    m, n, k = 4, 256, 28672
    assert wf.plan("gemm4", (m, n, k)).workspace_bytes > 0
    return torch.randn(m, k, device="cuda").bfloat16(), random_weight((n, k), "cuda")


@pytest.mark.gpu
@pytest.mark.caching
def test_a_replay_reads_the_new_inputs():
    w, a = torch.randn(64, 64, device="cuda"), torch.randn(3, 64, device="cuda").half()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q = wf.quantize_4bit(w)
        dense, y = wf.dequantize_4bit(q), wf.gemm_4bit(a, q)
    for _ in range(2):
        w.normal_()
        graph.replay()
        assert_same_bits(dense, decode(wf.quantize_4bit(w)))
        assert_product(y, a, q)


@pytest.mark.gpu
@pytest.mark.caching
def test_a_split_k_replays_with_a_dirty_workspace(split_problem):
    a, q = split_problem
    workspace = torch.empty(1 << 20, dtype=torch.uint8, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = wf.gemm_4bit(a, q, workspace=workspace)
    for _ in range(100):
        workspace.random_()
        graph.replay()
    assert_same_bits(y, wf.gemm_4bit(a, q))


@pytest.mark.gpu
@pytest.mark.subprocess
def test_the_very_first_call_may_be_captured():
    run_python(
        "import torch, wavefit as wf\n"
        "q = wf.quantize_4bit(torch.ones(8, 64)).to('cuda')\n"
        "a, graph = torch.ones(1, 64, device='cuda').half(), torch.cuda.CUDAGraph()\n"
        "with torch.cuda.graph(graph): y = wf.gemm_4bit(a, q)\n"
        "graph.replay()\n"
        "assert y.tolist() == [[64] * 8]"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 64])
def test_a_chain_of_calls_waits_for_each_link(m):
    size = 4096
    weights = [wf.quantize_4bit(torch.randn(size, size, device="cuda") / 64) for _ in range(2)]
    start = torch.randn(m, size, device="cuda").bfloat16()

    def chain(between):
        buffers = [start.clone(), torch.empty_like(start)]
        torch.cuda._sleep(5_000_000)  # so that the launches queue up and start early
        for i in range(8):
            wf.gemm_4bit(buffers[i % 2], weights[i % 2], out=buffers[1 - i % 2])
            between()
        return buffers[0]

    assert_same_bits(chain(lambda: None), chain(torch.cuda.synchronize))


@pytest.mark.gpu
@pytest.mark.subprocess
@pytest.mark.parametrize(("m", "n"), [(64, 524288), (1024, 32768)])
def test_another_process_may_preempt_the_kernels(m, n):
    q, a = random_weight((n, 64), "cuda"), torch.randn(m, 64, device="cuda").bfloat16()
    expected = wf.gemm_4bit(a, q)
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    busy = "import torch\nx = torch.ones(9, device='cuda')\nprint(flush=True)\n"
    busy += "while True: x.sum().item()"
    with subprocess.Popen([sys.executable, "-c", busy], stdout=subprocess.PIPE) as rival:
        try:
            rival.stdout.readline()
            for _ in range(10_000):
                wrong += (wf.gemm_4bit(a, q) != expected).any()
            assert wrong.item() == 0
        finally:
            rival.kill()


@pytest.mark.gpu
def test_two_streams_share_no_scratch(split_problem):
    a, q = split_problem
    assert_streams_agree(lambda x: wf.gemm_4bit(x, q), [a, -2 * a])


def test_threads_may_call_at_once(device):
    q = random_weight((300, 512), device)
    inputs = [torch.randn(m, 512, device=device).bfloat16() for m in range(1, 41)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda a: wf.gemm_4bit(a, q), inputs))
    for a, y in zip(inputs, results, strict=True):
        assert_same_bits(y, wf.gemm_4bit(a, q))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two CUDA devices")
def test_a_call_runs_on_its_operands_device():
    q, a = random_weight((8192, 7392), "cuda:1"), torch.randn(56, 7392, device="cuda:1").half()
    y = wf.gemm_4bit(a, q)
    assert torch.cuda.current_device() == 0
    assert_product(y, a, q)


@pytest.mark.gpu
@pytest.mark.caching
@pytest.mark.parametrize("m", [1, 16, 64])
def test_a_product_makes_no_copy_of_the_weight(m):
    q, a = random_weight((4096, 14336), "cuda"), torch.randn(m, 14336, device="cuda").bfloat16()
    wf.init("cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    wf.gemm_4bit(a, q)
    assert torch.cuda.max_memory_allocated() - before < q.nbytes / 2
