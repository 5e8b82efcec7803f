"""Takes over the decoding loop of `generate`, for prepared models and the calls that it can serve.

By then transformers has checked the arguments and made the logits processors and stopping
criteria. Beam search and assisted decoding have other loops, and never come here.
"""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import wrapt
from transformers import GenerationMixin, PreTrainedModel

from wavefit.integrations.inference import graphs
from wavefit.integrations.inference.fingerprint import fingerprint
from wavefit.integrations.inference.loop import decode
from wavefit.integrations.inference.pool import Pool
from wavefit.integrations.inference.request import Request, Unsupported

_ATTRIBUTE = "_wavefit_decoder"
_log = logging.getLogger("wavefit")


class Decoder:
    """What a prepared model holds. It has no reference to the model, so `del` still frees that."""

    def __init__(self) -> None:
        _install()
        self.pool: Pool | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model captures its own graphs."""
        return Decoder, ()

    def pool_for(self, model: Any) -> Pool:
        """Hooks would miss many ways to change a model, so each call looks at all of it."""
        with self._lock:
            pool = self.pool
            if pool is None or pool.fingerprint != fingerprint(model):
                pool = self.pool = None  # frees the old caches first
                pool = self.pool = Pool(model)
            return pool


def attach(model: Any) -> None:
    setattr(model, _ATTRIBUTE, Decoder())


def _sample(sample: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    decoder = vars(model).get(_ATTRIBUTE)
    if decoder is None:
        return sample(*args, **kwargs)
    with contextlib.ExitStack() as stack:
        try:
            request = Request(model, *args, **kwargs)
            lease = stack.enter_context(decoder.pool_for(model).lease(request))
        except Unsupported as reason:
            _log.info("generate runs without wavefit's decoding step, because %s", str(reason))
        else:
            return decode(request, lease)
    samples = kwargs["generation_config"].do_sample
    with graphs.no_captures() if samples else contextlib.nullcontext():
        return sample(*args, **kwargs)


def _apply(apply: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    """A model that leaves a GPU must leave no cache there."""
    decoder = vars(model).get(_ATTRIBUTE)
    try:
        return apply(*args, **kwargs)
    finally:
        pool = decoder and decoder.pool
        if pool and pool.device != model.device:
            decoder.pool = None


@functools.cache
def _install() -> None:
    """`generate` looks its loop up on the class, so the instance's own would not be called."""
    wrapt.wrap_function_wrapper(GenerationMixin, "_sample", _sample)
    wrapt.wrap_function_wrapper(PreTrainedModel, "_apply", _apply)
