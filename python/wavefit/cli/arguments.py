"""Arguments that several commands take."""

import argparse
import re

OPS = ("gemm4", "quantize4", "dequantize4")


def parse_shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*[0-9]{1,18}(\s*[xX,]\s*[0-9]{1,18})*\s*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 1x4096x4096")
    return tuple(int(size) for size in re.findall("[0-9]+", text))


def format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def add_problem_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", default="bf16", help="bf16 (the default), fp16 or fp32")
    parser.add_argument(
        "--block-size", type=int, default=64, help="weights for each scale; default 64"
    )
    parser.add_argument("--plain", action="store_true", help="fp32 scales instead of nested ones")
