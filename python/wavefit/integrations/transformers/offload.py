"""Lets accelerate keep quantised weights on the CPU or a disk between calls.

Its hook loads each parameter from one entry of a state dict. A quantised weight has several, so the
hook is given the weight itself.
"""

import contextlib
import mmap
import tempfile
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

import torch
import wrapt
from torch import Tensor, nn

from wavefit.torch.nn.storage import Stored
from wavefit.torch.nn.weight import QuantizedWeight
from wavefit.torch.nn.weight_module import WeightModule


def on_disk(stored: Stored, folder: Any) -> Stored:
    """Mapped from files with no names, which go when the weight goes or the process ends."""

    def mapped(x: Tensor) -> Tensor:
        if x.untyped_storage().filename or x.nbytes <= mmap.PAGESIZE:
            return x
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            # A full disk makes this raise, where a write to the mapping would kill the process.
            file.write(x.reshape(-1).view(torch.uint8).numpy().data)
            file.flush()
            return torch.from_file(file.name, True, x.numel(), dtype=x.dtype).view(x.shape)

    return stored.of(
        stored.form, {k: mapped(x) for k, x in stored.moved(Tensor.cpu).tensors.items()}
    )


def offloading_hook(module: nn.Module) -> Any:
    """None unless the module's own parameters are offloaded."""
    hook = vars(module).get("_hf_hook")
    return hook if getattr(hook, "offload", False) else None


def offload_tied_weights(model: Any) -> None:
    """transformers tells the disk's index of them only when it opens the checkpoint itself."""
    for name, source in model.all_tied_weights_keys.items():
        hook = offloading_hook(model.get_submodule(name.rpartition(".")[0]))
        if hook and source in (index := hook.weights_map.dataset.index):
            index.setdefault(name, index[source])


@contextlib.contextmanager
def tying_offloaded(model: Any) -> Iterator[None]:
    """Offloading unties the parameters, but safetensors refuses two that share the CPU's memory."""
    with contextlib.ExitStack() as stack:
        first: dict[Any, Tensor] = {}
        kept = []  # so that no address is used again
        for name in {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}:
            path, _, own = name.rpartition(".")
            module = model.get_submodule(path)
            if (hook := offloading_hook(module)) and (parameter := getattr(module, own)).is_meta:
                kept.append(hook.weights_map[own])
                stack.callback(module._parameters.__setitem__, own, parameter)
                module._parameters[own] = first.setdefault(kept[-1].data_ptr(), parameter)
        yield


def _offloaded(model: nn.Module) -> Iterator[tuple[Any, Any, str]]:
    """Each quantised layer that is offloaded, its hook, and the hook's name for its weight."""
    for module in model.modules():
        if hook := offloading_hook(module):
            for path, layer in module.named_modules() if hook.place_submodules else [("", module)]:
                if isinstance(layer, WeightModule) and layer.stored is not None:
                    yield layer, hook, f"{path}.weight".lstrip(".")


def refuse_offloaded(model: nn.Module, what: str, advice: str) -> None:
    if any(_offloaded(model)):
        raise ValueError(f"{what} while quantised layers are offloaded. {advice}")


@contextlib.contextmanager
def showing_offloaded(model: nn.Module) -> Iterator[None]:
    """Meanwhile the quantised layers hold their weights, which stay where they are kept."""
    with contextlib.ExitStack() as stack:
        for layer, hook, name in _offloaded(model):
            stack.callback(layer._parameters.update, weight=layer.weight)
            kept = hook.weights_map[name]._stored
            layer._parameters["weight"] = QuantizedWeight(QuantizedWeight(kept, layer.weight.dtype))
        yield


class _Weights(ChainMap[str, Tensor]):
    """The quantised weights of a hook, before the map that accelerate gave it."""

    def __getattr__(self, name: str) -> Any:
        if name not in ("dataset", "prefix"):
            raise AttributeError(name)
        return getattr(self.maps[-1], name)


def _disk_folder(weights: Any) -> Any:
    """None if the hook's module is offloaded to the CPU."""
    loader = getattr(weights, "dataset", None)
    is_on_disk = any(key.startswith(weights.prefix) for key in getattr(loader, "index", ()))
    return loader.save_folder if loader is not None and is_on_disk else None


def _init_hook(init: Callable[..., Any], hook: Any, args: Any, kwargs: Any) -> Any:
    module = args[0] if args else kwargs["module"]
    if not hook.offload or hook.weights_map is None:
        return init(module)
    tensors = dict(module.named_parameters(recurse=hook.place_submodules))
    names = [n for n, x in tensors.items() if isinstance(x, QuantizedWeight) and not x.is_meta]
    if names:
        folder = _disk_folder(hook.weights_map)
        # Such as a static scale of the inputs, which a dense layer in its place had not.
        kept = {n: x.cpu() for n, x in module.named_buffers(recurse=False) if not x.is_meta}
        for name in names:
            stored = tensors[name]._stored
            stored = stored.moved(Tensor.cpu) if folder is None else on_disk(stored, folder)
            kept[name] = QuantizedWeight(stored, tensors[name].dtype)
        hook.weights_map = _Weights(kept, hook.weights_map)
    # A hook that moves to a quantised layer still knows where to put the others back.
    earlier = vars(hook).get("original_devices", {}) if names else {}
    module = init(module)
    hook.original_devices |= {n: earlier[n] for n in earlier.keys() & tensors.keys() - {*names}}
    return module


def _patch(hooks: Any) -> None:
    wrapt.wrap_function_wrapper(hooks.AlignDevicesHook, "init_hook", _init_hook)


def install() -> None:
    wrapt.register_post_import_hook(_patch, "accelerate.hooks")
