"""Workspace queries on shapes with no data."""

import ctypes
import math
import random

import pytest

from support import running_on
from wavefit import _abi
from wavefit._library import check, lib

BF16, FP16, FP32, INT8 = (_abi.DTYPES[name] for name in ("bfloat16", "float16", "float32", "int8"))
SOMEWHERE = 1 << 30  # a query reads no operand


class Query:
    def __init__(self, device, address):
        self.device = (_abi.DEVICE_TYPES[device], 0)
        self.address = address

    def tensor(self, dtype, *shape, transposed=False):
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        if transposed:
            strides[-2:] = 1, shape[-2]
        return _abi.tensor(self.address, dtype, self.device, shape, strides)

    def weight(self, *shape):
        return _abi.weight_4bit("nf4", 64, self.device, shape, [(self.address, 1 << 40)] * 2)

    def ask(self, operation, *operands, flags=(0, 0, 0, 0)):
        size, options = ctypes.c_size_t(), _abi.workspace_options(0, (0, 0), flags)
        check(getattr(lib, f"wavefit_{operation}_workspace")(*operands, options, size))
        return size.value

    def gemm(self, m, n, k, turned):
        a, b = self.tensor(BF16, m, k, transposed=turned), self.tensor(BF16, k, n)
        return self.ask("gemm", a, b, None, self.tensor(BF16, m, n))

    def gemm_4bit(self, m, n, k, turned):
        weight = self.weight(*((k, n) if turned else (n, k)))
        a, out = self.tensor(FP16, m, k), self.tensor(FP16, m, n)
        return self.ask("gemm_4bit", a, weight, None, out, flags=(turned, 0, 0, 0))

    def scaled_gemm(self, m, n, k, turned):
        weight = _abi.scaled_weight(self.tensor(INT8, n, k), 0, 0)
        a, scales = self.tensor(INT8, m, k, transposed=turned), [self.tensor(FP32, 1)] * 2
        return self.ask("scaled_gemm", a, weight, *scales, None, self.tensor(BF16, m, n))

    def gemm_8bit(self, m, n, k, turned):
        weight = _abi.scaled_weight(self.tensor(INT8, n, k), 0, 0)
        scale_b = self.tensor(FP32, *((-(-n // 128), -(-k // 128)) if turned else (n, 1)))
        a, out = self.tensor(BF16, m, k), self.tensor(BF16, m, n)
        return self.ask("gemm_8bit", a, weight, None, scale_b, None, out)

    def grouped_gemm_4bit(self, m, n, k, turned):
        a, offs, out = self.tensor(FP16, m, k), self.tensor(_abi.INT32, 4), self.tensor(FP16, m, n)
        weight = self.weight(4, n, k)
        return self.ask("grouped_gemm_4bit", a, weight, offs, None, out, flags=(turned, 0, 0, 0))


@pytest.mark.parametrize(
    "operation", ["gemm", "gemm_4bit", "scaled_gemm", "gemm_8bit", "grouped_gemm_4bit"]
)
def test_a_query_with_no_data_covers_every_smaller_m(place, operation):
    draws, needed = random.Random(0), 0
    with running_on(place) as device:
        bound_of, exact = (getattr(Query(device, at), operation) for at in (0, SOMEWHERE))
        for _ in range(12):
            n, k = (draws.choice([256, 1024, 4096, 14336]) - draws.choice([0, 0, 1]) for _ in "nk")
            most, turned = draws.choice([16, 300, 4096]), draws.random() < 0.4
            sizes = {1, 16, most, *(draws.randint(1, most) for _ in range(12))}
            largest = max(exact(m, n, k, turned) for m in sizes)
            copies = 2 * (k + 128) * (most + 128 + n) + 2 * most * n
            assert largest <= bound_of(most, n, k, turned) <= 32e6 + max(copies, largest) + copies
            needed += largest
    assert (needed > 0) == (place != "cpu" or operation == "gemm_8bit")


def test_an_aligned_layer_is_bounded_by_32_mb(place):
    with running_on(place) as device:
        assert Query(device, 0).gemm(1 << 20, 4096, 4096, False) <= 32e6 + 64


def test_quantising_and_lists_take_shapes_too(place):
    with running_on(place) as device:
        answers = [
            (
                q.ask("quantize_4bit", q.tensor(BF16, 64, 64), q.weight(64, 64), flags=()),
                q.ask(
                    "quantize_8bit",
                    *(q.tensor(BF16, 9, 99), 1, q.tensor(INT8, 9, 99), q.tensor(FP32, 1)),
                    flags=(),
                ),
                q.ask(
                    "gemm_list", 2, *[q.tensor(BF16, 8, 8) * 2] * 2, None, q.tensor(BF16, 8, 8) * 2
                ),
            )
            for q in (Query(device, 0), Query(device, SOMEWHERE))
        ]
    assert answers[0] == answers[1]


def test_a_call_still_needs_data():
    square = Query("cpu", 0).tensor(BF16, 8, 8)
    with pytest.raises(ValueError, match=r"a\.data is null"):
        check(lib.wavefit_gemm(square, square, None, square, None))
