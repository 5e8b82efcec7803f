"""The operations that only `wavefit check` runs: a decoder layer's, and `gemm_list`."""

from functools import partial

import wavefit
from wavefit._arrays import Array
from wavefit.cli.references import exact, module_of, relative_error, repeated, weight_matmul
from wavefit.cli.workloads import Case, Workload

_HEAD_SIZE, _HEADS_PER_KV_HEAD = 128, 4
_LIMIT = 8e-3  # for bf16, which these round more than once


def _swiglu(gate: Array, up: Array) -> Array:
    return gate / (1 + module_of(gate).exp(-gate)) * up


class DecoderWorkload(Workload):
    """Attention's shape is sequences x KV heads x positions. The rest are like their kin."""

    def _rms_norm(self) -> Case:
        x, weight = self._random(self.problem.shape), self._random(self.problem.shape[-1:])

        def error(y: Array) -> float:
            mean = (exact(x) ** 2).mean(-1)[..., None]
            return relative_error(y, exact(x) / (mean + 1e-6) ** 0.5 * exact(weight))

        return Case(partial(wavefit.rms_norm, x, weight), error, _LIMIT, 2 * x.nbytes)

    def _swiglu(self) -> Case:
        gate, up = self._random((2, *self.problem.shape))

        def error(y: Array) -> float:
            return relative_error(y, _swiglu(exact(gate), exact(up)))

        return Case(partial(wavefit.swiglu, gate, up), error, _LIMIT, 3 * gate.nbytes)

    def _merged_gemm4(self) -> Case:
        m, n, k = self.problem.shape
        a = self._random((m, k))
        a /= k**0.5
        weights = [self._weight(w) for w in self._random((2, n, k))]

        def error(y: Array) -> float:
            halves = (weight_matmul(a, q.shape, values, None) for q, values in weights)
            return relative_error(y, _swiglu(*halves))

        call = partial(wavefit.merged_gemm_4bit, a, [q for q, _ in weights], activation="swiglu")
        return Case(call, error, _LIMIT, sum(q.nbytes for q, _ in weights))

    def _attention(self) -> Case:
        sequences, kv_heads, length = self.problem.shape
        heads = kv_heads * _HEADS_PER_KV_HEAD
        q = self._random((sequences, heads, _HEAD_SIZE))
        k, v = self._random((2, sequences, kv_heads, _HEAD_SIZE))
        caches = self._random((2, sequences, kv_heads, length, _HEAD_SIZE))
        positions = self.framework.from_values([length - 1] * sequences, "int32", self.device)

        def error(y: Array) -> float:
            both = exact(caches)
            both[0, :, :, -1], both[1, :, :, -1] = exact(k), exact(v)
            keys, values = (repeated(each, _HEADS_PER_KV_HEAD, heads, 1) for each in both)
            scores = module_of(q).exp(keys @ exact(q)[..., None] / _HEAD_SIZE**0.5)
            return relative_error(y, (scores * values).sum(2) / scores.sum(2))

        call = partial(wavefit.decode_attention, q, k, v, caches[0], caches[1], positions)
        return Case(call, error, _LIMIT, caches.nbytes)

    def _gemm_list(self) -> Case:
        m, n, k = self.problem.shape
        a = [self._random((max(m // part, 1), k)) for part in (1, 2, 3)]
        b = list(self._random((len(a), n, k)).swapaxes(-1, -2))

        def error(results: list[Array]) -> float:
            triples = zip(results, a, b, strict=True)
            return max(relative_error(y, exact(x) @ exact(w)) for y, x, w in triples)

        return Case(partial(wavefit.gemm_list, a, b), error, _LIMIT, sum(x.nbytes for x in a + b))
