"""Operands in every layout, and float64 references, for the dense, grouped and list products."""

import math
import random
from unittest import mock

import torch

import wavefit as wf
from support import TARGETS, Guarded, decode, random_weight, relative_error
from wavefit._torch_arrays import TORCH

HALVES = [torch.bfloat16, torch.float16]
LIMITS = {torch.bfloat16: 2.5e-3, torch.float16: 4e-4, torch.float32: 1e-4}
LIMITS_4BIT = {torch.bfloat16: 3.5e-3, torch.float16: 5e-4}
LAYOUTS = ["nn", "nt", "tn", "tt"]
FITS = ["tight", "padded", "odd", "shifted", "spaced"]
"""Contiguous, with aligned rows, with odd strides, starting anywhere, and with no stride of 1."""


def is_simulated(place):
    return place in TARGETS


def laid_out(shape, dtype, device, order="n", fit="tight"):
    """Memory for matrices that are row-major ("n") or column-major ("t"), with NaN all around."""
    *batches, rows, columns = shape
    runs, length = (rows, columns) if order == "n" else (columns, rows)
    step = 2 if fit == "spaced" else 1
    whole_vectors = length + -length % 8 + 8
    pitch = {"tight": max(length, 1), "odd": whole_vectors + 3, "spaced": 2 * length + 1}
    strides = [pitch.get(fit, whole_vectors), step]
    for size in (runs, *batches[:0:-1]) if batches else ():
        strides.insert(0, strides[0] * max(size, 1))
    if order == "t":
        strides[-2:] = strides[:-3:-1]
    return Guarded(shape, dtype, device, strides, {"shifted": 3, "odd": 1}.get(fit, 0))


def operand(shape, dtype, device, order="n", fit="tight"):
    return laid_out(shape, dtype, device, order, fit).view.normal_()


def guarded(call, *arguments, **options):
    """Runs an operation with a workspace of just the size it asks for, dirty and unaligned."""
    lent, empty = [], TORCH.empty

    def lend(shape, dtype, device):
        if dtype != "uint8":
            return empty(shape, dtype, device)
        lent.append(Guarded(shape, torch.uint8, device, offset=3))
        return lent[-1].view

    with mock.patch.object(TORCH, "empty", lend):
        result = call(*arguments, **options)
    for workspace in lent:
        workspace.assert_guards_intact()
    return result


def assert_close(y, product, spread, extra=0, weights=None):
    """Holds every element to `product + extra`, and a large result to the overall limit.

    `spread` is the root of the sum of the terms' squares. `weights` is the type that 4-bit weights
    may have been rounded to.
    """
    reference = product + extra
    assert y.shape == reference.shape
    info = torch.finfo(y.dtype)
    walk = 2 * torch.finfo(weights).eps if weights else 2e-4
    allowed = spread * walk + (reference.abs() * 0.51 + info.tiny) * info.eps
    allowed += 1e-6 * (product.abs() + abs(extra))
    wrong = ~((y.double() - reference).abs() <= allowed)
    if wrong.any():
        at = wrong.nonzero()
        first, last = at[0].tolist(), at[-1].tolist()
        found, expected = y[tuple(first)].item(), reference[tuple(first)].item()
        raise AssertionError(
            f"{len(at)} of {y.numel()} wrong, from {first} to {last}: {found} for {expected}"
        )
    if reference.count_nonzero() >= 1024:
        limit = LIMITS[y.dtype]
        if weights:
            limit = max(LIMITS_4BIT[weights], LIMITS_4BIT.get(y.dtype, 0))
        assert relative_error(y, reference) <= limit


def assert_matmul(y, a, b, extra=0, weights=None):
    a, b = a.double(), b.double()
    drift = max(1, a.shape[-1] / 16384)  # tensor cores truncate, so their error grows with K
    assert_close(y, a @ b, (a.square() @ b.square()).sqrt() * drift, extra, weights)


