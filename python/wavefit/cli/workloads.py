"""Builds, checks and times one problem of `wavefit bench`, `simulate` or `tune`."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

import wavefit
from wavefit._arrays import Array, Framework, dtype_name
from wavefit._checks import one_of
from wavefit._eight_bit import scales_shape
from wavefit._numpy_arrays import NUMPY
from wavefit._packed import pack
from wavefit._packed_format import FP4_SCALES, PackedFormat
from wavefit._timing import Calls, cold_copies, median_microseconds, read_memory
from wavefit._transpose import checked_perm
from wavefit._tuning import Trial
from wavefit.cli.arguments import GEMMS, Problem
from wavefit.cli.packed_weights import plain_rows, random_plain
from wavefit.cli.references import (
    Rows,
    decoded_rows,
    error_by_rows,
    grouped_matmul,
    permuted,
    relative_error,
    rescale,
    rescaled_rows,
    row_slices,
    rows_of,
    share_unlike,
    weight_matmul,
)

# Relative L2 errors. Quantising may lose this much of normal data, at any block size.
_DENSE_LIMITS = {"bfloat16": 2.5e-3, "float16": 4e-4}
_SCALED_LIMIT, _FAST_ACCUM_LIMIT = 2.5e-3, 5e-3
_4BIT_LIMITS = {"bfloat16": 3.5e-3, "float16": 5e-4, "float32": 1e-5}
_ROUNDING_LIMITS = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-24}
_QUANTIZE_LIMITS = {"nf4": 0.15, "fp4": 0.25}
_FP8, _FP8_LIMIT = "float8_e4m3fn", 2**-4

_PAGE = 4096  # copies of other sizes are slower, which would flatter the ratio

Reference = Callable[[slice, list[int] | None], Array]
"""The exact result for some rows of A, given the groups' ends among those rows."""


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


@dataclass(frozen=True)
class Matmul:
    """Any kind of GEMM, on operands of its own."""

    call: partial[Array]
    a: Array
    b: Array
    """[..., K, N], before it was quantised or preshuffled."""
    ends: list[int] | None
    offs: Array
    reference: Reference
    limit: float
    traffic: int


