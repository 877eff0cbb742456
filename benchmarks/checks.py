"""Runs `xg.check` on the workloads' models, with other weights and data for each seed.

    python benchmarks/checks.py [--models mlp gpt] [--seeds 20] [--devices cpu gpu]

The models are right, so a failure is a false alarm or a fault of the device. Prints each failed
report and a table in Markdown, and exits with 1 if there was any.
"""

from __future__ import annotations

import argparse
import sys
import time
from statistics import median

from harness.models import MODELS, build

import xpgrad as xg
from xpgrad import nn

USUAL = ["tiny", "conv", "mlp", "lstm", "resnet", "gpt"]


def survey(name: str, options: argparse.Namespace) -> tuple[bool, str]:
    """Whether every seed passed, and the model's row of the table."""
    seconds, passed, judged = [], 0, 0
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        model, loss, batch = build(name, options.size, seed=seed)
        start = time.perf_counter()
        report = xg.check(loss, model, *batch, devices=options.devices)
        seconds.append(time.perf_counter() - start)
        passed += report.ok
        judged += not report.skipped.keys() - {"gpu", "strict"}
        verdict = report if options.verbose or not report.ok else "passed"
        print(f"{name}, seed {seed}, {seconds[-1]:.1f} s: {verdict}", file=sys.stderr)
    count = sum(x.size for x in nn.parameters(model).values())
    devices = ", ".join(map(str, report.devices))
    cells = [name, f"{count:,}", devices, f"{passed} of {options.seeds}", str(judged)]
    cells += [f"{median(seconds):.1f}", f"{max(seconds):.1f}"]
    return passed == options.seeds, f"| {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=USUAL)
    parser.add_argument("--seeds", type=int, default=20, help="how many")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--devices", nargs="+", help="by default, those that xg.check picks")
    parser.add_argument("--size", choices=["cpu", "small"], default="cpu")
    parser.add_argument("--verbose", action="store_true", help="print every report")
    options = parser.parse_args()
    if options.seeds < 1 or options.first_seed < 0:
        parser.error("--seeds must be at least 1, and --first-seed at least 0")
    verdicts, rows = zip(*(survey(name, options) for name in options.models))
    print("| Model | Parameters | Devices | Passed | Judged in full | Median, s | Slowest, s |")
    print("|---" * 7 + "|", *rows, sep="\n")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
