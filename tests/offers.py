"""Runs the candidates that the planner offers for a call, and not only the one that it takes."""

import re

from products import run_cases

from wavefit._tuning import Trial


def candidates(call):
    trial = Trial()
    trial.run(call)
    return trial.candidates()


def settings_of(row):
    return {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", row.settings)}


def run_candidate(row, check, *sizes, **options):
    Trial(row.kernel, row.settings).run(lambda: check("cuda", *sizes, **options))


def one_of_each(kind, draws, check, *sizes, **options):
    """A case for each value that `kind` gives a candidate, other than None."""
    found = {}
    offers = candidates(lambda: check("cuda", *sizes, **options))
    for row in draws.sample(offers, len(offers)):
        found.setdefault(kind(row), ((row, check, *sizes), options))
    found.pop(None, None)
    return list(found.values())


def each_offer(wanted, check, *sizes, **options):
    offers = candidates(lambda: check("cuda", *sizes, **options))
    cases = [((row, check, *sizes), options) for row in offers if wanted(row)]
    run_cases(run_candidate, cases)
    return [arguments[0] for arguments, _ in cases]
