"""Which family of FP8 types a device multiplies."""

import torch

from wavefit._devices import native_fp8


def multiplies_fnuz(device: torch.device) -> bool:
    """Whether the kernels that run on `device` now are those of gfx942."""
    if device.type != "cuda":
        return native_fp8(None).endswith("fnuz")
    return bool(torch.version.hip) and native_fp8(device.index).endswith("fnuz")


# As torch.compiler.assume_constant_result does, which would import the whole compiler.
multiplies_fnuz._dynamo_marked_constant = True  # type: ignore[attr-defined]
