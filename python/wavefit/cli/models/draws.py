"""Draws the products and transposes that real models run, by a seed."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from wavefit.cli.arguments import Problem
from wavefit.cli.model_shapes import Layer, Model
from wavefit.cli.models.architectures import CONFIGS


@dataclass(frozen=True)
class Limits:
    """They keep one problem's timing brief."""

    multiplies: float
    elements: float
    """Of the operands and the result together."""
    transposed_bytes: tuple[int, int]


GPU_LIMITS = Limits(5e11, 9e8, (17 << 20, 256 << 20))
CPU_LIMITS = Limits(2e8, 4e6, (1 << 18, 1 << 20))


@dataclass(frozen=True)
class Drawn:
    model: str
    use: str
    problem: Problem


class _Dice(random.Random):
    """One model, and the choices for one of its products."""

    def __init__(self, seed: str, limits: Limits) -> None:
        super().__init__(seed)
        self.limits = limits
        self.name, self.model = self._cut_model()

    def _cut_model(self) -> tuple[str, Model]:
        name = self.choice(list(CONFIGS))
        config = CONFIGS[name]
        tp = self.choice([1, 1, 2, 4, 8]) if config["hidden_size"] >= 2048 else 1
        with suppress(ValueError):  # if that does not divide its heads
            model = Model(config, tp)
            model.attention()
            return name if tp == 1 else f"{name} tp={tp}", model
        return name, Model(config, 1)

    def weighted(self, **weights: float) -> str:
        return self.choices(list(weights), list(weights.values()))[0]

    def chance(self, share: float) -> bool:
        return self.random() < share

    def between(self, least: int, most: int) -> int:
        """As likely in each doubling as in any other."""
        return round(math.exp(self.uniform(math.log(least), math.log(most))))

    def tokens(self, least: int = 1, most: int = 16384) -> int:
        """Mostly a round count, as batches and chunked prompts have."""
        count = self.between(least, most)
        if self.chance(0.25):
            return count
        step = max(2 ** (count.bit_length() - 2), 1)
        return count // step * step

    def layer(self, head: bool = False) -> Layer:
        model = self.model
        if head and self.chance(0.05):
            return model.head()[0]
        return self.choice(model.attention() + model.dense_mlps())

    def half(self) -> str:
        return self.weighted(bf16=4, fp16=1)


def _dense(dice: _Dice) -> tuple[str, Problem]:
    use = dice.weighted(forward=9, dgrad=3, wgrad=3, lora=4, batched=1)
    form = Problem("gemm", (), dice.half())
    if use == "batched":
        side, width = dice.choice([16, 32, 64, 128, 256, 512]), dice.choice([64, 128])
        scores = dice.chance(0.5)
        shape = (side, side, width) if scores else (side, width, side)
        batches = dice.tokens(1024, 1 << 19) // side
        return use, replace(form, shape=shape, batches=batches, layout="nt" if scores else "nn")
    (n, k), m = dice.layer(head=use != "lora"), dice.tokens(1 if use == "forward" else 256)
    if use == "lora":
        rank = dice.choice([8, 16, 32, 64])
        m = dice.tokens() if dice.chance(0.5) else m
        n, k = dice.choice([(rank, k), (n, rank)])
        step = dice.weighted(forward=2, dgrad=1, wgrad=1)
        return f"lora {step}", _step_of(form, step, m, n, k)
    problem = _step_of(form, use, m, n, k)
    bias, accumulate = use == "forward" and dice.chance(0.3), use == "wgrad" and dice.chance(0.5)
    return use, replace(problem, bias=bias, accumulate=accumulate)


def _step_of(form: Problem, step: str, m: int, n: int, k: int) -> Problem:
    """The forward product of a layer, or that for its input's or its weight's gradient."""
    steps = {"forward": ((m, n, k), "nt"), "dgrad": ((m, k, n), "nn"), "wgrad": ((n, k, m), "tn")}
    shape, layout = steps[step]
    return replace(form, shape=shape, layout=layout)


