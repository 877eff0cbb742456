"""Times a training step in xpgrad, PyTorch and JAX, and prints a Markdown table.

    python benchmarks/run.py --device gpu
    python benchmarks/run.py --device cpu --workloads tiny --contenders xpgrad torch-eager --runs 3

The exit status is 1 if a contender failed or its losses disagreed, and 0 if it is only missing.
"""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from harness import machine, report
from harness.contenders import CONTENDERS
from harness.launch import launch
from harness.results import Race, judged
from harness.workloads import WORKLOADS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "gpu"], required=True)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument("--runs", type=int, default=1, help="report the median of so many runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every measurement here")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each process")
    args = parser.parse_args()

    able = [name for name, contender in CONTENDERS.items() if args.device in contender.devices]
    args.contenders = args.contenders or able
    if unable := [name for name in args.contenders if name not in able]:
        parser.error(f"{unable[0]} does not run on the {args.device}")
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"there is no folder {args.json.parent}")
    return args


def race(workload: str, args: argparse.Namespace) -> Race:
    """Runs the contenders one after another, so that each has the machine to itself."""
    results = {}
    for name in args.contenders:
        results[name] = launch(name, workload, args.device, args.timeout)
        print(f"{workload}, {name}: {report.progress(results[name])}", file=sys.stderr, flush=True)
    return judged(results, WORKLOADS[workload].tolerance)


def main() -> int:
    args = parse_arguments()
    races: dict[str, list[Race]] = {workload: [] for workload in args.workloads}
    for _ in range(args.runs):
        for workload, runs in races.items():
            runs.append(race(workload, args))

    hardware = machine.describe(args.device)
    print(report.markdown(races, args.device, hardware))
    if args.json:
        record = {"device": args.device, "hardware": hardware, "workloads": races}
        args.json.write_text(json.dumps(record, indent=2, default=asdict) + "\n")
    results = (result for runs in races.values() for run in runs for result in run.values())
    return int(any(result.status in ("failed", "losses disagree") for result in results))


if __name__ == "__main__":
    sys.exit(main())
