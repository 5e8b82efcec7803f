"""Builds, checks and times one problem of `wavefit bench` or `wavefit simulate`."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import wavefit
from wavefit._frameworks import Array, Framework, dtype_name
from wavefit._numpy_arrays import NUMPY
from wavefit._timing import Calls, cold_copies, median_microseconds, read_memory
from wavefit._transpose import checked_perm
from wavefit.cli.arguments import PRODUCTS, Problem
from wavefit.cli.references import decode, grouped_product, on_host, relative_error, rescale

# Relative L2 errors. Quantising may lose this much of normal data, at any block size.
_DENSE_LIMITS = {"bfloat16": 2.5e-3, "float16": 4e-4}
_GEMM_LIMITS = {"bfloat16": 3.5e-3, "float16": 5e-4, "float32": 1e-5}
_ROUNDING_LIMITS = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-24}
_QUANTIZE_LIMITS = {"nf4": 0.15, "fp4": 0.25}
_FP8, _FP8_LIMIT = "float8_e4m3fn", 2**-4

_PAGE = 4096  # copies of other sizes are slower, which would flatter the ratio


@dataclass(frozen=True)
class Case:
    """One call on inputs of its own."""

    call: Callable[[], Any]
    error: Callable[[Any], float]
    limit: float
    traffic: int
    """The bytes that it must read and write."""

    def judge(self, result: Any) -> dict[str, Any]:
        error = self.error(result)
        return {"error": error, "result": "ok" if error <= self.limit else "WRONG"}


def group_ends(length: int, groups: int, skewed: bool) -> list[int]:
    """Even shares, or shares that fall off like a router's and are shuffled."""
    shares = np.ones(groups)
    if skewed:
        shares = np.random.default_rng(0).permutation(1 / (np.arange(groups) + 4))
    return [round(length * share) for share in shares.cumsum() / shares.sum()]


def _allowing_chance(limit: float, outputs: int) -> float:
    """A few outputs can all be rounded badly by chance."""
    return limit * (1 + 32 / outputs)


