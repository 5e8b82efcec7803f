"""Reads and writes quantised checkpoints. It needs PyTorch, and not transformers."""
