"""wavefit in PyTorch: `torch.ops.wavefit.*`, functions with gradients, and modules."""

import wrapt

from wavefit.torch import _experts, _hub, _peft, _tracer, functional
from wavefit.torch._convert import convert
from wavefit.torch._experts import convert_experts, is_experts
from wavefit.torch._experts_routing import routed_experts
from wavefit.torch._hub import from_pretrained, save_pretrained
from wavefit.torch._linear4bit import Linear4bit
from wavefit.torch._linear_fp8 import LinearFP8
from wavefit.torch._parallel_experts import ParallelExperts
from wavefit.torch._parallel_linear import ColumnParallelLinear, RowParallelLinear
from wavefit.torch._weight import QuantizedWeight

__all__ = [
    "ColumnParallelLinear",
    "Linear4bit",
    "LinearFP8",
    "ParallelExperts",
    "QuantizedWeight",
    "RowParallelLinear",
    "convert",
    "convert_experts",
    "from_pretrained",
    "functional",
    "is_experts",
    "routed_experts",
    "save_pretrained",
]

_tracer.install()
_experts.install()
_hub.install()
wrapt.register_post_import_hook(_peft.install, "peft")
