"""The device that a command times on."""

import argparse
import importlib.util
import sys

import wavefit


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu, cuda:0 or hip:0; by default the first GPU")


def choose_device(wanted: str | None) -> wavefit.Device:
    can_time_gpu = wanted != "cpu" and _torch_has_gpu()
    backends = wavefit.backends()
    devices = {device.id: device for backend in backends for device in backend.devices}
    if wanted is None:
        gpus = [name for name in devices if name != "cpu"]
        if gpus and not can_time_gpu:
            print("Timing a GPU needs PyTorch built for it, so this is the CPU.", file=sys.stderr)
        return devices[gpus[0] if gpus and can_time_gpu else "cpu"]
    device = devices.get(wanted) or devices.get(f"{wanted}:0")
    if device is None:
        why = [
            f" ({problem})" for b in backends if wanted.startswith(b.name) for problem in b.problems
        ]
        raise ValueError(
            f"--device is {wanted!r}, but this machine has {', '.join(devices)}{''.join(why)}"
        )
    if device.id != "cpu" and not can_time_gpu:
        raise ValueError(f"--device is {wanted!r}, but timing a GPU needs PyTorch built for it")
    return device


def arch_to_plan_for(device: wavefit.Device) -> str | None:
    """None plans with the first GPU's own count of compute units, which a name would not give."""
    return None if device.id.endswith(":0") else device.arch


def synchronize(device: wavefit.Device) -> None:
    if device.id != "cpu":
        import torch

        torch.cuda.synchronize(device.torch_device)


def _torch_has_gpu() -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()
