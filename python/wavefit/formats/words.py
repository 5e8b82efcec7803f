"""The int32 words in which checkpoints keep integer codes, and their act-order."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn.functional import pad

from wavefit._packed_format import GROUP_MULTIPLE
from wavefit.formats.base import UnsupportedFormatError

SCHEMES = {4: "int4", 8: "w8a16"}
"""By the width of the codes."""


def as_bytes(words: Tensor) -> Tensor:
    """The lowest bits of a word come first, so its bytes are codes, or pairs of nibbles."""
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def as_words(data: Tensor) -> Tensor:
    padded = pad(data, (0, -data.shape[1] % 4)).contiguous()
    return padded.flatten().view(torch.int32).view(len(data), -1)


def fields_of(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` of each row, a byte each."""
    data = as_bytes(words)
    return (torch.stack([data & 15, data >> 4], -1).flatten(1) if bits == 4 else data)[:, :count]


def words_of(fields: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return as_words(fields)
    fields = pad(fields, (0, fields.shape[1] % 2))
    return as_words(fields[:, ::2] | fields[:, 1::2] << 4)


def word_count(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)


def order_of(g_idx: Tensor | None, group_size: int, key: str) -> Tensor | None:
    """None where the groups are runs of columns, whatever the config says of act-order."""
    if g_idx is None or (g_idx == -1).all():  # compressed-tensors' mark for none
        return None
    runs = torch.arange(len(g_idx)) // group_size
    if (g_idx == runs).all():
        return None
    groups, order = torch.sort(g_idx, stable=True)
    if (groups != runs).any():
        raise ValueError(f"{key!r} must put {group_size} columns in each group, but does not")
    return order.int()


def is_shuffled(order: Tensor | None) -> bool:
    return order is not None and bool((order.diff() < 0).any())


def g_idx_of(order: Tensor | None, columns: int, group_size: int) -> Tensor:
    places = torch.arange(columns) if order is None else order.argsort()
    return (places // group_size).int()


def checked_bits(bits: object, name: str, allowed: Collection[int] = (4, 8)) -> int:
    if type(bits) is not int or bits not in allowed:
        raise UnsupportedFormatError(f"{name} {bits!r}-bit")
    return bits


def checked_group(size: object, name: str) -> int:
    """-1 stands for all of K."""
    if type(size) is not int or not (size == -1 or size % GROUP_MULTIPLE == 0 < size):
        raise UnsupportedFormatError(f"{name} group_size={size!r}")
    return size