class Workload:
    def __init__(self, problem: Problem, device: str) -> None:
        if 0 in problem.shape:
            raise ValueError(
                f"the shape {problem.label()['shape']} is empty, so there is nothing to run"
            )
        self.problem, self.device, self.on_gpu = problem, device, device != "cpu"
        self.dtype = dtype_name(problem.dtype)
        self.framework: Framework = NUMPY
        if self.on_gpu:
            from wavefit._torch_arrays import TORCH

            self.framework = TORCH

    def case(self) -> Case:
        build: Callable[[], Case] = getattr(self, f"_{self.problem.op}")
        return build()

    def measure(self) -> dict[str, Any]:
        with self._selected():
            first = self.case()
            verdict = first.judge(first.call())
            copies = cold_copies(first.traffic, self.on_gpu)
            kept: dict[int, Any] = {}  # so that each copy writes to memory of its own
            calls = [partial(self._keep, kept, copy, self.case()) for copy in copies]
            contenders: dict[str, Calls] = {
                "wavefit": calls,
                "floor": self._floor(first.traffic, copies),
            }
            ours, floor = median_microseconds(contenders, self.on_gpu).values()
        return {"microseconds": ours, "floor_microseconds": floor, "ratio": ours / floor} | verdict

    @staticmethod
    def _keep(kept: dict[int, Any], copy: int, case: Case) -> None:
        kept[copy] = case.call()

    def _selected(self) -> contextlib.AbstractContextManager[Any]:
        if not self.on_gpu:
            return contextlib.nullcontext()
        import torch

        return torch.cuda.device(self.device)

    def _floor(self, traffic: int, copies: range) -> Calls:
        """A plain read for a product, else a copy that reads and writes as many bytes in all."""

        def buffer(nbytes: int) -> Array:
            array = self.framework.empty((nbytes // _PAGE * _PAGE or nbytes,), "uint8", self.device)
            array[...] = 1  # or the CPU would read one page of zeros over and over
            return array

        if self.problem.op in PRODUCTS:
            return [partial(read_memory, buffer(traffic)) for _ in copies]
        return [
            partial(buffer(traffic // 2).__setitem__, ..., buffer(traffic // 2)) for _ in copies
        ]

    def _random(self, shape: tuple[int, ...]) -> Array:
        array = self.framework.empty(shape, self.dtype, self.device)
        spread = 30 if "int" in self.dtype else 1
        if self.on_gpu:
            return array.copy_(array.float().normal_(0, spread))
        array[...] = np.random.default_rng(shape).standard_normal(shape, np.float32) * spread
        return array

    def _quantize(self, w: Array) -> wavefit.Weight4bit:
        p = self.problem
        return wavefit.quantize_4bit(w, code=p.code, block_size=p.block_size, nested=p.nested)

    def _matrices(self, batches: tuple[int, ...], rows: int, columns: int, order: str) -> Array:
        if order == "n":
            return self._random((*batches, rows, columns))
        return self._random((*batches, columns, rows)).swapaxes(-1, -2)

    def _gemm(self) -> Case:
        p = self.problem
        (m, n, k), batches = p.shape, (p.batches,)
        a, b = (
            self._matrices(batches, m, k, p.layout[0]),
            self._matrices(batches, k, n, p.layout[1]),
        )
        call = partial(
            wavefit.gemm, a, b, batch_invariant=p.batch_invariant, always_check=p.always_check
        )

        def error(y: Array) -> float:
            return relative_error(on_host(y), grouped_product(on_host(a), on_host(b), None))

        limit = _allowing_chance(_DENSE_LIMITS[self.dtype], m * n)
        return Case(call, error, limit, a.nbytes + b.nbytes)

    def _grouped(self) -> Case:
        p = self.problem
        (m, n, k), groups = p.shape, (p.groups,)
        a = self._matrices(() if p.ragged in ("m", "k") else groups, m, k, p.layout[0])
        if p.four_bit:
            b = self._quantize(self._random((*groups, n, k) if p.transpose else (*groups, k, n)))
        else:
            b = self._matrices(() if p.ragged in ("n", "k") else groups, k, n, p.layout[1])
        ends, offs, used = None, None, 1.0
        if p.ragged is not None:
            ends = group_ends(p.shape["mnk".index(p.ragged)], p.groups, p.skewed)
            offs = self.framework.from_values(ends, "int32", self.device)
            used = len(set(ends) - {0}) / p.groups
        options = {
            name: getattr(p, name) for name in ("transpose", "batch_invariant", "always_check")
        }

        def error(y: Array) -> float:
            w = decode(b) if p.four_bit else on_host(b)
            w = w.swapaxes(-1, -2) if p.four_bit and p.transpose else w
            return relative_error(on_host(y), grouped_product(on_host(a), w, ends))

        limit = _allowing_chance((_GEMM_LIMITS if p.four_bit else _DENSE_LIMITS)[self.dtype], m * n)
        # An empty group's matrix is not read.
        traffic = sum(x.nbytes * (used if len(x.shape) == 3 else 1) for x in (a, b))
        return Case(
            partial(wavefit.grouped_gemm, a, b, offs, **options), error, limit, int(traffic)
        )

    def _gemm4(self) -> Case:
        m, n, k = self.problem.shape
        transpose = self.problem.transpose
        a, q = self._random((m, k)), self._quantize(self._random((n, k) if transpose else (k, n)))

        def error(y: Array) -> float:
            w = decode(q).astype(np.float64)
            return relative_error(on_host(y), on_host(a) @ (w.T if transpose else w))

        limit = _allowing_chance(_GEMM_LIMITS[self.dtype], m * n)
        return Case(
            partial(wavefit.gemm_4bit, a, q, **self.problem.gemm_options), error, limit, q.nbytes
        )

    def _quantize4(self) -> Case:
        w = self._random(self.problem.shape)
        limit, traffic = _QUANTIZE_LIMITS[self.problem.code], w.nbytes + self._quantize(w).nbytes
        return Case(
            partial(self._quantize, w),
            lambda q: relative_error(decode(q), on_host(w)),
            limit,
            traffic,
        )

    def _dequantize4(self) -> Case:
        w = self._random(self.problem.shape)
        q, limit = self._quantize(w), _ROUNDING_LIMITS[self.dtype]
        call = partial(wavefit.dequantize_4bit, q)
        return Case(
            call, lambda y: relative_error(on_host(y), decode(q)), limit, w.nbytes + q.nbytes
        )

    def _transpose(self) -> Case:
        x, perm = (
            self._random(self.problem.shape),
            checked_perm(self.problem.perm, self.problem.shape),
        )

        def error(y: Array) -> float:
            return float(np.mean(on_host(y) != on_host(x).transpose(perm)))

        return Case(partial(wavefit.transpose, x, perm), error, 0, 2 * x.nbytes)

    def _cast_transpose(self) -> Case:
        x = self._random(self.problem.shape)

        def error(results: tuple[Array, ...]) -> float:
            y, y_t, amax, exact = map(on_host, (*results, x))
            agree = np.array_equal(y.swapaxes(-1, -2), y_t) and amax == np.abs(exact).max()
            return relative_error(y / 16, exact) if agree else 1.0

        traffic = x.nbytes + 2 * x.nbytes // x.itemsize
        return Case(partial(wavefit.cast_transpose, x, 16.0, _FP8), error, _FP8_LIMIT, traffic)

    def _quantize8(self) -> Case:
        a, scaling = self._random(self.problem.shape), self.problem.scaling

        def error(results: tuple[Array, Array]) -> float:
            return relative_error(
                rescale(on_host(results[0]), on_host(results[1]), scaling), on_host(a)
            )

        call = partial(wavefit.quantize_8bit, a, _FP8, scaling=scaling)
        return Case(call, error, _FP8_LIMIT, a.nbytes + a.nbytes // a.itemsize)
