"""The HIP back end, against a recording stand-in and against real runtimes with no device."""

import ctypes.util
import os
import re
import shutil
from types import SimpleNamespace

import pytest
import torch

import wavefit as wf
from support import HIP_BUILDS, NATIVE, if_built, needs_hip_build, run_python
from wavefit import _torch_arrays

pytestmark = [pytest.mark.subprocess, needs_hip_build]
STAND_IN = NATIVE / "tests/native/libamdhip64.so.7"

# The addresses are never read, since the stand-in runs nothing.
CALLS = """
import wavefit as wf
from wavefit import _abi
from wavefit._library import last_error, lib

def product(index, stream, n=4096):
    device, far = (10, index), 1 << 40
    a = _abi.tensor(4096, 1, device, (1, 64), (64, 1))
    out = _abi.tensor(far, 1, device, (1, n), (n, 1))
    weight = _abi.weight_4bit("nf4", 64, device, (n, 64), [(2 * far, 32 * n), (3 * far, 4 * n)])
    options = _abi.workspace_options(stream, (0, 0))
    return lib.wavefit_gemm_4bit(a, weight, None, out, options)
"""


def with_stand_in(targets, code, **environment):
    preload = f"import ctypes; hip = ctypes.CDLL({str(STAND_IN)!r})\n"
    return run_python(preload + CALLS + code, HIP_STAND_IN_TARGETS=targets, **environment).stdout


def test_devices_are_found_in_the_copy_that_is_already_loaded():
    output = with_stand_in("gfx942:sramecc+:xnack- gfx1201 gfx906", "print(wf.backends()[2])")
    assert (
        "id='hip:0', name='Stand-in 0', arch='gfx942', compute_units=40, shared_bytes=65536"
        in output
    )
    assert "id='hip:1', name='Stand-in 1', arch='gfx1201', compute_units=41" in output
    assert "hip:2: this GPU is gfx906" in output


def test_chiplets_and_bandwidth_come_from_the_device():
    def plan(**environment):
        code = """
from wavefit._tuning import Trial
trial = Trial()
print(trial.run(lambda: wf.plan("gemm", (16, 8192, 8192))).reasons, trial.candidates()[0].estimate)
"""
        reasons, _, estimate = with_stand_in("gfx942", code, **environment).strip().rpartition(" ")
        return reasons, float(estimate)

    assert "each of the 6 chiplets" in plan(HIP_STAND_IN_10018="6")[0]
    # ROCm 6 is not asked. The stand-in's 40 compute units fill more than one chiplet of 38.
    assert (
        "each of the 2 chiplets" in plan(HIP_STAND_IN_10018="6", HIP_STAND_IN_VERSION="60400000")[0]
    )
    assert plan(HIP_STAND_IN_59="1024")[1] > 2 * plan(HIP_STAND_IN_59="8192")[1]


def test_a_card_whose_code_would_not_load_is_refused_when_it_is_listed():
    listing = "print(wf.backends()[2].devices, wf.backends()[2].problems)"
    old, new = (
        with_stand_in("gfx1102", listing, HIP_STAND_IN_VERSION=str(version))
        for version in (60342131, 60443482)
    )
    assert old.startswith("[] ")
    if "gfx11-generic" in HIP_BUILDS:
        assert "needs ROCm 6.4 and the runtime is 6.3" in old
        assert "arch='gfx1100'" in new
    else:
        assert "add gfx11-generic to WAVEFIT_HIP_TARGETS" in new


@pytest.mark.parametrize("call", ["wf.plan('gemm', (8, 8, 8))", "wf.backends()", "wf.fp8_dtype()"])
def test_pytorchs_own_runtime_is_used_even_before_pytorch_is_imported(tmp_path, call):
    for folder in ("torch/lib", "rocm/lib"):
        (tmp_path / folder).mkdir(parents=True)
        shutil.copy(STAND_IN, tmp_path / folder)
    (tmp_path / "torch/__init__.py").touch()
    code = f"import wavefit as wf; {call}; print(open('/proc/self/maps').read())"
    environment = {"ROCM_PATH": str(tmp_path / "rocm"), "HIP_STAND_IN_TARGETS": "gfx950"}
    maps = run_python(code, cwd=tmp_path, CUDA_VISIBLE_DEVICES="", **environment).stdout
    assert set(re.findall(r"(\w+)/lib/libamdhip64", maps)) == {"torch"}


def test_the_runtime_is_found_under_rocm_path(tmp_path):
    (tmp_path / "lib").symlink_to(STAND_IN.parent)
    code = "import wavefit as wf; print(wf.backends()[2])"
    assert (
        "arch='gfx950'"
        in run_python(code, ROCM_PATH=str(tmp_path), HIP_STAND_IN_TARGETS="gfx950").stdout
    )


