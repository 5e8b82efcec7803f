"""Builds, checks and times one problem of `wavefit bench`, `simulate` or `tune`."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

import wavefit
from wavefit._arrays import Array, Framework, dtype_name
from wavefit._numpy_arrays import NUMPY
from wavefit._timing import Calls, cold_copies, median_microseconds, read_memory
from wavefit._transpose import checked_perm
from wavefit.cli.arguments import PRODUCTS, Problem
from wavefit.cli.references import (
    decoded_rows,
    error_by_rows,
    grouped_product,
    permuted,
    relative_error,
    rescale,
    rescaled_rows,
    row_slices,
    rows_of,
    share_unlike,
    weight_product,
)

# Relative L2 errors. Quantising may lose this much of normal data, at any block size.
_DENSE_LIMITS = {"bfloat16": 2.5e-3, "float16": 4e-4}
_SCALED_LIMIT, _FAST_ACCUM_LIMIT = 2.5e-3, 5e-3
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


def product_limit(problem: Problem, dtype: str) -> float:
    """The relative error that a product of operands of `dtype` may have."""
    if problem.op == "gemm4" or (problem.op == "grouped" and problem.four_bit):
        limit = _GEMM_LIMITS[dtype]
    elif is_scaled(problem, dtype):
        limit = _FAST_ACCUM_LIMIT if problem.fast_accum else _SCALED_LIMIT
    else:
        limit = _DENSE_LIMITS[dtype]
    m, n, _ = problem.shape
    return limit * (1 + 32 / (m * n))  # a few outputs can all be rounded badly by chance


def is_scaled(problem: Problem, dtype: str) -> bool:
    if problem.op != "grouped" or problem.four_bit:
        return problem.op == "scaled"
    return bool(problem.preshuffled) or dtype not in _DENSE_LIMITS


def scale_layout(
    operand: Sequence[int], scaling: str, block_lines: int
) -> tuple[tuple[int, ...], str]:
    """The shape of an operand's scales in a product, and the operand's own scaling."""
    *groups, lines, k = operand
    if "x" in scaling:
        return (*groups, -(-lines // block_lines), -(-k // 128)), f"{block_lines}x128"
    return (1,) if scaling == "tensor" else (*groups, lines, 1), scaling


class Workload:
    def __init__(self, problem: Problem, device: str, arch: str | None = None) -> None:
        """`arch` says which type "fp8" is in a product."""
        if 0 in problem.shape:
            raise ValueError(
                f"the shape {problem.label()['shape']} is empty, so there is nothing to run"
            )
        self.problem, self.device, self.on_gpu = problem, device, device != "cpu"
        is_native_fp8 = problem.dtype == "fp8" and problem.op in PRODUCTS
        self.dtype = wavefit.fp8_dtype(arch) if is_native_fp8 else dtype_name(problem.dtype)
        self.scaling = {"block": "128x128"}.get(problem.scaling, problem.scaling)
        self.framework: Framework = NUMPY
        if self.on_gpu:
            from wavefit._torch_arrays import TORCH

            self.framework = TORCH

    def case(self) -> Case:
        build: Callable[[], Case] = getattr(self, f"_{self.problem.op}")
        return build()

    def measure(self) -> dict[str, Any]:
        with self.selected():
            first = self.case()
            verdict = first.judge(first.call())
            contenders: dict[str, Calls] = {
                "wavefit": self.cold_calls(first),
                "floor": self._floor(first.traffic, cold_copies(first.traffic, self.on_gpu)),
            }
            ours, floor = median_microseconds(contenders, self.on_gpu).values()
        return {"microseconds": ours, "floor_microseconds": floor, "ratio": ours / floor} | verdict

    def cold_calls(self, first: Case) -> Calls:
        """Calls like that of `first`, on enough inputs that none is in the cache."""
        kept: dict[int, Any] = {}  # so that each copy writes to memory of its own

        def keep(copy: int, call: Callable[[], Any]) -> None:
            kept[copy] = call()

        copies = cold_copies(first.traffic, self.on_gpu)
        return [partial(keep, copy, self.case().call) for copy in copies]

    def selected(self) -> contextlib.AbstractContextManager[Any]:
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

    def _random(self, shape: tuple[int, ...], dtype: str | None = None) -> Array:
        array = self.framework.empty(shape, dtype or self.dtype, self.device)
        spread = 20 if "int" in (dtype or self.dtype) else 1
        flat, generator = array.reshape(-1), np.random.default_rng(shape)
        for run in row_slices(len(flat), 1):
            if self.framework is NUMPY:
                flat[run] = generator.standard_normal(len(flat[run]), np.float32) * spread
            else:
                flat[run] = flat[run].float().normal_(0, spread)
        return array

    def _quantize(self, w: Array) -> wavefit.Weight4bit:
        p = self.problem
        return wavefit.quantize_4bit(w, code=p.code, block_size=p.block_size, nested=p.nested)

    def _matrices(self, batches: tuple[int, ...], rows: int, columns: int, order: str) -> Array:
        if order == "n":
            return self._random((*batches, rows, columns))
        return self._random((*batches, columns, rows)).swapaxes(-1, -2)

    def _scales(self, x: Array, block_lines: int) -> tuple[Array | None, str]:
        """Random ones for the operand `x` if it is 8-bit, and their scaling."""
        shape, scaling = scale_layout(x.shape, self.scaling, block_lines)
        return None if x.itemsize > 1 else abs(self._random(shape, "float32")) / 2 + 0.5, scaling

    def _product(
        self, call: Callable[[], Any], reference: Callable[[], Array], traffic: float
    ) -> Case:
        expected, limit = cache(reference), product_limit(self.problem, self.dtype)
        return Case(call, lambda y: relative_error(y, expected()), limit, int(traffic))

    def _options(self, *names: str) -> dict[str, Any]:
        return {
            name: getattr(self.problem, name)
            for name in ("batch_invariant", "always_check", *names)
        }

    def _gemm(self) -> Case:
        p = self.problem
        (m, n, k), batches = p.shape, (p.batches,)
        a = self._matrices(batches, m, k, p.layout[0])
        b = self._matrices(batches, k, n, p.layout[1])
        call = partial(wavefit.gemm, a, b, **self._options())
        reference = partial(grouped_product, a, b, None)
        return self._product(call, reference, a.nbytes + b.nbytes)

    def _scaled(self, groups: tuple[int, ...] = ()) -> Case:
        p = self.problem
        (m, n, k), (ends, offs, used) = p.shape, self._groups() if groups else (None, None, 1.0)
        a = self._matrices(groups if ends is None else (), m, k, p.layout[0])
        b = self._matrices(groups, k, n, p.layout[1])
        w = b.swapaxes(-1, -2)
        (scale_a, of_a), (scale_b, of_w) = self._scales(a, 1), self._scales(w, 128)
        rows = partial(rescaled_rows, w, scale_b, of_w)
        weight = (b if groups else w) if p.preshuffled is False else wavefit.preshuffle(w)
        options = self._options("fast_accum")
        options.update(scale_a=scale_a, scale_b=scale_b)
        product = partial(wavefit.grouped_gemm, offs=offs) if groups else wavefit.scaled_gemm
        return self._product(
            partial(product, a, weight, **options),
            lambda: weight_product(
                a if scale_a is None else rescale(a, scale_a, of_a), w.shape, rows, ends
            ),
            a.nbytes + used * w.nbytes,
        )

    def _groups(self) -> tuple[list[int] | None, Array | None, float]:
        """Their ends, those as an operand, and the share of the groups that are not empty."""
        p = self.problem
        if p.ragged is None:
            return None, None, 1.0
        ends = group_ends(p.shape["mnk".index(p.ragged)], p.groups, p.skewed)
        offs = self.framework.from_values(ends, "int32", self.device)
        return ends, offs, len(set(ends) - {0}) / p.groups

    def _grouped(self) -> Case:
        p = self.problem
        (m, n, k), groups = p.shape, (p.groups,)
        if is_scaled(p, self.dtype):
            return self._scaled(groups)
        a = self._matrices(() if p.ragged in ("m", "k") else groups, m, k, p.layout[0])
        if p.four_bit:
            b = self._quantize(self._random((*groups, n, k) if p.transpose else (*groups, k, n)))
        else:
            b = self._matrices(() if p.ragged in ("n", "k") else groups, k, n, p.layout[1])
        ends, offs, used = self._groups()
        return self._product(
            partial(wavefit.grouped_gemm, a, b, offs, **self._options("transpose")),
            partial(self._product_4bit if p.four_bit else grouped_product, a, b, ends),
            # An empty group's matrix is not read.
            sum(x.nbytes * (used if len(x.shape) == 3 else 1) for x in (a, b)),
        )

    def _product_4bit(self, a: Array, q: wavefit.Weight4bit, ends: list[int] | None) -> Array:
        return weight_product(a, q.shape, partial(decoded_rows, q), ends, self.problem.transpose)

    def _gemm4(self) -> Case:
        p = self.problem
        m, n, k = p.shape
        a, q = self._random((m, k)), self._quantize(self._random((n, k) if p.transpose else (k, n)))
        return self._product(
            partial(wavefit.gemm_4bit, a, q, **p.gemm_options),
            partial(self._product_4bit, a, q, None),
            q.nbytes,
        )

    def _quantize4(self) -> Case:
        w = self._random(self.problem.shape)
        limit, traffic = _QUANTIZE_LIMITS[self.problem.code], w.nbytes + self._quantize(w).nbytes
        return Case(
            partial(self._quantize, w),
            lambda q: error_by_rows(w.shape, partial(decoded_rows, q), rows_of(w)),
            limit,
            traffic,
        )

    def _dequantize4(self) -> Case:
        w = self._random(self.problem.shape)
        q, limit = self._quantize(w), _ROUNDING_LIMITS[self.dtype]
        call = partial(wavefit.dequantize_4bit, q)

        def error(y: Array) -> float:
            return error_by_rows(q.shape, rows_of(y), partial(decoded_rows, q))

        return Case(call, error, limit, w.nbytes + q.nbytes)

    def _transpose(self) -> Case:
        x, perm = (
            self._random(self.problem.shape),
            checked_perm(self.problem.perm, self.problem.shape),
        )

        def error(y: Array) -> float:
            return share_unlike(y, permuted(x, perm))

        return Case(partial(wavefit.transpose, x, perm), error, 0, 2 * x.nbytes)

    def _cast_transpose(self) -> Case:
        x = self._random(self.problem.shape)

        def error(results: tuple[Array, ...]) -> float:
            y, y_t, amax = results
            agree = share_unlike(y.swapaxes(-1, -2), y_t) == 0 and amax == abs(x).max()
            values = partial(rescaled_rows, y, 1 / 16, "tensor")
            return error_by_rows(x.shape, values, rows_of(x)) if agree else 1.0

        traffic = x.nbytes + 2 * x.nbytes // x.itemsize
        return Case(partial(wavefit.cast_transpose, x, 16.0, _FP8), error, _FP8_LIMIT, traffic)

    def _quantize8(self) -> Case:
        a, scaling = self._random(self.problem.shape), self.scaling

        def error(results: tuple[Array, Array]) -> float:
            return error_by_rows(a.shape, partial(rescaled_rows, *results, scaling), rows_of(a))

        call = partial(wavefit.quantize_8bit, a, _FP8, scaling=scaling)
        return Case(call, error, _FP8_LIMIT, a.nbytes + a.nbytes // a.itemsize)
