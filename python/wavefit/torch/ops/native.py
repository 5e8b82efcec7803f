"""Loads the C++ operators of bindings/torch, which skip the Python binding's work on each call."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wavefit._library import cmake_prefix
from wavefit._simulation import select

_register = ctypes.CDLL(str(cmake_prefix() / "lib/libwavefit_torch.so")).wavefit_torch_register
_register.restype = ctypes.c_char_p
if failure := _register():
    raise ImportError(
        f"wavefit.torch needs PyTorch 2.10 or later, but {torch.__version__} lacks or refused "
        f"{failure.decode()}"
    )

_library = torch.library.Library("wavefit_native", "IMPL")


def _operator(name: str) -> Callable[..., Tensor | None]:
    """It gives None for a call that the Python binding must make, or refuse with the reason."""
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    operator: Callable[..., Tensor | None] = getattr(torch.ops.wavefit_native, name).default._op

    def call(*arguments: Any) -> Tensor | None:
        select()
        try:
            return operator(*arguments)
        except RuntimeError:  # an argument does not fit the schema
            return None

    return call


gemm = _operator("gemm")
gemm_4bit = _operator("gemm_4bit")
gemm_packed = _operator("gemm_packed")
gemm_8bit = _operator("gemm_8bit")
scaled_gemm = _operator("scaled_gemm")
unshuffle = _operator("unshuffle")
