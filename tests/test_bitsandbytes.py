"""Exchanges checkpoints with the real package, both ways."""

import pytest
import torch
from safetensors.torch import load, save

import wavefit as wf
from support import BLOCK_SIZES, DTYPES, VALUES, assert_same_bits, decode, relative_error

bnb = pytest.importorskip("bitsandbytes")

FORMATS = pytest.mark.parametrize(
    ("code", "nested"), [("nf4", True), ("nf4", False), ("fp4", True), ("fp4", False)]
)
CASES = [
    *[((96, 200), DTYPES[i % 3], size) for i, size in enumerate(BLOCK_SIZES)],
    *[((33, 77), dtype, 64) for dtype in DTYPES],
    ((3, 40, 64), torch.bfloat16, 64),
]


def through_a_file(tensors, device):
    return {name: tensor.to(device) for name, tensor in load(save(tensors)).items()}


def their_checkpoint(w, code, block_size, nested, storage=torch.uint8):
    packed, state = bnb.functional.quantize_4bit(
        w, blocksize=block_size, quant_type=code, compress_statistics=nested, quant_storage=storage
    )
    entries = {f"w.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
    return {"w": packed, **entries}


def their_values(tensors, device):
    entries = {name[2:]: tensor for name, tensor in tensors.items() if name != "w"}
    state = bnb.functional.QuantState.from_dict(entries, device)
    return bnb.functional.dequantize_4bit(tensors["w"], state)


def assert_same_values(ours, theirs):
    # FP4's code 8 is -0 in their kernels, but +0 in their fallback for odd shapes.
    assert_same_bits(ours + 0.0, theirs + 0.0)


@FORMATS
def test_what_they_save_decodes_bit_for_bit(device, code, nested):
    for shape, dtype, block_size in CASES:
        w = torch.randn(shape, device=device).to(dtype)
        tensors = through_a_file(their_checkpoint(w, code, block_size, nested), device)
        q = wf.Weight4bit.from_state_dict(tensors, "w")
        assert (q.shape, q.dtype, q.code, q.block_size, q.nested) == (
            shape,
            dtype,
            code,
            block_size,
            nested,
        )
        assert_same_values(wf.dequantize_4bit(q), their_values(tensors, device))
        saved = q.state_dict("w")
        assert saved.keys() == tensors.keys()
        for name, tensor in tensors.items():
            assert_same_bits(saved[name], tensor)


@FORMATS
def test_what_we_save_they_decode_bit_for_bit(device, code, nested):
    for shape, dtype, block_size in CASES:
        w = torch.randn(shape, device=device).to(dtype)
        q = wf.quantize_4bit(w, code=code, block_size=block_size, nested=nested)
        theirs = their_values(through_a_file(q.state_dict("w"), device), device)
        assert_same_values(wf.dequantize_4bit(q), theirs)


@FORMATS
def test_both_quantise_alike(device, code, nested):
    w = torch.randn(256, 512, device=device)
    theirs = their_checkpoint(w, code, 64, nested)
    ours = wf.quantize_4bit(w, code=code, nested=nested)
    values = [VALUES[code][packed.cpu().long() & 15] for packed in (ours.packed, theirs["w"])]
    assert (values[0] != values[1]).float().mean() < 1e-4
    their_error = relative_error(their_values(theirs, device), w)
    assert relative_error(decode(ours), w) <= 1.001 * their_error
    if nested:
        assert_same_bits(ours.state_dict("w")["w.nested_quant_map"], theirs["w.nested_quant_map"])


@pytest.mark.parametrize("storage", DTYPES)
def test_their_other_storage_types(device, storage):
    tensors = their_checkpoint(torch.randn(16, 128, device=device).half(), "nf4", 64, True, storage)
    q = wf.Weight4bit.from_state_dict(through_a_file(tensors, device), "w")
    assert_same_bits(wf.dequantize_4bit(q), their_values(tensors, device))
    assert_same_bits(q.state_dict("w")["w"], tensors["w"])


def test_the_two_layers_load_each_others_state(device):
    arguments = 192, 80, True, torch.float32, True, "nf4"
    theirs = bnb.nn.Linear4bit(*arguments).to(device)
    ours = wf.torch.Linear4bit(*arguments, device=device)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(5, 192, device=device)
    with torch.no_grad():
        assert relative_error(ours(x), theirs(x)) < 1e-5

        state = ours.state_dict()
        entries = {name: tensor for name, tensor in state.items() if name.startswith("weight.")}
        theirs.weight = bnb.nn.Params4bit.from_prequantized(
            state["weight"],
            {name[7:]: t for name, t in entries.items()},
            device=device,
            module=theirs,
        )
        assert relative_error(ours(x), theirs(x)) < 1e-5
