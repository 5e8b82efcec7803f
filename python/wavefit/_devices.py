"""The back ends, and their devices."""

import ctypes
import functools
import importlib.util
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from wavefit import _abi, _simulation
from wavefit._library import c_text, check, last_error, lib


@dataclass(frozen=True)
class Device:
    id: str
    """Such as "cpu", "cuda:0" or "hip:0"."""
    name: str
    arch: str
    compute_units: int
    shared_bytes: int

    @property
    def torch_device(self) -> str:
        """PyTorch for ROCm calls AMD's GPUs "cuda" too."""
        return self.id.replace("hip", "cuda")


@dataclass(frozen=True)
class Backend:
    name: str
    devices: list[Device]
    problems: list[str]
    """Why it has no devices, or why some cannot be used."""


def backends() -> list[Backend]:
    """Every back end, with the devices that it can use on this machine."""
    prepare()
    return [_probe(name, kind) for name, kind in _abi.DEVICE_TYPES.items()]


def init(device: object) -> None:
    """Loads every kernel for a device such as "cuda:0" now, instead of on its first use."""
    match = re.fullmatch(r"([a-z]+)(?::(\d{1,9}))?", str(device))
    if match is None or match[1] not in _abi.DEVICE_TYPES:
        raise ValueError(f"device is {device!r}, but must be like 'cpu' or 'cuda:0'")
    prepare()
    rocm = sys.modules["torch"].version.hip if "torch" in sys.modules else _load_pytorchs_hip()
    kind = "hip" if match[1] == "cuda" and rocm else match[1]
    check(lib.wavefit_init(_abi.Device(_abi.DEVICE_TYPES[kind], int(match[2] or 0))))


def fp8_dtype(arch: str | None = None) -> str:
    """The name of the e4m3 type that `arch` multiplies: by default the first GPU, or the CPU."""
    prepare()
    code = ctypes.c_int32()
    check(lib.wavefit_fp8_dtype(None if arch is None else c_text(arch, "arch"), code))
    return next(name for name, known in _abi.FP8_DTYPES.items() if known == code.value)


def native_fp8(hip_index: int | None) -> str:
    """That of an AMD GPU, or with None that of whatever now runs calls on the CPU."""
    if hip_index is not None:
        return _fp8_of_hip(hip_index)
    return fp8_dtype() if _simulation.select() else "float8_e4m3fn"


@functools.cache
def _fp8_of_hip(index: int) -> str:
    info = _abi.DeviceInfo(ctypes.sizeof(_abi.DeviceInfo))
    check(lib.wavefit_describe_device(_abi.Device(_abi.DEVICE_TYPES["hip"], index), info))
    return fp8_dtype(info.arch.decode())


def prepare() -> None:
    """Before a call that has no operands, and so looks for a device itself."""
    _load_pytorchs_hip()
    _simulation.select()


@functools.cache
def _load_pytorchs_hip() -> bool:
    """Streams belong to one copy of the runtime, and the library takes one that is loaded."""
    # The second is where AMD's own wheels of PyTorch have it.
    for package in ("torch", "_rocm_sdk_core"):
        spec = None if package in sys.modules else importlib.util.find_spec(package)
        imported = getattr(sys.modules.get(package), "__path__", [])
        for folder in imported if spec is None else spec.submodule_search_locations or []:
            for path in sorted(Path(folder, "lib").glob("libamdhip64.so*")):
                ctypes.CDLL(str(path))
                return True
    return False


def _probe(name: str, kind: int) -> Backend:
    count = ctypes.c_int32()
    if lib.wavefit_device_count(kind, count):
        return Backend(name, [], [last_error()])
    backend = Backend(name, [], [])
    for index in range(count.value):
        label = name if name == "cpu" else f"{name}:{index}"
        info = _abi.DeviceInfo(ctypes.sizeof(_abi.DeviceInfo))
        if lib.wavefit_describe_device(_abi.Device(kind, index), info):
            backend.problems.append(f"{label}: {last_error()}")
        else:
            facts = info.name.decode(), info.arch.decode(), info.compute_units, info.shared_bytes
            backend.devices.append(Device(label, *facts))
    return backend
