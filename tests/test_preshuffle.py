"""The preshuffled layout, its stored form, and the conversion to e4m3fnuz."""

import json
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from products import FITS, Draws
from safetensors.torch import load_file, save_file
from scaled import ELEMENT_TYPES, elements

import wavefit as wf
from support import ROOT, as_bytes, assert_same_bits, guarded_copy, running_on

E4M3 = torch.float8_e4m3fn


def in_cells(w):
    """The layout as a reshape and a permute of the padded bytes."""
    data = w.cpu().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    data = data.view(*w.shape[:-1], w.shape[-1] * w.itemsize)
    data = torch.nn.functional.pad(data, (0, -data.shape[-1] % 32, 0, -w.shape[-2] % 16))
    return (
        data.unflatten(-1, (-1, 16)).flatten(0, -3).unflatten(0, (-1, 16)).transpose(1, 2).flatten()
    )


def every_byte(device="cpu"):
    return torch.arange(256, device=device).to(torch.uint8)


def test_the_layout_and_its_inverse(place):
    draws = Draws(f"preshuffle {place}")
    with running_on(place) as device:
        for dtype in ELEMENT_TYPES * (1 if device != place else 8):
            shape = (*draws.choice([(), (), (3,)]), draws.size(40), draws.size(200))
            w = elements(shape, dtype, device, draws.choice("nnt"), draws.choice(FITS))
            p = wf.preshuffle(w)
            assert (p.shape, p.dtype, p.layout_version) == (shape, dtype, 1)
            assert_same_bits(p.data, in_cells(w))
            assert_same_bits(wf.unshuffle(p), w)


@pytest.mark.parametrize("shape", [(0, 64), (16, 0), (0, 16, 64)])
def test_an_empty_weight(shape, device):
    p = wf.preshuffle(torch.empty(shape, dtype=E4M3, device=device))
    assert (p.nbytes, wf.unshuffle(p).shape) == (0, shape)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((32, 128), E4M3), ((2, 16, 32), torch.bfloat16), ((2, 32, 96), torch.int8)],
)
def test_aiter_bytes_are_adopted(shape, dtype):
    w = elements(shape, dtype, "cpu")
    theirs = in_cells(w).view(dtype).view(shape)
    p = wf.PreshuffledWeight.from_aiter(theirs)
    assert p.data.data_ptr() == theirs.data_ptr()
    assert_same_bits(p.data, wf.preshuffle(w).data)


def test_a_shape_that_aiter_cannot_shuffle_is_refused():
    with pytest.raises(ValueError, match=r"\[24, 64\], but AITER's layout needs N"):
        wf.PreshuffledWeight.from_aiter(torch.empty(24, 64, dtype=E4M3))


def test_safetensors_and_pickles_keep_a_weight(tmp_path, device):
    w = elements((2, 19, 70), torch.float8_e5m2, device)
    p = wf.preshuffle(w)
    save_file(p.state_dict("up.weight"), tmp_path / "w.safetensors")
    tensors = load_file(tmp_path / "w.safetensors", device=device)
    assert "up.weight" not in tensors
    assert p.to(device) is p
    loaded = wf.PreshuffledWeight.from_state_dict(tensors, "up.weight")
    for other in (loaded, pickle.loads(pickle.dumps(p)), p.to("cpu", copy=True)):
        assert_same_bits(wf.unshuffle(other), w)


def test_a_stored_file_of_the_first_layout_loads():
    tensors = load_file(ROOT / "tests/data/preshuffled_v1.safetensors")
    counting = torch.arange(18 * 70) % 101
    for key, shape, dtype in [("int8", (18, 70), torch.int8), ("experts", (2, 18, 35), torch.half)]:
        p = wf.PreshuffledWeight.from_state_dict(tensors, key)
        assert_same_bits(wf.unshuffle(p), counting.view(shape).to(dtype))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layout_version": 2, "tile": 32}, "layout_version is 2, but this wavefit reads 1"),
        ({"shape": [17, 64]}, "has 1024 bytes of uint8, but needs 2048"),
        ({"shape": [1024]}, r"must be \[N, K\] or \[G, N, K\]"),
        ({"shape": [16, -1]}, "must be a list of sizes"),
        ({"shape": [2**40, 2**40]}, "the limit is"),
        ({"dtype": "float32"}, "dtype is 'float32'"),
        ({"extra": 1}, "'extra' is not part of the format"),
    ],
)
def test_a_damaged_checkpoint_is_refused(change, message):
    tensors = wf.preshuffle(torch.zeros(16, 64, dtype=E4M3)).state_dict("w")
    state = json.loads(bytes(tensors["w.preshuffled_state"].tolist()))
    tensors["w.preshuffled_state"] = as_bytes(json.dumps(state | change))
    with pytest.raises(ValueError, match=message):
        wf.PreshuffledWeight.from_state_dict(tensors, "w")


@pytest.mark.parametrize("offset", [0, 3])
def test_every_byte_keeps_its_value_in_fnuz(place, offset):
    with running_on(place) as device:
        w = guarded_copy(every_byte(device).repeat(3)[5:].view(7, 109), offset=offset).view(E4M3)
        scales = torch.rand(7, 1, device=device)
        converted, doubled = wf.to_fnuz(w, scales)
        p, _ = wf.to_fnuz(wf.preshuffle(w), scales)
        assert_same_bits(wf.unshuffle(p), converted)
    assert converted.dtype == torch.float8_e4m3fnuz
    found, expected = converted.cpu().double() * doubled.cpu(), (w.double() * scales).cpu()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_numpy_arrays():
    w = np.arange(20 * 40).reshape(20, 40).astype(np.uint8).view(ml_dtypes.float8_e4m3fn)[::-1]
    p = wf.preshuffle(w)
    assert (p.dtype, wf.unshuffle(p).tobytes()) == (w.dtype, w.tobytes())
    assert wf.to_fnuz(p, np.ones(1, np.float32))[0].dtype == ml_dtypes.float8_e4m3fnuz
    odd = wf.PreshuffledWeight.from_aiter(np.ones((16, 32), np.int8))
    assert (wf.unshuffle(odd) == 1).all()
