"""Swaps a model's linear layers for quantised ones."""

from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import nn

from wavefit._format4bit import check_block_size, check_code
from wavefit._four_bit import quantize_4bit
from wavefit._frameworks import float_dtype_name, framework_of
from wavefit._weight4bit import Weight4bit
from wavefit.torch._linear4bit import Linear4bit

Model = TypeVar("Model", bound=nn.Module)

# These hand their layers' weights to fused functions instead of calling the layers.
_READS_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def convert(
    model: Model,
    scheme: str = "nf4",
    *,
    skip: str | Iterable[str] | None = None,
    block_size: int = 64,
    nested: bool = True,
    compute_dtype: torch.dtype | None = None,
) -> Model:
    """Replaces each `nn.Linear` of `model` with a `Linear4bit`, in place, and returns the model.

    `scheme` is "nf4" or "fp4". `skip` names modules to leave, with all that they contain, by any
    run of the parts of their dotted names. By default it is a transformers model's output head.
    Subclasses of `nn.Linear`, and layers whose weight is tied to another kind of module, are left.
    """
    check_code(scheme, "scheme")
    check_block_size(block_size)
    names = _layers_to_convert(model, skip)
    for name in names:  # so that a refusal leaves the model as it was
        weight = model.get_parameter(f"{name}.weight")
        float_dtype_name(weight.dtype, f"{name}.weight")
        framework_of(weight, name).placement(weight, f"{name}.weight")

    # Names that share a layer, or only a weight, still do afterwards.
    keys = {
        name: (id(model.get_submodule(name)), id(model.get_parameter(f"{name}.weight")))
        for name in names
    }
    layers: dict[int, Linear4bit] = {}
    weights: dict[int, Weight4bit] = {}
    for name, (layer_id, weight_id) in keys.items():
        if layer_id not in layers:
            dense = model.get_submodule(name)
            assert isinstance(dense, nn.Linear)
            if weight_id not in weights:
                weights[weight_id] = quantize_4bit(
                    dense.weight, code=scheme, block_size=block_size, nested=nested
                )
            layer = Linear4bit.from_quantized(
                weights[weight_id], dense.bias, compute_dtype=compute_dtype
            )
            layers[layer_id] = layer.train(dense.training)
        parent, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(parent), attribute, layers[layer_id])
    return model


def _layers_to_convert(model: nn.Module, skip: str | Iterable[str] | None) -> list[str]:
    if isinstance(model, nn.Linear):
        raise ValueError(
            "model is a lone nn.Linear, which cannot be replaced in place; wrap it in nn.Sequential"
        )
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = _skipped(model, modules, skip)
    candidates = {
        name: id(module.weight)
        for name, module in modules.items()
        if type(module) is nn.Linear
        and "weight" in module._parameters
        and name not in skipped
        and not isinstance(modules[name.rpartition(".")[0]], _READS_WEIGHTS)
    }
    # A weight that something else keeps dense would only take more memory.
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    uses.subtract(candidates.values())
    return [name for name, weight_id in candidates.items() if uses[weight_id] == 0]


def _skipped(
    model: nn.Module, modules: dict[str, nn.Module], skip: str | Iterable[str] | None
) -> set[str]:
    if skip is None:
        head = getattr(model, "get_output_embeddings", lambda: None)()
        return {name for name, module in modules.items() if module is head}
    skipped = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        matches = {name for name in modules if f".{pattern}." in f".{name}."}
        if not matches:
            raise ValueError(f"skip has {pattern!r}, but the model has no module of that name")
        skipped |= matches
    return skipped
