"""Finds the quickest right candidate of one problem."""

import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from wavefit._arrays import Array
from wavefit._timing import Calls, Turn, prepare, samples_in_turns
from wavefit._tuning import Trial, TuningRow
from wavefit.cli.workloads import Case, Workload

MIN_GAIN = 0.02
_MAX_ESTIMATE_RATIO = 2
_SCREENING_TURNS, _FINAL_TURNS = 1, 3

Prepare = Callable[[TuningRow, Calls], Turn]
"""Makes a candidate's calls ready to be timed."""


@dataclass(frozen=True)
class Outcome:
    row: TuningRow | None
    """None if the planner's own choice is wrong."""
    wrong: list[TuningRow]


def list_candidates(case: Case) -> list[TuningRow]:
    """The planner's choice comes first. The call itself gives the key, so the row will match it."""
    trial = Trial()
    _clear(trial.run(case.call))
    return trial.candidates()


def shortlist(candidates: Sequence[TuningRow], most: int) -> list[TuningRow]:
    """The planner's choice and its nearest rivals by estimate, of as many kernels as may be."""
    default, *others = candidates
    seen = Counter([default.kernel])
    ranked = []
    for other in sorted(others, key=lambda row: row.estimate):
        if other.estimate <= _MAX_ESTIMATE_RATIO * default.estimate:
            # Each further variant of a kernel must look a little better to get its turn.
            ranked.append((other.estimate * 1.05 ** seen[other.kernel], other))
            seen[other.kernel] += 1
    ranked.sort(key=lambda pair: pair[0])
    return [default, *(row for _, row in ranked[: most - 1])]


def tune(
    workload: Workload,
    case: Case,
    candidates: Sequence[TuningRow],
    source: str,
    prepare_turn: Prepare | None = None,
) -> Outcome:
    """Checks `candidates` on `case`, times the right ones, and makes a row of the result."""
    default = candidates[0]
    trials = {row: Trial(row.kernel, row.settings) for row in candidates}
    wrong = [row for row, trial in trials.items() if not _is_right(case, trial)]
    if default in wrong:
        return Outcome(None, wrong)
    prepare_turn = prepare_turn or (lambda _, calls: prepare(calls, workload.on_gpu))
    calls = workload.cold_calls(case)
    turns = {
        row: prepare_turn(row, [partial(trial.run, call) for call in calls])
        for row, trial in trials.items()
        if row not in wrong
    }
    winner, times = _quickest(turns, default)
    row = replace(default, kernel="default", settings="") if winner == default else winner
    microseconds, default_microseconds = (f"{times[each]:.2f}" for each in (winner, default))
    return Outcome(
        replace(
            row, microseconds=microseconds, default_microseconds=default_microseconds, source=source
        ),
        wrong,
    )


def _quickest(
    turns: Mapping[TuningRow, Turn], default: TuningRow
) -> tuple[TuningRow, dict[TuningRow, float]]:
    screened = samples_in_turns(turns, _SCREENING_TURNS)
    rivals = sorted(turns.keys() - {default}, key=lambda row: statistics.median(screened[row]))
    # The best of many is partly lucky, so it must win again on fresh samples.
    final = samples_in_turns({row: turns[row] for row in [default, *rivals[:2]]}, _FINAL_TURNS)
    times = {row: statistics.median(samples) for row, samples in final.items()}
    best = min(times, key=times.__getitem__)
    clear = statistics.quantiles(final[best])[-1] < statistics.quantiles(final[default])[0]
    return best if clear and times[best] <= (1 - MIN_GAIN) * times[default] else default, times


def _is_right(case: Case, trial: Trial) -> bool:
    result = trial.run(case.call)
    right = bool(case.judge(result)["result"] == "ok")
    _clear(result)
    return right


def _clear(result: Array) -> None:
    """The next result may get this one's memory, and must not be right by what it finds there."""
    result[...] = 0
