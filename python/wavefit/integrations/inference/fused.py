"""The step of Llama and its relatives, in wavefit's kernels alone.

A PyTorch kernel between two of them would keep the second from starting early.
"""

import inspect
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from wavefit._decoder import decode_attention, rms_norm
from wavefit.integrations.inference.mixture import is_mixture, mixture
from wavefit.integrations.inference.projections import (
    Input,
    Projections,
    head,
    make_adjacent,
    projections,
)
from wavefit.integrations.inference.prompt import PromptAttention
from wavefit.integrations.inference.request import Request, Unsupported, require
from wavefit.integrations.inference.step import Step
from wavefit.torch.nn.linear_fp8 import LinearFP8

_FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
}
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_MAX_HEAD_SIZE = 256
# Past this many tokens a prompt keeps the device busy anyway, and its masks would be large.
_MAX_PROMPT_TOKENS = 4096
_PROBE_ROWS, _PROBE_TOKENS = 5, 3
# Of a layer's change to its input. In 8 bits, a last bit can move an input to the next code.
_TOLERANCE, _TOLERANCE_8BIT = 0.04, 0.12


def _groups(layer: Any) -> list[list[nn.Module]]:
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    dense = [] if hasattr(mlp, "experts") else [[mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]
    return [qkv, [attention.o_proj], *dense]


def _layers(model: Any) -> Any:
    return model.model.layers[: model.config.num_hidden_layers]


def _normalize(x: Tensor, norm: Any, consumer: Projections) -> Input:
    return rms_norm(x, norm.weight, norm.variance_epsilon, quantize=consumer.quantize)


class _Layer:
    def __init__(self, layer: Any, dtype: torch.dtype, cache_window: int | None = None) -> None:
        self._layer, attention = weakref.proxy(layer), layer.self_attn
        self.groups = [projections(group, dtype) for group in _groups(layer)]
        mask_window = getattr(attention, "sliding_window", None)
        if attention.config.model_type in ("mistral", "mixtral"):
            mask_window = attention.config.sliding_window
        self._window = min(filter(None, (mask_window, cache_window)), default=None)

    def __call__(self, hidden: Tensor, keys: Tensor, values: Tensor, **where: Any) -> None:
        """Updates `hidden`. `where` has the positions, the starts and the rotation."""
        attention = self._layer.self_attn
        options = {"window": self._window, "scale": attention.scaling}
        if hasattr(attention, "q_norm"):
            options |= {"q_norm": attention.q_norm.weight, "k_norm": attention.k_norm.weight}
            options["eps"] = attention.q_norm.variance_epsilon
        q, k, v = self._heads(hidden)
        self._finish(hidden, decode_attention(q, k, v, keys, values, **where, **options))

    def prefill(
        self, hidden: Tensor, keys: Tensor, values: Tensor, attend: PromptAttention
    ) -> None:
        attention, qkv = self._layer.self_attn, self._heads(hidden)
        if hasattr(attention, "q_norm"):
            for index, norm in enumerate((attention.q_norm, attention.k_norm)):
                qkv[index] = rms_norm(qkv[index], norm.weight, norm.variance_epsilon)
        self._finish(hidden, attend(qkv, keys, values, self._window, attention.scaling))

    def _heads(self, hidden: Tensor) -> list[Tensor]:
        layer, qkv = self._layer, self.groups[0]
        projected = qkv(_normalize(hidden, layer.input_layernorm, qkv))
        return [x.unflatten(-1, (-1, layer.self_attn.head_dim)) for x in projected]

    def _finish(self, hidden: Tensor, attended: Tensor) -> None:
        (_, out, *mlp), norm = self.groups, self._layer.post_attention_layernorm
        out.add_to(hidden, out.as_input(attended.flatten(1)))
        if mlp:
            gate_up, down = mlp
            down.add_to(hidden, gate_up.swiglu(_normalize(hidden, norm, gate_up), down))
        else:
            hidden += mixture(self._layer.mlp, rms_norm(hidden, norm.weight, norm.variance_epsilon))


class _Copies:
    """The projections' own copies of scales and biases."""

    def __init__(self, groups: Iterable[Projections]) -> None:
        pairs = [pair for group in groups for pair in group.copies()]
        self._own, self._sources = [own for own, _ in pairs], [source for _, source in pairs]

    def update(self) -> None:
        if self._own:
            torch._foreach_copy_(self._own, self._sources)


def _check_architecture(model: Any) -> None:
    family = _FAMILIES.get(model.config.model_type)

    def is_original(module: Any, part: str) -> bool:
        kind = type(module)
        return kind.__name__ == f"{family}{part}" and kind.__module__.startswith("transformers.")

    require(is_original(model, "ForCausalLM"), "the model has no fused step")
    body = model.model
    require(is_original(body, "Model") and type(body.embed_tokens) is nn.Embedding, "it is altered")
    dtype, norms = body.embed_tokens.weight.dtype, [body.norm]
    for layer in _layers(model):
        require(is_original(layer, "DecoderLayer"), "a layer has been replaced")
        attention = layer.self_attn
        is_mlp = is_original(layer.mlp, "MLP") or is_original(layer.mlp, "SparseMoeBlock")
        require(is_original(attention, "Attention") and is_mlp, "a layer has been altered")
        require(
            not hasattr(layer.mlp, "experts") or is_mixture(layer.mlp), "its experts are not ours"
        )
        require(attention.head_dim <= _MAX_HEAD_SIZE, "its heads are too large")
        norms += layer.input_layernorm, layer.post_attention_layernorm
        norms += [attention.q_norm, attention.k_norm] if family in ("Qwen3", "Qwen3Moe") else []
    require(model.config.hidden_act in ("silu", "swish"), "its activation is not SiLU")
    require(getattr(model.config, "is_causal", True), "its attention is not causal")
    require(dtype in _DTYPES, f"it is in {dtype}")
    for norm in norms:
        require(is_original(norm, "RMSNorm") and norm.weight.dtype is dtype, "a norm is altered")


def _probe(layer: Any, rotary: Any, like: Tensor) -> None:
    """Raises unless the fused layer continues a random cache as the original does."""
    generator, attention = torch.Generator().manual_seed(0), layer.self_attn

    def random(*shape: int) -> Tensor:
        return torch.randn(_PROBE_ROWS, *shape, generator=generator, device="cpu").to(like)

    shape = attention.config.num_key_value_heads, _PROBE_TOKENS + 1, attention.head_dim
    keys, values = random(*shape), random(*shape)
    hidden = random(1, like.shape[-1]) / 64  # small, so that it hides no error in what is added
    positions = torch.full((_PROBE_ROWS,), _PROBE_TOKENS, dtype=torch.int32, device=like.device)
    cos, sin = rotary(hidden, positions[:, None])
    cache = DynamicCache()
    cache.update(keys[:, :, :-1], values[:, :, :-1], attention.layer_idx)
    # The cache's keyword differs between releases of transformers.
    keywords = inspect.signature(type(layer).forward).parameters
    keyword = "cache" if "cache" in keywords else "past_key_values"
    expected = layer(hidden, position_embeddings=(cos, sin), **{keyword: cache})[:, 0]

    fused, found = _Layer(layer, like.dtype), hidden[:, 0].clone()
    fused._window = None  # the original had no mask
    _Copies(fused.groups).update()
    fused(found, keys, values, positions=positions, cos=cos[:, 0], sin=sin[:, 0])
    is_8bit = any(isinstance(module, LinearFP8) for module in layer.modules())
    written = cache.layers[attention.layer_idx]
    for ours, theirs in ((found, expected), (keys[:, :, -1], written.keys[:, :, -1])):
        ours, theirs = ours.flatten(1).float(), theirs.flatten(1).float()
        # The median, since rounding can tip one row's attention from one token to another.
        error = ((ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-30)).median().item()
        if not error <= (_TOLERANCE_8BIT if is_8bit else _TOLERANCE):
            raise ValueError(f"its result differs from the original's by {error:.0%}")


class FusedStep(Step):
    @staticmethod
    def prepare(model: Any) -> None:
        _check_architecture(model)
        for index, layer in enumerate(_layers(model)):
            try:
                for group in _groups(layer):
                    make_adjacent(group)
                _probe(layer, model.model.rotary_emb, model.model.embed_tokens.weight)
            except Exception as error:  # a patched layer may raise anything
                reason = f"layer {index} could not be fused: {error}"
                warnings.warn(f"generate is slower, because {reason}", stacklevel=1)
                raise Unsupported(reason) from None

    @staticmethod
    def empty_states(request: Request) -> list[Tensor] | None:
        if request.prompt.numel() > _MAX_PROMPT_TOKENS:
            return None
        like, states = request.model.model.embed_tokens.weight, []
        for layer in _layers(request.model):
            heads, size = layer.self_attn.config.num_key_value_heads, layer.self_attn.head_dim
            states += [like.new_empty(len(request.prompt), heads, 0, size)] * 2
        return states

    def __init__(self, request: Request, like: Sequence[Tensor], capacity: int) -> None:
        super().__init__(request, like, capacity)
        model, batch = request.model, len(self.tokens)
        dtype = model.model.embed_tokens.weight.dtype
        pairs = zip(_layers(model), request.windows, strict=True)
        self._layers = [_Layer(layer, dtype, window) for layer, window in pairs]
        self._head = head(model.lm_head, dtype)
        self._copies = _Copies([self._head, *(x for layer in self._layers for x in layer.groups)])
        self._angles = self.states[0].new_empty(2, capacity, like[0].shape[3])
        self._starts = self.tokens.new_zeros(batch, dtype=torch.int32)
        # The index in the cache, and then each row's position id.
        self._counters = self.tokens.new_zeros(1 + batch, dtype=torch.int32)

    def _begin(self, request: Request) -> None:
        """What comes from the model is copied anew, so a graph sees every write to a weight."""
        self._copies.update()
        positions = torch.arange(self.capacity, device=request.device)[None]
        torch.cat(request.model.model.rotary_emb(self._angles, positions), out=self._angles)
        self._starts.copy_(request.starts.int(), non_blocking=True)

    def _seek(self, request: Request) -> None:
        lags = nn.functional.pad(request.lags, (1, 0))
        self._counters.copy_((self.length - lags).int(), non_blocking=True)

    def prefill(self, request: Request) -> Tensor:
        body = request.model.model
        hidden = body.embed_tokens(request.input_ids.flatten())
        attend = PromptAttention(request, body.rotary_emb, hidden)
        caches = zip(self._layers, self.states[::2], self.states[1::2], strict=True)
        for layer, keys, values in caches:
            layer.prefill(hidden, keys, values, attend)
        last = hidden.unflatten(0, request.prompt.shape)[:, -1]
        return self._head(_normalize(last, body.norm, self._head))[0]

    def _forward(self, request: Request) -> Tensor:
        body = request.model.model
        hidden = body.embed_tokens(self.tokens)
        cos, sin = self._angles.index_select(1, self._counters[1:])
        positions = self._counters[:1].expand(len(hidden))
        caches = zip(self._layers, self.states[::2], self.states[1::2], strict=True)
        for layer, keys, values in caches:
            layer(hidden, keys, values, positions=positions, starts=self._starts, cos=cos, sin=sin)
        (logits,) = self._head(_normalize(hidden, body.norm, self._head))
        self._counters += 1
        return logits
