"""Operands and float64 references for the scaled products."""

import torch
from products import (
    FITS,
    HALVES,
    LIMITS,
    grouped_product,
    guarded,
    laid_out,
    offsets,
    operand,
    spread_bias,
)

import wavefit as wf
from support import Guarded, relative_error

OCP = [torch.float8_e4m3fn, torch.float8_e5m2]
FNUZ = [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
ELEMENT_TYPES = [*OCP, *FNUZ, torch.int8, *HALVES]
SCALINGS = ["tensor", "row", "block"]
FP8_LIMITS = {torch.bfloat16: 2.5e-3, torch.float16: 1e-3, torch.float32: 1e-3}


def fp8_types(place):
    """The e4m3 and e5m2 that `place` takes."""
    arch = None if place == "cuda" else place
    return FNUZ if wf.fp8_dtype(arch).endswith("fnuz") else OCP


def elements(shape, dtype, device, order="n", fit="tight"):
    """Random ones. A row's padding is 0xFF bytes, which are NaN or far from zero."""
    if fit == "padded" and dtype.itemsize == 1 and order == "n":
        *lines, k = shape
        view = Guarded((*lines, k + -k % 16 + 16), dtype, device).view[..., :k]
    else:
        view = laid_out(shape, dtype, device, order, fit).view
    if dtype == torch.int8:
        return view.copy_(torch.randint(-128, 128, shape, device=device))
    return view.copy_(torch.randn(shape, device=device))


def scales_for(x, scaling, block_lines, order="n"):
    """Scales of the operand `x`, and its values under them in float64."""
    if x.itemsize == 2:
        return None, x.double()
    *groups, lines, k = x.shape
    shape, steps = {
        "tensor": ((1, 1), (lines, k)),
        "row": ((*groups, lines, 1), (1, k)),
        "block": ((*groups, -(-lines // block_lines), -(-k // 128)), (block_lines, 128)),
    }[scaling]
    scales = laid_out(shape, torch.float32, x.device, order).view.uniform_(0.25, 2)
    scales /= 64 if x.dtype == torch.int8 else 1
    full = scales.repeat_interleave(steps[0], -2).repeat_interleave(steps[1], -1)
    return scales, x.double() * full[..., :lines, :k]


def assert_scaled(y, product, spread, dtype, extra=0, fast_accum=False):
    """Holds every element to `product + extra`, and a large result to the overall limit."""
    reference = product + extra
    assert y.shape == reference.shape
    is_fp8 = dtype in OCP + FNUZ
    info = torch.finfo(y.dtype)
    # Unpromoted sums are truncated at every step, so a few of millions stray far.
    walk = (5e-2 if fast_accum else 4e-3) if is_fp8 else 2e-4
    allowed = spread * walk + (reference.abs() * 0.51 + info.tiny) * info.eps
    allowed += 1e-6 * (product.abs() + abs(extra))
    wrong = (~((y.double() - reference).abs() <= allowed)).nonzero().tolist()
    assert not wrong, f"{len(wrong)} of {y.numel()} wrong, from {wrong[0]} to {wrong[-1]}"
    if reference.count_nonzero() >= 1024:
        limit = (5e-3 if fast_accum else FP8_LIMITS[y.dtype]) if is_fp8 else LIMITS[y.dtype]
        assert relative_error(y, reference) <= limit


def check_scaled(
    device,
    m,
    n,
    k,
    *,
    dtypes,
    scaling="row",
    preshuffled=True,
    sizes=None,
    tail=0,
    layout="nn",
    fits=("tight",) * 3,
    scale_order="n",
    out_order="n",
    out_dtype=torch.bfloat16,
    bias_dtype=None,
    accumulate=False,
    **options,
):
    """With the `sizes` of groups it is grouped: ragged, and `tail` longer, if `m` is None.

    `scaling` is one for both operands, or a pair. `layout` is the order of `a` and of the weight.
    """
    groups = () if sizes is None else (len(sizes),)
    ends = None if m is not None else torch.tensor(sizes).cumsum(0).tolist()
    rows = (*groups, m) if ends is None else (ends[-1] + tail,)
    a = elements((*rows, k), dtypes[0], device, layout[0], fits[0])
    w = elements((*groups, n, k), dtypes[1], device, layout[1], fits[1])
    of_a, of_w = (scaling, scaling) if isinstance(scaling, str) else scaling
    scale_a, full_a = scales_for(a, of_a, 1, scale_order)
    scale_b, full_w = scales_for(w, of_w, 128, scale_order)
    out = laid_out((*rows, n), out_dtype, device, out_order, fits[2])
    extra = out.view.normal_().double() if accumulate else 0
    bias = None
    if bias_dtype:
        bias = operand((*(groups or (1,)), n), bias_dtype, device, "n", fits[2])
        extra = extra + (
            spread_bias(bias.double(), ends and "m", ends, out.view.shape) if groups else bias
        )
    options |= {"out": out.view, "accumulate": accumulate, "scale_a": scale_a, "scale_b": scale_b}
    if groups:
        b = wf.preshuffle(w) if preshuffled else w.mT
        guarded(wf.grouped_gemm, a, b, offsets(ends, device), bias, **options)
    else:
        weight = wf.preshuffle(w) if preshuffled else w
        guarded(wf.scaled_gemm, a, weight, bias=None if bias is None else bias[0], **options)
    product = grouped_product(full_a, full_w.mT, ends)
    spread = grouped_product(full_a.square(), full_w.mT.square(), ends).sqrt()
    assert_scaled(out.view, product, spread, dtypes[0], extra, options.get("fast_accum", False))
    out.assert_guards_intact()


def draw_options(draws, place):
    """About half are aligned and plain, since those take the quick paths."""
    options = draws.options()
    e4m3, e5m2 = fp8_types(place)
    dtype = options.pop("dtype")
    pairs = [(e4m3, e4m3)] * 4 + [(e5m2, e4m3), (e4m3, e5m2), (e5m2, e5m2)]
    aligned = set(options["fits"]) <= set(FITS[:2])
    mixed = [("row", "tensor"), ("tensor", "row"), ("row", "block"), ("block", "tensor")]
    return options | {
        "dtypes": draws.choice([*pairs, *[(torch.int8,) * 2] * 3, *[(dtype,) * 2] * 2]),
        "scaling": draws.choice([*SCALINGS, "row", "block", draws.choice(mixed)]),
        "preshuffled": draws.random() < 0.7,
        "layout": "nn" if aligned else options["layout"],
        "scale_order": draws.choice("nt"),
        "out_dtype": options["out_dtype"] or torch.bfloat16,
        "fast_accum": draws.random() < 0.25,
    }
