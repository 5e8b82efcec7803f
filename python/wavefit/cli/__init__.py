"""The `wavefit` command."""

import argparse
import os
import sys
from collections.abc import Sequence

import wavefit
from wavefit.cli import bench, check, generate, info, plan, simulate, tune


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="wavefit", description="GPU kernels for low-precision language models."
    )
    parser.add_argument("--version", action="version", version=f"wavefit {wavefit.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (info, plan, simulate, bench, check, tune, generate):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        formats = command.add_mutually_exclusive_group()
        for form in ("json", "csv"):
            formats.add_argument(
                f"--{form}",
                dest="format",
                action="store_const",
                const=form,
                help=f"print {form.upper()}",
            )
        command.set_defaults(run=module.run, format="table")
    args = parser.parse_args(argv)
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting flushes again
        return 141
    except (ValueError, TypeError, RuntimeError, MemoryError, OSError) as error:
        print(f"wavefit {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
