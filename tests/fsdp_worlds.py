"""Runs every check of FSDP2 in groups of processes, as worlds.py does for the parallel layers.

Its arguments are a device and a folder. The first group leaves checkpoints there for the others.
"""

import copy
import json
import os
import sys
import warnings
from functools import partial
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
import worlds
from packed_weights import FORMATS, random_plain
from tiny_models import tiny_model, tokens
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

import wavefit as wf
from support import assert_same_bits
from wavefit.torch import Linear4bit, LinearFP8, LinearPacked

WORLDS = {"cpu": [2, 1, 3, 4], "cuda": [1]}
DEVICE, FOLDER = "cpu", Path()
WIDTH = 203  # which neither 2 nor 3 divides, nor any block or group
FULL = StateDictOptions(full_state_dict=True)
FROM_FIRST = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)


def converted(scheme, rows=WIDTH, **options):
    return wf.torch.convert(nn.Sequential(nn.Linear(WIDTH, rows)), scheme, **options)[0]


def packed(name):
    return LinearPacked.from_quantized(random_plain((WIDTH, WIDTH), **FORMATS[name]).pack())


def with_static_scale():
    state = converted("fp8", scaling="tensor").state_dict()
    weight, scale = state["weight"], state["weight_scale_inv"]
    return LinearFP8.from_quantized(weight, scale, activation_scale=torch.rand(()) / 50 + 0.01)


def weight_only_fp8():
    layer = converted("fp8")
    layer.round_inputs = False
    return layer


KINDS = {
    "nf4": partial(converted, "nf4"),
    "fp4": partial(converted, "fp4", nested=False, block_size=128),
    "one row": partial(converted, "nf4", rows=1),
    **{name: partial(packed, name) for name in ("int4 act-order", "int8", "mxfp4", "nvfp4")},
    "fp8 by block": partial(converted, "fp8", scaling="block"),
    "fp8 with a static scale": with_static_scale,
    "fp8 weights only": weight_only_fp8,
    "int8 by row": partial(converted, "int8"),
}


class Block(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.gain = base.requires_grad_(False), nn.Linear(WIDTH, 1, bias=False)

    def forward(self, x):
        return x + self.base(x * self.gain(x).tanh()).tanh()


def every_kind(seed=0):
    torch.manual_seed(seed)
    blocks = (Block(make()) for make in KINDS.values())
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *blocks).bfloat16()


def sharded(model, blocks=None, **options):
    """From the CPU, as a model that one GPU cannot hold would come."""
    options = {"mesh": init_device_mesh(DEVICE, (dist.get_world_size(),))} | options
    for block in blocks or list(model)[1:]:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def inputs():
    generator = torch.Generator().manual_seed(1)
    return torch.randn(5, WIDTH, generator=generator).to(DEVICE, torch.bfloat16)


def whole(x):
    return x.to(DEVICE).full_tensor() if hasattr(x, "full_tensor") else x


def assert_trains_alike(model, twin):
    """Twice, as FSDP makes its buffers in the first step and refills them in the next."""
    for _ in range(2):
        results = []
        for each in (model, twin.to(DEVICE)):
            each.zero_grad()
            y = each(inputs())
            y.float().square().sum().backward()
            results.append([y, *(whole(p.grad) for p in each.parameters() if p.requires_grad)])
        assert_same_bits(results[0][0], results[1][0])
        worlds.assert_near(*([x.float() for x in each] for each in results))


def assert_same_state(found, expected):
    assert list(found) == list(expected)
    for key, x in expected.items():
        assert type(found[key]) is torch.Tensor, key
        assert_same_bits(found[key], x)


def check_options(**options):
    assert_trains_alike(sharded(every_kind(), **options), every_kind())


def check_cpu_offload():
    model = sharded(every_kind(), offload_policy=CPUOffloadPolicy(pin_memory=DEVICE == "cuda"))
    set_model_state_dict(model, every_kind(1).state_dict(), options=FULL)
    assert_trains_alike(model, every_kind(1))
    assert all(p.to_local().is_cpu for p in model.parameters())
    assert_same_state(get_model_state_dict(model, options=FULL), every_kind(1).state_dict())


def check_mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    assert_trains_alike(sharded(every_kind().float(), mp_policy=policy), every_kind())


def check_replicas():
    names = ("replicate", "shard")
    for shape in {(dist.get_world_size(), 1), (1, dist.get_world_size())}:
        check_options(mesh=init_device_mesh(DEVICE, shape, mesh_dim_names=names))


def check_activation_checkpointing():
    first, *blocks = every_kind()
    model = sharded(nn.Sequential(first, *map(checkpoint_wrapper, blocks)))
    set_model_state_dict(model, every_kind(1).state_dict(), options=FULL)
    assert_trains_alike(model, every_kind(1))


