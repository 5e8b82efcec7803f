"""Times a model's greedy decoding under wavefit, bitsandbytes and its own dense weights."""

import argparse
import importlib.util
import statistics
import time
from typing import Any

import torch
import transformers

import wavefit as wf


def load(name: str, device: str) -> dict[str, Any]:
    def pretrained(**options: Any) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.bfloat16, device_map=device, **options
        )

    models = {
        "for_inference": wf.torch.for_inference(wf.torch.convert(pretrained(), "nf4")),
        "wavefit": wf.torch.convert(pretrained(), "nf4"),
        "dense": pretrained(),
    }
    if importlib.util.find_spec("bitsandbytes"):
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
        models["bitsandbytes"] = pretrained(quantization_config=config)
    return models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    models = load(args.model, args.device)
    prompt = torch.arange(100, 132, device=args.device)[None]
    rates: dict[str, list[float]] = {name: [] for name in models}
    tokens = args.tokens
    for _ in range(4):  # the first turn warms up
        for name, model in models.items():
            start = time.perf_counter()
            model.generate(
                prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False
            ).cpu()
            rates[name].append(tokens / (time.perf_counter() - start))
    for name, samples in rates.items():
        print(f"{name:14}{statistics.median(samples[1:]):7.1f} tokens per second")


if __name__ == "__main__":
    main()
