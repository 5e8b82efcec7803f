"""Turns scores into the tokens that transformers would choose, in fewer and smaller kernels."""

import functools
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
_PIECE = 256


def ignore_tokens(processors: Sequence[Any]) -> bool:
    """Whether they are transformers' own, and read at most the length of the text."""
    known = (*_MIN_LENGTHS, *_FILTERS, transformers.TemperatureLogitsWarper)
    return all(type(each) in known for each in processors)


@functools.cache
def _download_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device, priority=-1)  # from another pool than the streams that capture


class Download:
    """Brings a tensor to the host without delaying, or waiting for, what is queued after it."""

    def __init__(self, x: Tensor) -> None:
        self._source, self._copy, self._event = x, x, None
        if x.is_cuda:
            side = _download_stream(x.device)
            side.wait_stream(torch.cuda.current_stream(x.device))
            with torch.cuda.stream(side):
                self._copy, self._event = x.to("cpu", non_blocking=True), side.record_event()

    def wait(self) -> Tensor:
        if self._event is not None:
            self._event.synchronize()
        return self._copy.clone()  # so that a streamer keeps no pinned memory


class Choice:
    """`processors` turn logits into the scores that it is then called with."""

    dtype: torch.dtype | None = torch.float32
    """Of the copy of the logits that they get. With None they get the logits themselves."""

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


class _Greedy(Choice):
    """PyTorch gives a row's argmax to one workgroup, so this first finds that of each piece."""

    dtype = None

    def __init__(self, processors: Sequence[Any], logits: Tensor) -> None:
        super().__init__(transformers.LogitsProcessorList(processors), samples=False)
        size = logits.shape[-1]
        self._piece = math.gcd(size, _PIECE)
        self._starts = torch.arange(0, size, self._piece, device=logits.device)

    def __call__(self, scores: Tensor) -> Tensor:
        if self._piece < _PIECE // 8:
            return scores.argmax(-1)
        highest, places = scores.unflatten(-1, (-1, self._piece)).max(-1)
        winners = highest.argmax(-1, keepdim=True)
        return torch.gather(places + self._starts, 1, winners).squeeze(1)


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
        chances = self._others(None, kept).softmax(-1)
        # NaN is left to multinomial, which refuses it.
        self._scores, self._lowest = scores, Download((kept + chances).amin(-1))
        with graphs.lock:
            self._state = _generator(scores.device).get_state()
            noise = torch.empty_like(scores).exponential_()  # as multinomial draws it
        winners = (chances / noise.gather(1, indices)).argmax(-1, keepdim=True)
        return indices.gather(1, winners).squeeze(1)

    def correction(self) -> Tensor | None:
        if self._lowest.wait().isneginf().all():
            return None
        with graphs.lock:
            _generator(self._scores.device).set_state(self._state)
            return super().__call__(self._others(None, self._top_k(None, self._scores)))


def _generator(device: torch.device) -> torch.Generator:
    is_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator


def _min_length(processor: Any) -> int:
    if type(processor) is transformers.MinLengthLogitsProcessor:
        return int(processor.min_length)
    return int(processor.prompt_length_to_skip + processor.min_new_tokens)


class _MinLength:
    """One kernel in place of the five that each of transformers' minimum lengths takes."""

    def __init__(self, processor: Any, logits: Tensor) -> None:
        self.limit = _min_length(processor), processor.eos_token_id.tolist()
        vocabulary = torch.arange(logits.shape[-1], device=logits.device)
        self._is_eos = torch.isin(vocabulary, processor.eos_token_id)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if ids.shape[-1] < self.limit[0]:
            scores.masked_fill_(self._is_eos, -math.inf)
        return scores


def quick_choice(processors: Sequence[Any], samples: bool, logits: Tensor) -> Choice:
    """For processors that ignore tokens, when nobody else sees the logits or the scores."""
    own = [_MinLength(each, logits) if type(each) in _MIN_LENGTHS else each for each in processors]
    if len(own) > 1 and type(own[0]) is type(own[1]) is _MinLength and own[0].limit == own[1].limit:
        del own[0]  # min_new_tokens makes both kinds
    if not samples and all(type(each) is _MinLength for each in own):
        return _Greedy(own, logits)
    filters: list[Any] = []
    while own and type(own[-1]) in _FILTERS and vars(own[-1])["filter_value"] == -math.inf:
        filters.insert(0, own.pop())
    has_both = samples and tuple(map(type, filters[:2])) == _FILTERS[:2]
    if has_both and 2 * filters[0].top_k + _SPARE_CANDIDATES < logits.shape[-1]:
        return _AmongCandidates(own, filters)
    return Choice(transformers.LogitsProcessorList(own + filters), samples)
