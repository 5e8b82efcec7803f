"""Attention for one new token."""

import random

import pytest
import torch
from products import guarded, is_simulated

import wavefit as wf
from support import DTYPES, Guarded, assert_same_bits, running_on


class Case:
    """The caches hold NaN wherever the token must not look."""

    def __init__(
        self, device, dtype, heads, kv_heads, size, capacity, ends, *, offset=0, **options
    ):
        def draw(*shape):
            return torch.randn(shape, device=device).to(dtype)

        batch, self.ends = len(ends), ends
        qkv = draw(batch, heads + 2 * kv_heads, size)
        self.q, self.k, self.v = qkv.split([heads, kv_heads, kv_heads], 1)
        self.starts = options.pop("starts", None)
        angles = torch.rand(batch, size // 2, device=device).repeat(1, 2) * 6
        if options.pop("rotary", size % 2 == 0):
            options |= {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}
        if options.pop("norms", False):
            options |= {"q_norm": draw(size), "k_norm": draw(size), "eps": 0.1}
        self.options = options
        shape = (batch, kv_heads, capacity, size)
        self.memory = [Guarded(shape, dtype, device, offset=offset) for _ in "kv"]
        self.caches = [each.view.fill_(torch.nan) for each in self.memory]
        for cache in self.caches:
            for row, end in enumerate(ends):
                cache[row, :, self.first(row) : max(end, 0)].normal_()

    def first(self, row):
        end = self.ends[row]
        earliest = max(end + 1 - self.options.get("window", end + 1), 0)
        return min(max(self.starts[row] if self.starts else 0, earliest), end)

    def run(self):
        def integers(values):
            return torch.tensor(values, dtype=torch.int32, device=self.q.device)

        operands = self.q, self.k, self.v, *self.caches, integers(self.ends)
        starts = integers(self.starts) if self.starts else None
        y = guarded(wf.decode_attention, *operands, starts=starts, prefetch=self.q, **self.options)
        for each in self.memory:
            each.assert_guards_intact()
        return y

    def rotated(self, x, norm):
        x, options = x.double(), self.options
        if norm in options:
            x = x * (x.square().mean(-1, keepdim=True) + options["eps"]).rsqrt() * options[norm]
        if "cos" not in options:
            return x
        low, high = x.chunk(2, -1)
        return x * options["cos"][:, None] + torch.cat([-high, low], -1) * options["sin"][:, None]

    def check(self):
        before = [cache.clone() for cache in self.caches]
        y, eps = self.run(), torch.finfo(self.q.dtype).eps
        q, k = self.rotated(self.q, "q_norm"), self.rotated(self.k, "k_norm")
        for row, end in enumerate(self.ends):
            written = self.caches[0][row, :, end]
            torch.testing.assert_close(written.double(), k[row], rtol=0.51 * eps, atol=4e-6)
            before[0][row, :, end], before[1][row, :, end] = written, self.v[row]
            keys, values = (
                cache[row, :, self.first(row) : end + 1].double() for cache in self.caches
            )
            grouped = q[row].to(y.dtype).double().unflatten(0, (keys.shape[0], -1))
            scores = grouped @ keys.mT * self.options.get("scale", q.shape[-1] ** -0.5)
            exact = (scores.softmax(-1) @ values).flatten(0, 1)
            torch.testing.assert_close(
                y[row].double(), exact, rtol=0.51 * eps, atol=max(0.75 * eps, 2e-5)
            )
        for cache, expected in zip(self.caches, before, strict=True):
            assert_same_bits(cache, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_kernel_is_right_and_reads_only_what_the_token_sees(place, dtype):
    with running_on(place) as device:
        Case(device, dtype, 3, 1, 64, 300, [0, 290], starts=[0, 7], norms=True).check()
        Case(device, dtype, 7, 1, 128, 520, [519], starts=[3]).check()
        Case(device, dtype, 9, 1, 64, 40, [33]).check()
        Case(device, dtype, 2, 1, 256, 600, [2], scale=0.3).check()
        Case(device, dtype, 2, 2, 20, 900, [800], window=33, offset=1).check()


def test_drawn_shapes(device):
    draws = random.Random(0)
    for _ in range(60):
        kv_heads, capacity = draws.choice([1, 2, 8]), draws.choice([1, 17, 512, 513, 3000])
        ends = [draws.randrange(capacity) for _ in range(draws.choice([1, 1, 2, 9]))]
        options = {"window": draws.choice([1, 100, 700])} if draws.random() < 0.3 else {}
        if draws.random() < 0.5:
            options["starts"] = [draws.randint(-1, end + 1) for end in ends]
        heads, size = (
            kv_heads * draws.choice([1, 2, 4, 7, 11]),
            draws.choice([1, 6, 16, 64, 80, 128, 128, 256]),
        )
        case = Case(device, draws.choice(DTYPES), heads, kv_heads, size, capacity, ends, **options)
        case.check()


def test_many_short_sequences_share_a_workgroup_among_a_groups_heads():
    with wf.simulate("sm_80", compute_units=4) as report:
        Case("cpu", torch.bfloat16, 4, 1, 16, 40, [39, 5]).check()
    assert report.kernels == ["attention_h4_bf16"]


def test_a_position_outside_the_cache_writes_nothing(place):
    with running_on(place) as device:
        for capacity in (8, 600):
            case = Case(device, torch.float16, 2, 1, 8, capacity, [capacity, 3, -1])
            before = case.caches[0].clone()
            if place == "cpu":
                with pytest.raises(
                    ValueError, match=rf"positions\[0\] is {capacity}, but the cache"
                ):
                    case.run()
            else:
                assert case.run().isnan().flatten(1).all(1).tolist() == [True, False, True]
            assert_same_bits(case.caches[0][::2], before[::2])
            if is_simulated(place):
                break


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"q": torch.ones(1, 3, 8)}, ValueError, "q has 3 heads, but must have a multiple of"),
        ({"q": torch.ones(1, 4, 512)}, ValueError, "head size is 512, but must be from 1 to 256"),
        ({"v": torch.ones(1, 2, 8).half()}, TypeError, "v is fp16, but must be fp32 like q"),
        ({"positions": torch.zeros(1).long()}, TypeError, "positions is int64, but must be int32"),
        ({"cos": torch.ones(1, 8)}, ValueError, "sin is null"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"v_cache": torch.ones(1, 2, 8, 4).mT}, ValueError, "v_cache has a last stride of 4"),
        ({"k_cache": torch.ones(8).expand(1, 2, 4, 8)}, ValueError, "must lie apart"),
    ],
)
def test_refusals(change, error, words):
    arguments = {
        "q": torch.ones(1, 4, 8),
        **{name: torch.ones(1, 2, 8) for name in "kv"},
        **{name: torch.zeros(1, 2, 4, 8) for name in ("k_cache", "v_cache")},
        "positions": torch.zeros(1, dtype=torch.int32),
    }
    with pytest.raises(error, match=words):
        wf.decode_attention(**arguments | change)
    assert not arguments["k_cache"].any()
