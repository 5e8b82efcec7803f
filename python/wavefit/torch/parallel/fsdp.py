"""Lets `fully_shard` shard quantised weights.

FSDP2 gathers any tensor subclass that has its two all-gather methods. But it cuts a parameter with
ordinary operations, to which a QuantizedWeight answers with dense values. So it is shown a meta
tensor, and then given the shard.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import nn

from wavefit.torch.nn.quantized_linear import QuantizedLinear
from wavefit.torch.nn.weight import QuantizedWeight
from wavefit.torch.nn.weight_shard import WeightShard, distributed_like

Method = Callable[..., Any]


def _move_dense(move: Method, _: None, args: Any, kwargs: Any) -> Any:
    """Of a quantised weight, only this rank's shard will go to the device."""
    parameters, *rest = args
    return move([x for x in parameters if not isinstance(x, QuantizedWeight)], *rest, **kwargs)


def _refusal(held: Any) -> str | None:
    if held.fsdp_placement.dim != 0:
        return (
            f"shard_placement_fn gives Shard({held.fsdp_placement.dim}) for a quantised weight, "
            "but must give Shard(0) or None"
        )
    if held.post_forward_mesh_info not in (None, held.mesh_info):
        return "reshard_after_forward is a number, but must be True or False for a quantised weight"
    return None


def _shard(shard: Method, held: Any, args: Any, kwargs: Any) -> Any:
    """`held` is FSDP's record of the parameter."""
    original, device, choose_placement, *rest = args
    layer, weight = held._module_info.module, original
    if isinstance(layer, QuantizedLinear) and weight is layer.weight and not layer.trainable:
        if not weight.is_meta:
            layer.quantize()
        weight = layer.weight
    elif not isinstance(weight, QuantizedWeight):
        return shard(*args, **kwargs)
    if weight.is_meta:
        raise ValueError(
            f"the weight of a {type(layer).__name__} is on meta, but must be loaded before "
            "fully_shard. It may be on the CPU."
        )

    stand_in = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), False)
    choose = choose_placement and (lambda _: choose_placement(original))
    shard(stand_in, device, choose, *rest, **kwargs)
    empty = held.sharded_param
    mesh, last = empty.device_mesh, empty.placements[-1]
    if refusal := _refusal(held):
        held._setattr_on_modules(weight)
        raise ValueError(refusal)
    rank, ranks = (mesh.get_coordinate()[-1], mesh.shape[-1]) if last.is_shard() else (0, 1)
    place = {"device": "cpu" if held.offload_to_cpu else device, "pin_memory": held.pin_memory}
    local = WeightShard.cut(weight, rank, ranks, place)
    held.sharded_param = nn.Parameter(distributed_like(empty, local, stand_in), False)
    held._setattr_on_modules(held.sharded_param)
    return None


def _patch(fsdp: ModuleType) -> None:
    wrapt.wrap_function_wrapper(fsdp._fsdp_init, "_move_states_to_device", _move_dense)
    wrapt.wrap_function_wrapper(fsdp._fsdp_param.FSDPParam, "_init_sharded_param", _shard)


def install() -> None:
    wrapt.register_post_import_hook(_patch, "torch.distributed.fsdp._fully_shard")
