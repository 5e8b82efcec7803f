"""Prints a model's size and perplexity in every scheme, with one line for each.

The text is the first tokens of the Apache licence. The size is that of the parameters in memory.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
import transformers

import wavefit as wf

SCHEMES: dict[str, tuple[str | None, dict[str, Any]]] = {
    "bf16": (None, {}),
    **{scheme: (scheme, {}) for scheme in ("fp8", "int8", "nf4", "fp4", "int4")},
    "int4-g32": ("int4", {"group_size": 32}),
    **{scheme: (scheme, {}) for scheme in ("mxfp4", "nvfp4")},
}
TEXT = Path(__file__).resolve().parent.parent / "LICENSE"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    text = " ".join(TEXT.read_text().split())
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, : args.tokens].to(args.device)
    print(f"{'scheme':<10}{'MB':>8}{'perplexity':>12}")
    for name in args.schemes:
        scheme, options = SCHEMES[name]
        model = wf.torch.from_pretrained(
            args.model, scheme, dtype=torch.bfloat16, device_map=args.device, **options
        )
        size = sum(parameter.nbytes for parameter in model.parameters())
        perplexity = math.exp(model(tokens, labels=tokens).loss)
        print(f"{name:<10}{size / 1e6:>8.1f}{perplexity:>12.3f}", flush=True)


if __name__ == "__main__":
    main()
