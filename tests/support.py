"""References that share no code with the library, and memory that shows stray writes."""

import contextlib
import ctypes
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import wavefit as wf
from wavefit import _abi
from wavefit._library import check, lib
from wavefit._torch_arrays import TORCH

ROOT = Path(__file__).resolve().parent.parent
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
AMD_TARGETS = ["gfx942", "gfx950", "gfx1100", "gfx1201"]
TARGETS = [*AMD_TARGETS, "sm_80"]
NATIVE = Path(os.environ.get("WAVEFIT_BUILD", ROOT / "build/python"))
_HIP_LIST = NATIVE / "hip/hip_code_objects.inc"
_HIP_IMAGES = _HIP_LIST.read_text() if _HIP_LIST.exists() else ""
HIP_BUILDS = set(re.findall(r"\.(gfx[\w-]+)\.hsaco", _HIP_IMAGES))
needs_hip_build = pytest.mark.skipif(not HIP_BUILDS, reason="the HIP back end was not built")
BLOCK_SIZES = [32, 64, 128, 256, 512, 1024, 2048, 4096]
ERROR_LIMITS = {torch.bfloat16: 3.5e-3, torch.float16: 5e-4, torch.float32: 1e-5}

# fmt: off
NF4_BITS = [
    0xBF800000, 0xBF3239B1, 0xBF066B30, 0xBECA32A0, 0xBE91A24D, 0xBE3D353F, 0xBDBA7871, 0,
    0x3DA2FAFF, 0x3E24CAE3, 0x3E7C04DD, 0x3EAD033A, 0x3EE1A4B8, 0x3F1007AB, 0x3F3913B3, 0x3F800000,
]
# fmt: on
FP4_MAGNITUDES = torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
VALUES = {
    "nf4": torch.tensor(NF4_BITS, dtype=torch.uint32).view(torch.float32),
    "fp4": torch.cat([FP4_MAGNITUDES, -FP4_MAGNITUDES]),
}
THRESHOLDS = {
    "nf4": (VALUES["nf4"][1:] + VALUES["nf4"][:-1]) / 2,
    "fp4": torch.tensor(
        [0.00260417, 0.0859375, 0.20833333, 0.29166667, 0.4166667, 0.583333, 0.8333333]
    ),
}


def if_built(target, *others):
    """A test's parameters, which need the compiled code of an AMD target."""
    missing = pytest.mark.skipif(target not in HIP_BUILDS, reason=f"{target} was not built")
    return pytest.param(target, *others, marks=missing)


@contextlib.contextmanager
def running_on(place):
    """Gives the device for operands, on a real device or a simulated target."""
    with wf.simulate(place) if place in TARGETS else contextlib.nullcontext():
        yield "cpu" if place in TARGETS else place


def state_key(code, key="w"):
    return f"{key}.quant_state.bitsandbytes__{code}"


def state_of(tensors, code):
    return json.loads(bytes(tensors[state_key(code)].tolist()))


def as_bytes(text):
    return torch.tensor(list(text.encode() if isinstance(text, str) else text), dtype=torch.uint8)


def decode(q):
    """The weight in fp32, from its stored entries."""
    tensors = q.state_dict("w")
    scales = tensors["w.absmax"]
    if q.nested:
        outer = tensors["w.nested_absmax"].repeat_interleave(256)[: len(scales)]
        offset = state_of(tensors, q.code)["nested_offset"]
        scales = tensors["w.nested_quant_map"][scales.long()] * outer + offset
    count = math.prod(q.shape)
    packed = tensors["w"].reshape(-1).view(torch.uint8).int()
    codes = torch.stack([packed >> 4, packed & 15], 1).reshape(-1)[:count]
    values = VALUES[q.code].to(q.device)[codes] * scales.repeat_interleave(q.block_size)[:count]
    return values.reshape(q.shape)


