"""`wavefit bench --models`: times the drawn products of real models beside PyTorch."""

import argparse
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import wavefit
from wavefit.cli.arguments import TUNABLE, parse_count
from wavefit.cli.devices import choose_device
from wavefit.cli.models.draws import CPU_LIMITS, GPU_LIMITS, Drawn, draw
from wavefit.cli.output import Row, print_rows, print_table, say
from wavefit.cli.sweep import checked_operations, require_torch, time_in
from wavefit.cli.sweep.points import recorded
from wavefit.cli.sweep.walks import describe_form
from wavefit.cli.sweep.worker import Worker

OPTIONS = ("seed", "count")

_LIMITS = {"gemm4": 1.2, "transpose": 1.2, "batch_invariant": 1.3}
_USUAL_LIMIT, _SLACK_MICROSECONDS = 1.1, 0.5
_LISTED = 8  # for each operation


@dataclass(frozen=True)
class Result:
    device: str
    op: str
    model: str
    use: str
    form: str
    shape: str
    kernel: str
    microseconds: float | None
    peer: str
    peer_microseconds: float | None
    over_peer: float | None
    limit: float
    error: float | None
    result: str

    @property
    def misses_goal(self) -> bool:
        excess = (self.microseconds or 0) - (self.peer_microseconds or math.inf)
        return (self.over_peer or 0) > self.limit and excess > _SLACK_MICROSECONDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the shapes of real models").add_argument
    add(
        "--models",
        nargs="*",
        choices=TUNABLE,
        metavar="OP",
        help=f"draws problems of {', '.join(TUNABLE)}, or of those named",
    )
    add("--seed", type=int, help="of the draw; default 0")
    add("--count", type=parse_count, help="of problems for each operation; by default 710 in all")


def run(args: argparse.Namespace) -> int:
    if args.shapes or args.plot or args.load:
        raise ValueError("--models draws its own shapes, and takes no --plot and no --load")
    ops = checked_operations(args, args.models)
    require_torch()
    deadline = time.monotonic() + (args.seconds or math.inf)
    with Worker() as worker:
        device = worker.call(choose_device, args.device)
        limits = CPU_LIMITS if device.id == "cpu" else GPU_LIMITS
        timed = _time(draw(ops, args.seed or 0, args.count, limits), device, worker, deadline)
        results = list(recorded(timed, Result, args.output, args.format))
    if args.format == "json":
        print_rows([asdict(result) for result in results], "json")
    elif args.format == "table":
        _print_report(results, device)
    return 0 if all(result.result == "ok" for result in results) else 1


def _time(
    problems: Sequence[Drawn], device: wavefit.Device, worker: Worker, deadline: float
) -> Iterator[Result]:
    for index, drawn in enumerate(problems):
        if time.monotonic() > deadline:
            say(f"The time is up, with {len(problems) - index} problems left.")
            return
        if index % 100 == 0:
            say(f"[{index + 1}/{len(problems)}] {drawn.problem.op} on {device.name}")
        problem = drawn.problem
        timing = time_in(worker, problem, device, beside_floor=True)
        ours, peer = timing.microseconds, timing.peer_microseconds
        kind = "batch_invariant" if problem.batch_invariant else problem.op
        yield Result(
            device=device.name,
            op=problem.op,
            model=drawn.model,
            use=drawn.use,
            form=describe_form(problem),
            shape=problem.label()["shape"],
            over_peer=round(ours / peer, 3) if ours and peer else None,
            limit=_LIMITS.get(kind, _USUAL_LIMIT),
            **vars(timing),
        )


def _print_report(results: Sequence[Result], device: wavefit.Device) -> None:
    by_op = {op: [r for r in results if r.op == op] for op in dict.fromkeys(r.op for r in results)}
    print_table(f"On {device.name}:", [_summary(op, own) for op, own in by_op.items()])
    worst = [
        _columns(result, "microseconds", "peer_microseconds", "over_peer", "kernel")
        for own in by_op.values()
        for result in sorted(own, key=lambda r: -(r.over_peer or 0))[:_LISTED]
        if result.misses_goal
    ]
    print_table("The worst of those past their limit:", worst)
    failed = [_columns(r, "error", "result") for r in results if r.result != "ok"]
    print_table("Wrong or failed:", failed)
    print(
        f"{len(results)} problems, {len(failed)} wrong or failed, "
        f"{sum(r.misses_goal for r in results)} past their limit."
    )


def _summary(op: str, results: Sequence[Result]) -> Row:
    ratios = [result.over_peer for result in results if result.over_peer]
    return {
        "op": op,
        "problems": len(results),
        "with_peer": len(ratios),
        "faster": sum(ratio < 1 for ratio in ratios),
        "past_limit": sum(result.misses_goal for result in results),
        "geometric_mean": statistics.geometric_mean(ratios) if ratios else None,
        "worst": max(ratios, default=None),
    }


def _columns(result: Result, *names: str) -> Row:
    return {name: getattr(result, name) for name in ("op", "use", "form", "shape", *names)}
