"""Simulates the kernels of tests/native."""

import ctypes
import functools
import itertools

import numpy as np

from support import NATIVE
from wavefit import _abi


@functools.cache
def _run_probe():
    function = ctypes.CDLL(str(NATIVE / "tests/native/libprobes.so")).run_probe
    function.restype = ctypes.c_char_p
    return function


def simulate_probe(target, kernel, data, out_bytes, threads, *, workgroups=1, shared=0, argument=0):
    """Gives the output's bytes and the totals, or raises the fault."""
    data, out = np.array(data, order="C"), np.zeros(out_bytes, np.uint8)
    launch = (ctypes.c_int * 4)(workgroups, threads, shared, argument)
    buffers = [_abi.Buffer(array.ctypes.data, array.nbytes) for array in (data, out)]
    text = _run_probe()(target.encode(), kernel.encode(), launch, *buffers).decode()
    if not text.startswith("idle_lanes="):
        raise RuntimeError(text)
    return out, {name: int(value) for name, value in (line.split("=") for line in text.split("\n"))}


def kernel_names():
    """Of every kernel in the library's table."""
    function = ctypes.CDLL(str(NATIVE / "tests/native/libprobes.so")).kernel_name
    function.restype = ctypes.c_char_p
    return [name.decode() for name in itertools.takewhile(bool, map(function, itertools.count()))]
