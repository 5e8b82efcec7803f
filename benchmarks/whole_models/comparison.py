"""Runs the sides of a case in each mode, checks that they agree, and times them in turns."""

import csv
import statistics
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TextIO

import torch
from torch import Tensor

from wavefit._timing import Turn, samples_in_turns
from wavefit.cli.output import print_rows

# A failed capture can spoil what follows, so the modes that need none come first.
MODES = ("eager", "compiled", "graph", "compiled+graph")

Step = Callable[[], Sequence[Tensor]]
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
Side = Callable[[Wrap], Step]
"""Makes a step. It passes the function that is worth compiling through its argument."""

_COLUMNS = (
    *("device", "model", "case", "mode", "contender", "microseconds", "tokens_per_second"),
    *("over_wavefit", "difference", "weight_bytes", "compiled_graphs", "result"),
)
_TURNS, _TURN_SECONDS, _PROFILED_STEPS, _PROFILED_KERNELS = 5, 0.04, 3, 25
_LONG_STEP_SECONDS = 0.1


@dataclass(frozen=True)
class Case:
    name: str
    sides: Mapping[str, Side]
    """One is named wavefit."""
    tokens: int
    limit: float
    """Of the relative L2 difference between a peer's results and wavefit's."""
    repeats: int = 1
    """How often one step does the work, so that the cache is cold."""
    modes: Sequence[str] = ()
    """Names its one way to run, if it has no others."""
    checks: Mapping[str, Step] = field(default_factory=dict)
    """What to compare for each side, if not the results of its step."""
    weight_bytes: Mapping[str, int] = field(default_factory=dict)


