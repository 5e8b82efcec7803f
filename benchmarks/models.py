"""Times whole models and layers with random weights, beside their peers, to a CSV."""

import argparse
import importlib
import sys
import traceback
from pathlib import Path

import torch

from whole_models.comparison import MODES, Comparison

MODELS = ("mlp", "experts", "llama")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("output", type=Path, help="gets each row as it is measured")
    add("--only", nargs="+", choices=MODELS, default=MODELS)
    add("--modes", nargs="+", choices=MODES, default=MODES, help="of mlp and experts")
    add("--batches", nargs="+", type=int, default=(1, 16), help="of llama; default 1 16")
    add(
        "--scalings",
        nargs="+",
        choices=("row", "tensor", "block"),
        default=("row", "tensor"),
        help="of mlp; default row tensor",
    )
    add("--profile", action="store_true", help="prints each side's kernels, in the last mode")
    add("--tiny", action="store_true", help="sizes that a CPU can run")
    args = parser.parse_args()
    if min(args.batches) < 1:
        parser.error(f"--batches has {min(args.batches)}, but each must be at least 1")
    if not args.tiny and not torch.cuda.is_available():
        parser.error("there is no GPU; --tiny runs on the CPU")
    return args


def main() -> int:
    args = parse_arguments()
    with args.output.open("w", newline="", buffering=1) as file:
        comparison = Comparison(file, args.modes, args.profile)
        for name in args.only:
            try:
                # Importing transformers takes seconds, and not every model needs it.
                model = importlib.import_module(f"whole_models.{name}")
                for case in model.cases(args, comparison.device):
                    comparison.run(name, case)
            except Exception:
                traceback.print_exc()
                comparison.failures += 1
    comparison.print_profiles()
    return 1 if comparison.failures else 0


if __name__ == "__main__":
    sys.exit(main())
