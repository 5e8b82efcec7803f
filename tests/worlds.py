"""Runs every check of the parallel layers in groups of processes, over gloo on the loopback.

As a program, it prints what went wrong in each check, as JSON. It forks the processes, so that
PyTorch is imported once, and needs a fresh interpreter, whose threads have not started.
"""

import copy
import datetime
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from tiny_models import tiny_model
from torch import nn

import wavefit as wf
from support import assert_same_bits, relative_error
from wavefit.torch import ColumnParallelLinear, ParallelExperts, RowParallelLinear

WORLDS = [2, 8]
SCHEMES = {
    "dense": None,
    "nf4": {"scheme": "nf4"},
    "fp8-block": {"scheme": "fp8", "scaling": "block"},
    "int8": {"scheme": "int8"},
    "int4": {"scheme": "int4"},
    "fp8-training": {"scheme": "fp8", "trainable": True},
}
# A part's own largest magnitude rounds it otherwise than the whole's does.
LIMITS = {"int8": 2e-2, "fp8-training": 0.12}


def linear(scheme, inputs, outputs):
    model = nn.Sequential(nn.Linear(inputs, outputs).bfloat16())
    return (wf.torch.convert(model, **SCHEMES[scheme]) if SCHEMES[scheme] else model)[0]


def results(call, inputs, parameters=()):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    y = call(*leaves)
    grad = (torch.arange(y.shape[-1]) * 7 % 17 - 8).expand(y.shape).to(y.dtype)
    wanted = [x for x in (*leaves, *parameters) if x.requires_grad]
    return [y.detach(), *torch.autograd.grad(y, wanted, grad)]


def assert_near(found, expected, limit=6e-3):
    for x, y in zip(found, expected, strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        assert torch.equal(x, y) or relative_error(x, y) < limit, relative_error(x, y)


def own(x, sizes, axis=0):
    return x.split(list(sizes), axis)[dist.get_rank()]


def check_columns(scheme):
    whole, x = linear(scheme, 160, 1100), torch.randn(2, 3, 160).bfloat16()
    layer = ColumnParallelLinear(whole, gather_output=True, multiple=128)
    assert len(set(layer.sizes)) > 1
    y, dx, *grads = results(whole, [x], whole.parameters())
    found = results(layer, [x], layer.parameters())
    assert_near(found, [y, dx, *(own(g, layer.sizes) for g in grads)], LIMITS.get(scheme, 6e-3))
    if scheme != "fp8-training":
        assert relative_error(found[0], y) < 1e-3


def check_rows(scheme):
    whole, x = linear(scheme, 1120, 72), torch.randn(2, 3, 1120).bfloat16()
    layer = RowParallelLinear(whole, split_input=True, multiple=128)
    y, dx, db, *dw = results(whole, [x], [whole.bias, whole.weight])
    expected = [y, dx, db, *(own(g, layer.sizes, 1) for g in dw)]
    assert_near(results(layer, [x], layer.parameters()), expected, LIMITS.get(scheme, 6e-3))


def mlp_pair(scheme, group=None):
    up, down = linear(scheme, 96, 1024), linear(scheme, 1024, 96)
    parts = ColumnParallelLinear(up, group), nn.ReLU(), RowParallelLinear(down, group)
    return nn.Sequential(up, nn.ReLU(), down), nn.Sequential(*parts)


def check_mlp(scheme):
    (whole, parallel), x = mlp_pair(scheme), torch.randn(5, 96).bfloat16()
    found = results(parallel, [x])
    assert_near(found, results(whole, [x]))
    everyones = [torch.empty_like(found[0]) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, found[0])
    assert all(torch.equal(y, found[0]) for y in everyones)

    _, other = mlp_pair(scheme)
    other.load_state_dict(copy.deepcopy(parallel).state_dict())
    assert_same_bits(other(x), found[0])


def check_foreign_parts():
    for make in (
        lambda: ColumnParallelLinear(linear("nf4", 64, 1024)),
        lambda: RowParallelLinear(linear("dense", 1024, 64)),
        lambda: ParallelExperts(experts_of("qwen3_moe", 16)),
    ):
        layer, states = make(), [None] * dist.get_world_size()
        before = copy.deepcopy(layer.state_dict())
        dist.all_gather_object(states, before)
        with pytest.raises(ValueError, match=f"but the layer is process {dist.get_rank()}'s"):
            layer.load_state_dict(states[dist.get_rank() - 1])
        assert all(torch.equal(x, before[key]) for key, x in layer.state_dict().items())


def check_data_parallel(scheme):
    """Every process starts with weights of its own, and must get the first one's."""
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(64, 64).bfloat16(), linear(scheme, 64, 8))
    y = nn.parallel.DistributedDataParallel(model)(torch.ones(2, 64).bfloat16())
    y.sum().backward()
    first = y.detach().clone()
    dist.broadcast(first, 0)
    assert relative_error(y, first) < 0.02
    assert model[0].weight.grad.any()


