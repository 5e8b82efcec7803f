"""Registers torch.ops.wavefit.*."""

from wavefit.torch.ops import dense, four_bit, layouts, scaled

__all__ = ["dense", "four_bit", "layouts", "scaled"]
