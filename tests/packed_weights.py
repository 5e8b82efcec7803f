"""Random packed weights, and their values from a decoder that shares no code with the library."""

from dataclasses import dataclass

import torch

import wavefit as wf

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
LIMITS = {torch.bfloat16: 3.5e-3, torch.float16: 5e-4, torch.float32: 1e-5}

FORMATS = {
    "int4": {"code": "int4"},
    "int4 g32 zeros fp16": {"code": "int4", "group": 32, "zeros": True, "scale": torch.float16},
    "int4 g64 fp32": {"code": "int4", "group": 64, "zeros": True, "scale": torch.float32},
    "int4 by row": {"code": "int4", "group": None, "scale": torch.float16},
    "int4 act-order": {"code": "int4", "group": 96, "zeros": True, "ordered": True},
    "int8": {"code": "int8", "group": 256, "scale": torch.float16},
    "int8 g32 zeros": {"code": "int8", "group": 32, "zeros": True},
    "mxfp4": {"code": "mxfp4"},
    "nvfp4": {"code": "nvfp4"},
}


@dataclass
class Plain:
    code: str
    group: int
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None
    order: torch.Tensor | None = None

    def pack(self):
        options = {"zeros": self.zeros, "group_size": self.group, "order": self.order}
        if self.code == "int8":
            return wf.pack_8bit(self.codes, self.scales, **options)
        options |= {"code": self.code, "global_scale": self.global_scale}
        return wf.pack_4bit(self.codes, self.scales, **options)

    def values(self):
        groups = torch.arange(self.codes.shape[-1], device=self.codes.device) // self.group
        if self.order is not None:
            groups = groups[self.order.argsort(-1)][..., None, :]

        def spread(x):
            return x.double().gather(-1, groups.expand(self.codes.shape))

        scales = spread(self.scales)
        if self.code.startswith("int"):
            middle = 8 if self.code == "int4" else 128
            return (
                self.codes.double() - (middle if self.zeros is None else spread(self.zeros))
            ) * scales
        numbers = torch.cat([E2M1, -E2M1]).to(scales.device)[self.codes.long()]
        if self.code == "mxfp4":
            return numbers * 2 ** (scales - 127)
        return numbers * scales * self.global_scale[..., None].double()


def random_plain(
    shape,
    device="cpu",
    *,
    code,
    group=128,
    zeros=False,
    scale=torch.bfloat16,
    ordered=False,
    exponent=-6,
):
    """Its values are about 2^exponent."""
    group = {"mxfp4": 32, "nvfp4": 16}.get(code, group or max(shape[-1], 1))
    groups, top = (*shape[:-1], -(-shape[-1] // group)), 256 if code == "int8" else 16

    def draw(low, high, size):
        return torch.randint(low, high, size, dtype=torch.uint8, device=device)

    spread = torch.rand(groups, device=device) + 0.25
    plain = Plain(code, group, draw(0, top, shape), None)
    if code == "mxfp4":
        plain.scales = draw(124 + exponent, 128 + exponent, groups)
    elif code == "nvfp4":
        plain.scales = (spread**8 * 64).to(torch.float8_e4m3fn)
        plain.global_scale = (torch.rand(shape[:-1], device=device) + 0.5) * 2.0 ** (exponent - 8)
    else:
        signs = torch.where(torch.rand(groups, device=device) < 0.2, -4, 4)
        plain.scales = (spread * signs / top * 2.0**exponent).to(scale)
    if zeros:
        plain.zeros = draw(0, top, groups)
    if ordered:
        plain.order = torch.rand(*shape[:-2], shape[-1], device=device).argsort(-1).int()
    return plain
