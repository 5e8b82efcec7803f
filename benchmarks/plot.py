"""Draws the plot of docs/performance.md from a CSV that four_bit.py wrote."""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

STYLES = {
    "bitsandbytes": ("bitsandbytes", "#d55e00", "s-"),
    "cublas": ("cuBLAS, unquantised bf16", "#777777", "^-"),
    "wavefit": ("wavefit", "#0072b2", "o-"),
    "floor": ("a plain read of the weights", "#000000", ":"),
}
MAX_TOKENS = 64

Curves = dict[str, dict[int, float]]


def read_sweeps(path: Path) -> tuple[str, dict[str, Curves]]:
    """The card's name, and the curves over M of each weight that was timed at several."""
    sweeps: dict[str, Curves] = defaultdict(lambda: defaultdict(dict))
    with path.open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["op"] == "gemm4"]
    for row in rows:
        m, _, weight = row["shape"].partition("x")
        if int(m) <= MAX_TOKENS:
            sweeps[weight][row["contender"]][int(m)] = float(row["microseconds"])
    return rows[0]["device"], {name: c for name, c in sweeps.items() if len(c["wavefit"]) > 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    card, sweeps = read_sweeps(args.results)
    figure = Figure(figsize=(3.6 * len(sweeps), 3.8), layout="constrained")
    figure.suptitle(f"NF4 GEMM with bf16 activations on an {card}; lower is better")
    for index, (weight, curves) in enumerate(sweeps.items()):
        axes = figure.add_subplot(1, len(sweeps), index + 1)
        for name, (label, colour, style) in STYLES.items():
            if name in curves:
                axes.plot(
                    list(curves[name]),
                    list(curves[name].values()),
                    style,
                    color=colour,
                    label=label,
                )
        axes.set_xscale("log", base=2)
        axes.set_xticks(list(curves["wavefit"]), [str(m) for m in curves["wavefit"]])
        axes.set(title=f"N x K = {weight}", xlabel="M", ylabel="microseconds", ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
