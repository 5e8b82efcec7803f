"""List the back ends and their devices."""

import argparse
from dataclasses import asdict, fields

import wavefit
from wavefit.cli.output import print_json, print_rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cmake-prefix", action="store_true", help="print only the folder for CMAKE_PREFIX_PATH"
    )


def run(args: argparse.Namespace) -> int:
    if args.cmake_prefix:
        print(wavefit.cmake_prefix())
        return 0
    backends = wavefit.backends()
    devices = [asdict(device) for backend in backends for device in backend.devices]
    problems = [(backend.name, problem) for backend in backends for problem in backend.problems]
    if args.format == "json":
        print_json({"version": wavefit.__version__, "backends": list(map(asdict, backends))})
    elif args.format == "csv":
        blank = dict.fromkeys(field.name for field in fields(wavefit.Device))
        rows = [device | {"problem": None} for device in devices]
        print_rows(rows + [blank | {"id": name, "problem": why} for name, why in problems], "csv")
    else:
        print(f"wavefit {wavefit.__version__}\n")
        print_rows(devices, "table")
        for name, why in problems:
            print(f"\n{name} is unavailable: {why}")
    return 0
