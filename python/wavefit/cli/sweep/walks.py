"""Which shapes a sweep visits."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cache
from itertools import pairwise
from typing import Any

import wavefit
from wavefit.cli.arguments import Problem

ROUNDING = 256

# Each power of two below a round size is another alignment, and one past it is another tile.
_OFFSETS = (-128, -64, -32, -16, -8, -2, -1, 0, 1)
_FEW_OFFSETS = (-16, -8, -1, 0)
_PLAN_FACTS = ("tile_m", "tile_n", "swapped", "splits", "cluster", "phases")

FORMS: dict[str, list[dict[str, Any]]] = {
    "gemm": [{}, {"layout": "nn"}, {"layout": "tn"}],
    "gemm4": [{}, {"transpose": False}],
    "grouped": [
        {"skewed": True},
        {"skewed": True, "ragged": "k", "layout": "tn"},
        {"skewed": True, "four_bit": True},
    ],
    "scaled": [{"dtype": "fp8"}, {"dtype": "fp8", "scaling": "block"}, {"dtype": "int8"}],
    "transpose": [{"dtype": "bf16"}, {"dtype": "int8"}, {"dtype": "fp32"}],
}
"""An operation's first form gets long walks, and the others short ones."""


@dataclass(frozen=True)
class _Scale:
    """Round sizes to walk around."""

    tokens: tuple[int, ...]
    narrow: int
    wide: int
    vocabulary: tuple[int, int]


# The layers of Llama 3 8B, experts of a few thousand, and the head of GPT-2 XL.
_GPU = _Scale((1, 16, 128, 1024, 4096), 4096, 14336, (50257, 1600))
_GPU_EXPERTS = replace(_GPU, narrow=2048, wide=5632)
_CPU = _Scale((1, 16), 256, 512, (1001, 72))


@dataclass(frozen=True)
class Walk:
    """A problem with each of several sizes along one axis."""

    base: Problem
    axis: int
    sizes: tuple[int, ...] = ()

    def at(self, size: int) -> Problem:
        shape = self.base.shape
        return replace(self.base, shape=(*shape[: self.axis], size, *shape[self.axis + 1 :]))

    def problems(self) -> list[Problem]:
        return [self.at(size) for size in self.sizes]

    @property
    def pattern(self) -> str:
        """Such as 16xNx4096."""
        letters = "MNK"[-len(self.base.shape) :]
        sizes = enumerate(self.base.shape)
        return "x".join(letters[axis] if axis == self.axis else str(size) for axis, size in sizes)

    def __str__(self) -> str:
        return f"{self.base.op} {describe_form(self.base)} {self.pattern}"


def describe_form(problem: Problem) -> str:
    """Its type, and the options that are not the defaults."""
    options = [
        (field.name, getattr(problem, field.name), field.default) for field in fields(problem)
    ]
    words = [
        name if value is True else f"{name}={value}"
        for name, value, default in options
        if name not in ("op", "shape", "dtype") and value != default
    ]
    return " ".join([problem.dtype, *words])


def rounded(problem: Problem) -> Problem:
    """With N and K, or both axes of a transpose, rounded up."""
    even = (_round_up(size) for size in problem.shape[-2:])
    return replace(problem, shape=(*problem.shape[:-2], *even))


def default_walks(op: str, device: wavefit.Device) -> Iterator[Walk]:
    scale = _CPU if device.arch == "cpu" else _GPU_EXPERTS if op == "grouped" else _GPU
    for index, options in enumerate(FORMS[op]):
        form = Problem(op, (scale.narrow,) * (2 if op == "transpose" else 3), **options)
        try:
            form.plan(device.arch)
        except RuntimeError as error:
            print(f"skipped {op} {describe_form(form)}: {error}", file=sys.stderr)
            continue
        if op == "transpose":
            yield from _transpose_walks(form, scale, device)
        elif index == 0:
            yield from _long_walks(form, scale, device)
        else:
            yield from _short_walks(form, scale)
        if form.four_bit and scale is _GPU_EXPERTS:
            yield from _many_expert_walks(form, scale)


