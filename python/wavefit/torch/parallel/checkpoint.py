"""Tells torch.distributed.checkpoint that a quantised weight is several entries of a state dict.

It takes each parameter for one entry, of the parameter's shape. Each wrapper here leaves a model
with no quantised layer as it was.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import wrapt
from torch import Tensor, nn

from wavefit._arrays import dtype_name
from wavefit._checkpoints import json_object
from wavefit.torch.nn.storage import JSON_SUFFIXES
from wavefit.torch.nn.weight_module import WeightModule
from wavefit.torch.nn.weight_shard import (
    as_bytes,
    is_sharded_entry,
    require_same_format,
    shard_of,
    sharded_entries,
)

Method = Callable[..., Any]


def _companions(model: nn.Module, state: Any) -> Iterator[tuple[str, str]]:
    """The key of each entry that goes with a weight's codes, and the key that the model gives it.

    Those differ under DistributedDataParallel and `torch.compile`.
    """
    from torch.distributed.checkpoint.state_dict import _get_fqns

    for path, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, WeightModule) and layer.stored is not None:
            name = f"{path}.weight".lstrip(".")
            (key,) = _get_fqns(model, name)
            (own,) = _get_fqns(model, name, skip_ddp_prefix=False, skip_compiler_prefix=False)
            for each in layer.stored.keys(state, key):
                if each != key:
                    yield each, own + each.removeprefix(key)


def _get(get: Method, _: None, args: Any, kwargs: Any) -> Any:
    (model, options), state = args, get(*args, **kwargs)
    if options.ignore_frozen_params:
        for key, _own in _companions(model, state):
            del state[key]
    return state


def _set(load: Method, _: None, args: Any, kwargs: Any) -> Any:
    model, state, _options = args
    for key, own in _companions(model, state):
        state[own] = state.pop(key)
    return load(*args, **kwargs)


def _is_fp8(x: Tensor) -> bool:
    return x.is_floating_point() and x.itemsize == 1


def _gather(gather: Method, _: None, args: Any, kwargs: Any) -> Any:
    state, *rest = args
    codes = {key: x for key, x in state.items() if is_sharded_entry(x) and _is_fp8(x)}
    whole = gather(state | {key: as_bytes(x) for key, x in codes.items()}, *rest, **kwargs)
    for key in codes.keys() & whole.keys():  # a rank may get nothing
        whole[key] = whole[key].view(codes[key].dtype)
    return whole


def _pop_sharded(places: dict[str, Any]) -> dict[str, Any]:
    return {key: places.pop(key) for key, x in list(places.items()) if shard_of(x) is not None}


def _format_of(key: str, entry: Tensor) -> object:
    if not key.endswith(JSON_SUFFIXES):
        return f"{dtype_name(entry.dtype)} {list(entry.shape)}"
    fields = json_object(bytes(entry.tolist()))
    return {name: x for name, x in fields.items() if name not in ("nested_offset", "dtype")}


def _distribute(distribute: Method, _: None, args: Any, kwargs: Any) -> Any:
    """A sharded layer takes its own part of whole entries."""
    _pop_sharded(args[1])
    return distribute(*args, **kwargs)


def _broadcast(broadcast: Method, _: None, args: Any, kwargs: Any) -> None:
    """It writes straight into the shards, so every rank first checks what the first one has."""
    given, places = args
    own = {key: sharded_entries(weight, key) for key, weight in _pop_sharded(places).items()}
    formats = [
        {key: _format_of(key, given[key]) for x in own.values() for key in x if key in given}
    ]
    if own:
        dist.broadcast_object_list(formats, 0)
    entries = {key: x for name in own.keys() & formats[0].keys() for key, x in own[name].items()}
    for key, x in sorted(entries.items()):
        require_same_format(key, formats[0].get(key, "missing"), _format_of(key, x))
    fp8 = {key: x for key, x in entries.items() if _is_fp8(x)}
    places.update(entries | {key: as_bytes(x) for key, x in fp8.items()})
    given = given | {key: given[key].view(torch.uint8) for key in fp8.keys() & given.keys()}
    broadcast(given, places, **kwargs)
    places.update(fp8)


def _set_up_load(set_up: Method, planner: Any, args: Any, kwargs: Any) -> None:
    """JSON is as long as its numbers are, so it is read into a tensor of its own."""
    set_up(*args, **kwargs)
    saved = getattr(planner.metadata, "state_dict_metadata", {})
    planner._wavefit_texts = {}
    for key in planner.state_dict.keys() & saved.keys():
        entry = planner.state_dict[key]
        if str(key).endswith(JSON_SUFFIXES):
            planner._wavefit_texts[key] = entry
            planner.state_dict[key] = entry.new_empty(saved[key].size)
        elif is_sharded_entry(entry):  # into which another type would be cast
            require_same_format(key, saved[key].properties.dtype, entry.dtype)


def _commit(commit: Method, planner: Any, args: Any, kwargs: Any) -> None:
    commit(*args, **kwargs)
    key = (args[0] if args else kwargs["read_item"]).dest_index.fqn
    if (text := getattr(planner, "_wavefit_texts", {}).get(key)) is not None:
        loaded = planner.state_dict[key]
        if is_sharded_entry(text):
            require_same_format(key, _format_of(key, loaded), _format_of(key, text))
        text.data = loaded


def _patch_state_dicts(module: Any) -> None:
    wrappers: dict[str, Method] = {
        "_get_model_state_dict": _get,
        "_load_model_state_dict": _set,
        "_gather_state_dict": _gather,
        "_distribute_state_dict": _distribute,
        "_broadcast_state_dict": _broadcast,
    }
    for name, wrapper in wrappers.items():
        wrapt.wrap_function_wrapper(module, name, wrapper)


def _patch_planner(module: Any) -> None:
    wrapt.wrap_function_wrapper(module.DefaultLoadPlanner, "set_up_planner", _set_up_load)
    wrapt.wrap_function_wrapper(module.DefaultLoadPlanner, "commit_tensor", _commit)


def install() -> None:
    wrapt.register_post_import_hook(_patch_state_dicts, "torch.distributed.checkpoint.state_dict")
    wrapt.register_post_import_hook(_patch_planner, "torch.distributed.checkpoint.default_planner")