def check_a_subgroup():
    odd = dist.get_rank() % 2
    groups = [dist.new_group(list(range(first, dist.get_world_size(), 2))) for first in (0, 1)]
    torch.manual_seed(odd)
    (whole, parallel), x = mlp_pair("nf4", groups[odd]), torch.randn(5, 96).bfloat16()
    assert_near(results(parallel, [x]), results(whole, [x]))
    with pytest.raises(ValueError, match="is not in group"):
        ColumnParallelLinear(whole[0], groups[1 - odd])


def check_one_graph():
    _, parallel = mlp_pair("nf4")
    parallel.append(ColumnParallelLinear(linear("int8", 96, 64), gather_output=True))
    parallel.append(RowParallelLinear(linear("dense", 64, 8), split_input=True))
    x = torch.randn(5, 96).bfloat16()
    compiled = torch.compile(parallel, backend="aot_eager", fullgraph=True)
    assert_near(results(compiled, [x]), results(parallel, [x]), 1e-6)


def check_refusals():
    """Every process refuses, even one whose own part could be cut."""
    with pytest.raises(
        ValueError, match="128x128 blocks of the weight's scales; pass multiple=128"
    ):
        ColumnParallelLinear(linear("fp8-block", 256, 1100))
    with pytest.raises(ValueError, match="4-bit weight's blocks; pass multiple=32"):
        RowParallelLinear(linear("nf4", 288, 8))
    with pytest.raises(ValueError, match="out_features is 128, but"):
        ColumnParallelLinear(linear("dense", 8, 128), multiple=128)
    with pytest.raises(ValueError, match=r"input has shape \[1, 65\], but must end in 64"):
        RowParallelLinear(nn.Linear(64, 8), split_input=True)(torch.ones(1, 65))
    with pytest.raises(TypeError, match="layer is a Embedding"):
        RowParallelLinear(nn.Embedding(64, 8))
    with pytest.raises(TypeError, match="experts is a Linear"):
        ParallelExperts(nn.Linear(64, 8))


def experts_of(architecture, count):
    option = {"qwen3_moe": "num_experts", "gpt_oss": "num_local_experts"}[architecture]
    model = tiny_model(architecture, experts_implementation="wavefit", **{option: count})
    return next(filter(wf.torch.is_experts, model.modules()))


def check_experts(architecture, kind, crowded=False, **options):
    """The first process has no tokens. If `crowded`, only its experts get any."""
    whole = copy.deepcopy(EXPERTS[architecture])
    if kind:
        wf.torch.convert_experts(whole, kind, **options)
    layer, count = ParallelExperts(whole), whole.num_experts
    tokens = [rank * 5 % 11 for rank in range(dist.get_world_size())]
    indices = torch.randint(1 if crowded else count + 1, (sum(tokens), 3))  # `count` is skipped
    inputs = [torch.randn(sum(tokens), 128).bfloat16(), indices, torch.rand(sum(tokens), 3)]
    expected = results(whole, inputs, whole.parameters())
    found = results(layer, [own(x, tokens) for x in inputs], layer.parameters())
    per_token, per_expert = expected[:3], expected[3:]
    assert_near(
        found, [own(x, tokens) for x in per_token] + [own(x, layer.sizes) for x in per_expert]
    )


EXPERTS = {}
CHECKS = {
    **{f"columns-{scheme}": partial(check_columns, scheme) for scheme in SCHEMES},
    **{f"rows-{scheme}": partial(check_rows, scheme) for scheme in SCHEMES},
    **{f"mlp-{scheme}": partial(check_mlp, scheme) for scheme in ("nf4", "fp8-block")},
    **{
        f"data-{scheme}": partial(check_data_parallel, scheme) for scheme in ("nf4", "int8", "int4")
    },
    "foreign-parts": check_foreign_parts,
    "subgroup": check_a_subgroup,
    "refusals": check_refusals,
    "experts-bf16": partial(check_experts, "qwen3_moe", None),
    "experts-nf4": partial(check_experts, "qwen3_moe", "nf4"),
    "experts-nvfp4": partial(check_experts, "qwen3_moe", "nvfp4"),
    "experts-fp8-block": partial(check_experts, "qwen3_moe", "fp8", scaling="block"),
    "experts-int8-biased": partial(check_experts, "gpt_oss", "int8"),
    "experts-crowded": partial(check_experts, "gpt_oss", None, crowded=True),
    "compiled": check_one_graph,
}


def checks_of(world):
    return {name: check for name, check in CHECKS.items() if name != "compiled" or world == 2}


def run_process(rank, world, checks, folder, backend="gloo"):
    """Stops at a failure, after which the processes would no longer be in step."""
    store = dist.FileStore(str(folder / "store"), world)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timeout)
    outcomes = {}
    for name, check in checks.items():
        torch.manual_seed(0)
        try:
            check()
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
            break
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    if len(outcomes) == len(checks):
        dist.barrier()


def run_world(world, checks):
    with tempfile.TemporaryDirectory() as name:
        folder, forking = Path(name), multiprocessing.get_context("fork")
        processes = [
            forking.Process(target=run_process, args=(rank, world, checks, folder))
            for rank in range(world)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(world)]


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    EXPERTS.update({name: experts_of(name, 11) for name in ("qwen3_moe", "gpt_oss")})
    json.dump({world: run_world(world, checks_of(world)) for world in WORLDS}, sys.stdout)