def walks_around(centre: Problem, device: wavefit.Device) -> Iterator[Walk]:
    """Along each axis, from half of its size to twice."""
    centre.plan(device.arch)
    if 0 in centre.shape:
        raise ValueError(
            f"the shape {centre.label()['shape']} is empty, so there is nothing to run"
        )
    if centre.op == "transpose" and (len(centre.shape) != 2 or centre.perm):
        raise ValueError("a sweep's transposes have two axes, and take no --perm")
    if centre.batches != 1 or centre.ragged not in ("m", "k"):
        raise ValueError("a sweep takes no --batches, and only m or k for --ragged")
    for axis, size in enumerate(centre.shape):
        span = range(max(1, size // 2), 2 * size + 1)
        is_m = axis < len(centre.shape) - 2
        sizes = _tile_edges(span) if is_m else _near([_round_up(size)], _OFFSETS)
        yield _walk(Walk(centre, axis), [size, *sizes], device, span, 2)


def _long_walks(form: Problem, scale: _Scale, device: wavefit.Device) -> Iterator[Walk]:
    narrow, wide = scale.narrow, scale.wide
    tokens = range(1, scale.tokens[-1] + 2)
    for weight in ((wide, narrow), (narrow, wide), (wide - 1, narrow - 1)):
        walk = Walk(replace(form, shape=(1, *weight)), 0)
        is_round = weight[0] % ROUNDING == 0
        yield _walk(walk, _tile_edges(tokens), device, tokens, 4 if is_round else 0)
    if form.op != "grouped":
        yield Walk(replace(form, shape=(1, *scale.vocabulary)), 0, scale.tokens)
    sizes = [*_near([narrow], _OFFSETS), *_near([wide], _FEW_OFFSETS)]
    for m in scale.tokens:
        # With few tokens only a large weight takes long enough to show a cliff.
        other = wide if m <= 128 else narrow
        for axis in (1, 2):
            walk = Walk(replace(form, shape=(m, other, other)), axis)
            yield _walk(walk, sizes, device, range(narrow // 4, wide + 1), 2)


def _short_walks(form: Problem, scale: _Scale) -> Iterator[Walk]:
    for m in scale.tokens[1::2]:
        # The groups of a weight gradient divide K, so there the tokens are K.
        shape = (
            (scale.wide, scale.narrow, m) if form.ragged == "k" else (m, scale.wide, scale.narrow)
        )
        for axis in (1,) if form.ragged == "k" else (1, 2):
            sizes = tuple(_near([shape[axis]], _FEW_OFFSETS))
            yield Walk(replace(form, shape=shape), axis, sizes)
    if form.ragged == "k":
        base = replace(form, shape=(scale.wide, scale.narrow, 1))
        yield Walk(base, 2, tuple(_near([scale.narrow], _FEW_OFFSETS)))


def _many_expert_walks(form: Problem, scale: _Scale) -> Iterator[Walk]:
    """Small experts, each with a token or two."""
    for m in (16, 256):
        base = replace(form, shape=(m, 3 * scale.narrow // 4, scale.narrow), groups=128)
        yield Walk(base, 2, tuple(_near([scale.narrow], _FEW_OFFSETS)))


def _transpose_walks(form: Problem, scale: _Scale, device: wavefit.Device) -> Iterator[Walk]:
    sizes = [3, 8, 100, *_near([scale.narrow], _OFFSETS), *_near([scale.wide], _FEW_OFFSETS)]
    for axis, other in ((0, scale.wide), (1, scale.wide), (1, scale.wide - 1)):
        walk = Walk(replace(form, shape=(other, other)), axis)
        yield _walk(walk, sizes, device, range(16, scale.narrow + 1), 1)


def _round_up(size: int) -> int:
    return -(-size // ROUNDING) * ROUNDING


def _near(centres: Iterable[int], offsets: Iterable[int]) -> list[int]:
    return [centre + offset for centre in centres for offset in offsets]


def _tile_edges(span: range) -> list[int]:
    """Powers of two, and from 8 on the size after each."""
    powers = [1 << shift for shift in range(span.stop.bit_length())]
    return [size for size in (*powers, *(p + 1 for p in powers if p >= 8)) if size in span]


def _walk(walk: Walk, sizes: Iterable[int], device: wavefit.Device, span: range, most: int) -> Walk:
    edges = [size for pair in boundaries(walk, device, span, most) for size in pair]
    return replace(walk, sizes=tuple(sorted({*sizes, *edges})))


def boundaries(walk: Walk, device: wavefit.Device, span: range, most: int) -> list[tuple[int, int]]:
    """Neighbours between which the plan changes.

    Up to `most` pairs change the kernel, half as many the tile, and half as many the count of
    waves. Along N and K they are 16 apart, so that both are aligned.
    """
    unit = 1 if walk.axis < len(walk.base.shape) - 2 else 16
    first, last = -(-span[0] // unit), span[-1] // unit
    if most == 0 or first >= last:
        return []
    probes = sorted({round(first * (last / first) ** (step / 24)) for step in range(25)})
    choice = cache(lambda units: _choice(walk.at(units * unit), device))

    found = []
    for depth in (1, 2, 3):
        changes = [
            (low, high)
            for low, high in pairwise(probes)
            if choice(low)[: depth - 1] == choice(high)[: depth - 1]
            and choice(low)[:depth] != choice(high)[:depth]
        ]
        count = min(len(changes), most if depth == 1 else -(-most // 2))
        for index in range(count):
            low, high = changes[(2 * index + 1) * len(changes) // (2 * count)]
            edge = _last_alike(choice, depth, low, high)
            found.append((edge * unit, (edge + 1) * unit))
    return found


def _last_alike(
    choice: Callable[[int], tuple[object, ...]], depth: int, low: int, high: int
) -> int:
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (
            (middle, high) if choice(middle)[:depth] == choice(low)[:depth] else (low, middle)
        )
    return low


def _choice(problem: Problem, device: wavefit.Device) -> tuple[object, ...]:
    """The kernel, its tile, and the waves that the tiles make."""
    plan = problem.plan(device.arch)
    facts, tiles = plan.parameters, 0
    if "tile_m" in facts and "tile_n" in facts:
        tile = facts["tile_m"], facts["tile_n"]
        tiles = math.prod(-(-size // side) for size, side in zip(problem.shape, tile, strict=False))
    waves = -(-tiles // (device.compute_units * facts.get("per_unit", 1)))
    return plan.kernel, [facts.get(name) for name in _PLAN_FACTS], waves
