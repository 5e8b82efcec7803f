"""Have a language model answer a prompt, and time it."""

import argparse
import importlib.util
import time
from typing import Any

import wavefit
from wavefit.cli.devices import add_device_option, choose_device
from wavefit.cli.output import print_rows, say

_WARM_UP_TOKENS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("prompt", help="a chat model gets it as the user's message")
    parser.add_argument(
        "--scheme",
        choices=("nf4", "fp4", "fp8", "int8", "int4", "mxfp4", "nvfp4", "none"),
        help="for a plain checkpoint; default nf4",
    )
    parser.add_argument("--tokens", type=int, default=256, help="the most to generate; default 256")
    parser.add_argument("--temperature", type=float, default=0, help="default 0, which is greedy")
    parser.add_argument("--seed", type=int, help="for sampling")
    add_device_option(parser)


def run(args: argparse.Namespace) -> int:
    if args.tokens < 1:
        raise ValueError(f"--tokens is {args.tokens}, but must be at least 1")
    if not args.temperature >= 0:
        raise ValueError(f"--temperature is {args.temperature}, but must be at least 0")
    if not args.prompt:
        raise ValueError("the prompt is empty")
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "accelerate"))):
        raise RuntimeError("this needs `pip install 'wavefit[transformers]'`")
    import torch

    from wavefit.integrations.transformers.text import load_with_tokenizer

    device = choose_device(args.device).torch_device
    model, tokenizer = load_with_tokenizer(args.model, args.scheme, device)
    wavefit.torch.for_inference(model)
    options: dict[str, Any] = {"do_sample": args.temperature > 0}
    if args.temperature:
        options["temperature"] = args.temperature
    shows = args.format == "table"
    seed = torch.seed() if args.seed is None else args.seed
    text, count, seconds = answer(
        model, tokenizer, args.prompt, args.tokens, shows, seed, **options
    )
    if shows:
        say(speed(count, seconds))
    else:
        row = {"text": text, "tokens": count, "seconds": seconds}
        print_rows([row | {"tokens_per_second": count / seconds}], args.format)
    return 0


def answer(
    model: Any, tokenizer: Any, prompt: str, limit: int, shows: bool, seed: int = 0, **options: Any
) -> tuple[str, int, float]:
    """The text, its number of tokens, and the seconds that they and the prompt took."""
    import torch

    from wavefit.integrations.transformers.text import printer

    if tokenizer.chat_template is None:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    else:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
    length = inputs["input_ids"].shape[1]
    options |= {**inputs.to(model.device), "max_new_tokens": limit}

    def is_warm(ids: Any, *_: Any, **__: Any) -> Any:
        return ids.new_full(ids.shape[:1], ids.shape[1] >= length + _WARM_UP_TOKENS).bool()

    # With the same limit, this captures the graph that the timed call starts with.
    model.generate(**options, stopping_criteria=[is_warm])
    if shows:
        options["streamer"] = printer(tokenizer)
    torch.manual_seed(seed)
    start = time.perf_counter()
    tokens = model.generate(**options)[0, length:].tolist()
    seconds = time.perf_counter() - start
    return tokenizer.decode(tokens, skip_special_tokens=True), len(tokens), seconds


def speed(count: int, seconds: float) -> str:
    return f"{count} tokens in {seconds:.2f} s: {count / seconds:.1f} tokens per second"
