"""Packing, unpacking, dequantising and cutting."""

import copy
import json
import pickle
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from packed_weights import FORMATS, random_plain
from test_packed_gemm import at, each_format

import wavefit as wf
from support import as_bytes, relative_error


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


@each_format
def test_a_state_dict_has_plain_codes_and_restores_the_weight(form, device):
    plain = random_plain((2, 5, 131), device, **form)
    q = plain.pack()
    state = q.state_dict("w")
    assert state["w"].shape == (2, 5, 131 if plain.code == "int8" else 66)
    assert torch.equal(state["w.scales"].view(plain.scales.dtype).float(), plain.scales.float())
    restored = wf.PackedWeight.from_state_dict(state, "w")
    for other in (restored, pickle.loads(pickle.dumps(q)), copy.copy(q), q.to("cpu").to(device)):
        assert_same_bits(other.unpack(), plain)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version is 2, but this wavefit reads 1"),
        ({"format": "int5 bfloat16"}, "code is 'int5'"),
        ({"format": "int4 bfloat16 zeros"}, "'w.zeros' is missing"),
        ({"shape": [8, 128]}, "'w' has shape [8, 128], but must have [8, 64]"),
        ({"shape": [8, "256"]}, "a size is '256'"),
        ({"group_size": 64}, "'w.scales' has shape [8, 2], but must have [8, 4]"),
    ],
)
def test_a_state_that_disagrees_is_refused(change, message):
    state = random_plain((8, 256), code="int4").pack().state_dict("w")
    fields = json.loads(bytes(state["w.packed_state"].tolist())) | change
    state["w.packed_state"] = as_bytes(json.dumps(fields))
    with pytest.raises(ValueError, match=re.escape(message)):
        wf.PackedWeight.from_state_dict(state, "w")


def as_numpy(x):
    name = str(x.dtype).removeprefix("torch.")
    return x.view(torch.uint8).numpy().view(getattr(ml_dtypes, name, name))


@each_format
def test_numpy_arrays(form):
    plain, a = random_plain((9, 200), **form), torch.randn(3, 200)
    arrays = {name: as_numpy(x) for name, x in vars(plain).items() if torch.is_tensor(x)}
    q = pickle.loads(pickle.dumps(replace(plain, **arrays).pack()))
    y = wf.linear(a.numpy(), q)
    assert isinstance(y, np.ndarray)
    assert relative_error(torch.from_numpy(y), a.double() @ plain.values().T) < 1e-5


def spoiled(x, value):
    x = x.float()
    x.view(-1)[3] = value
    return x


FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("name", "field", "change", "message"),
    [
        ("int4", "codes", lambda x: spoiled(x, 16).byte(), "codes holds 16, but must be from 0"),
        ("int4", "codes", lambda x: x.char(), "codes is int8, but must be uint8"),
        ("int4", "codes", lambda x: x[0], "both must have two axes, or three"),
        ("int4", "scales", lambda x: x.double(), "scales is float64"),
        ("int4", "scales", lambda x: x[1:], "scales has shape [7, 3], but must have [8, 3]"),
        ("int4", "scales", lambda x: as_numpy(x), "scales is a ndarray"),
        ("int4", "group", lambda _: 48, "group size is 48, but must be a multiple of 32"),
        ("int4", "group", lambda _: 0, "group_size is 0"),
        ("int4", "code", lambda _: "nf4", "code is 'nf4'"),
        ("int4", "global_scale", lambda _: torch.ones(1), "is for nvfp4, not int4"),
        ("int4 act-order", "zeros", lambda x: spoiled(x, 200).byte(), "zeros holds 200"),
        ("int4 act-order", "order", lambda x: spoiled(x, x[0]).int(), "from 0 to 383 once"),
        ("int4 act-order", "order", lambda x: x + 1, "from 0 to 383 once"),
        ("int4 act-order", "order", lambda x: x.long(), "order is int64, but must be int32"),
        ("mxfp4", "zeros", lambda _: torch.zeros(8, 12).byte(), "mxfp4 has no zero points"),
        ("mxfp4", "scales", lambda x: x.half(), "scales is float16, but must be uint8"),
        ("nvfp4", "scales", lambda x: spoiled(x, -1).to(FP8), "a NaN or a negative value"),
        ("nvfp4", "scales", lambda x: spoiled(x, torch.nan).to(FP8), "a NaN or a negative value"),
        ("nvfp4", "global_scale", lambda x: spoiled(x, torch.inf), "must be finite"),
        ("nvfp4", "global_scale", lambda x: -x, "not negative"),
        ("nvfp4", "global_scale", lambda x: x[:3], "has shape [3], but must have [1] or [8]"),
    ],
)
def test_bad_parts_are_refused(device, name, field, change, message):
    plain = random_plain((8, 384), **FORMATS[name])
    plain = replace(plain, **{field: change(getattr(plain, field))})
    moved = {key: x.to(device) for key, x in vars(plain).items() if torch.is_tensor(x)}
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        replace(plain, **moved).pack()


def test_groups_that_do_not_divide_need_their_size():
    plain = random_plain((8, 191), code="int4", group=96)
    with pytest.raises(ValueError, match="2 groups, which do not divide K = 191"):
        wf.pack_4bit(plain.codes, plain.scales, code="int4")


def test_one_global_scale_for_each_matrix():
    plain = random_plain((3, 3, 32), code="nvfp4")
    q = replace(plain, global_scale=plain.global_scale[:, :1]).pack()
    assert torch.equal(q.unpack().global_scale, plain.global_scale[:, :1].expand(3, 3))