# The chips' numbers are LLVM's EF_AMDGPU_MACH values.
@pytest.mark.parametrize(
    ("code", "target", "chip"),
    [
        if_built("gfx942", "gfx942", 0x4C),
        if_built("gfx950", "gfx950", 0x4F),
        if_built("gfx1100", "gfx1100", 0x41),
        if_built("gfx1201", "gfx1201", 0x4E),
        if_built("gfx11-generic", "gfx1151", 0x54),
        if_built("gfx12-generic", "gfx1200", 0x59),
    ],
)
def test_every_kernel_is_in_the_code_for_its_card(target, code, chip):
    loads = with_stand_in(target, "wf.init('hip:0'); wf.init('hip:0')").splitlines()
    built, all_modules = (
        {path.name.split(".")[0] for path in NATIVE.glob(f"hip/*.{name}.hsaco")}
        for name in (code, "gfx942")
    )
    only_cdna = {"gemm_portable_large", "gemm_portable_wide", "packed_wave_tall"}
    only_cdna |= {"gemm_scaled_large", "gemm_scaled_sliced"}
    assert all_modules - built == (set() if code.startswith("gfx9") else only_cdna)
    assert loads == [f"load device=0 machine=224 chip={chip:#x}"] * len(built)


def test_a_launch_follows_its_plan_on_its_device_and_stream():
    code = "assert product(1, 77) == product(1, 0, 100) == 0\n"
    code += "now = ctypes.c_int(); hip.hipGetDevice(ctypes.byref(now)); assert now.value == 0"
    shared = wf.plan("gemm4", (1, 4096, 64), arch="gfx1201").shared_bytes
    launch = "launch gemm4_simt_m1_n1_bf16 device=1"
    assert with_stand_in("gfx942 gfx1201", code).splitlines() == [
        "load device=1 machine=224 chip=0x4e",
        f"{launch} grid=1025,1,1 threads=128,1,1 shared={shared} stream=77 first=4096",
        f"{launch} grid=25,1,1 threads=128,1,1 shared={shared} stream=0 first=4096",
    ]


def test_a_huge_transpose_is_launched_in_slices():
    code = "x, y = (_abi.tensor(at, 9, (10, 0), [2**19] * 2, (2**19, 1)) for at in (16, 2**41))\n"
    output = with_stand_in("gfx950", code + "assert lib.wavefit_transpose(x, None, y, None) == 0")
    plan = wf.plan("transpose", (2**19, 2**19), "int8", arch="gfx950")
    assert [int(size) for size in re.findall(r"grid=(\d+)", output)] == [
        plan.workgroups,
        plan.parameters["tiles"] - plan.workgroups,
    ]


def test_failures_come_back_as_statuses():
    output = with_stand_in(
        "gfx942", "print(product(0, 13), last_error()); print(product(1, 0), last_error())"
    )
    assert "5 HIP could not launch gemm_codebook_wave_m16_bf16: hipErrorLaunchFailure" in output
    assert "1 the device index is 1" in output


@pytest.mark.skipif(os.path.exists("/dev/kfd"), reason="this machine has an AMD GPU")
def test_a_real_runtime_with_no_device_says_so():
    library = os.environ.get("WAVEFIT_TEST_HIP_RUNTIME") or ctypes.util.find_library("amdhip64")
    if library is None:
        pytest.skip("no HIP runtime is installed")
    code = f"import ctypes; ctypes.CDLL({library!r})\n"
    code += "import wavefit as wf; print(wf.backends()[2].problems)"
    assert run_python(code).stdout == "['the HIP runtime found no AMD GPU']\n"


def test_tensors_of_pytorch_for_rocm_go_to_hip(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(_torch_arrays, "_placements", {})
    tensor = SimpleNamespace(device=torch.device("cuda:3"))
    assert _torch_arrays.TORCH.placement(tensor, "x").id == (10, 3)


def test_checked_offsets_are_read_on_their_stream_unless_it_is_captured():
    code = """
import ctypes, os
os.environ["WAVEFIT_CHECK"] = "1"
ends, device = (ctypes.c_int32 * 2)(5, 3), (10, 1)
a, out = (_abi.tensor(at, 1, device, (8, 8), (8, 1)) for at in (4096, 8192))
b = _abi.tensor(12288, 1, device, (2, 8, 8), (64, 8, 1))
offs = _abi.tensor(ctypes.addressof(ends), _abi.INT32, device, (2,), (1,))
for stream in (7, 14):
    status = lib.wavefit_grouped_gemm(a, b, offs, None, out, _abi.workspace_options(stream, (0, 0)))
    assert status == (stream == 7) and "offs[1] is 3" in last_error()
"""
    lines = with_stand_in("gfx942 gfx942", code).splitlines()
    assert lines[:2] == ["copy device=1 bytes=8 stream=7", "wait device=1 stream=7"]
    assert {line.split()[0] for line in lines[2:]} == {"load", "launch"}
    assert "stream=14" in lines[-1]
