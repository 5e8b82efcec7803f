"""The back ends, and their devices."""

import ctypes
import re
import sys
from dataclasses import dataclass

from wavefit import _abi
from wavefit._library import check, last_error, lib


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
    return [_probe(name, kind) for name, kind in _abi.DEVICE_TYPES.items()]


def init(device: object) -> None:
    """Loads every kernel for a device such as "cuda:0" now, instead of on its first use."""
    match = re.fullmatch(r"([a-z]+)(?::(\d{1,9}))?", str(device))
    if match is None or match[1] not in _abi.DEVICE_TYPES:
        raise ValueError(f"device is {device!r}, but must be like 'cpu' or 'cuda:0'")
    rocm = "torch" in sys.modules and sys.modules["torch"].version.hip
    kind = "hip" if match[1] == "cuda" and rocm else match[1]
    check(lib.wavefit_init(_abi.Device(_abi.DEVICE_TYPES[kind], int(match[2] or 0))))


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
