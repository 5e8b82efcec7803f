"""Layers on several processes against one, and the parts into which their weights are cut."""

import json
import sys

import pytest
import torch
import worlds
from scaled import SCALINGS, elements, scales_for

import wavefit as wf
from support import assert_same_bits, decode, random_weight, run
from wavefit.torch.nn.shards import Part, shard_4bit, shard_8bit
from wavefit.torch.parallel.sharded import even_sizes


@pytest.fixture(scope="module")
def outcomes():
    output = run(sys.executable, worlds.__file__, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    return json.loads(output.stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.subprocess
@pytest.mark.parametrize(
    ("world", "check"), [(size, name) for size in worlds.WORLDS for name in worlds.checks_of(size)]
)
def test_processes_agree_with_one(outcomes, world, check):
    found = [of_rank.get(check, "an earlier check failed") for of_rank in outcomes[str(world)]]
    assert found == ["passed"] * world, "\n".join(set(found))


def parts(axis, sizes):
    return [Part(axis, sizes, rank) for rank in range(len(sizes))]


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize(
    ("shape", "axis", "sizes", "block_sizes", "stay_nested"),
    [
        ((600, 64), 0, (256, 100, 244), [64, 64, 64], [True, True, False]),
        ((70, 77), 0, (32, 32, 6), [64, 32, 64], [True, False, False]),
        ((33, 77), 0, (33,), [64], [True]),
        ((33, 77), 1, (77,), [64], [True]),
        ((90, 256), 1, (128, 96, 32), [64, 32, 32], [False] * 3),
        ((5, 96), 1, (64, 32), [32, 32], [False] * 2),
        ((3, 32768), 1, (16384, 16384), [64, 64], [True] * 2),
        ((1, 100), 1, (64, 36), [64, 64], [True, False]),
        ((5, 128, 64), 0, (2, 1, 2), [64] * 3, [True, True, False]),
    ],
)
def test_4_bit_parts_keep_every_bit(device, shape, axis, sizes, block_sizes, stay_nested, nested):
    q = random_weight(shape, device, nested=nested)
    found = [shard_4bit(q, part) for part in parts(axis, sizes)]
    whole = torch.cat([wf.dequantize_4bit(part, dtype="fp32") for part in found], axis)
    assert_same_bits(whole, decode(q))
    assert [part.block_size for part in found] == block_sizes
    assert [part.nested for part in found] == [nested and stays for stays in stay_nested]
    for part in found:  # which is whole, and holds on to nothing more
        wf.Weight4bit.from_state_dict(part.state_dict("w"), "w")
        assert part.packed.untyped_storage().nbytes() == part.packed.nbytes


def test_rows_that_share_bytes_or_blocks_are_not_cut():
    with pytest.raises(ValueError, match="only if their length is a multiple of 32"):
        shard_4bit(random_weight((4, 100), "cpu"), Part(1, (64, 36), 0))
    with pytest.raises(ValueError, match="pass multiple=8"):
        shard_4bit(random_weight((4, 100), "cpu"), Part(0, (2, 2), 0))


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize(
    ("shape", "axis", "sizes"),
    [((300, 390), 0, (128, 172)), ((300, 390), 1, (256, 128, 6)), ((3, 130, 200), 0, (1, 2))],
)
def test_8_bit_parts_keep_every_bit(device, shape, axis, sizes, scaling):
    w8 = elements(shape, torch.float8_e4m3fn, device)
    scale, values = scales_for(w8, scaling, 128)
    found = [shard_8bit(wf.preshuffle(w8), scale, part) for part in parts(axis, sizes)]
    whole = [wf.torch.functional.dequantize_8bit(*part, dtype="fp32") for part in found]
    assert_same_bits(torch.cat(whole, axis), values.float())


def test_sizes_are_as_even_as_the_multiple_allows():
    assert even_sizes(11008, 8, 1, "n") == (1376,) * 8
    assert even_sizes(11008, 8, 128, "n") == (1408, 1408, 1408, 1280, 1408, 1408, 1408, 1280)
    assert even_sizes(130, 2, 128, "n") == (128, 2)


def test_a_parallel_layer_needs_a_group():
    with pytest.raises(ValueError, match="there is no process group"):
        wf.torch.ColumnParallelLinear(torch.nn.Linear(4, 4))
