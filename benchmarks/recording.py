"""What the GPU benchmarks share: checked times, and the CSV that they go to."""

import csv
import sys
from collections.abc import Iterable
from pathlib import Path

import torch

from wavefit.cli.workloads import Workload

Times = dict[str, float]
Row = tuple[str, tuple[int, ...], Times]


def checked_times(workload: Workload) -> Times:
    row = workload.measure()
    if row["result"] != "ok":
        raise RuntimeError(f"{workload.problem} is wrong, with an error of {row['error']:.1e}")
    return {"wavefit": row["microseconds"], "floor": row["floor_microseconds"]}


def write_results(path: Path, rows: Iterable[Row]) -> None:
    """Prints each row as it is measured, and writes the file when all are."""
    if not torch.cuda.is_available():
        sys.exit("There is no GPU. `wavefit bench` and decode.py run on the CPU.")
    card, lines = torch.cuda.get_device_name(), []
    for op, shape, times in rows:
        name = "x".join(map(str, shape))
        print(op, name, *(f"{peer}={us:.1f}" for peer, us in times.items()), flush=True)
        lines += [(card, op, name, peer, f"{us:.2f}") for peer, us in times.items()]
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows([("device", "op", "shape", "contender", "microseconds"), *lines])
