"""Quantised weights, and the layers that hold them."""
