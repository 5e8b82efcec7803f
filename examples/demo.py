"""Converts a language model to NF4, and has it write through wavefit's kernels."""

import argparse
import sys

import torch
import transformers

import wavefit as wf
from wavefit.cli.generate import answer, speed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in a few sentences why the sky is blue."


def best_device() -> wf.Device:
    has_gpu = torch.cuda.is_available()
    devices = [device for backend in wf.backends() for device in backend.devices]
    return devices[1] if has_gpu and len(devices) > 1 else devices[0]


def weight_megabytes(model: torch.nn.Module) -> float:
    return sum(parameter.nbytes for parameter in model.parameters()) / 1e6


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

    wf.torch.for_inference(model)
    _, count, seconds = answer(model, tokenizer, args.prompt, args.tokens, True, do_sample=False)
    print(f"\n{speed(count, seconds)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
