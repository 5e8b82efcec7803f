"""Random expert layers in each format, and a float64 loop over their experts."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from packed_weights import FORMATS, random_plain

import wavefit as wf
from support import decode, random_weight

EIGHT_BITS = ["fp8 rows", "fp8 blocks", "int8 rows"]
KINDS = ["dense", "dense transposed", "preshuffled", "nf4", "fp4", *FORMATS, *EIGHT_BITS]
LIMITS = {torch.bfloat16: 8e-3, torch.float16: 2e-3, torch.float32: 1e-4}


def random_experts(kind, shape, dtype, device, fp8):
    """The weight and scale as `moe` takes them, and the values in float64."""
    if kind in FORMATS:
        plain = random_plain(shape, device, **FORMATS[kind], exponent=-5)
        return plain.pack(), None, plain.values()
    if kind in ("nf4", "fp4"):
        spread = random_weight(shape, device, torch.float32)
        q = wf.quantize_4bit(decode(spread) * shape[2] ** -0.5, code=kind, nested=kind == "nf4")
        return q, None, decode(q).double()
    w = torch.randn(shape, device=device) * max(shape[2], 1) ** -0.5
    if kind not in EIGHT_BITS:
        w = w.to(dtype)
        forms = {"preshuffled": wf.preshuffle, "dense transposed": lambda w: w.mT.contiguous().mT}
        return forms.get(kind, torch.clone)(w), None, w.double()
    block = (128, 128) if kind == "fp8 blocks" else (1, shape[2])
    counts = [-(-size // each) for size, each in zip(shape[1:], block, strict=True)]
    scale = (torch.rand(shape[0], *counts, device=device) + 0.5) * shape[2] ** -0.5 / 30
    codes = (torch.randn(shape, device=device) * 30).clamp(-127, 127)
    codes = codes.to(torch.int8 if kind == "int8 rows" else fp8)
    each = scale.repeat_interleave(block[0], 1).repeat_interleave(block[1], 2)
    values = codes.double() * each[:, : shape[1], : shape[2]]
    return wf.preshuffle(codes) if kind == "fp8 blocks" else codes, scale, values


def activated(h, activation="swiglu", interleaved=False, alpha=1.702, limit=7.0, **_):
    if activation == "relu2":
        return h.relu() ** 2
    gate, up = (h[:, ::2], h[:, 1::2]) if interleaved else h.chunk(2, 1)
    if activation == "clamped_swiglu":
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)
    if activation == "swiglu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate="tanh" if activation == "geglu_tanh" else "none") * up


def expert_loop(x, indices, weights, up, down, up_bias=None, down_bias=None, gate=None, **options):
    up = up if gate is None else torch.cat([gate, up], 1)
    total = x * 0
    for e in range(len(up)):
        rows, slots = torch.where(indices == e)
        h = x[rows] @ up[e].T + (0 if up_bias is None else up_bias[e])
        y = activated(h, **options) @ down[e].T + (0 if down_bias is None else down_bias[e])
        total = total.index_add(0, rows, y * weights[rows, slots, None])
    return total


@dataclass
class Layer:
    kind: str = "dense"
    device: str = "cpu"
    dtype: torch.dtype = torch.bfloat16
    experts: int = 4
    hidden: int = 128
    inner: int = 64
    biases: bool = False
    gate_apart: bool = False
    fp8: torch.dtype = torch.float8_e4m3fn
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        outputs = self.inner * (1 if self.options.get("activation") == "relu2" else 2)
        shapes = {"up": (outputs, self.hidden), "down": (self.hidden, self.inner)}
        self.arguments, self.values = {}, {}
        for name, shape in shapes.items():
            weight, scale, self.values[name] = random_experts(
                self.kind, (self.experts, *shape), self.dtype, self.device, self.fp8
            )
            self.arguments |= {name: weight, f"{name}_scale": scale}
            if self.biases:
                bias = torch.randn(self.experts, shape[0], device=self.device).to(self.dtype) / 4
                self.arguments[f"{name}_bias"], self.values[f"{name}_bias"] = bias, bias.double()
        if self.gate_apart:
            for own in (self.arguments, self.values):
                own["gate"], own["up"] = (half.clone() for half in own["up"].chunk(2, 1))

    @property
    def limit(self):
        rounds = self.kind in EIGHT_BITS and (self.dtype != torch.float32 or self.device != "cpu")
        return 6e-2 if rounds else LIMITS[self.dtype]

    def tokens(self, count, top=2):
        scores = torch.randn(count, self.experts, device=self.device)
        weights, indices = scores.softmax(1).topk(top)
        return torch.randn(count, self.hidden, device=self.device).to(self.dtype), indices, weights

    def __call__(self, x, indices, weights, moe=wf.moe, **options):
        return moe(x, indices, weights, **self.arguments, **self.options, **options)

    def reference(self, x, indices, weights):
        return expert_loop(x.double(), indices, weights.double(), **self.values, **self.options)

    def assert_right(self, y, x, indices, weights):
        assert (y.shape, y.dtype, y.device) == (x.shape, x.dtype, x.device)
        expected = self.reference(x, indices, weights)
        errors, sizes = (y.double() - expected).norm(dim=1), expected.norm(dim=1)
        assert errors.norm() <= self.limit * sizes.norm()
        assert (errors <= 2 * self.limit * sizes).all()
