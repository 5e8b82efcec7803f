"""wavefit in PyTorch: `torch.ops.wavefit.*`, functions with gradients, and modules."""

from wavefit.torch import _tracer, functional
from wavefit.torch._convert import convert
from wavefit.torch._linear4bit import Linear4bit
from wavefit.torch._linear_fp8 import LinearFP8

__all__ = [
    "Linear4bit",
    "LinearFP8",
    "convert",
    "functional",
]

_tracer.install()