def grouped_product(a, b, ends):
    """In float64, with zeros past the last end."""
    if ends is None:
        return a @ b
    spans = list(zip([0, *ends], ends, strict=False))
    if a.ndim == b.ndim:
        return torch.stack([a[:, s:e] @ b[s:e] for s, e in spans])
    if a.ndim == 3:
        return grouped_product(b.mT, a.mT, ends).mT
    y = a.new_zeros(len(a), b.shape[-1])
    for group, (s, e) in enumerate(spans):
        y[s:e] = a[s:e] @ b[group]
    return y


def spread_bias(bias, ragged, ends, shape):
    """A bias for each group, as it adds to the result."""
    if ragged in ("k", None):
        return bias[:, None]
    full = bias.new_zeros(shape if ragged == "m" else shape[::-1])
    for group, (s, e) in enumerate(zip([0, *ends], ends, strict=False)):
        full[s:e] = bias[group]
    return full if ragged == "m" else full.t()


def assert_grouped(y, a, b, ends, extra=0, weights=None):
    a, b = a.double(), b.double()
    spread = grouped_product(a.square(), b.square(), ends).sqrt()
    assert_close(y, grouped_product(a, b, ends), spread, extra, weights)


def offsets(ends, device):
    return (
        None
        if ends is None
        else Guarded((len(ends),), torch.int32, device).view.copy_(torch.tensor(ends))
    )


class _Entry:
    """The operands of one dense product."""

    def __init__(
        self,
        device,
        dtype,
        accumulate,
        m,
        n,
        k,
        *,
        layout="nt",
        fits=("tight",) * 3,
        out_order="n",
        batch=(),
        out_dtype=None,
        bias_dtype=None,
    ):
        self.a = operand((*batch, m, k), dtype, device, layout[0], fits[0])
        self.b = operand((*batch, k, n), dtype, device, layout[1], fits[1])
        self.bias = bias_dtype and operand((1, n), bias_dtype, device, "n", fits[2])[0]
        self.out = laid_out((*batch, m, n), out_dtype or dtype, device, out_order, fits[2])
        self.result = self.out.view
        self.held = self.result.normal_().double() if accumulate else 0

    def check(self):
        extra = self.held if self.bias is None else self.held + self.bias.double()
        assert_matmul(self.result, self.a, self.b, extra)
        self.out.assert_guards_intact()


def check_gemm(
    device,
    m,
    n,
    k,
    *,
    dtype=torch.bfloat16,
    accumulate=False,
    batch_invariant=False,
    always_check=False,
    **choices,
):
    entry = _Entry(device, dtype, accumulate, m, n, k, **choices)
    options = {"batch_invariant": batch_invariant, "always_check": always_check}
    guarded(
        wf.gemm, entry.a, entry.b, entry.bias, out=entry.result, accumulate=accumulate, **options
    )
    entry.check()


