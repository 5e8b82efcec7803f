"""Chooses the layers of a model to quantise."""

import statistics
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from typing import Any

from torch import nn

from wavefit.torch.nn.experts import dense_weights, is_experts, weight_names
from wavefit.torch.nn.stacked import stacked_blocks
from wavefit.torch.nn.weight_module import WeightModule, pretrained_models

Skip = str | Iterable[str] | None

_MAX_HEAD_LAYERS = 3
# The children of PEFT's modules that lead to the model itself. The others are adapters.
_PEFT_BASES = ("base_layer", "base_model", "model")


@dataclass
class Selection:
    """All are keyed by the names of modules."""

    layers: list[str]
    experts: dict[str, Any]
    done: dict[str, WeightModule]
    """Those that are wavefit's already, and were not skipped."""
    unable: list[str]
    """The large weights that were not skipped either, but cannot be quantised."""

    def weights(self) -> list[str]:
        """The names of the dense weights to quantise."""
        fused = [f"{path}.{name}" for path, m in self.experts.items() for name in dense_weights(m)]
        return [f"{name}.weight" for name in self.layers] + fused

    def warn_of_dense_weights(self, stacklevel: int) -> None:
        if self.unable:
            more = f" and {len(self.unable) - 4} more" if len(self.unable) > 4 else ""
            warnings.warn(
                f"wavefit cannot quantise {', '.join(self.unable[:4])}{more}, so these large "
                "weights stay dense. Name their modules in skip to accept that.",
                stacklevel=stacklevel + 1,
            )


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [in, out]. Naming it would import transformers."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def select(
    model: nn.Module, skip: Skip, quantize_head: bool, wide: Set[str] = frozenset()
) -> Selection:
    """`wide` names the parameters that must keep their precision."""
    if isinstance(model, nn.Linear) or is_conv1d(model):
        kind = "nn.Linear" if isinstance(model, nn.Linear) else "Conv1D"
        raise ValueError(
            f"model is a lone {kind}, which cannot be replaced in place; wrap it in nn.Sequential"
        )
    modules = dict(model.named_modules(remove_duplicate=False))
    roots = {*_adapters(model), *([] if quantize_head else _heads(model))}
    inside = {each for root in roots for each in root.modules()}
    skipped = _skipped(modules, skip) | {name for name in modules if modules[name] in inside}
    skipped |= {name for name in modules if f"{name}.weight" in wide}
    skipped |= {
        name
        for name, module in modules.items()
        if is_experts(module) and not wide.isdisjoint(f"{name}.{w}" for w in weight_names(module))
    }
    free = {name: m for name, m in modules.items() if name not in skipped}
    able = {name: m for name, m in free.items() if not _is_bound_to_adapter(name, modules)}

    # A weight that something else keeps dense would only take more memory.
    candidates = {name: id(m.weight) for name, m in able.items() if _is_plain_linear(m)}
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    uses.subtract(candidates.values())
    selection = Selection(
        layers=[name for name, weight_id in candidates.items() if uses[weight_id] == 0],
        experts={name: m for name, m in able.items() if is_experts(m) and dense_weights(m)},
        done={name: m for name, m in free.items() if isinstance(m, WeightModule)},
        unable=[],
    )
    sizes = [
        modules[name].get_parameter("weight").numel() for name in (*candidates, *selection.done)
    ]
    large = statistics.median_low(sizes) if sizes else 0
    settled = candidates.keys() | selection.experts.keys() | selection.done.keys()
    selection.unable = [
        f"{path}.{name}".lstrip(".")
        for path, module in free.items()
        if path not in settled and not isinstance(module, nn.Embedding)
        for name, weight in module.named_parameters(recurse=False)
        if sum(size > 1 for size in weight.shape) > 1 and weight.numel() >= large
    ]
    return selection


def select_blocks(model: nn.Module, skip: Skip) -> list[str]:
    """Those whose stacked experts `select` will take, once they are fused."""
    skipped = _skipped(dict(model.named_modules(remove_duplicate=False)), skip)
    return [name for name, owners in stacked_blocks(model) if skipped.isdisjoint(owners)]


def kept_wide(model: nn.Module) -> set[str]:
    """The parameters that a transformers architecture says need more than 16 bits."""
    lists = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
    owners = [model, *pretrained_models(model)]
    parts = {part for m in owners for each in lists for part in getattr(m, each, None) or ()}
    names = dict(model.named_parameters(remove_duplicate=False))
    return {name for name in names for part in parts if f".{part}." in f".{name}."}


def _is_plain_linear(module: nn.Module) -> bool:
    kind = type(module)
    # Falcon's only adds the bias in a step of its own.
    is_linear = kind is nn.Linear or (
        kind.__name__ == "FalconLinear" and isinstance(module, nn.Linear)
    )
    is_patched = "forward" in vars(module) and not hasattr(module, "_hf_hook")
    return (is_linear or is_conv1d(module)) and "weight" in module._parameters and not is_patched


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    """Of transformers models: the output embeddings, and the few layers after the base model."""
    for each in pretrained_models(model):
        if isinstance(head := each.get_output_embeddings(), nn.Module):
            yield head
        base = getattr(each, "base_model", each)
        for child in each.children() if base is not each else ():
            layers = sum(isinstance(m, nn.Linear) for m in child.modules())
            if child is not base and 0 < layers <= _MAX_HEAD_LAYERS:
                yield child


def _is_pefts(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def _adapters(model: nn.Module) -> Iterator[nn.Module]:
    for module in filter(_is_pefts, model.modules()):
        yield from (child for name, child in module.named_children() if name not in _PEFT_BASES)


def _is_bound_to_adapter(name: str, modules: dict[str, nn.Module]) -> bool:
    """Whether the adapter over it needs the dense weight, or needs that as [in, out]."""
    if not name.endswith("base_layer"):
        return False
    adapter = modules[name.rpartition(".")[0]]
    is_lora = type(adapter).__module__.startswith("peft.tuners.lora.")
    return hasattr(adapter, "parameter_name") or (is_conv1d(modules[name]) and not is_lora)


def _skipped(modules: dict[str, nn.Module], skip: Skip) -> set[str]:
    skipped = set()
    for pattern in [skip] if isinstance(skip, str) else skip or ():
        matches = {name for name in modules if f".{pattern}." in f".{name}."}
        if not matches:
            raise ValueError(f"skip has {pattern!r}, but the model has no module of that name")
        skipped |= matches
    return skipped
