"""Seeded random products on every place, as large as each can afford."""

import pytest
import torch
from products import (
    HALVES,
    Draws,
    check_gemm,
    check_grouped,
    check_list,
    guarded,
    is_simulated,
    operand,
    run_cases,
)

import wavefit as wf
from support import assert_product, random_weight, running_on, with_packed_offset


def scale_of(place):
    """The count of cases, and the most along an axis."""
    return (6, 72) if is_simulated(place) else {"cpu": (60, 300), "cuda": (300, 3000)}[place]


def test_dense(place):
    draws, (count, most) = Draws(f"dense {place}"), scale_of(place)
    cases = []
    for _ in range(count):
        batch = draws.choice([(), (), (), (), (2,), (3,), (2, 2)])
        m, n = (draws.size(most // (2 if batch else 1)) for _ in range(2))
        cases.append(((m, n, draws.size(2 * most)), draws.options() | {"batch": batch}))
    with running_on(place) as device:
        run_cases(lambda *sizes, **options: check_gemm(device, *sizes, **options), cases)


@pytest.mark.parametrize("ragged", ["m", "n", "k", None])
def test_grouped(place, ragged):
    draws, (count, most) = Draws(f"grouped {ragged} {place}"), scale_of(place)
    cases = []
    for _ in range(count // 3):
        sizes = draws.group_sizes(4 if is_simulated(place) else 70, most)
        shape = [draws.size(most // 2 if len(sizes) < 10 else most // 6) for _ in range(3)]
        tail = draws.choice([0, 0, draws.size(most // 4)])
        cases.append(((ragged, sizes, *shape), draws.options() | {"tail": tail}))
    with running_on(place) as device:
        run_cases(lambda *sizes, **options: check_grouped(device, *sizes, **options), cases)


def test_4bit_experts(place):
    draws, (count, most) = Draws(f"experts {place}"), scale_of(place)
    cases = []
    for _ in range(count // 2):
        sizes = draws.group_sizes(3 if is_simulated(place) else 40, most)
        m, n, k = (draws.size(most // 2 if len(sizes) < 10 else most // 6) for _ in range(3))
        if draws.random() < 0.75:
            n, k = n + -n % 32, k + -k % 32
        options = draws.options() | {"tail": draws.choice([0, 0, 9]), "weight": draws.weight()}
        cases.append(((draws.choice(["m", "m", "m", None]), sizes, m, n, k), options))
    with running_on(place) as device:
        run_cases(lambda *sizes, **options: check_grouped(device, *sizes, **options), cases)


def test_lists(place):
    draws, (count, most) = Draws(f"list {place}"), scale_of(place)
    shared = ["dtype", "accumulate", "batch_invariant", "always_check"]
    cases = []
    for _ in range(max(count // 6, 2)):
        options, entries = draws.options(), []
        length = 3 if is_simulated(place) else draws.size(40)
        for _ in range(length):
            own = draws.options() if draws.random() < 0.2 else options | {"fits": ["padded"] * 3}
            sizes = [draws.size(most // 2) * (draws.random() > 0.03) for _ in range(3)]
            entries.append((sizes, {name: own[name] for name in own if name not in shared}))
        cases.append(((entries,), {name: options[name] for name in shared}))
    with running_on(place) as device:
        run_cases(lambda entries, **options: check_list(device, entries, **options), cases)


def check_4bit(device, m, n, k, *, dtype, transpose, weight, bias_dtype, packed_offset):
    q = random_weight((n, k) if transpose else (k, n), device, dtype, **weight)
    q = with_packed_offset(q, packed_offset)
    a = operand((m, k), dtype, device)
    bias = bias_dtype and operand((1, n), bias_dtype, device)[0]
    y = guarded(wf.gemm_4bit, a, q, bias, transpose=transpose)
    assert_product(y, a, q, bias, transpose)


@pytest.mark.parametrize("transpose", [True, False])
def test_4bit_weights_with_many_tokens(place, transpose):
    draws, (count, most) = Draws(f"4-bit {transpose} {place}"), scale_of(place)
    cases = []
    for index in range(count // 3):
        m, n, k = draws.size(most) + 64 * transpose, draws.size(most), draws.size(2 * most)
        if index % 3 != 1:
            n, k = (n, k + -k % 32) if transpose else (n + -n % 32, k)
        options = {
            "dtype": draws.choice(HALVES),
            "transpose": transpose,
            "weight": draws.weight(),
            "bias_dtype": draws.choice([None, None, torch.float32, *HALVES]),
            "packed_offset": draws.choice([0] * 9 + [5]),
        }
        cases.append(((m, n, k), options))
    with running_on(place) as device:
        run_cases(lambda *sizes, **options: check_4bit(device, *sizes, **options), cases)


@pytest.mark.gpu
@pytest.mark.parametrize("transpose", [True, False])
def test_a_large_unaligned_weight_goes_in_pieces(transpose):
    m, n, k = 4100, 4301, 4099
    plan = wf.plan("gemm4", (m, n, k), transpose=transpose)
    assert plan.parameters["panel_m"] < m
    assert "shifted" in plan.kernel if plan.arch == "sm_90" else plan.parameters["panel_n"] < n
    options = {"dtype": torch.bfloat16, "weight": {}, "bias_dtype": torch.float32}
    check_4bit("cuda", m, n, k, transpose=transpose, packed_offset=0, **options)


@pytest.mark.gpu
def test_unaligned_tokens_go_some_at_a_time():
    m, n, k = 700, 512, 50257
    assert wf.plan("gemm4", (m, n, k), transpose=False).parameters["panel_m"] < m
    options = {"dtype": torch.float16, "weight": {}, "bias_dtype": torch.float16}
    check_4bit("cuda", m, n, k, transpose=False, packed_offset=0, **options)


@pytest.mark.gpu
def test_few_rows_and_a_long_k():
    draws = Draws("skinny")
    cases = [
        ((draws.size(130), draws.size(9000), draws.size(16000)), draws.options()) for _ in range(60)
    ]
    run_cases(lambda *sizes, **options: check_gemm("cuda", *sizes, **options), cases)