def encode(w, code, block_size):
    """The packed bytes and exact scales of `w`."""
    flat = w.float().cpu().reshape(-1)
    blocks = torch.nn.functional.pad(flat, (0, -len(flat) % block_size)).view(-1, block_size)
    absmax = blocks.abs().amax(1)
    scaled = (blocks * (1 / absmax[:, None]).nan_to_num()).reshape(-1)
    if code == "nf4":
        codes = torch.bucketize(scaled, THRESHOLDS[code])
    else:
        ranks = torch.bucketize(scaled.abs(), THRESHOLDS[code])
        codes = torch.tensor([0, 1, 6, 7, 4, 5, 2, 3])[ranks] + 8 * (scaled < 0)
    return (codes[0::2] * 16 + codes[1::2])[: (len(flat) + 1) // 2].to(torch.uint8), absmax


def random_weight(shape, device, dtype=torch.bfloat16, **options):
    """Its scales vary along both axes, so that a scale from the wrong block shows."""
    w = torch.randn(shape, device=device)
    spread = 0.25 + torch.rand(w.numel() // 32 + 1, device=device) * 2
    w *= spread.repeat_interleave(32)[: w.numel()].view(shape)
    return wf.quantize_4bit(w.to(dtype), **options)


def assert_same_bits(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[found.element_size()]
    assert torch.equal(found.view(bits).cpu(), expected.view(bits).cpu())


def assert_streams_agree(call, inputs):
    """Calls that run at once, each input's on its own stream, give what they give alone."""
    expected, streams = [call(x) for x in inputs], [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    results = []
    for x, stream in list(zip(inputs, streams, strict=True)) * 20:
        with torch.cuda.stream(stream):
            results.append(call(x))
    torch.cuda.synchronize()
    for y, alone in zip(results, expected * 20, strict=True):
        assert_same_bits(y, alone)


def relative_error(found, reference):
    return ((found.double() - reference.double()).norm() / reference.double().norm()).item()


def assert_product(y, a, q, bias=None, transpose=True):
    """Holds every element to a float64 reference, and a large result to the overall limit."""
    w = decode(q).double()
    w = w.t() if transpose else w
    reference = a.double() @ w + (0 if bias is None else bias.double())
    assert (y.shape, y.dtype, y.device) == (reference.shape, a.dtype, a.device)
    # The codebook's rounding errors add up like a random walk, and the result is rounded once.
    info = torch.finfo(a.dtype)
    walk = (a.double().square() @ w.square()).sqrt() * max(2 * info.eps, 2e-5)
    allowed = walk + reference.abs() * 0.51 * info.eps + info.tiny * info.eps
    wrong = ~((y.double() - reference).abs() <= allowed)
    assert not wrong.any(), f"{wrong.sum()} wrong, the first at {wrong.nonzero()[0].tolist()}"
    if y.numel() >= 256 and reference.norm() > 0:
        assert relative_error(y, reference) <= ERROR_LIMITS[a.dtype]


class Guarded:
    """A view inside memory that is otherwise all 0xFF bytes, which is NaN in every float type."""

    def __init__(self, shape, dtype, device, strides=None, offset=0):
        strides = strides or torch.empty(shape, device="meta").stride()
        reach = sum((size - 1) * step for size, step in zip(shape, strides, strict=True) if size)
        self.memory = torch.empty(reach + offset + 513, dtype=dtype, device=device)
        self.memory.view(torch.uint8).fill_(0xFF)
        self.view = self.memory.as_strided(shape, strides, 256 + offset)

    def assert_guards_intact(self):
        outside = self.memory.clone()
        inside = outside.as_strided(self.view.shape, self.view.stride(), self.view.storage_offset())
        inside.copy_(self.memory[0])
        assert outside.view(torch.uint8).eq(0xFF).all()


def guarded_copy(tensor, strides=None, offset=0):
    return Guarded(tensor.shape, tensor.dtype, tensor.device, strides, offset).view.copy_(tensor)


def with_packed_offset(q, offset):
    """The same weight, with its packed bytes `offset` past an aligned address."""
    tensors = q.state_dict("w")
    return wf.Weight4bit.from_state_dict(
        tensors | {"w": guarded_copy(q.packed, offset=offset)}, "w"
    )


def c_gemm(a, q, bias, out, transpose=True, batch_invariant=False):
    """Calls the C interface on views just as they are, with an unaligned, guarded workspace."""
    operands = [None if x is None else TORCH.describe(x, "x") for x in (a, bias, out)]
    operands.insert(1, q._describe())
    needed, flags = ctypes.c_size_t(), [not transpose, batch_invariant]
    query = _abi.workspace_options(0, (0, 0), flags)
    check(lib.wavefit_gemm_4bit_workspace(*operands, query, needed))
    workspace = Guarded((needed.value,), torch.uint8, a.device, offset=3)
    memory = workspace.view.data_ptr(), needed.value
    check(lib.wavefit_gemm_4bit(*operands, _abi.workspace_options(0, memory, flags)))
    workspace.assert_guards_intact()


def run(*command, cwd=None, check=True, **environment):
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


def run_python(code, **options):
    return run(sys.executable, "-c", code, **options)
