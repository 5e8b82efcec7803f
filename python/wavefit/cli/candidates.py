"""`--set` and `--candidates`, with which `plan`, `simulate` and `bench` overrule the planner."""

import argparse
import re
from dataclasses import dataclass

import wavefit
from wavefit._tuning import Trial, TuningRow
from wavefit.cli.arguments import Problem, parse_count


@dataclass(frozen=True)
class Choice:
    """A plan, and the trial that selects it unless it is the planner's own."""

    plan: wavefit.Plan
    trial: Trial | None = None
    row: TuningRow | None = None

    def settings(self) -> dict[str, str]:
        return {} if self.row is None else {"settings": self.row.settings}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("overruling the planner").add_argument
    add(
        "--set",
        action="append",
        default=[],
        type=_parse_setting,
        metavar="NAME=VALUE",
        help="takes the best candidate with this setting or, for the name kernel, this kernel",
    )
    add(
        "--candidates",
        nargs="?",
        const=8,
        type=parse_count,
        metavar="COUNT",
        help="a row for each of the best candidates, 8 unless a count is given",
    )


def is_asked(args: argparse.Namespace) -> bool:
    return bool(args.set or args.candidates)


def choices(args: argparse.Namespace, problem: Problem, arch: str | None) -> list[Choice]:
    """Those that the options ask for. The first is the one that would be taken."""
    if not is_asked(args):
        return [Choice(problem.plan(arch))]
    everything = Trial()
    plan = everything.run(lambda: problem.plan(arch))
    rows = everything.candidates()
    if not rows:
        raise ValueError(
            f"--set and --candidates do not apply: {plan.kernel} has no settings to choose here"
        )
    rows[1:] = sorted(rows[1:], key=lambda row: row.estimate)
    for name, value in args.set:
        rows = _having(rows, name, value)
    trials = {row: Trial(row.kernel, row.settings) for row in rows[: args.candidates or 1]}
    return [
        Choice(trial.run(lambda: problem.plan(arch)), trial, row) for row, trial in trials.items()
    ]


def _parse_setting(text: str) -> tuple[str, str]:
    if not (parts := re.fullmatch(r"(\w+)=(\w+)", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a setting such as splits=2")
    return parts[1], parts[2]


def _having(rows: list[TuningRow], name: str, value: str) -> list[TuningRow]:
    each = [
        {"kernel": row.kernel} | dict(map(_parse_setting, row.settings.split())) for row in rows
    ]
    values = sorted({own[name] for own in each if name in own}, key=lambda x: (len(x), x))
    if not values:
        names = ", ".join(dict.fromkeys(key for own in each for key in own))
        raise ValueError(f"--set has {name!r}, but this problem's settings are {names}")
    if value not in values:
        raise ValueError(f"--set has {name}={value}, but it can be {', '.join(values)} here")
    return [row for row, own in zip(rows, each, strict=True) if own.get(name) == value]