class Comparison:
    def __init__(self, file: TextIO, modes: Sequence[str], profile: bool) -> None:
        self.failures = 0
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self._card = "CPU"
        if self.device == "cuda":
            self._card = torch.cuda.get_device_name()
            # Autograd ties each parameter to a stream, and the default one cannot be captured.
            torch.cuda.set_stream(torch.cuda.Stream())
        self._modes = [
            m for m in MODES if m in modes and (self.device == "cuda" or "graph" not in m)
        ]
        if not self._modes:
            raise SystemExit("A graph needs a GPU, so --modes must have eager or compiled.")
        self._writer = csv.DictWriter(file, _COLUMNS, lineterminator="\n")
        self._writer.writeheader()
        self._profiled: dict[str, tuple[Step, int]] | None = {} if profile else None
        self._start = time.monotonic()

    def run(self, model: str, case: Case) -> None:
        torch.compiler.reset()
        made: dict[tuple[str, bool], tuple[Step, int]] = {}
        quickest: dict[str, tuple[float, str]] = {}
        modes = case.modes or self._modes
        for mode in modes:
            self._say(f"{model}, {case.name}, {mode}")
            rows: dict[str, dict[str, Any]] = {name: {"result": "ok"} for name in case.sides}
            steps = {}
            for name, side in case.sides.items():
                key = name, "compiled" in mode
                try:
                    made[key] = made.get(key) or (_compiled(side) if key[1] else _eager(side))
                    step, rows[name]["compiled_graphs"] = made[key]
                    steps[name] = _captured(step) if "graph" in mode else step
                except Exception as error:
                    traceback.print_exc()
                    rows[name]["result"] = f"failed: {type(error).__name__}"
            self._measure(case, steps, rows)
            for name, row in rows.items():
                row |= {"weight_bytes": case.weight_bytes.get(name)}
                label = {"model": model, "case": case.name, "mode": mode, "contender": name}
                self._writer.writerow({"device": self._card} | label | row)
                print(f"    {name:28}", *(f"{k}={v}" for k, v in row.items() if v), flush=True)
                self.failures += row["result"] != "ok"
                if row["result"] == "ok":
                    timed = row["microseconds"], mode
                    quickest[name] = min(quickest.get(name, timed), timed)
                if self._profiled is not None and mode == modes[-1] and name in steps:
                    self._profiled[", ".join(label.values())] = steps[name], case.repeats
        self._print_verdict(quickest)

    def _measure(self, case: Case, steps: Mapping[str, Step], rows: Mapping[str, Any]) -> None:
        def results(name: str) -> list[Tensor]:
            return [result.clone() for result in case.checks.get(name, steps[name])()]

        ours = results("wavefit") if "wavefit" in steps else None
        for name in steps.keys() - {"wavefit"} if ours else ():
            assert ours is not None
            difference = _difference(ours, results(name))
            rows[name]["difference"] = float(f"{difference:.2g}")
            if not difference <= case.limit:
                rows[name]["result"] = "DISAGREES"
        samples = samples_in_turns({name: _turn(step) for name, step in steps.items()}, _TURNS)
        times = {name: statistics.median(us) / case.repeats for name, us in samples.items()}
        for name, microseconds in times.items():
            rows[name]["microseconds"] = round(microseconds, 2)
            rows[name]["tokens_per_second"] = round(case.tokens / microseconds * 1e6, 1)
            if ours and name != "wavefit":
                rows[name]["over_wavefit"] = round(microseconds / times["wavefit"], 3)

    def _print_verdict(self, quickest: dict[str, tuple[float, str]]) -> None:
        if "wavefit" in quickest:
            ours, our_mode = quickest.pop("wavefit")
            for name, (theirs, mode) in quickest.items():
                self._say(
                    f"At each one's best, wavefit ({our_mode}) is {theirs / ours:.2f} times "
                    f"as fast as {name} ({mode})."
                )

    def print_profiles(self) -> None:
        """Comes after all timing, since launches stay slower once the profiler has run."""
        for title, (step, repeats) in (self._profiled or {}).items():
            step()
            with torch.profiler.profile() as profile:
                for _ in range(_PROFILED_STEPS):
                    step()
                synchronize()
            on_gpu, count = self.device == "cuda", _PROFILED_STEPS * repeats
            kernels = [
                (event.self_device_time_total if on_gpu else event.self_cpu_time_total, event)
                for event in profile.key_averages()
                if event.device_type.name == self.device.upper() and not event.is_user_annotation
            ]
            kernels.sort(key=lambda pair: -pair[0])
            total = sum(us for us, _ in kernels) / count
            print(f"\n{title}: {total:.1f} us in all; kernels launched with PDL overlap")
            rows = [
                {"us": us / count, "calls": event.count / count, "kernel": event.key[:90]}
                for us, event in kernels[:_PROFILED_KERNELS]
            ]
            print_rows(rows or [{"the profiler recorded nothing": ""}], "table")

    def _say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._start:.0f} s] {text}", flush=True)


def _eager(side: Side) -> tuple[Step, int]:
    step = side(lambda function: function)
    step()
    return step, 0


def _compiled(side: Side) -> tuple[Step, int]:
    """The step, and how many graphs it took. More than one means breaks or recompilation."""
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    step = side(partial(torch.compile, dynamic=False))
    step()
    return step, counts["unique_graphs"] - before


def _captured(step: Step) -> Step:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        results = step()

    def replay(owner_of_inputs: Step = step) -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay


def _difference(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    pairs = zip(ours, theirs, strict=True)
    each = [(x.float() - y).norm() / y.float().norm() for x, y in pairs]
    return float(torch.stack(each).max())  # which keeps a NaN


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _turn(step: Step) -> Turn:
    """By the host's clock, so that an eager step pays for its launches."""

    def seconds(steps: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        synchronize()
        return (time.perf_counter() - start) / steps

    def turn() -> list[float]:
        time.sleep(0.02)  # lets the power limiter recover from the side before
        return [seconds(count) * 1e6]

    once = seconds(1)
    count = 1 if once > _LONG_STEP_SECONDS else max(2, round(_TURN_SECONDS / once))
    return turn
