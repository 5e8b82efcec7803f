"""PyTorch modules on wavefit's kernels."""

from wavefit.torch._convert import convert
from wavefit.torch._linear4bit import Linear4bit

__all__ = ["Linear4bit", "convert"]