def check_compiled():
    def few(seed):
        return nn.Sequential(*(every_kind(seed)[i] for i in (0, 1, 4, 8)))

    model = few(0)
    for block in model[1:]:
        block.compile(backend="aot_eager")
    model = torch.compile(sharded(model), backend="aot_eager")
    set_model_state_dict(model, few(1).state_dict(), options=FULL)
    assert_trains_alike(model, few(1))


def check_lazy_tied_and_cast_layers():
    def make():
        torch.manual_seed(0)
        lazy, owner, tied = Linear4bit(WIDTH, WIDTH), converted("int4"), converted("int4")
        tied.weight = owner.weight
        return nn.Sequential(
            nn.Linear(WIDTH, WIDTH), Block(lazy), Block(nn.Sequential(owner, tied))
        )

    model, twin = sharded(make()).bfloat16(), make()
    assert model[1].base.is_sharded
    assert model[2].base[0].weight is model[2].base[1].weight
    twin.to(DEVICE)[1].base.quantize()
    assert_trains_alike(model, twin.bfloat16())


def check_gathered_weights_are_freed():
    model, gathered = sharded(every_kind()), []
    for block in list(model)[1:]:
        block.base.register_forward_hook(lambda layer, *_: gathered.append(layer.weight))

    def held():
        tensors = [x for weight in gathered for x in weight._stored.tensors.values()]
        return sum(x.untyped_storage().nbytes() for x in tensors)

    for _ in range(2):
        loss = model(inputs()).sum()
        assert len(gathered) == len(KINDS)
        assert held() == 0
        loss.backward()
        assert held() == 0
        last, gathered[:] = list(gathered), []
    for weight in last:
        with pytest.raises(ValueError, match="null"):
            weight.dequantize()


def check_state_dicts():
    model = fully_shard(every_kind()[1:], mesh=init_device_mesh(DEVICE, (dist.get_world_size(),)))
    assert_same_state(get_model_state_dict(model, options=FULL), every_kind()[1:].state_dict())
    loads = [
        lambda state: model.load_state_dict(sharded(every_kind(1)[1:]).state_dict()),
        lambda state: set_model_state_dict(model, state, options=FULL),
        lambda state: set_model_state_dict(
            model, {} if dist.get_rank() else state, options=FROM_FIRST
        ),
    ]
    for seed, load in enumerate(loads, 1):
        other = every_kind(seed)[1:]
        with torch.no_grad():
            model(inputs())  # which leaves a root's weights gathered
            if seed > 1:  # PyTorch cannot load a full state dict into those, even if dense
                model.reshard()
            load(other.state_dict())
            assert_same_bits(model(inputs()), other.to(DEVICE)(inputs()))
        assert_same_state(get_model_state_dict(model, options=FULL), other.state_dict())


def check_frozen_weights_can_be_left_out():
    trained = [name for name, p in every_kind().named_parameters() if p.requires_grad]
    for is_full, from_first in ((False, False), (True, False), (True, True)):
        model, expected = sharded(every_kind()), every_kind()
        options = StateDictOptions(is_full, ignore_frozen_params=True, strict=False)
        state = get_model_state_dict(sharded(every_kind(1)), options=options)
        assert [key for key in state if "activation_scale" not in key] == trained
        expected.load_state_dict({key: whole(x) for key, x in state.items()}, strict=False)
        options.broadcast_from_rank0 = from_first
        set_model_state_dict(model, state, options=options)
        assert_same_state(get_model_state_dict(model, options=FULL), expected.state_dict())


def check_refusals():
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    with pytest.raises(ValueError, match="is on meta, but must be loaded before fully_shard"):
        fully_shard(Block(Linear4bit(8, 8, device="meta")), mesh=mesh)
    with pytest.raises(ValueError, match=r"must give Shard\(0\) or None"):
        fully_shard(Block(Linear4bit(6, 6)), mesh=mesh, shard_placement_fn=lambda _: Shard(1))
    block = fully_shard(Block(converted("int8")), mesh=mesh)
    before = get_model_state_dict(block, options=FULL)
    for use in (block.base.dequantize, partial(block.base, inputs()), block.base.weight.sum):
        with pytest.raises(RuntimeError, match="FSDP has sharded it"):
            use()
    other = Block(converted("fp8")).state_dict()
    with pytest.raises(ValueError, match="cannot change its format"):
        block.load_state_dict(other)
    with pytest.raises(ValueError, match="cannot change its format"):
        set_model_state_dict(block, {} if dist.get_rank() else other, options=FROM_FIRST)
    dcp.save(other, checkpoint_id=FOLDER / "fp8")
    with pytest.raises(dcp.CheckpointException, match="cannot change its format"):
        dcp.load(block.state_dict(), checkpoint_id=FOLDER / "fp8")
    assert_same_state(get_model_state_dict(block, options=FULL), before)

    # This checkpoint has every entry of the layer's, and zero points too.
    plain = random_plain((8, 64), code="int4", zeros=True)
    dcp.save(LinearPacked.from_quantized(plain.pack()).state_dict(), checkpoint_id=FOLDER / "zeros")
    plain.zeros = None
    layer = fully_shard(LinearPacked.from_quantized(plain.pack()), mesh=mesh)
    with pytest.raises(dcp.CheckpointException, match="cannot change its format"):
        dcp.load(layer.state_dict(), checkpoint_id=FOLDER / "zeros")


