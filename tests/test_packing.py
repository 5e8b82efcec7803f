"""Packing, unpacking, dequantising and cutting."""

from dataclasses import replace

import pytest
import torch
from packed_weights import FORMATS, random_plain
from test_packed_gemm import at, each_format

import wavefit as wf


def on_cpu(plain):
    return replace(plain, **{k: x.cpu() for k, x in vars(plain).items() if torch.is_tensor(x)})


def assert_same_bits(parts, plain):
    for name, found in parts._asdict().items():
        given = getattr(plain, name)
        assert (found is None) == (given is None), name
        if given is not None:
            assert found.dtype == given.dtype
            assert torch.equal(found.view(torch.uint8), given.contiguous().view(torch.uint8)), name


@each_format
@pytest.mark.parametrize("shape", [(19, 259), (2, 5, 128)])
def test_a_weight_keeps_its_bits_and_values(form, shape, place):
    device, context = at(place)
    plain = random_plain(shape, device, **form)
    with context:
        q = plain.pack()
        parts, values = q.unpack(), wf.dequantize_4bit(q, dtype=torch.float32)
        rounded = wf.dequantize_4bit(q, dtype=torch.bfloat16)
    assert_same_bits(parts, plain)
    assert torch.equal(values, plain.values().float())
    assert torch.equal(rounded, values.bfloat16())
    # The same bytes on every device, up to the padding of the allocation.
    assert torch.equal(q.packed[:-16].cpu(), on_cpu(plain).pack().packed[:-16])


@pytest.mark.parametrize("name", ["int4 act-order", "nvfp4"])
def test_two_codes_to_a_byte(name, place):
    device, context = at(place)
    plain = random_plain((7, 201), device, **FORMATS[name])
    padded = torch.nn.functional.pad(plain.codes, (0, 1))
    with context:
        parts = plain.pack().unpack(nibbles=True)
        q = wf.pack_4bit(**parts._asdict(), code=plain.code, group_size=plain.group, k=201)
    assert torch.equal(parts.codes, padded[:, ::2] | padded[:, 1::2] << 4)
    assert_same_bits(q.unpack(), plain)


@each_format
def test_shards(form, place):
    device, context = at(place)
    plain = random_plain((3, 21, 700), device, **form)
    q, values = plain.pack(), plain.values().float()
    cuts = [(0, 1, 2), (1, 3, 17), (-2, 20, 1)]
    if plain.order is None:
        cuts.append((2, 37, 300) if plain.group == 700 else (2, plain.group, 700 - plain.group))
    with context:
        shards = [q.shard(*cut) for cut in cuts]
    for shard, cut in zip(shards, cuts, strict=True):
        assert torch.equal(wf.dequantize_4bit(shard, dtype=torch.float32), values.narrow(*cut))


@pytest.mark.parametrize(
    ("name", "cut", "message"),
    [
        ("int4", (1, 64, 128), "must start at a multiple of 128"),
        ("int4", (0, 30, 8), "does not lie in a weight of shape"),
        ("int4", (0, -1, 8), "does not lie in a weight of shape"),
        ("int4 act-order", (1, 0, 96), "act-order cannot be cut along K"),
    ],
)
def test_a_bad_cut_is_refused(name, cut, message):
    with pytest.raises(ValueError, match=message):
        random_plain((32, 384), **FORMATS[name]).pack().shard(*cut)
