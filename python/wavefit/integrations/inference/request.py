"""One call of `generate`, as its decoding loop gets it."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

_CACHE_NAMES = ("cache", "past_key_values")  # transformers has renamed it
_INPUTS = {"attention_mask", "position_ids", "logits_to_keep", "use_cache", *_CACHE_NAMES}


class Unsupported(Exception):
    """Why a call is left to transformers, as the end of a sentence."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


class Request:
    """Takes the arguments of `GenerationMixin._sample`. Raises Unsupported, and changes nothing."""

    def __init__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> None:
        self.model, self.input_ids, self.inputs = model, input_ids, inputs
        self.processors, self.criteria = logits_processor, stopping_criteria
        self.config, self.streamer = generation_config, streamer
        self.device = input_ids.device
        self.max_length: int = stopping_criteria.max_length or sys.maxsize
        self.cache_name = next((name for name in _CACHE_NAMES if name in inputs), _CACHE_NAMES[0])
        require(not synced_gpus, "synced_gpus is set")
        self._check_options()
        self._check_cache()
        self._read_padding()

    def _check_options(self) -> None:
        config, ids = self.config, self.input_ids
        require(not self.model.config.is_encoder_decoder, "the model has an encoder")
        require(ids.ndim == 2 and ids.numel(), "the prompt is not a matrix of tokens")
        require(not config.is_assistant, "the model is another's assistant")
        for name, value in self.inputs.items():
            require(name in _INPUTS or value is None or value is False, f"{name} is given")
        for name in ("output_attentions", "output_hidden_states"):
            require(not getattr(config, name), f"{name} is set")
        require(self.device.type in ("cpu", "cuda"), f"the prompt is on {self.device}")
        require(not torch.is_autocast_enabled(self.device.type), "autocast is on")

    def _check_cache(self) -> None:
        cache: Any = self.inputs.get(self.cache_name)
        require(not getattr(cache, "_is_user_defined", False), "the caller gave a cache")
        is_default = type(cache) is DynamicCache and not cache.offloading
        require(is_default and self.inputs.get("use_cache"), "the cache is not the default one")
        kinds = set(map(type, cache.layers))
        require(
            kinds and kinds <= {DynamicLayer, DynamicSlidingWindowLayer},
            "the cache holds more than keys and values",
        )
        self.windows = [getattr(layer, "sliding_window", None) for layer in cache.layers]

    def _read_padding(self) -> None:
        """On the host, while the device is still idle."""
        batch, length = shape = self.input_ids.shape
        mask, positions = self.inputs.get("attention_mask"), self.inputs.get("position_ids")
        require(mask is None or mask.shape == shape, "the mask has not the prompt's shape")
        require(
            positions is None or positions.shape in (shape, (1, length)),
            "position_ids have not the prompt's shape",
        )
        self.prompt = self.input_ids.cpu()
        self.mask = torch.ones_like(self.prompt).bool() if mask is None else mask.cpu().bool()
        self.starts = length - self.mask.sum(1)
        self.lags = torch.zeros_like(self.starts)
        """How far each row's position id is behind its index in the cache."""
        if positions is not None:
            self.lags = (length - 1 - positions[:, -1].cpu()).expand(batch)
        has_holes = (self.mask[:, :-1] > self.mask[:, 1:]).any()
        self.is_left_padded = not (has_holes or ((self.lags < 0) | (self.lags > length)).any())

    @property
    def is_one_token(self) -> bool:
        return self.max_length <= self.prompt.shape[1] + 1

    def new_cache(self) -> Any:
        return DynamicCache(config=self.model.config.get_text_config(decoder=True))

    def prefill(self) -> tuple[Tensor, list[Tensor]]:
        """The last logits and each layer's keys and values, exactly as transformers computes them.

        The call's own cache stays empty, so transformers can still take over.
        """
        require(not self.is_one_token, "only one token is asked for")
        cache = self.new_cache()
        inputs = self.inputs | {self.cache_name: cache}
        logits = self.model._prefill(self.input_ids, self.config, inputs).logits
        states = [x for layer in cache.layers for x in (layer.keys, layer.values)]
        is_whole = all(x is not None for x in states)
        is_whole = is_whole and cache.get_seq_length() == self.prompt.shape[1]
        require(is_whole, "the model does not cache each token once in each layer")
        return logits[:, -1], states