def check_grouped(
    device,
    ragged,
    sizes,
    m,
    n,
    k,
    *,
    tail=0,
    layout="nt",
    fits=("tight",) * 3,
    out_order="n",
    dtype=torch.bfloat16,
    out_dtype=None,
    bias_dtype=None,
    accumulate=False,
    weight=None,
    **options,
):
    """The ragged one of `m`, `n` and `k` is ignored: it is the groups' `sizes`, then `tail`.

    `weight` is the options of 4-bit experts, which are untransposed if `b` is row-major.
    """
    groups, total = len(sizes), sum(sizes) + tail
    ends = ragged and torch.tensor(sizes).cumsum(0).tolist()
    a_shape, b_shape, shape = {
        "m": ((total, k), (groups, k, n), (total, n)),
        "n": ((groups, m, k), (k, total), (m, total)),
        "k": ((m, total), (total, n), (groups, m, n)),
        None: ((groups, m, k), (groups, k, n), (groups, m, n)),
    }[ragged]
    a = operand(a_shape, dtype, device, layout[0], fits[0])
    if weight is None:
        b = values = operand(b_shape, dtype, device, layout[1], fits[1])
    else:
        transpose = options["transpose"] = layout[1] == "t"
        b = random_weight((groups, n, k) if transpose else b_shape, device, dtype, **weight)
        values = decode(b).mT if transpose else decode(b)
    # What no group has must not reach the result.
    if tail and ragged in ("m", "k"):
        (a if ragged == "m" else a.t())[-tail:] = math.nan
    if tail and ragged in ("n", "k"):
        (b if ragged == "k" else b.t())[-tail:] = math.nan
    out = laid_out(shape, out_dtype or dtype, device, out_order, fits[2])
    extra = out.view.normal_().double() if accumulate else 0
    bias = None
    if bias_dtype:
        bias = operand((groups, m if ragged == "n" else n), bias_dtype, device, "n", fits[2])
        extra = extra + spread_bias(bias.double(), ragged, ends, shape)
    offs = offsets(ends, device)
    guarded(wf.grouped_gemm, a, b, offs, bias, out=out.view, accumulate=accumulate, **options)
    assert_grouped(out.view, a, values, ends, extra, None if weight is None else dtype)
    out.assert_guards_intact()


def check_list(device, entries, *, dtype=torch.bfloat16, accumulate=False, **options):
    """An entry is (m, n, k) and a dict with any of check_gemm's choices for one product."""
    made = [_Entry(device, dtype, accumulate, *sizes, **choices) for sizes, choices in entries]
    a, b, bias, out = ([getattr(e, name) for e in made] for name in ("a", "b", "bias", "result"))
    guarded(wf.gemm_list, a, b, bias, out=out, accumulate=accumulate, **options)
    for entry in made:
        entry.check()


class Draws(random.Random):
    """Seeded cases, of which about half are aligned and plain, since those take the quick paths."""

    def size(self, most):
        """Often at or beside a multiple of a tile."""
        size = self.choice([self.randint(1, most), round(most ** self.random())])
        multiple = self.choice([1, 1, 8, 8, 64, 128, 256])
        if multiple > most:
            return size
        return max(size // multiple, 1) * multiple + self.choice([0, 0, 0, 0, -1, 1]) * (
            multiple > 8
        )

    def group_sizes(self, most_groups, most_total):
        groups = round(most_groups ** self.random())
        most = max(2 * most_total // groups // self.choice([1, 2, 8]), 1)
        multiple = self.choice([1, 1, 1, 8, 128])
        sizes = [self.choice([0, *[self.size(most)] * 3]) for _ in range(groups)]
        return [size + -size % multiple for size in sizes] if multiple <= most else sizes

    def options(self):
        aligned = self.random() < 0.6
        plain = self.random() < 0.5
        choose = (lambda choices: choices[0]) if plain else self.choice
        return {
            "layout": self.choice(LAYOUTS),
            "fits": [self.choice(FITS[:2] if aligned else FITS) for _ in range(3)],
            "dtype": self.choice(HALVES),
            "out_order": choose("nnt"),
            "out_dtype": choose([None, None, torch.float32, *HALVES]),
            "bias_dtype": choose([None, None, torch.float32, *HALVES]),
            "accumulate": choose([False, False, True]),
            "batch_invariant": choose([False, False, False, True]),
            "always_check": choose([False, False, False, True]),
        }

    def weight(self):
        return {
            "code": self.choice(["nf4", "fp4"]),
            "block_size": self.choice([32, 64, 64, 64, 128, 4096]),
            "nested": self.random() < 0.5,
        }


def run_cases(check, cases):
    """Runs every case, and then names all that failed: together they show what is wrong."""
    failures = []
    for arguments, options in cases:
        try:
            check(*arguments, **options)
        except AssertionError as error:
            failures.append(f"{arguments} {options}: {error}")
        except RuntimeError as error:
            raise RuntimeError(f"{arguments} {options}") from error
    assert not failures, f"{len(failures)} failed:\n" + "\n".join(failures[:12])
