"""Checks and times one shape beside its peer, in milliseconds."""

import contextlib
import math
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import wavefit
from wavefit._timing import BriefGraphs, Calls, Turn, cold_copies, prepare
from wavefit.cli.arguments import Problem
from wavefit.cli.references import decode, grouped_product, relative_error, rescale, share_unlike
from wavefit.cli.sweep import peers
from wavefit.cli.sweep.points import FAULTING_PEER, Timing
from wavefit.cli.sweep.pools import Pools
from wavefit.cli.workloads import Workload, group_ends, is_scaled, product_limit, scale_layout

_MOST_COPIES = 16
_MOST_ROW_STEP = 61  # odd, and below the height of a large product's tile


@dataclass(frozen=True)
class Entry:
    """One call, and its peer's, on inputs of their own."""

    call: Callable[[], Tensor]
    peer: Callable[[], peers.Peer]
    error: Callable[[], float]
    out: Tensor
    traffic: float


class Contest:
    """Makes the entries of one problem."""

    def __init__(self, problem: Problem, pools: Pools, arch: str) -> None:
        workload = Workload(problem, "cpu", arch)
        self.problem, self.pools, self.scaling = problem, pools, workload.scaling
        self.dtype: torch.dtype = getattr(torch, workload.dtype)
        self.is_scaled = is_scaled(problem, workload.dtype)
        self.groups = (problem.groups,) if problem.op == "grouped" else ()
        if problem.op == "transpose":
            self.limit, self.entry = 0.0, self._transpose
            return
        self.limit, self.entry = product_limit(problem, workload.dtype), self._product
        m, n, _ = problem.shape
        self.splits_k = bool(self.groups) and problem.ragged == "k"
        self.ends = None
        if self.groups:
            length = problem.shape[2] if self.splits_k else m
            self.ends = group_ends(length, problem.groups, problem.skewed)
            self.offs = torch.tensor(self.ends, dtype=torch.int32, device=pools.device)
        self.out = torch.empty(
            (*self.groups, m, n) if self.splits_k else (m, n),
            dtype=torch.bfloat16 if self.is_scaled else self.dtype,
            device=pools.device,
        )

    def _transpose(self) -> Entry:
        x = self.pools.take(self.problem.shape, self.dtype)
        out = x.new_empty(x.shape[::-1])
        return Entry(
            partial(wavefit.transpose, x, out=out),
            lambda: ("torch.Tensor.copy_", partial(out.copy_, x.t())),
            lambda: share_unlike(out, x.t()),
            out,
            2 * x.nbytes,
        )

    def _product(self) -> Entry:
        p, (m, n, k) = self.problem, self.problem.shape
        is_4bit = p.op == "gemm4" or bool(self.groups and p.four_bit)
        layout = "n" + "nt"[p.transpose] if is_4bit else p.layout
        a = self.pools.matrices((m, k), self.dtype, layout[0])
        b = self.pools.matrices(
            (*(() if self.splits_k else self.groups), k, n), self.dtype, layout[1]
        )
        build = self._four_bit if is_4bit else self._scaled if self.is_scaled else self._dense
        return build(a, b)

    def _dense(self, a: Tensor, b: Tensor) -> Entry:
        call = self._call(wavefit.gemm, a, b, always_check=self.problem.always_check)
        return self._entry(call, partial(self._dense_peer, a, b), lambda: (a, b), b.nbytes)

    def _dense_peer(self, a: Tensor, b: Tensor) -> peers.Peer:
        if self.ends is None:
            return peers.dense(a, b)
        return peers.grouped(a, b, self.ends, self.offs, self.out)

    def _four_bit(self, a: Tensor, b: Tensor) -> Entry:
        p = self.problem
        w = b.mT if p.transpose else b
        q = wavefit.quantize_4bit(w, code=p.code, block_size=p.block_size, nested=p.nested)
        options = {} if self.groups else {"extra_workgroup": p.extra_workgroup}
        return self._entry(
            self._call(wavefit.gemm_4bit, a, q, transpose=p.transpose, **options),
            partial(self._dense_peer, a, b) if self.groups else partial(peers.four_bit, p, a, w),
            lambda: (a, decode(q).mT if p.transpose else decode(q)),
            q.nbytes,
        )

    def _scaled(self, a: Tensor, b: Tensor) -> Entry:
        p, w = self.problem, b.mT
        weight = (b if self.groups else w) if p.preshuffled is False else wavefit.preshuffle(w)
        options = {"fast_accum": p.fast_accum, "always_check": p.always_check}
        if a.itemsize > 1:
            call = self._call(wavefit.scaled_gemm, a, weight, **options)
            return self._entry(call, partial(self._dense_peer, a, b), lambda: (a, b), b.nbytes)
        (scale_a, full_a), (scale_w, full_w) = self._scales(a, 1), self._scales(w, 128)
        return self._entry(
            self._call(wavefit.scaled_gemm, a, weight, scale_a=scale_a, scale_b=scale_w, **options),
            lambda: None if self.groups else peers.scaled(p, a, w, scale_a, scale_w),
            lambda: (full_a(), full_w().mT),
            b.nbytes,
        )

    def _scales(self, x: Tensor, block_lines: int) -> tuple[Tensor, Callable[[], Tensor]]:
        shape, scaling = scale_layout(x.shape, self.scaling, block_lines)
        scales = self.pools.take(shape, torch.float32).abs() + 0.5
        return scales, partial(rescale, x, scales, scaling)

    def _call(self, ungrouped: Callable[..., Any], *operands: Any, **options: Any) -> Any:
        function = partial(wavefit.grouped_gemm, offs=self.offs) if self.groups else ungrouped
        invariant = self.problem.batch_invariant
        return partial(function, *operands, out=self.out, batch_invariant=invariant, **options)

    def _entry(
        self,
        call: Callable[[], Tensor],
        peer: Callable[[], peers.Peer],
        values: Callable[[], tuple[Tensor, Tensor]],
        weight_bytes: int,
    ) -> Entry:
        m, _, k = self.problem.shape
        used = len(set(self.ends) - {0}) / len(self.ends) if self.ends and not self.splits_k else 1
        traffic = m * k * self.dtype.itemsize + used * weight_bytes
        return Entry(call, peer, lambda: self._error(*values()), self.out, traffic)

    def _error(self, a: Tensor, b: Tensor) -> float:
        """Of evenly spaced rows that end with the last. The rest need only have been written."""
        if self.out.isnan().any():
            return math.inf
        step = min(len(a) // 64 | 1, _MOST_ROW_STEP)
        first, ends = (len(a) - 1) % step, self.ends
        if ends and not self.splits_k:
            ends = [len(range(first, end, step)) for end in ends]
        expected = grouped_product(a[first::step], b, ends)
        return relative_error(self.out[..., first::step, :], expected)


@cache
def _equipment(device: str) -> tuple[Pools, Callable[[Calls], Turn], Any]:
    if device == "cpu":
        return Pools(device), partial(prepare, on_gpu=False), None
    torch.cuda.set_device(device)
    graphs = BriefGraphs()
    return Pools(device), graphs.prepare, graphs.stream


def time_problem(problem: Problem, device: wavefit.Device) -> Timing:
    pools, prepare_turn, stream = _equipment(device.torch_device)
    with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
        contest = Contest(problem, pools, device.arch)
        entries = [contest.entry()]
        copies = cold_copies(entries[0].traffic, on_gpu=True)[: _MOST_COPIES if stream else 3]
        entries += [contest.entry() for _ in copies[1:]]
        turn = prepare_turn([entry.call for entry in entries])
        entries[-1].out.view(torch.uint8).fill_(0xFF)  # NaN, so the timed calls are what is judged
        microseconds, error = round(statistics.median(turn()), 2), entries[-1].error()
        kernel = problem.plan(device.arch).kernel
        if not error <= contest.limit:
            return Timing("WRONG", kernel, error)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # peers warn of each awkward shape
            peer, peer_microseconds = _time_peer(entries, prepare_turn)
        try:
            if stream:
                stream.synchronize()
        except RuntimeError:
            peer, peer_microseconds = FAULTING_PEER, None
    return Timing("ok", kernel, float(f"{error:.2g}"), microseconds, peer, peer_microseconds)


def _time_peer(
    entries: list[Entry], prepare_turn: Callable[[Calls], Turn]
) -> tuple[str, float | None]:
    name = ""
    try:
        found = [peer for entry in entries if (peer := entry.peer())]
        if not found:
            return name, None
        name = found[0][0]
        return name, round(statistics.median(prepare_turn([call for _, call in found])()), 2)
    except Exception:
        return f"{name or 'the peer'} refuses", None
