"""Lets pickles from release 0.1.0 find the classes that have moved since."""

import pkgutil
import sys
from functools import partial
from types import ModuleType

_QUANTIZER = "wavefit.integrations.transformers.quantizer"
# The old names are under wavefit.torch.
_MOVED = {
    "_experts_weight.ExpertsWeight": "wavefit.torch.nn.experts:ExpertsWeight",
    "_hub_quantizer.Job": f"{_QUANTIZER}:Job",
    "_hub_quantizer.WavefitConfig": f"{_QUANTIZER}:WavefitConfig",
    "_hub_quantizer.WavefitQuantizer": f"{_QUANTIZER}:WavefitQuantizer",
    "_linear4bit.Linear4bit": "wavefit.torch.nn.linear4bit:Linear4bit",
    "_linear_fp8.LinearFP8": "wavefit.torch.nn.linear_fp8:LinearFP8",
    "_lora.QuantizedLoraLinear": "peft.tuners.lora:Linear",
    "_parallel_experts.ParallelExperts": "wavefit.torch.parallel.experts:ParallelExperts",
    "_parallel_linear.ColumnParallelLinear": "wavefit.torch.parallel.linear:ColumnParallelLinear",
    "_parallel_linear.RowParallelLinear": "wavefit.torch.parallel.linear:RowParallelLinear",
    "_shards.Part": "wavefit.torch.nn.shards:Part",
}


def _find_class(module: str, name: str) -> object:
    if f"{module}.{name}" not in _MOVED:
        raise AttributeError(name)
    return pkgutil.resolve_name(_MOVED[f"{module}.{name}"])


def install() -> None:
    """The old modules import nothing until a pickle asks them for a class."""
    for module in {name.partition(".")[0] for name in _MOVED}:
        alias = sys.modules[f"wavefit.torch.{module}"] = ModuleType(f"wavefit.torch.{module}")
        vars(alias)["__getattr__"] = partial(_find_class, module)
