"""A refused call names its cause and writes nothing."""

import ctypes
import struct

import numpy as np
import pytest
import torch

import wavefit as wf
from support import c_gemm, random_weight, run, run_python
from wavefit import _abi
from wavefit._library import check, last_error, lib
from wavefit._torch_arrays import TORCH


@pytest.mark.parametrize(
    ("name", "make", "error", "cause"),
    [
        ("a", lambda x: x["a"][:, :63], ValueError, r"a has shape \[3, 63\].*K = 64"),
        ("a", lambda x: x["a"][0, 0], ValueError, r"a has shape \[\]"),
        ("a", lambda x: x["a"].double(), TypeError, "a is float64"),
        ("a", lambda x: x["a"].reshape(*[1] * 7, 3, 64), ValueError, "a has rank 9"),
        ("a", lambda x: x["a"].to("meta"), ValueError, "a is on meta"),
        ("a", lambda x: np.ones((3, 64), np.float32), TypeError, "a is a ndarray"),
        ("q", lambda x: x["a"], TypeError, "q is a Tensor"),
        ("q", lambda x: wf.quantize_4bit(x["a"][None]), ValueError, "must have two axes"),
        ("bias", lambda x: x["bias"][:5], ValueError, r"bias has shape \[5\]"),
        ("bias", lambda x: x["bias"][None], ValueError, r"bias has shape \[1, 64\]"),
        ("bias", lambda x: x["bias"].int(), TypeError, "bias is int32"),
        ("bias", lambda x: x["out"][0], ValueError, "out overlaps bias"),
        ("out", lambda x: x["out"][:2], ValueError, r"out has shape \[2, 64\].*\[3, 64\]"),
        ("out", lambda x: x["out"].half(), TypeError, "out is fp16, but must be fp32"),
        ("out", lambda x: x["a"], ValueError, "out overlaps a"),
        ("out", lambda x: x["a"].view(64, 3).t(), ValueError, "out overlaps a"),
        (
            "out",
            lambda x: x["q"].packed[:768].view(3, 256).view(torch.float32),
            ValueError,
            "weight.packed",
        ),
        ("out", lambda x: x["out"][:1].expand(3, 64), ValueError, "stride of 0"),
        ("out", lambda x: x["out"].clone().requires_grad_(), ValueError, "requires a gradient"),
        ("workspace", lambda x: x["a"].t(), ValueError, "workspace is a strided view"),
        ("workspace", lambda x: 100, TypeError, "workspace is a int"),
    ],
)
def test_gemm_refuses(device, name, make, error, cause):
    arguments = {
        "a": torch.ones(3, 64, device=device),
        "q": random_weight((64, 64), device),
        "bias": torch.ones(64, device=device),
        "out": torch.ones(3, 64, device=device),
    }
    with pytest.raises(error, match=cause):
        wf.gemm_4bit(**arguments | {name: make(arguments)})
    assert arguments["out"].eq(1).all()
    assert arguments["a"].eq(1).all()


@pytest.mark.gpu
def test_mixed_devices_and_a_bad_workspace_are_refused():
    q, a = random_weight((256, 28672), "cuda"), torch.ones(4, 28672, device="cuda").half()
    needed = wf.plan("gemm4", (4, 256, 28672), "fp16").workspace_bytes
    memory = torch.empty(needed, dtype=torch.uint8, device="cuda")
    for arguments, cause in [
        ({"a": a.cpu()}, "a is on cpu, but the weight is on cuda:0"),
        ({"bias": torch.ones(256)}, "bias is on cpu"),
        ({"workspace": memory.cpu()}, "workspace is on cpu"),
        (
            {"workspace": memory[1:]},
            f"workspace has {needed - 1} bytes, but this call needs {needed}",
        ),
        ({"workspace": q.packed}, "workspace overlaps weight.packed"),
    ]:
        with pytest.raises(ValueError, match=cause):
            wf.gemm_4bit(**{"a": a, "q": q} | arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"code": "int4"}, ValueError, "code is 'int4'"),
        ({"block_size": 16}, ValueError, "block_size is 16"),
        ({"block_size": 64.0}, ValueError, "block_size is 64.0"),
        ({"w": torch.ones(4, dtype=torch.int8)}, TypeError, "w is int8"),
        ({"w": np.ones(4, ">f4")}, TypeError, "w is >f4"),
        ({"w": [1.0]}, TypeError, "w is a list"),
        ({"w": torch.ones(1).expand(2**19, 2**19)}, ValueError, r"limit is 2\^36"),
    ],
)
def test_quantize_refuses(arguments, error, cause):
    with pytest.raises(error, match=cause):
        wf.quantize_4bit(**{"w": torch.ones(4, 4)} | arguments)


