"""Turns scores into the tokens that transformers would choose, in fewer and smaller kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from wavefit.integrations.inference import graphs

_MIN_LENGTHS = (
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
)
_FILTERS = (
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
)
# 16-bit logits often tie with the k-th. A GPU also sorts stably only above 32 elements.
_SPARE_CANDIDATES = 32


def ignore_tokens(processors: Sequence[Any]) -> bool:
    """Whether they are transformers' own, and read at most the length of the text."""
    known = (*_MIN_LENGTHS, *_FILTERS, transformers.TemperatureLogitsWarper)
    return all(type(each) in known for each in processors)


class Download:
    """Brings a tensor to the host without waiting for what is queued after it."""

    def __init__(self, x: Tensor) -> None:
        self._copy, self._event = x.to("cpu", non_blocking=True), None
        if x.is_cuda:
            self._event = torch.cuda.current_stream(x.device).record_event()

    def wait(self) -> Tensor:
        if self._event is not None:
            self._event.synchronize()
        return self._copy.clone()  # so that a streamer keeps no pinned memory


class Choice:
    """`processors` turn logits into the scores that it is then called with."""

    def __init__(self, processors: Any, samples: bool) -> None:
        self.processors, self._samples = processors, samples

    def __call__(self, scores: Tensor) -> Tensor:
        if not self._samples:
            return scores.argmax(-1)
        with graphs.lock:
            return torch.multinomial(scores.softmax(-1), 1).squeeze(1)

    def correction(self) -> Tensor | None:
        """The right tokens, if the last ones may have been wrong. It waits for the device."""
        return None


class _AmongCandidates(Choice):
    """Gives top-k and top-p only the highest scores, since top-p sorts all that it gets.

    Top-k keeps every score that ties with the k-th. If it keeps all the candidates, it might have
    kept more, and the choice is made again from all the scores, with the same random numbers.
    """

    def __init__(self, processors: Sequence[Any], filters: Sequence[Any]) -> None:
        super().__init__(transformers.LogitsProcessorList(processors), samples=True)
        self._top_k, self._others = filters[0], transformers.LogitsProcessorList(filters[1:])

    def __call__(self, scores: Tensor) -> Tensor:
        count = 2 * self._top_k.top_k + _SPARE_CANDIDATES
        # In the vocabulary's order, by which top-p breaks ties.
        indices = scores.topk(count, sorted=False).indices.sort().values
        kept = self._top_k(None, scores.gather(1, indices))
        self._scores, self._lowest = scores, Download(kept.amin(-1))
        chances = torch.zeros_like(scores).scatter_(
            1, indices, self._others(None, kept).softmax(-1)
        )
        with graphs.lock:
            self._state = _generator(scores.device).get_state()
            return torch.multinomial(chances, 1).squeeze(1)

    def correction(self) -> Tensor | None:
        if self._lowest.wait().isneginf().all():
            return None
        with graphs.lock:
            _generator(self._scores.device).set_state(self._state)
            return super().__call__(self._others(None, self._top_k(None, self._scores)))


def _generator(device: torch.device) -> torch.Generator:
    is_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator


class _MinLength:
    """One kernel in place of the five that each of transformers' minimum lengths takes."""

    def __init__(self, processor: Any, logits: Tensor) -> None:
        if type(processor) is transformers.MinLengthLogitsProcessor:
            self._length = processor.min_length
        else:
            self._length = processor.prompt_length_to_skip + processor.min_new_tokens
        vocabulary = torch.arange(logits.shape[-1], device=logits.device)
        self._is_eos = torch.isin(vocabulary, processor.eos_token_id)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if ids.shape[-1] < self._length:
            scores.masked_fill_(self._is_eos, -math.inf)
        return scores


def quick_choice(processors: Sequence[Any], samples: bool, logits: Tensor) -> Choice:
    """For processors that ignore tokens, when nobody else sees the logits or the scores."""
    own = [_MinLength(each, logits) if type(each) in _MIN_LENGTHS else each for each in processors]
    filters: list[Any] = []
    while own and type(own[-1]) in _FILTERS and vars(own[-1])["filter_value"] == -math.inf:
        filters.insert(0, own.pop())
    has_both = samples and tuple(map(type, filters[:2])) == _FILTERS[:2]
    if has_both and 2 * filters[0].top_k + _SPARE_CANDIDATES < logits.shape[-1]:
        return _AmongCandidates(own, filters)
    return Choice(transformers.LogitsProcessorList(own + filters), samples)
