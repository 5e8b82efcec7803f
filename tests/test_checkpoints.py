import copy
import json
import pickle
import re
import tracemalloc

import pytest
import torch
from safetensors.torch import load_file

import wavefit as wf
from support import ROOT, as_bytes, assert_same_bits, decode, random_weight, state_key, state_of

STATE = state_key("nf4")
KEYS = ["w", "w.absmax", "w.quant_map", "w.nested_absmax", "w.nested_quant_map", STATE]


@pytest.fixture
def tensors():
    return random_weight((40, 1000), "cpu").state_dict("w")


def with_state(tensors, **changes):
    fields = {
        name: value
        for name, value in (state_of(tensors, "nf4") | changes).items()
        if value != "absent"
    }
    return tensors | {STATE: as_bytes(json.dumps(fields))}


def assert_refused(tensors, key, cause, error=ValueError):
    with pytest.raises(error, match=re.escape(repr(key))) as raised:
        wf.Weight4bit.from_state_dict(tensors, "w")
    assert cause in str(raised.value)


def test_a_stored_checkpoint_still_opens():
    """The file was written by version 0.1.0. It holds each weight, and its values in fp32."""
    tensors = load_file(ROOT / "tests/data/four_bit_0_1_0.safetensors")
    for key in ("nf4_nested", "fp4_plain", "nf4_bf16_storage"):
        q = wf.Weight4bit.from_state_dict(tensors, key)
        assert_same_bits(wf.dequantize_4bit(q, dtype=torch.float32), tensors[f"{key}_values"])


def test_loading_copies_nothing(tensors):
    q = wf.Weight4bit.from_state_dict(tensors, "w")
    assert sorted(tensors) == sorted(KEYS)
    assert q.packed.data_ptr() == tensors["w"].data_ptr()
    assert q.state_dict("w")["w.absmax"].data_ptr() == tensors["w.absmax"].data_ptr()


@pytest.mark.parametrize("key", KEYS)
def test_a_missing_key_is_named(tensors, key):
    del tensors[key]
    assert_refused(tensors, key, "missing")


@pytest.mark.parametrize("key", KEYS[:-1])
@pytest.mark.parametrize("change", [lambda t: t[:-1], lambda t: torch.cat([t, t[:1]])])
def test_a_tensor_of_the_wrong_length_is_named(tensors, key, change):
    assert_refused(tensors | {key: change(tensors[key])}, key, "but needs")


@pytest.mark.parametrize("key", ["w.absmax", "w.nested_absmax", "w.nested_quant_map", STATE])
def test_a_tensor_of_the_wrong_type_is_named(tensors, key):
    assert_refused(tensors | {key: tensors[key].half()}, key, "float16")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ('{"quant_type": "nf4", ', "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        ("[" * 4000, "not valid JSON"),
        ("[]", "not a JSON object"),
        (" " * 5000, "the limit is 4096"),
    ],
    ids=range(6),
)
def test_broken_json_is_named(tensors, text, cause):
    assert_refused(tensors | {STATE: as_bytes(text)}, STATE, cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"shape": [40, 1001]}, "needs 20020"),
        ({"shape": [2**18, 2**18]}, "needs 34359738368"),
        ({"shape": [2**40, 2**40]}, "limit is 2^36"),
        ({"shape": [0, 2**70]}, "limit is 2^36"),
        ({"shape": [1] * 9}, "rank 9"),
        ({"shape": [-40, -1000]}, "a list of sizes"),
        ({"shape": [40.0, 1000]}, "a list of sizes"),
        ({"shape": "40x1000"}, "a list of sizes"),
        ({"shape": "absent"}, "'shape' is missing"),
        ({"blocksize": 48}, "power of two"),
        ({"blocksize": 128}, "needs 313"),
        ({"dtype": "int8"}, "dtype is 'int8'"),
        ({"dtype": []}, "dtype is []"),
        ({"quant_type": "fp4"}, "as in its key"),
        ({"nested_blocksize": 128}, "must be 256"),
        ({"nested_offset": "0.5"}, "float32 number"),
        ({"nested_offset": 1e60}, "float32 number"),
        ({"nested_offset": "absent"}, "'nested_offset' is missing"),
        ({"packing": "avx512"}, "'packing' is not part of the format"),
    ],
)
def test_a_state_that_is_wrong_is_named_before_anything_is_allocated(tensors, changes, cause):
    broken = with_state(tensors, **changes)
    as_arrays = {name: tensor.numpy() for name, tensor in broken.items()}
    assert_refused(as_arrays, STATE, cause)
    tracemalloc.start()  # which sees NumPy's memory
    assert_refused(as_arrays, STATE, cause)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


def test_entries_that_contradict_each_other_are_named(tensors):
    assert_refused(tensors | {state_key("fp4"): tensors[STATE]}, STATE, "both")
    assert_refused(
        tensors | {"w.quant_map": tensors["w.quant_map"].flip(0)}, "w.quant_map", "nf4 has -1"
    )
    plain = random_weight((40, 1000), "cpu", nested=False).state_dict("w")
    assert_refused(tensors | plain, "w.nested_absmax", "no nested fields")
    assert_refused(tensors | {"w.absmax": [1, 2]}, "w.absmax", "list", TypeError)
    assert_refused(tensors | {"w.absmax": tensors["w.absmax"].to("meta")}, "w.absmax", "meta")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_state_that_an_editor_saved_reads_the_same(tensors, encoding):
    text = json.dumps(state_of(tensors, "nf4"), indent=2, sort_keys=True).replace("\n", "\r\n")
    edited = tensors | {STATE: as_bytes(text.encode(encoding)), "w": tensors["w"].t()}
    expected, found = (wf.Weight4bit.from_state_dict(t, "w") for t in (tensors, edited))
    assert_same_bits(wf.dequantize_4bit(found), wf.dequantize_4bit(expected))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q))])
def test_a_duplicate_has_its_own_memory(device, duplicate):
    q = random_weight((9, 77), device)
    expected = wf.dequantize_4bit(q, dtype=torch.float32)
    twin = duplicate(q)
    q.packed.zero_()
    assert_same_bits(wf.dequantize_4bit(twin, dtype=torch.float32), expected)
    assert_same_bits(decode(twin.to("cpu")), expected)