def test_a_read_only_array_is_not_written():
    out = np.frombuffer(bytes(32), np.float32)
    with pytest.raises(ValueError, match="out is read-only"):
        wf.gemm_4bit(np.ones(4, np.float32), wf.quantize_4bit(np.ones((8, 4), np.float32)), out=out)


def test_c_refuses_views_that_it_cannot_address():
    q, out = random_weight((8, 64), "cpu"), torch.zeros(2, 3, 8)
    with pytest.raises(ValueError, match="rows must be evenly spaced"):
        c_gemm(torch.ones(2, 4, 64)[:, :3], q, None, out)
    with pytest.raises(ValueError, match="must lie apart"):
        c_gemm(torch.ones(3, 64), q, None, out.as_strided((3, 8), (4, 1)))
    with pytest.raises(ValueError, match="must be contiguous"):
        check(
            lib.wavefit_dequantize_4bit(
                q._describe(), TORCH.describe(torch.ones(64, 8).t(), "out"), None
            )
        )


def patched(data, offset, form, value):
    copy = bytearray(data)
    struct.pack_into(form, copy, offset, value)
    return bytes(copy)


@pytest.mark.parametrize(
    ("argument", "change", "status", "cause"),
    [
        (0, lambda w: None, 1, "weight is null"),
        (0, lambda w: patched(w, 0, "Q", 0), 1, "weight.struct_size is 0"),
        (0, lambda w: patched(w + b"\1" * 8, 0, "Q", len(w) + 8), 1, "does not know"),
        (0, lambda w: patched(w, 8, "i", 7), 1, "weight.code is 7"),
        (0, lambda w: patched(w, 12, "i", -64), 1, "block_size is -64"),
        (0, lambda w: patched(w, 20, "i", 9), 1, "weight has rank 9"),
        (0, lambda w: patched(w, 32, "q", -1), 1, "no size may be negative"),
        (0, lambda w: patched(w, 96, "Q", 0), 1, "weight.packed is null"),
        (0, lambda w: patched(w, 120, "Q", 7), 1, "weight.absmax has 7 bytes"),
        (1, lambda t: None, 1, "out is null"),
        (1, lambda t: patched(t, 0, "Q", 0), 1, "out.data is null"),
        (1, lambda t: patched(t, 0, "B", 1), 1, "must be aligned"),
        (1, lambda t: patched(t, 8, "i", 99), 2, "out has dtype 99"),
        (1, lambda t: patched(t, 20, "i", 1), 1, "out is on device 1"),
        (1, lambda t: patched(t, 88, "q", 2**62), 1, "may span at most"),
    ],
)
def test_c_checks_its_structs(argument, change, status, cause):
    q, out = random_weight((8, 64), "cpu"), torch.ones(8, 64)
    arguments = [q._describe(), TORCH.describe(out, "out"), None]
    arguments[argument] = change(arguments[argument])
    assert lib.wavefit_dequantize_4bit(*arguments) == status
    assert cause in last_error()
    assert out.eq(1).all()


def test_c_takes_older_and_newer_options_but_not_a_short_workspace():
    w = torch.randn(8, 64)
    q = wf.quantize_4bit(w)
    operands = TORCH.describe(w, "w"), q._describe()
    workspace = ctypes.create_string_buffer(100)
    newer = struct.pack("5Q", 40, 0, ctypes.addressof(workspace), 100, 0)
    assert lib.wavefit_quantize_4bit(*operands, newer) == 0
    assert lib.wavefit_quantize_4bit(*operands, patched(newer, 0, "Q", 16)) == _abi.SHORT_WORKSPACE
    assert last_error() == "workspace has 0 bytes, but this call needs 48"


def test_only_wavefit_symbols_are_exported():
    library = wf.cmake_prefix() / "lib/libwavefit.so.0"
    symbols = [
        line.split()[-1] for line in run("nm", "-D", "--defined-only", library).stdout.splitlines()
    ]
    assert "wavefit_gemm_4bit" in symbols
    assert all(symbol.startswith("wavefit_") for symbol in symbols)


def test_importing_wavefit_does_not_import_torch():
    run_python(
        "import sys, wavefit; wavefit.plan('gemm4', (1, 1, 1)); assert 'torch' not in sys.modules"
    )
