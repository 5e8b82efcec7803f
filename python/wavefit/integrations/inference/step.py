"""One token of decoding, on tensors whose addresses never change."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, StaticCache
from transformers.cache_utils import StaticLayer

from wavefit.integrations.inference import graphs
from wavefit.integrations.inference.fingerprint import fingerprint
from wavefit.integrations.inference.request import Request, require

_LOOP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
# These only pad the mask to the cache's size, or serve a kind of RoPE that is refused anyway.
_HARMLESS_OVERRIDES = ("bloom", "phi3")
_REPLAY_TOLERANCE = 0.3  # atomic sums differ from run to run, and deep models amplify that


class Step(ABC):
    """`states` has each layer's keys and then its values, as [batch, heads, tokens, size].

    Layers with a sliding window keep every token too, so that a token's index is its place.
    """

    def __init__(self, request: Request, like: Sequence[Tensor], capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.states = [x.new_zeros(*x.shape[:2], capacity, x.shape[3]) for x in like]
        self.tokens = torch.zeros(len(request.prompt), dtype=torch.long, device=request.device)
        self.nbytes = sum(x.nbytes for x in self.states)
        self.stream = graphs.stream_of(request.device)
        self.replay: Callable[[], Tensor] | None = None

    @abstractmethod
    def _begin(self, request: Request) -> None:
        """Writes what stays the same throughout a call."""

    @abstractmethod
    def _seek(self, request: Request) -> None:
        """Sets the counters on the device from `length`."""

    @abstractmethod
    def _forward(self, request: Request) -> Tensor:
        """The logits that follow `tokens`. It advances the counters."""

    @staticmethod
    def empty_states(request: Request) -> list[Tensor] | None:
        """States with no tokens, if `prefill` can run this prompt."""
        return None

    def prefill(self, request: Request) -> Tensor:
        """Writes the prompt's keys and values, and gives its last logits."""
        raise NotImplementedError

    def load(self, request: Request, states: Sequence[Tensor], length: int) -> None:
        """Continues after `length` tokens. Each of `states` has the latest of them."""
        self.length = length
        self._begin(request)
        if states[0].shape[2]:
            pairs = zip(self.states, states, strict=True)
            places = [own.narrow(2, length - x.shape[2], x.shape[2]) for own, x in pairs]
            torch._foreach_copy_(places, list(states))
        self._seek(request)

    def run(self, request: Request, tokens: Tensor) -> Tensor:
        """The next run may overwrite the result."""
        self.tokens.copy_(tokens)
        self.length += 1
        return self.replay() if self.replay else self._forward(request)

    def retreat(self, request: Request) -> None:
        """Undoes the last run."""
        self.length -= 1
        self._seek(request)

    def capture(self, request: Request) -> None:
        """The trial runs write only the next token's keys and values, as the real one will."""
        try:
            self.replay = self._captured(request)
        finally:
            self._seek(request)

    def _captured(self, request: Request) -> Callable[[], Tensor]:
        forward = partial(self._forward, request)
        with graphs.RefuseHostAccess():
            forward()
        self._seek(request)
        before = fingerprint(request.model)
        expected = forward().float().nan_to_num()
        self._seek(request)
        if fingerprint(request.model) != before:
            raise graphs.HostAccessError("the model changes its own attributes at each token")
        replay = graphs.capture(forward, request.device)
        self._seek(request)
        # A kernel that ignores the current stream is missing from the graph.
        if (replay().float().nan_to_num() - expected).norm() > _REPLAY_TOLERANCE * expected.norm():
            raise RuntimeError("the graph does not give the logits that the step gives")
        return replay


class ForwardStep(Step):
    """The model's own `forward`, on a static cache."""

    @staticmethod
    def prepare(model: Any) -> None:
        require(graphs.exist_on(model.device), f"there are no graphs on {model.device}")
        require(model._can_compile_fullgraph, "the model takes no static cache")
        attention = model.config.get_text_config(decoder=True)._attn_implementation
        require(attention in ("sdpa", "eager"), f"its attention is {attention}")
        for name in () if model.config.model_type in _HARMLESS_OVERRIDES else _LOOP_METHODS:
            is_inherited = getattr(type(model), name) is getattr(GenerationMixin, name)
            require(is_inherited, f"the model has its own {name}")

    def __init__(self, request: Request, like: Sequence[Tensor], capacity: int) -> None:
        super().__init__(request, like, capacity)
        self._mask = self.tokens.new_ones(len(self.tokens), capacity)
        self._positions = self.tokens.new_zeros(len(self.tokens), 1)
        self._slots = torch.arange(capacity, device=request.device)
        self._lengths = self.tokens.new_zeros(len(request.windows))
        self._cache = StaticCache(request.model.config, capacity)
        # transformers' sliding layers count tokens in Python. The masks slide without them.
        self._cache.layers = [self._layer(index) for index in range(len(request.windows))]

    def _layer(self, index: int) -> Any:
        keys, values = self.states[2 * index : 2 * index + 2]
        layer = StaticLayer(0)
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values, layer.max_cache_len = keys, values, self.capacity
        layer.cumulative_length = self._lengths[index]
        return layer

    def _begin(self, request: Request) -> None:
        torch._foreach_zero_(self.states)  # a mask would not hide an earlier call's NaN
        self._mask.fill_(1)[:, : request.mask.shape[1]].copy_(request.mask, non_blocking=True)

    def _seek(self, request: Request) -> None:
        self._lengths.fill_(self.length)
        self._positions.copy_((self.length - request.lags)[:, None], non_blocking=True)

    def _forward(self, request: Request) -> Tensor:
        mask, windows = self._mask, request.windows
        if all(windows):  # some such models leave it to their cache to slide
            mask = mask * (self._slots > self._lengths[0] - max(filter(None, windows)))
        own = {"attention_mask": mask, "position_ids": self._positions}
        inputs = {name: own.get(name, value) for name, value in request.inputs.items()}
        inputs[request.cache_name] = self._cache
        with graphs.FillScalars():
            outputs = request.model(input_ids=self.tokens[:, None], **inputs, return_dict=True)
        self._positions += 1
        logits: Tensor = outputs.logits[:, -1]
        return logits
