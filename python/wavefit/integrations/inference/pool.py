"""The steps of one model, for as long as that stays as it is."""

import contextlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wavefit.integrations.inference import graphs
from wavefit.integrations.inference.fingerprint import fingerprint, global_hooks
from wavefit.integrations.inference.fused import FusedStep
from wavefit.integrations.inference.request import Request, Unsupported, require
from wavefit.integrations.inference.step import ForwardStep, Step
from wavefit.torch.nn.weight import QuantizedWeight

MIN_CAPACITY = 256
MAX_IDLE_STEPS = 8
MAX_IDLE_BYTES = 2 << 30
"""Of the caches of idle steps, other than the one that was used last."""

# Their hooks collect outputs that were asked for, and make the embeddings require gradients.
_HARMLESS_HOOKS = ("transformers.utils.output_capturing", "transformers.modeling_utils")
_REPLACEABLE = {"forward", "_compiled_call_impl", "prepare_inputs_for_generation"}


def capacity_for(tokens: int) -> int:
    """Few sizes, so few graphs. From 512 up, each is at most 1.5 times the last."""
    unit = max(MIN_CAPACITY, 1 << max(tokens.bit_length() - 2, 0))
    return -(-tokens // unit) * unit


@contextlib.contextmanager
def _lasting_tensors() -> Iterator[None]:
    """Tensors made in inference mode could not be written by a later call outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _check_model(model: Any) -> None:
    """No step runs the model's Python for each token, or reaches another device."""
    require(not global_hooks(), "there are global forward hooks")
    for path, module in model.named_modules():
        name = path or "the model"
        require(not module.training, f"{name} is in training mode")
        hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
        origins = {getattr(hook, "__module__", None) for hook in hooks}
        require(origins.issubset(_HARMLESS_HOOKS), f"{name} has a forward hook")
        require(_REPLACEABLE.isdisjoint(vars(module)), f"{name} has had a method replaced")
        is_parallel = type(module).__module__.startswith("wavefit.torch.parallel")
        require(not is_parallel, f"{name} is spread over processes")
        rope = str(getattr(module, "rope_type", ""))
        require("dynamic" not in rope and "longrope" not in rope, "its RoPE depends on the length")
    device = model.device
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        require(type(x) in (Tensor, nn.Parameter, QuantizedWeight), f"{name} is a {type(x)}")
        require(x.device == device, f"{name} is on {x.device}, and the model on {device}")


class Pool:
    """Lends each call a step of its own, so threads never share one."""

    def __init__(self, model: Any) -> None:
        self.device: torch.device = model.device
        self.idle: list[Step] = []
        self._lock = threading.Lock()
        self._kinds: list[type[FusedStep | ForwardStep]] = []
        self._reason = ""  # why a kind is missing
        for kind in (FusedStep, ForwardStep):
            try:
                _check_model(model)
                with _lasting_tensors():
                    kind.prepare(model)
                self._kinds.append(kind)
            except Unsupported as reason:
                self._reason = str(reason)
        self.fingerprint = fingerprint(model)

    @contextlib.contextmanager
    def lease(self, request: Request) -> Iterator["Lease"]:
        """Runs the prompt. Raises Unsupported only on entry."""
        require(request.device == self.device, "the prompt is not on the model's device")
        kinds = [kind for kind in self._kinds if request.is_left_padded or kind is ForwardStep]
        require(kinds, self._reason)
        lease = self._start(kinds, request)
        try:
            yield lease
        finally:
            self.give_back(lease.step)

    def _start(self, kinds: Sequence[Any], request: Request) -> "Lease":
        for kind in kinds:
            empty = kind.empty_states(request)
            logits, states = (None, empty) if empty else request.prefill()
            try:
                step = self.take(kind, request, states, request.prompt.shape[1])
                del states
                if logits is None:
                    logits = step.prefill(request)
                if not request.is_one_token:
                    self.capture(step, request)
                return Lease(self, request, step, logits)
            except torch.OutOfMemoryError:
                self.idle = []
                raise Unsupported("there is no memory for a static cache") from None
            except Exception as error:  # a model's own code may raise anything
                self._reason = f"a step could not be captured: {error}"
                self._kinds = [each for each in self._kinds if each is not kind]
                warnings.warn(f"generate is slower, because {self._reason}", stacklevel=1)
        raise Unsupported(self._reason)

    def take(self, kind: Any, request: Request, states: Sequence[Tensor], length: int) -> Step:
        """A step that goes on from `states`, with room for some more tokens."""
        capacity = capacity_for(min(length + MIN_CAPACITY // 2, request.max_length - 1))
        wanted = kind, len(request.prompt), capacity, graphs.stream_of(self.device)
        step: Step | None = None
        with self._lock:
            for each in self.idle:
                if (type(each), len(each.tokens), each.capacity, each.stream) == wanted:
                    step = each
            self.idle = [each for each in self.idle if each is not step]
            if step is None:
                self._evict(keep=0)
        with _lasting_tensors():
            step = step or kind(request, states, capacity)
            step.load(request, states, length)
        return step

    def capture(self, step: Step, request: Request) -> None:
        """If this is no time to, the step runs without a graph, and its next call tries again."""
        if step.replay is None and graphs.exist_on(self.device):
            with graphs.lock, _lasting_tensors():
                if graphs.may_capture_now():
                    step.capture(request)

    def give_back(self, step: Step) -> None:
        with self._lock:
            self.idle.append(step)
            self._evict(keep=1)

    def _evict(self, keep: int) -> None:
        """The oldest go first, and the latest `keep` stay whatever their size."""
        del self.idle[:-MAX_IDLE_STEPS]
        while sum(step.nbytes for step in self.idle[: len(self.idle) - keep]) > MAX_IDLE_BYTES:
            del self.idle[0]


class Lease:
    """A call's step, which it exchanges for a larger one whenever the cache is full."""

    def __init__(self, pool: Pool, request: Request, step: Step, logits: Tensor) -> None:
        self._pool, self._request = pool, request
        self.step, self.logits = step, logits

    def advance(self, tokens: Tensor) -> None:
        """Queues the step that turns `tokens` into the next `logits`."""
        if self.step.length == self.step.capacity:
            self._grow()
        self.logits = self.step.run(self._request, tokens)

    def _grow(self) -> None:
        full = self.step
        self.step = self._pool.take(type(full), self._request, full.states, full.length)
        self._pool.give_back(full)
        try:
            self._pool.capture(self.step, self._request)
        except RuntimeError as error:  # it is too late to hand the call back
            warnings.warn(f"generate goes on without a graph: {error}", stacklevel=1)

    def cache(self, length: int) -> Any:
        """The cache that transformers would have after `length` tokens. It shares no memory."""
        cache, states = self._request.new_cache(), [x[:, :, :length] for x in self.step.states]
        for layer, keys, values in zip(cache.layers, states[::2], states[1::2], strict=True):
            layer.update(keys, values)
        return cache
