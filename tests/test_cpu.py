"""What is particular to the CPU back end."""

import sys

import pytest
import torch

import wavefit as wf
from support import ROOT, assert_same_bits, random_weight, run, run_python


@pytest.mark.parametrize(("level", "above"), [("none", "AVX"), ("avx2", "AVX-512")])
def test_each_simd_level_is_right(level, above):
    code = "import wavefit as wf; print(wf.backends()[0].devices[0].name)"
    assert above not in run_python(code, WAVEFIT_SIMD=level).stdout
    selection = "cpu and (any_shape or every_code or leading_dimension or every_kind_of_output)"
    files = [ROOT / f"tests/test_{name}.py" for name in ("gemm", "gemm4", "quantize4")]
    run(sys.executable, "-m", "pytest", *files, "-k", selection, WAVEFIT_SIMD=level)


def test_the_thread_count_does_not_change_the_bits():
    q, a = random_weight((333, 1500), "cpu"), torch.randn(30, 1500)
    expected, threads = wf.gemm_4bit(a, q), torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert_same_bits(wf.gemm_4bit(a, q), expected)
    finally:
        torch.set_num_threads(threads)


def test_a_forked_child_can_still_multiply():
    code = (
        "import os, signal, numpy, wavefit as wf\n"
        "w = numpy.ones((512, 512), 'f'); q = wf.quantize_4bit(w)\n"
        "if os.fork() == 0:\n"
        "    signal.alarm(20); os._exit(int(wf.gemm_4bit(w, q).min() != 512))\n"
        "assert os.wait()[1] == 0"
    )
    run_python(code, OMP_NUM_THREADS="2")
