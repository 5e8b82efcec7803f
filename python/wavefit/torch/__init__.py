"""wavefit in PyTorch: `torch.ops.wavefit.*`, functions with gradients, and modules."""

from wavefit.integrations.convert import convert
from wavefit.integrations.inference import for_inference
from wavefit.integrations.peft import patches as _peft
from wavefit.integrations.transformers import offload as _offload
from wavefit.integrations.transformers import patches as _transformers
from wavefit.integrations.transformers.pretrained import from_pretrained, save_pretrained
from wavefit.torch import _pickles, _tracer, functional
from wavefit.torch.nn.experts import convert_experts, is_experts
from wavefit.torch.nn.linear4bit import Linear4bit
from wavefit.torch.nn.linear_fp8 import LinearFP8
from wavefit.torch.nn.linear_packed import LinearPacked
from wavefit.torch.nn.routing import routed_experts
from wavefit.torch.nn.weight import QuantizedWeight
from wavefit.torch.parallel import checkpoint as _checkpoint
from wavefit.torch.parallel import fsdp as _fsdp
from wavefit.torch.parallel.experts import ParallelExperts
from wavefit.torch.parallel.linear import ColumnParallelLinear, RowParallelLinear

__all__ = [
    "ColumnParallelLinear",
    "Linear4bit",
    "LinearFP8",
    "LinearPacked",
    "ParallelExperts",
    "QuantizedWeight",
    "RowParallelLinear",
    "convert",
    "convert_experts",
    "for_inference",
    "from_pretrained",
    "functional",
    "is_experts",
    "routed_experts",
    "save_pretrained",
]

_tracer.install()
_pickles.install()
_fsdp.install()
_checkpoint.install()
_transformers.install()
_offload.install()
_peft.install()
