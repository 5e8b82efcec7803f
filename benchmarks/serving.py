"""Times a model under vLLM, with wavefit's kernels and with vLLM's own."""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from wavefit.cli.arguments import parse_count
from wavefit.cli.output import print_rows, say


def measure(args: argparse.Namespace, kernels: str, quantization: str | None) -> list[Any]:
    """Each figure is the median of `args.repeats` batches, after one that warms up."""
    from vllm import LLM, SamplingParams

    usual = {
        "max_model_len": args.prompt + args.tokens,
        "max_num_seqs": max(args.sequences),
        "enable_prefix_caching": False,
        "skip_tokenizer_init": True,
    }
    engine = LLM(
        args.model, quantization=quantization, disable_log_stats=False, **usual | args.engine
    )
    vocabulary = range(engine.model_config.get_vocab_size())
    greedy = SamplingParams(
        temperature=0, max_tokens=args.tokens, ignore_eos=True, detokenize=False
    )

    def batch(count: int, seed: int) -> tuple[float, float]:
        draw = random.Random(seed)
        prompts = [
            {"prompt_token_ids": draw.choices(vocabulary, k=args.prompt)} for _ in range(count)
        ]
        start = time.perf_counter()
        answers = engine.generate(prompts, greedy, use_tqdm=False)
        seconds = time.perf_counter() - start
        tokens = sum(len(each.outputs[0].token_ids) for each in answers)
        decoding = sum(each.metrics.last_token_ts - each.metrics.first_token_ts for each in answers)
        return tokens / seconds, 1e3 * decoding / (tokens - count)

    rows = []
    for count in args.sequences:
        say(f"{kernels}: {count} sequences")
        rates, gaps = zip(
            *[batch(count, seed) for seed in range(args.repeats + 1)][1:], strict=True
        )
        rows.append(
            {
                "model": args.model,
                "kernels": kernels,
                "quantization": engine.model_config.quantization,
                "sequences": count,
                "tokens_per_second": statistics.median(rates),
                "ms_between_tokens": statistics.median(gaps),
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on the hub")
    parser.add_argument("--sequences", type=parse_count, nargs="+", default=[1, 32, 256])
    parser.add_argument("--prompt", type=parse_count, default=128, help="tokens in each prompt")
    parser.add_argument("--tokens", type=parse_count, default=128, help="tokens in each answer")
    parser.add_argument("--repeats", type=parse_count, default=3)
    parser.add_argument("--peer", help="vLLM's method; by default the checkpoint's, or none")
    parser.add_argument("--engine", type=json.loads, default={}, help="vllm.LLM's options, as JSON")
    parser.add_argument("--csv", action="store_true")
    args = parser.parse_args()
    if args.tokens < 2:
        parser.error("--tokens must be at least 2, so that there is a time between tokens")
    if not isinstance(args.engine, dict) or "quantization" in args.engine:
        parser.error("--engine must be a JSON object, with no quantization")
    os.environ["VLLM_LOGGING_STREAM"] = "ext://sys.stderr"
    rows, failures = [], []
    for kernels, quantization in (("wavefit", "wavefit"), ("vllm", args.peer)):
        # An engine gives its memory back only when its process ends.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                rows += pool.submit(measure, args, kernels, quantization).result()
            except (RuntimeError, ValueError) as error:  # vLLM has no kernels for some formats
                failures.append(f"The kernels of {kernels} did not run: {error}")
    if rows:
        print_rows(sorted(rows, key=lambda row: row["sequences"]), "csv" if args.csv else "table")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