class Workload:
    def __init__(
        self, problem: Problem, device: str, arch: str | None = None, trial: Trial | None = None
    ) -> None:
        """`arch` says which type "fp8" is in a GEMM. `trial` selects the calls' candidate."""
        self.trial = trial
        if 0 in problem.shape:
            raise ValueError(
                f"the shape {problem.label()['shape']} is empty, so there is nothing to run"
            )
        self.problem, self.device, self.on_gpu = problem, device, device != "cpu"
        is_native_fp8 = problem.dtype == "fp8" and problem.op in GEMMS
        self.dtype = wavefit.fp8_dtype(arch) if is_native_fp8 else dtype_name(problem.dtype)
        self.scaling = {"block": "128x128"}.get(problem.scaling, problem.scaling)
        self.is_grouped = problem.op == "grouped"
        self.is_4bit = problem.op in GEMMS and problem.has_4bit_weight
        has_scaled_weight = bool(problem.preshuffled) or self.dtype not in _DENSE_LIMITS
        is_scaled = has_scaled_weight if self.is_grouped else problem.op == "scaled"
        self.is_scaled = is_scaled and not self.is_4bit
        self.framework: Framework = NUMPY
        if self.on_gpu:
            from wavefit._torch_arrays import TORCH

            self.framework = TORCH

    def case(self) -> Case:
        op = self.problem.op
        build: Callable[[], Case] = self._gemm if op in GEMMS else getattr(self, f"_{op}")
        case = build()
        return replace(case, call=partial(self.trial.run, case.call)) if self.trial else case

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
        """A plain read for a GEMM, else a copy that reads and writes as many bytes in all."""

        def buffer(nbytes: int) -> Array:
            array = self.framework.empty((nbytes // _PAGE * _PAGE or nbytes,), "uint8", self.device)
            array[...] = 1  # or the CPU would read one page of zeros over and over
            return array

        if self.problem.op in (*GEMMS, "merged_gemm4", "gemm_list", "attention"):
            return [partial(read_memory, buffer(traffic)) for _ in copies]
        return [
            partial(buffer(traffic // 2).__setitem__, ..., buffer(traffic // 2)) for _ in copies
        ]

    def _random(self, shape: tuple[int, ...], dtype: str | None = None) -> Array:
        array = self.framework.empty(shape, dtype or self.dtype, self.device)
        deviation = 20 if "int" in (dtype or self.dtype) else 1
        flat, generator = array.reshape(-1), np.random.default_rng(shape)
        for run in row_slices(len(flat), 1):
            if self.framework is NUMPY:
                flat[run] = generator.standard_normal(len(flat[run]), np.float32) * deviation
            else:
                flat[run] = flat[run].float().normal_(0, deviation)
        return array

    def _quantize(self, w: Array) -> wavefit.Weight4bit:
        p = self.problem
        return wavefit.quantize_4bit(
            w, code=p.code, block_size=p.weights_per_scale, nested=p.nested
        )

    def _weight(self, w: Array) -> tuple[wavefit.Weight4bit, Rows]:
        """A quantised one of the shape of `w`, and its exact values. Packed codes are random."""
        p = self.problem
        if not p.is_packed:
            q = self._quantize(w)
            return q, partial(decoded_rows, q)
        scale_dtype = FP4_SCALES.get(p.code, self.dtype)
        form = PackedFormat(tuple(w.shape), p.code, p.weights_per_scale, scale_dtype, p.zeros)
        plain = random_plain(form, self._random(form.shape, "int8"), self.framework, self.device)
        return pack(plain), partial(plain_rows, plain)

    def _matrices(self, batches: tuple[int, ...], rows: int, columns: int, order: str) -> Array:
        if order == "n":
            return self._random((*batches, rows, columns))
        return self._random((*batches, columns, rows)).swapaxes(-1, -2)

    def _scales(self, x: Array, block_rows: int) -> tuple[Array | None, str]:
        """Random ones for the operand `x` if it is 8-bit, and its own scaling."""
        scaling = f"{block_rows}x128" if "x" in self.scaling else self.scaling
        shape = scales_shape(x.shape, scaling)
        return None if x.itemsize > 1 else abs(self._random(shape, "float32")) / 2 + 0.5, scaling

    def matmul(self) -> Matmul:
        p, (m, n, k) = self.problem, self.problem.shape
        ragged = p.ragged if self.is_grouped else None
        batches = (p.batches,) if p.op == "gemm" and p.batches > 1 else ()
        stack = (p.groups,) if self.is_grouped else batches
        a_layout = "n" if p.op == "gemm4" else p.layout[0]
        b_layout = "nt"[p.transpose] if self.is_4bit else p.layout[1]
        a = self._matrices(() if ragged in ("m", "k") else stack, m, k, a_layout)
        b = self._matrices(() if ragged in ("n", "k") else stack, k, n, b_layout)
        ends, offs, used = None, None, 1.0
        if ragged:
            ends = group_ends(p.shape["mnk".index(ragged)], p.groups, p.skewed)
            offs = self.framework.from_values(ends, "int32", self.device)
            used = len(set(ends) - {0}) / p.groups
        build = self._four_bit if self.is_4bit else self._scaled if self.is_scaled else self._dense
        call, reference, limit = build(a, b)
        read = call.args[1:] if p.op == "gemm4" else (a, call.args[1] if self.is_4bit else b)
        # An empty group's matrix is not read.
        traffic = sum(x.nbytes * (used if len(x.shape) == 3 else 1) for x in read)
        if self.is_grouped:
            call = partial(wavefit.grouped_gemm, a, call.args[1], offs, **call.keywords)
        limit *= 1 + 32 / (m * n)  # a few outputs can all be rounded badly by chance
        return Matmul(call, a, b, ends, offs, reference, limit, int(traffic))

    def _options(self, *names: str) -> dict[str, Any]:
        names = ("batch_invariant", "always_check", *names)
        return {name: getattr(self.problem, name) for name in names}

    def _dense(self, a: Array, b: Array) -> tuple[partial[Array], Reference, float]:
        call = partial(wavefit.gemm, a, b, **self._options())
        limit = _DENSE_LIMITS[self.dtype]
        return call, lambda rows, ends: grouped_matmul(a[..., rows, :], b, ends), limit

    def _four_bit(self, a: Array, b: Array) -> tuple[partial[Array], Reference, float]:
        p = self.problem
        q, values = self._weight(b.swapaxes(-1, -2) if p.transpose else b)

        def reference(rows: slice, ends: list[int] | None) -> Array:
            return weight_matmul(a[..., rows, :], q.shape, values, ends, p.transpose)

        last = "always_check" if self.is_grouped else "extra_workgroup"
        options = {name: getattr(p, name) for name in ("transpose", "batch_invariant", last)}
        return partial(wavefit.gemm_4bit, a, q, **options), reference, _4BIT_LIMITS[self.dtype]

    def _scaled(self, a: Array, b: Array) -> tuple[partial[Array], Reference, float]:
        p, w = self.problem, b.swapaxes(-1, -2)
        (scale_a, of_a), (scale_b, of_w) = self._scales(a, 1), self._scales(w, 128)

        def reference(rows: slice, ends: list[int] | None) -> Array:
            values = a if scale_a is None else rescale(a, scale_a, of_a)
            rows_of_w = partial(rescaled_rows, w, scale_b, of_w)
            return weight_matmul(values[..., rows, :], w.shape, rows_of_w, ends)

        weight = (b if self.is_grouped else w) if p.preshuffled is False else wavefit.preshuffle(w)
        options = self._options("fast_accum")
        options.update(scale_a=scale_a, scale_b=scale_b)
        limit = _FAST_ACCUM_LIMIT if p.fast_accum else _SCALED_LIMIT
        return partial(wavefit.scaled_gemm, a, weight, **options), reference, limit

    def _gemm(self) -> Case:
        matmul = self.matmul()
        expected = cache(partial(matmul.reference, slice(None), matmul.ends))
        return Case(
            matmul.call, lambda y: relative_error(y, expected()), matmul.limit, matmul.traffic
        )

    def _quantize4(self) -> Case:
        one_of(_QUANTIZE_LIMITS, self.problem.code, "the code of quantize4")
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
        (q, values), limit = self._weight(w), _ROUNDING_LIMITS[self.dtype]
        call = partial(wavefit.dequantize_4bit, q)

        def error(y: Array) -> float:
            return error_by_rows(q.shape, rows_of(y), values)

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
