"""The router and the experts of a fused layer."""

from typing import Any

from torch import Tensor

from wavefit._gemm import gemm
from wavefit.torch.nn.experts import dense_weights, experts_forward, is_experts


def is_mixture(block: Any) -> bool:
    """Whether `mixture` takes it, and never waits for the device."""
    base = getattr(block.experts, "get_base_layer", lambda: block.experts)()
    if not is_experts(base):
        return False
    return not dense_weights(base) or (base is block.experts and base.down_proj.itemsize == 2)


def mixture(block: Any, x: Tensor) -> Tensor:
    """Dense experts run on wavefit too, whatever the model's `experts_implementation`."""
    routed = x, *_route(block.gate, x)
    y: Tensor = (
        experts_forward(block.experts, *routed)
        if is_experts(block.experts)
        else block.experts(*routed)
    )
    return y


def _route(router: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    kind = type(router)
    is_original = kind.__module__.startswith("transformers.") and "TopKRouter" in kind.__name__
    is_plain = is_original and router.weight.dtype is x.dtype and x.itemsize == 2
    if not (is_plain and getattr(router, "norm_topk_prob", True)):
        _, weights, indices = router(x)
        return indices, weights
    # Normalising the largest of a softmax gives the softmax of the largest, in fewer kernels.
    largest, indices = gemm(x, router.weight.T).topk(router.top_k, sorted=False)
    return indices, largest.softmax(1)
