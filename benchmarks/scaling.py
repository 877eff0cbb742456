"""How xpgrad's time and memory grow with the work, as Markdown.

    python benchmarks/scaling.py --device cpu
    python benchmarks/scaling.py --device gpu --parts memory

growth: a training step at one size, and at ten times its batch, depth or length.
chain:  the gradient of 10,000 and of 100,000 operations in a row, without `jit`.
memory: 10,000 steps of mlp.

Growth beyond tenfold is set in bold. The exit status is 1 if a part fails or memory grows.
"""

from __future__ import annotations

import argparse
import sys
from statistics import median
from time import perf_counter

import numpy as np
from harness import machine, memory, models, report
from harness.launch import Entry, Rules, launch
from harness.results import OURS, Result
from harness.workloads import size_of

import xpgrad as xg

FACTOR, MEBIBYTE = 10, 2**20
#: Python's allocator takes memory a mebibyte at a time. Over 9,000 steps this is 233 bytes each.
ALLOWED_GROWTH = 2 * MEBIBYTE

#: A workload, and the changes to its CPU size that give it `n` times the work.
CASES = {
    "mlp-batch": ("mlp", lambda n: {"batch": 256 * n}),
    "conv-batch": ("conv", lambda n: {"batch": n}),
    "gpt-batch": ("gpt", lambda n: {"batch": 8 * n}),
    "mlp-depth": ("mlp", lambda n: {"widths": [256] * (4 * n + 1)}),
    "gpt-depth": ("gpt", lambda n: {"layers": n}),
    "resnet-depth": ("resnet", lambda n: {"widths": [32], "blocks": n}),
    "lstm-length": ("lstm", lambda n: {"length": 16 * n}),
    "wave-length": ("wave", lambda n: {"length": 20 * n}),
    "wave-unrolled": ("wave", lambda n: {"length": 10 * n, "unrolled": True}),
}


def _grown(before: float | None, after: float | None) -> str:
    if not before or not after:
        return "-"
    ratio = f"{after / before:.1f}x"
    return f"{before:.4g} to {after:.4g}, " + (f"**{ratio}**" if after > FACTOR * before else ratio)


def growth(small: Result, large: Result, device: str) -> list[str]:
    def figures(result: Result) -> list[float | None]:
        # The libraries' own memory would flatter the ratio.
        idle = (result.idle_bytes or 0) if device == "cpu" else 0
        mebibytes = result.peak_bytes and (result.peak_bytes - idle) / MEBIBYTE
        return [result.first_step_s, result.warm_first_step_s, result.step_ms, mebibytes]

    return list(map(_grown, figures(small), figures(large)))


def report_growth(args: argparse.Namespace) -> bool:
    rules, rows, failed = Rules(args.device, jobs=4), {}, False
    for case in args.cases:
        workload, changes = CASES[case]
        entries = [Entry(OURS, workload, size_of(workload, **changes(n))) for n in (1, FACTOR)]
        small, large = {repr(entry): result for entry, result in launch(entries, rules)}.values()
        rows[case] = growth(small, large, args.device)
        failed |= None in (small.step_ms, large.step_ms)
        print(f"{case}: {'; '.join(rows[case])}", file=sys.stderr, flush=True)
    header = ["s to trace and compile", "s to trace, kernels cached", "ms a step", "peak MiB"]
    print(report.table("At ten times the work:", header, rows), end="\n\n", flush=True)
    return not failed


def seconds_for_a_chain(operations: int, device: str) -> float:
    """Raises if the gradient is wrong."""
    rounds, start = -(-operations // 3), np.linspace(0.1, 1.6, 16)

    def chain(x: xg.Array) -> xg.Array:
        for _ in range(rounds):
            x = xg.xp.sin(x) / rounds + x
        return x.sum()

    began = perf_counter()
    gradient = xg.to_numpy(xg.grad(chain)(xg.to_device(start, device)))
    seconds = perf_counter() - began
    x, slope = start, 1.0
    for _ in range(rounds):
        x, slope = np.sin(x) / rounds + x, slope * (np.cos(x) / rounds + 1)
    np.testing.assert_allclose(gradient, slope, rtol=1e-9)
    return seconds


def report_chain(args: argparse.Namespace) -> bool:
    runs = [[seconds_for_a_chain(n, args.device) for n in (10_000, 100_000)] for _ in range(5)]
    short, long = map(median, zip(*runs))
    print(f"Seconds for 10,000 and 100,000 operations: {_grown(short, long)}.\n", flush=True)
    return True


def report_memory(args: argparse.Namespace) -> bool:
    step, arguments = models.training(*models.build("mlp", args.device), args.device)
    gauges = {"host": memory.resident_bytes}
    if args.device == "gpu":
        gauges["card"] = memory.used_gpu_bytes
    readings = {name: [] for name in gauges}
    stretch = args.steps // 10
    for _ in range(10):
        for _ in range(stretch):
            step(*arguments)
        xg.synchronize(args.device)
        for name, gauge in gauges.items():
            readings[name].append(gauge())
    if unknown := [name for name, series in readings.items() if None in series]:
        print(f"This system does not tell the memory in use on the {unknown[0]}.\n")
        return False
    rows = {name: [f"{n / MEBIBYTE:.1f}" for n in series] for name, series in readings.items()}
    header = [str(stretch * (i + 1)) for i in range(10)]
    print(report.table("MiB in use after so many steps of mlp:", header, rows), end="\n\n")
    return all(series[-1] - series[0] <= ALLOWED_GROWTH for series in readings.values())


# Those that work in this process come last, since it keeps their memory on the card.
PARTS = {"growth": report_growth, "memory": report_memory, "chain": report_chain}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "gpu"], required=True)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=10_000, help="to watch memory over")
    args = parser.parse_args()
    if args.steps < 10:
        parser.error("--steps must be at least 10")
    print(f"{machine.describe(args.device)}.\n")
    passed = [part(args) for name, part in PARTS.items() if name in args.parts]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
