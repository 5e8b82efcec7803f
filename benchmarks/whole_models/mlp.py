"""A DeepSeek-R1 MLP in FP8 at one eighth of its width, beside `torch._scaled_mm`.

Every side joins the gate and up projections, and quantises its activations as they come.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

import wavefit as wf
from wavefit._timing import cold_copies
from whole_models.comparison import Case, Step, Wrap

_HIDDEN, _INNER, _TOKENS = (7168, 256), (2304, 128), 32
_FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FP8).max

Linear = Callable[[Tensor], Tensor]


class _TorchLinear(nn.Module):
    def __init__(self, weight: Tensor, scale: Tensor, scaling: str, fast_accum: bool) -> None:
        super().__init__()
        self.weight, self.scaling, self.fast_accum = weight.t(), scaling, fast_accum
        self.scale = scale.reshape(1, 1) if scaling == "tensor" else scale.t()
        if scaling == "block" and scale.is_cuda:
            # cuBLASLt reads rows of a multiple of four scales, though PyTorch refuses that stride.
            padded = nn.functional.pad(scale, (0, -scale.shape[1] % 4))
            self.scale = padded.flatten()[: scale.numel()].view(scale.shape).t()

    def forward(self, x: Tensor) -> Tensor:
        rows = {"tensor": 1, "row": len(x), "block": x.numel() // 128}[self.scaling]
        regions = x.reshape(rows, -1)
        scale = regions.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / _LARGEST
        x8 = (regions / scale).clamp(-_LARGEST, _LARGEST).to(_FP8).view(x.shape)
        if self.scaling == "block":
            scale = scale.view(len(x), -1).t().contiguous().t()
        return torch._scaled_mm(
            x8, self.weight, scale, self.scale, out_dtype=x.dtype, use_fast_accum=self.fast_accum
        )


def _mlp(gate_up: Linear, down: Linear, x: Tensor) -> Tensor:
    gate, up = gate_up(x).chunk(2, -1)
    return down(nn.functional.silu(gate) * up)


def _side(copies: Sequence[Sequence[Linear]], x: Tensor, wrap: Wrap) -> Step:
    mlp = wrap(_mlp)

    @torch.no_grad()
    def step() -> list[Tensor]:
        return [mlp(gate_up, down, x) for gate_up, down in copies]

    return step


def _case(scaling: str, x: Tensor, inner: int) -> Case:
    hidden = x.shape[1]

    def weight(*shape: int) -> tuple[Tensor, Tensor]:
        dense = torch.randn(shape, dtype=x.dtype, device=x.device) * 0.02
        return wf.quantize_8bit(dense, _FP8, scaling={"block": "128x128"}.get(scaling, scaling))

    copies = cold_copies(3 * hidden * inner, on_gpu=True)[: None if x.is_cuda else 2]
    weights = [(weight(2 * inner, hidden), weight(hidden, inner)) for _ in copies]
    makers: dict[str, Callable[[Tensor, Tensor], Linear]] = {
        "wavefit": wf.torch.LinearFP8.from_quantized,
        "torch._scaled_mm": partial(_TorchLinear, scaling=scaling, fast_accum=False),
    }
    if scaling == "row":
        makers["torch._scaled_mm fast_accum"] = partial(
            _TorchLinear, scaling="row", fast_accum=True
        )
    sides = {
        name: partial(_side, [[make(*w) for w in pair] for pair in weights], x)
        for name, make in makers.items()
    }
    # With one scale for the weight wavefit still scales inputs by row, and so rounds them anew.
    limit = 0.1 if scaling == "tensor" else 0.04
    return Case(f"{len(x)} tokens, {scaling} scales", sides, len(x), limit, len(copies))


def cases(args: argparse.Namespace, device: str) -> Iterator[Case]:
    torch.manual_seed(0)
    x = torch.randn(_TOKENS, _HIDDEN[args.tiny], dtype=torch.bfloat16, device=device)
    for scaling in args.scalings:
        yield _case(scaling, x, _INNER[args.tiny])