def check_resharding_to_fewer_processes():
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    with pytest.raises(ValueError, match="reshard_after_forward is a number"):
        fully_shard(Block(converted("nf4")), mesh=mesh, reshard_after_forward=2)


def check_saving():
    state = get_model_state_dict(sharded(every_kind()))
    dcp.async_save(state, checkpoint_id=FOLDER / "kinds").result()
    torch.save(state, file := FOLDER / f"shards-{dist.get_rank()}.pt")
    (model := sharded(every_kind(1))).load_state_dict(torch.load(file, weights_only=False))
    assert_trains_alike(model, every_kind())


def check_loading():
    """Into other weights, sharded and not. The sharded ones change in place."""
    for seed in (1, 2):
        model = sharded(every_kind(seed))
        dcp.load(model.state_dict(), checkpoint_id=FOLDER / "kinds")
        assert_trains_alike(model, every_kind())
    model = every_kind(1)
    dcp.load(state := model.state_dict(), checkpoint_id=FOLDER / "kinds")
    model.load_state_dict(state)
    assert_same_state(model.state_dict(), every_kind().state_dict())


def adapted(architecture, scheme, seed=0):
    torch.manual_seed(seed)
    model = wf.torch.convert(tiny_model(architecture, torch.float32), scheme)
    experts = ["experts.gate_up_proj", "experts.down_proj"] if "moe" in architecture else None
    config = peft.LoraConfig(r=5, target_modules=["q_proj", "o_proj"], target_parameters=experts)
    return peft.get_peft_model(peft.prepare_model_for_kbit_training(model), config).train()


def with_optimizer(model):
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)


def sharded_layers(model):
    return sharded(model, model.get_base_model().model.layers)


def losses_of(model, optimizer, steps):
    """A sharded model gets its part of each batch, and gives the mean over all the processes."""
    ranks = dist.get_world_size() if hasattr(model, "reshard") else 1
    batch = torch.randint(2, 96, (6, 9), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    rows, losses = batch.chunk(ranks)[dist.get_rank() % ranks], []
    for _ in range(steps):
        loss = model(rows, labels=rows, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach())
        losses.append(loss.item() / dist.get_world_size())
    return losses


def base_bytes(model):
    weights = [m.weight for m in model.modules() if hasattr(m, "quantized")]
    local = [w.to_local().raw.untyped_storage() if hasattr(w, "to_local") else w for w in weights]
    return sum(x.nbytes() if callable(x.nbytes) else x.nbytes for x in local)


def check_qlora(architecture, scheme):
    alone = adapted(architecture, scheme)
    model, optimizer = with_optimizer(sharded_layers(copy.deepcopy(alone)))
    share = base_bytes(model) / base_bytes(alone) * dist.get_world_size()
    assert 0.9 < share < 1.01, share  # a shard has none of the packed layout's padding
    assert model.get_memory_footprint() == alone.get_memory_footprint()

    losses = losses_of(model, optimizer, 2)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=FOLDER / scheme)
    losses += losses_of(model, optimizer, 3)
    assert losses == pytest.approx(losses_of(*with_optimizer(alone.to(DEVICE)), 5), rel=1e-4)
    assert losses[-1] < losses[0] - 0.1
    if dist.get_rank() == 0:
        (FOLDER / f"{scheme}.json").write_text(json.dumps(losses[2:]))
    dist.barrier()

    with pytest.raises(RuntimeError, match="FSDP has sharded it"):
        model.merge_and_unload()
    with pytest.raises(ValueError, match="quantised layers that FSDP has sharded"):
        model.get_base_model().save_pretrained(FOLDER / "refused")
    assert not (FOLDER / "refused").exists()


