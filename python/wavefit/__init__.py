"""GPU kernels for low-precision language models, with no performance cliffs.

Operations take PyTorch tensors on any device, or NumPy arrays, and return the same kind.
Importing this package does not import PyTorch; `wavefit.torch` does, on first use.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from wavefit import _tracing
from wavefit._decoder import decode_attention, merged_gemm_4bit, rms_norm, swiglu
from wavefit._devices import Backend, Device, backends, fp8_dtype, init
from wavefit._eight_bit import cast_transpose, quantize_8bit
from wavefit._four_bit import dequantize_4bit, gemm_4bit, linear, quantize_4bit
from wavefit._gemm import gemm, gemm_list, grouped_gemm
from wavefit._library import cmake_prefix, version
from wavefit._moe import moe
from wavefit._packed import PackedWeight, pack_4bit, pack_8bit
from wavefit._plans import Plan, plan
from wavefit._preshuffled import PreshuffledWeight, preshuffle, unshuffle
from wavefit._scaled import scaled_gemm, to_fnuz
from wavefit._simulation import Report, simulate
from wavefit._transpose import transpose
from wavefit._weight4bit import Weight4bit

if TYPE_CHECKING:
    from wavefit import torch as torch

__version__ = version()
_tracing.tracer.load = lambda: importlib.import_module("wavefit.torch")

__all__ = [
    "Backend",
    "Device",
    "PackedWeight",
    "Plan",
    "PreshuffledWeight",
    "Report",
    "Weight4bit",
    "backends",
    "cast_transpose",
    "cmake_prefix",
    "decode_attention",
    "dequantize_4bit",
    "fp8_dtype",
    "gemm",
    "gemm_4bit",
    "gemm_list",
    "grouped_gemm",
    "init",
    "linear",
    "merged_gemm_4bit",
    "moe",
    "pack_4bit",
    "pack_8bit",
    "plan",
    "preshuffle",
    "quantize_4bit",
    "quantize_8bit",
    "rms_norm",
    "scaled_gemm",
    "simulate",
    "swiglu",
    "to_fnuz",
    "transpose",
    "unshuffle",
]


def __getattr__(name: str) -> ModuleType:
    if name == "torch":
        return importlib.import_module("wavefit.torch")
    raise AttributeError(f"module 'wavefit' has no attribute {name!r}")
