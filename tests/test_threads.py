"""Calls from small stacks, forked children, generators and tasks."""

import asyncio
import re
import threading

import numpy as np
import pytest

import wavefit as wf
from support import NATIVE, run_python

CUDA_STAND_IN = NATIVE / "tests/native/libcuda.so.1"

# The stack is the top of a larger buffer, so that a frame which jumps a guard page shows too.
ON_A_SMALL_STACK = """
import ctypes, sys, torch, wavefit as wf
from wavefit._library import WITH_WORKSPACE, lib

STACK, BELOW, device = 64 << 10, 4 << 20, sys.argv[1] if sys.argv[1:] else "cpu"
memory = torch.full((BELOW + STACK,), 0x5A, dtype=torch.uint8)
libc, names = ctypes.CDLL(None), set()

def on_a_small_stack(name, function):
    def call(*arguments):
        results, attributes, thread = [], ctypes.create_string_buffer(128), ctypes.c_ulong()
        body = ctypes.CFUNCTYPE(None)(lambda: results.append(function(*arguments)))
        libc.pthread_attr_init(attributes)
        top = ctypes.c_void_p(memory.data_ptr() + BELOW)
        assert libc.pthread_attr_setstack(attributes, top, ctypes.c_size_t(STACK)) == 0
        assert libc.pthread_create(ctypes.byref(thread), attributes, body, None) == 0
        libc.pthread_join(thread, None)
        assert memory[:BELOW].eq(0x5A).all(), name
        names.add(name)
        return results[0]
    return call

for name, function in list(vars(lib).items()):
    if name.startswith("wavefit_"):
        setattr(lib, name, on_a_small_stack(name, function))
for name, pair in WITH_WORKSPACE.items():
    WITH_WORKSPACE[name] = tuple(getattr(lib, function.__name__) for function in pair)

for m in (2, 300):
    a, w = (torch.ones(rows, 256, device=device).half() for rows in (m, 256))
    stack, offs = w.expand(2, -1, -1), torch.tensor([1, m], dtype=torch.int32, device=device)
    q = wf.quantize_4bit(w)
    (a8, scale_a), (w8, scale_w) = (wf.quantize_8bit(x, "fp8") for x in (a, w))
    results = [
        wf.gemm(a, w),
        *wf.gemm_list([a, a], [w, w.T]),
        wf.grouped_gemm(a, stack, offs),
        wf.grouped_gemm(a, wf.quantize_4bit(stack), offs),
        wf.grouped_gemm(a, wf.preshuffle(stack), offs),
        wf.gemm_4bit(a, q),
        wf.gemm_4bit(a, q, transpose=False),
        wf.scaled_gemm(a8, wf.preshuffle(w8), scale_a, scale_w),
    ]
    assert all(y.eq(256).all() for y in results)
    wf.dequantize_4bit(q), wf.transpose(a), wf.cast_transpose(a, 1, "fp8")
    wf.unshuffle(wf.preshuffle(w)), wf.to_fnuz(w8, scale_w)
for arch in ("sm_80", "sm_90", "gfx950"):
    for op, dtype in (("gemm", "bf16"), ("grouped", "bf16"), ("scaled", "fp8"), ("gemm4", "fp16")):
        wf.plan(op, (300, 4096, 4099), dtype, arch=arch)
print(len(names))
"""


@pytest.mark.subprocess
def test_every_call_fits_in_a_stack_of_64_kb(device):
    code = f"import sys; sys.argv.append({device!r})\n{ON_A_SMALL_STACK}"
    assert int(run_python(code).stdout) >= 15


def work():
    assert wf.transpose(np.arange(4, dtype=np.int32).reshape(2, 2)).tolist() == [[0, 2], [1, 3]]


def simulating(target):
    with wf.simulate(target) as report:
        yield report


def test_simulations_may_end_in_any_order():
    first, second = simulating("gfx942"), simulating("sm_80")
    reports = next(first), next(second)
    first.close()
    work()
    second.close()
    work()
    assert [len(report.kernels) for report in reports] == [0, 1]


def test_a_simulation_may_end_on_another_thread():
    block = simulating("gfx942")
    report = next(block)
    closer = threading.Thread(target=block.close)
    closer.start()
    closer.join()
    work()
    assert report.kernels == []


def test_each_task_has_its_own_simulation():
    async def task(target, calls):
        with wf.simulate(target) as report:
            for _ in range(calls):
                await asyncio.sleep(0)
                work()
        work()
        return len(report.kernels)

    async def both():
        return await asyncio.gather(task("gfx942", 1), task("gfx950", 3), task("sm_80", 2))

    assert asyncio.run(both()) == [1, 3, 2]


def with_cuda_stand_in(card, code):
    if not CUDA_STAND_IN.exists():
        pytest.skip("the CUDA back end was not built")
    preload = f"import ctypes, os; ctypes.CDLL({str(CUDA_STAND_IN)!r}); import wavefit as wf\n"
    return run_python(preload + code, CUDA_STAND_IN=card).stdout


@pytest.mark.subprocess
def test_a_driver_with_no_card_is_asked_once():
    code = "for _ in range(5): wf.plan('gemm', (8, 8, 8)), wf.backends()"
    assert with_cuda_stand_in("0 0", code).split() == ["cuInit"]


@pytest.mark.subprocess
def test_a_child_that_is_forked_amid_calls_does_not_hang():
    code = """
import os, signal, threading, wavefit as wf
def ask():
    return wf.plan("gemm", (8, 8, 8)), wf.fp8_dtype()
def keep_asking():
    while True:
        ask()
ask()
threading.Thread(target=keep_asking, daemon=True).start()
for _ in range(60):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        ask()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
os._exit(0)
"""
    run_python(code, CUDA_VISIBLE_DEVICES="")


@pytest.mark.subprocess
def test_a_card_that_runs_ptx_is_not_listed_with_an_older_driver():
    code = "cuda = wf.backends()[1]; print(len(cuda.devices), *cuda.problems)"
    assert with_cuda_stand_in("120 0", code).split() == ["cuInit", "1"]
    assert re.search(r"^0 .*driver.* CUDA 1\d", with_cuda_stand_in("120 -10", code), re.M)
