"""Converts a language model to NF4, and has it write through wavefit's kernels."""

import argparse
import sys
import time
from typing import Any

import torch
import transformers

import wavefit as wf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in a few sentences why the sky is blue."


def best_device() -> wf.Device:
    has_gpu = torch.cuda.is_available()
    devices = [device for backend in wf.backends() for device in backend.devices]
    return devices[1] if has_gpu and len(devices) > 1 else devices[0]


def weight_megabytes(model: torch.nn.Module) -> float:
    return sum(parameter.nbytes for parameter in model.parameters()) / 1e6


def encode(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument(
        "model", nargs="?", default=MODEL, help=f"a name or folder; default {MODEL}"
    )
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=96, help="the most to generate; default 96")
    args = parser.parse_args()
    if args.tokens < 1 or not args.prompt:
        parser.error("--tokens must be at least 1, and --prompt must not be empty")

    transformers.logging.set_verbosity_error()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    except Exception as error:  # the hub's client, and each file format, raise their own
        reason = str(error).strip().partition("\n")[0]
        print(f"{args.model} could not be loaded: {reason}", file=sys.stderr)
        print("`wavefit bench` times the kernels with no model.", file=sys.stderr)
        return 1

    device = best_device()
    before = weight_megabytes(model)
    wf.torch.convert(model, "nf4").to(device.torch_device)
    layers = sum(isinstance(module, wf.torch.Linear4bit) for module in model.modules())
    if layers == 0:
        print(f"{args.model} has no nn.Linear layers that wavefit can convert.", file=sys.stderr)
        return 1
    print(f"{args.model}: {layers} layers in NF4, on {device.name}")
    print(f"Weights: {before:.1f} MB before, {weight_megabytes(model):.1f} MB after")
    print(f"\n> {args.prompt}")

    inputs = encode(tokenizer, args.prompt).to(device.torch_device)
    model.generate(**inputs, max_new_tokens=2, do_sample=False)  # loads the kernels
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    output = model.generate(
        **inputs, max_new_tokens=args.tokens, do_sample=False, streamer=streamer
    )
    seconds = time.perf_counter() - start
    count = output.shape[1] - inputs["input_ids"].shape[1]
    print(f"\n{count} tokens in {seconds:.2f} s: {count / seconds:.1f} tokens per second")
    return 0


if __name__ == "__main__":
    sys.exit(main())
