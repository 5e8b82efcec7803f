"""transformers' own `generate` with Llama 3 8B in NF4, beside bitsandbytes.

A step is one greedy call, with its prompt. The sides differ in their linear layers, and in whether
`for_inference` has prepared the model.
"""

import argparse
import gc
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import bitsandbytes as bnb
import torch
import transformers
from torch import Tensor, nn

import wavefit as wf
from whole_models.comparison import Case, Step, Wrap, synchronize

_DTYPE = torch.bfloat16
_PROMPT_TOKENS, _NEW_TOKENS = (128, 8), (64, 4)  # in full, and tiny
_SIZES = {
    "hidden_size": (4096, 128),
    "intermediate_size": (14336, 256),
    "num_hidden_layers": (32, 3),
    "num_attention_heads": (32, 4),
    "num_key_value_heads": (8, 2),
    "vocab_size": (128256, 512),
}


def _wavefit_linear(weight: Tensor) -> nn.Module:
    return wf.torch.Linear4bit.from_quantized(wf.quantize_4bit(weight))


def _bitsandbytes_linear(weight: Tensor) -> nn.Module:
    rows, columns = weight.shape
    layer = bnb.nn.Linear4bit(columns, rows, False, _DTYPE, quant_type="nf4", device="meta")
    dense = bnb.nn.Params4bit(weight, compress_statistics=True, quant_type="nf4", module=layer)
    # Some of its kernels take the default stream whichever is current, and would race the rest.
    synchronize()
    with torch.cuda.stream(torch.cuda.default_stream()) if weight.is_cuda else nullcontext():
        layer.weight = dense.to(weight.device)
    synchronize()
    return layer  # type: ignore[no-any-return]


def _model(tiny: bool, linear: Callable[[Tensor], nn.Module], device: str) -> Any:
    """The head stays in bf16, as both libraries leave it."""
    config = transformers.LlamaConfig(
        **{name: sizes[tiny] for name, sizes in _SIZES.items()},
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
        eos_token_id=None,
    )
    torch.manual_seed(1)  # each side quantises the same weights
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=_DTYPE)
    layers = model.model.layers
    for name in [name for name, each in layers.named_modules() if isinstance(each, nn.Linear)]:
        layers.set_submodule(name, linear(layers.get_submodule(name).weight.detach()))
    return model.eval()


def _side(model: Any, prompt: Tensor, count: int, _: Wrap) -> Step:
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False}

    def step() -> list[Tensor]:
        return [model.generate(prompt, max_new_tokens=count, **options)]

    return step


def _second_logits(model: Any, prompt: Tensor) -> list[Tensor]:
    """Those of the first step after the prompt. Rounding soon sends random models' texts apart."""

    def choose_zero(_: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores)

    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=2,
        do_sample=False,
        logits_processor=[choose_zero],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return [output.logits[1]]


def _bytes_in_use() -> int:
    """On the GPU. The allocator also sees what a state dict would leave out."""
    gc.collect()
    return int(torch.cuda.memory_stats().get("requested_bytes.all.current", 0))


def cases(args: argparse.Namespace, device: str) -> Iterator[Case]:
    models, weight_bytes = {}, {}
    linears = dict.fromkeys(["wavefit", "wavefit unprepared"], _wavefit_linear)
    for name, linear in (linears | {"bitsandbytes": _bitsandbytes_linear}).items():
        before = _bytes_in_use()
        models[name] = _model(args.tiny, linear, device)
        weight_bytes[name] = _bytes_in_use() - before
        if device == "cpu":
            weight_bytes[name] = sum(x.nbytes for x in models[name].state_dict().values())
    wf.torch.for_inference(models["wavefit"])
    count, vocabulary = _NEW_TOKENS[args.tiny], _SIZES["vocab_size"][args.tiny]
    for batch in args.batches:
        prompt = torch.randint(vocabulary, (batch, _PROMPT_TOKENS[args.tiny]), device=device)
        yield Case(
            f"batch {batch}",
            {name: partial(_side, model, prompt, count) for name, model in models.items()},
            tokens=batch * count,
            # 32 random layers amplify bf16's rounding to 0.05 or more. Unrelated logits give 1.4.
            limit=0.3,
            modes=["generate"],
            checks={name: partial(_second_logits, model, prompt) for name, model in models.items()},
            weight_bytes=weight_bytes,
        )
