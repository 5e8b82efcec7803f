"""Seeded random scaled products on every place, as large as each can afford."""

from functools import partial

import pytest
from products import Draws, is_simulated, run_cases
from scaled import check_scaled, draw_options

from support import running_on


def scale_of(place):
    """The count of cases, the most along M or N, and the most along K."""
    if is_simulated(place):
        return 24, 150, 700
    return {"cpu": (120, 300, 1200), "cuda": (400, 3000, 6000)}[place]


def sweep(place, cases):
    with running_on(place) as device:
        run_cases(partial(check_scaled, device), cases)


def test_dense(place):
    draws, (count, most, deepest) = Draws(f"scaled {place}"), scale_of(place)
    cases = [
        ((draws.size(most), draws.size(most), draws.size(deepest)), draw_options(draws, place))
        for _ in range(count)
    ]
    sweep(place, cases)


@pytest.mark.parametrize("ragged", [True, False])
def test_experts(place, ragged):
    draws, (count, most, deepest) = Draws(f"scaled experts {ragged} {place}"), scale_of(place)
    cases = []
    for _ in range(count // (3 if ragged else 8)):
        sizes = draws.group_sizes(3 if is_simulated(place) else 40, most)
        share = 2 if len(sizes) < 10 else 6
        m, n, k = draws.size(most // share), draws.size(most // share), draws.size(deepest // share)
        options = draw_options(draws, place) | {"sizes": sizes, "tail": draws.choice([0, 0, 9])}
        cases.append(((None if ragged else m, n, k), options))
    sweep(place, cases)


@pytest.mark.gpu
def test_few_rows_and_a_long_k():
    draws = Draws("scaled skinny")
    cases = [
        ((draws.size(130), draws.size(9000), draws.size(20000)), draw_options(draws, "cuda"))
        for _ in range(80)
    ]
    sweep("cuda", cases)