def check_resuming(architecture, scheme):
    model, optimizer = with_optimizer(sharded_layers(adapted(architecture, scheme, seed=1)))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=FOLDER / scheme)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    expected = json.loads((FOLDER / f"{scheme}.json").read_text())
    assert losses_of(model, optimizer, 3) == pytest.approx(expected, rel=1e-4)


def check_experts_with_no_adapter():
    """Those run as one call of `moe`, which keeps both weights for its backward pass."""
    for scheme in ("nf4", "fp8", "mxfp4"):
        torch.manual_seed(0)
        model = wf.torch.convert(tiny_model("gpt_oss"), scheme)
        alone = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
        found = losses_of(*with_optimizer(sharded_layers(copy.deepcopy(alone))), 3)
        assert found == pytest.approx(losses_of(*with_optimizer(alone.to(DEVICE)), 3), rel=1e-2)


def let_accelerate_shard_on_the_cpu(patch):
    """It turns FSDP on only for accelerators."""
    start = accelerate.state.AcceleratorState.__init__

    def start_with_fsdp(state, *args, fsdp_plugin=None, **options):
        start(state, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin

    patch.setattr(accelerate.state.AcceleratorState, "__init__", start_with_fsdp)
    patch.setattr(torch._C, "_get_accelerator", lambda *_: torch.device("cpu"))


def trained(resumed=None, **config):
    arguments = transformers.TrainingArguments(
        FOLDER / "trainer",
        per_device_train_batch_size=2 // dist.get_world_size(),
        max_steps=4,
        learning_rate=1e-2,
        logging_steps=1,
        save_steps=2,
        report_to="none",
        use_cpu=DEVICE == "cpu",
        fsdp=True,
        fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"} | config,
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens()]
    trainer = transformers.Trainer(adapted("llama", "nf4"), arguments, train_dataset=rows)
    trainer.train(resumed)
    assert {m.is_sharded for m in trainer.model.modules() if isinstance(m, Linear4bit)} == {True}
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def check_the_trainer():
    with pytest.MonkeyPatch.context() as patch:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        torchrun = {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": ranks,
            "LOCAL_WORLD_SIZE": ranks,
        }
        for name, value in (torchrun | {"MASTER_ADDR": "127.0.0.1"}).items():
            patch.setenv(name, str(value))
        if DEVICE == "cpu":
            let_accelerate_shard_on_the_cpu(patch)
        losses = trained()
        assert losses[-1] < losses[0] - 0.1
        assert trained(str(FOLDER / "trainer/checkpoint-2")) == pytest.approx(losses, rel=1e-4)
        with pytest.raises(ValueError, match="cpu_ram_efficient_loading is set"):
            trained(cpu_ram_efficient_loading=True)


MODELS = [("llama", "nf4"), ("qwen3_moe", "int4")]
FIRST = {
    "no resharding": partial(check_options, reshard_after_forward=False),
    "mixed precision": check_mixed_precision,
    "cpu offload": check_cpu_offload,
    "replicas": check_replicas,
    "activation checkpointing": check_activation_checkpointing,
    "compiled": check_compiled,
    "lazy, tied and cast layers": check_lazy_tied_and_cast_layers,
    "frozen weights left out": check_frozen_weights_can_be_left_out,
    "refusals": check_refusals,
    "saving": check_saving,
    "experts with no adapter": check_experts_with_no_adapter,
    **{f"qlora {model[0]}": partial(check_qlora, *model) for model in MODELS},
}
EVERY = {
    "defaults": check_options,
    "gathered weights are freed": check_gathered_weights_are_freed,
    "state dicts": check_state_dicts,
    "loading": check_loading,
    **{f"resuming {model[0]}": partial(check_resuming, *model) for model in MODELS},
}


def checks_of(device, world):
    if world == 4:  # the fewest that can
        return {"resharding to fewer": check_resharding_to_fewer_processes}
    if world != WORLDS[device][0]:
        return EVERY
    return FIRST | EVERY | {"trainer": check_the_trainer}  # last, as it sets variables for good


if __name__ == "__main__":
    DEVICE, FOLDER = sys.argv[1], Path(sys.argv[2])
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    if DEVICE == "cuda":  # which a forked process could not use
        worlds.run_process(0, 1, checks_of(DEVICE, 1), FOLDER, "cpu:gloo,cuda:nccl")
        outcomes = {1: [json.loads((FOLDER / "0.json").read_text())]}
    else:
        for model in (*MODELS, ("gpt_oss", "nf4")):  # so that each is imported once
            adapted(*model)
        outcomes = {
            size: worlds.run_world(size, checks_of(DEVICE, size)) for size in WORLDS[DEVICE]
        }
    print(json.dumps(outcomes))
