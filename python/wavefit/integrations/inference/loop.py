"""Chooses tokens and stops as transformers does, without leaving the device idle.

The next step is queued before the host reads the last token. Only the model runs ahead: logits
processors, the generator, stopping criteria and the streamer see just what they otherwise would.
"""

import math
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from wavefit.integrations.inference.choice import Choice, Download, ignore_tokens, quick_choice
from wavefit.integrations.inference.pool import Lease
from wavefit.integrations.inference.request import Request

_HOST_CRITERIA = (
    transformers.MaxLengthCriteria,
    transformers.MaxTimeCriteria,
    transformers.EosTokenCriteria,
)


class _Sequences:
    """The tokens so far, and which rows go on.

    They are kept on the host if nothing needs them on the device, which saves a dozen kernels for
    each token. A finished row then feeds the model other tokens than padding, to no effect.
    """

    def __init__(self, request: Request) -> None:
        self.on_host = (
            not request.config.return_dict_in_generate
            and ignore_tokens(request.processors)
            and all(type(each) in _HOST_CRITERIA for each in request.criteria)
        )
        self.ids = request.prompt if self.on_host else request.input_ids
        self.unfinished = self.ids.new_ones(len(self.ids), dtype=torch.long)
        self._criteria, self._pad = request.criteria, None
        if any(hasattr(each, "eos_token_id") for each in request.criteria):
            self._pad = request.config._pad_token_tensor.to(self.ids.device)
        if self.on_host:
            # The criteria move their own tensors at first use, which must not wait for a step.
            self._criteria(self.ids, None)

    def append(self, tokens: Tensor, scores: tuple[Tensor, ...] | None) -> Tensor:
        """Returns `tokens`, with padding in the rows that have finished."""
        if self._pad is not None:
            tokens = torch.where(self.unfinished.bool(), tokens, self._pad)
        self.ids = torch.cat([self.ids, tokens[:, None]], dim=-1)
        self.unfinished = self.unfinished & ~self._criteria(self.ids, scores)
        return tokens


def decode(request: Request, lease: Lease) -> Any:
    """What `GenerationMixin._sample` would return."""
    config, streamer = request.config, request.streamer
    rows, choose = _Sequences(request), Choice(request.processors, config.do_sample)
    if rows.on_host and lease.step.replay is not None:
        choose = quick_choice(request.processors, config.do_sample, lease.logits)
    in_full = config.return_dict_in_generate
    all_scores: tuple[Tensor, ...] | None = () if in_full and config.output_scores else None
    all_logits: tuple[Tensor, ...] | None = () if in_full and config.output_logits else None
    # A step that turns out not to be needed must not index past a table of positions.
    positions = getattr(request.model.config, "max_position_embeddings", None) or math.inf
    last_ahead = min(request.max_length - 1, positions + min(request.lags.tolist()))

    while True:
        logits = lease.logits.to(choose.dtype, copy=True) if choose.dtype else lease.logits
        scores = choose.processors(rows.ids, logits)
        all_scores = None if all_scores is None else (*all_scores, scores)
        all_logits = None if all_logits is None else (*all_logits, logits)
        tokens = choose(scores)
        if rows.on_host:
            download = Download(tokens)
        else:
            tokens = rows.append(tokens, all_scores)
            download = Download(torch.stack([tokens, rows.unfinished]))
        runs_ahead = lease.step.replay is not None and lease.step.length < last_ahead
        if runs_ahead:
            lease.advance(tokens)
        if (corrected := choose.correction()) is not None:
            if runs_ahead:
                lease.step.retreat(request)
            tokens, download, runs_ahead = corrected, Download(corrected), False
        if rows.on_host:
            chosen, unfinished = rows.append(download.wait(), None), rows.unfinished
        else:
            chosen, unfinished = download.wait()
        if streamer is not None:
            streamer.put(chosen)
        if not unfinished.any():
            break
        if not runs_ahead:
            lease.advance(tokens)

    if streamer is not None:
        streamer.end()
    if not in_full:
        return rows.ids.to(request.device)
    cache = {request.cache_name: lease.cache(rows.ids.shape[1] - 1)}
    return GenerateDecoderOnlyOutput(rows.ids, all_scores, all_logits, **cache)