def _scaled(dice: _Dice) -> tuple[str, Problem]:
    (n, k), scaling = dice.layer(), dice.weighted(tensor=4, row=3, block=2, int8=1)
    form = Problem("scaled", (dice.tokens(), n, k), "fp8", preshuffled=dice.chance(0.6))
    if scaling == "int8":
        return "forward", replace(form, dtype="int8", shape=(dice.tokens(32), n, k))
    if scaling == "block":  # whose peer takes only whole blocks, and rows in fours
        shape = (-(-form.shape[0] // 4) * 4, n // 128 * 128, k // 128 * 128)
        return "forward", replace(form, shape=shape, scaling=scaling)
    return "forward", replace(form, scaling=scaling, fast_accum=dice.chance(0.25))


def _grouped(dice: _Dice) -> tuple[str, Problem] | None:
    model, use = dice.model, dice.weighted(forward=2, dgrad=1, wgrad=1)
    if not model.experts:
        return None
    n, k = dice.choice(model.expert_mlp())
    ranks = dice.choice([1, 1, 4, 8])  # that share the experts
    rows = dice.tokens(8 if use == "forward" else 256) * model.size("num_experts_per_tok") // ranks
    form = Problem("grouped", (), groups=max(model.experts // ranks, 2), skewed=dice.chance(0.7))
    return use, replace(_step_of(form, use, rows, n, k), ragged="k" if use == "wgrad" else "m")


def _four_bit(dice: _Dice) -> tuple[str, Problem]:
    (n, k), use = dice.layer(), dice.weighted(forward=7, dgrad=3)
    code = dice.weighted(nf4=5, int4=3, mxfp4=1, nvfp4=1)
    m = dice.tokens(1 if use == "forward" else 128)
    options: dict[str, Any] = {"code": code, "transpose": use == "forward"}
    if code == "int4":
        options |= {"zeros": dice.chance(0.3), "block_size": 128 if k % 128 == 0 else 32}
    dtype = "fp32" if dice.chance(0.1) else dice.half()
    options["batch_invariant"] = use == "forward" and dtype != "fp32" and dice.chance(0.2)
    return use, Problem("gemm4", (m, n, k) if use == "forward" else (m, k, n), dtype, **options)


def _transpose(dice: _Dice) -> tuple[str, Problem] | None:
    dtype = dice.weighted(bf16=3, uint8=2, fp32=1)
    count = dice.between(*dice.limits.transposed_bytes) // {"bf16": 2, "uint8": 1, "fp32": 4}[dtype]
    rank = dice.randint(2, 6)
    typical = round(count ** (1 / rank))
    sizes = [
        dice.between(2, 8) if dice.chance(0.15) else dice.tokens(typical // 2 + 1, 2 * typical)
        for _ in range(rank - 1)
    ]
    sizes.insert(dice.randrange(rank), -(-count // math.prod(sizes)))
    perm = dice.sample(range(rank), rank)
    if perm == sorted(perm) or math.prod(sizes) > 2 * count:
        return None
    dice.name = ""
    return f"{rank} axes", Problem("transpose", tuple(sizes), dtype, perm=tuple(perm))


_DRAWS: dict[str, tuple[Callable[[_Dice], tuple[str, Problem] | None], int]] = {
    "gemm": (_dense, 300),
    "scaled": (_scaled, 140),
    "grouped": (_grouped, 60),
    "gemm4": (_four_bit, 150),
    "transpose": (_transpose, 60),
}
"""Each operation's draw, and its count of problems by default."""


def _is_within(problem: Problem, limits: Limits) -> bool:
    if problem.op == "transpose":
        return True
    m, n, k = problem.shape
    stacked = problem.groups if problem.op == "grouped" else 1
    elements = m * k + n * k + m * n + (stacked - 1) * n * (m if problem.ragged == "k" else k)
    multiplies = m * n * k * (16 if problem.dtype == "fp32" else 1)
    return (
        0 < multiplies * problem.batches <= limits.multiplies
        and elements * problem.batches <= limits.elements
    )


def _stream(op: str, seed: int, limits: Limits) -> Iterator[Drawn]:
    seen = set()
    for attempt in range(1 << 24):
        dice = _Dice(f"{op} {seed} {attempt}", limits)
        found = _DRAWS[op][0](dice)
        if found and found[1] not in seen and _is_within(found[1], limits):
            seen.add(found[1])
            yield Drawn(dice.name, *found)


def draw(ops: Sequence[str], seed: int, count: int | None, limits: Limits) -> list[Drawn]:
    """`count` for each operation. A larger count gives the same problems first."""
    return [
        drawn for op in ops for drawn in islice(_stream(op, seed, limits), count or _DRAWS[op][1])
    ]
