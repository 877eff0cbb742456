"""Times training steps or numerical programs in xpgrad and its peers, and prints Markdown tables.

    python benchmarks/run.py --device gpu
    python benchmarks/run.py --device gpu --workloads loops
    python benchmarks/run.py --device cpu --workloads tiny --contenders xpgrad torch-eager --runs 3
    python benchmarks/run.py --device gpu --workloads mlp --set batch=512 activation=GELU
    python benchmarks/run.py --device gpu --contenders xpgrad --against earlier.json

The exit status is 1 if a contender failed or its losses disagreed, and 0 if it is only missing.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path

from harness import machine, report
from harness.contenders import CONTENDERS
from harness.launch import Entry, Rules, launch
from harness.results import OURS, Record
from harness.workloads import EVERYTHING, SUITES, Size, size_of


def change(text: str) -> Size:
    key, value = text.split("=", 1)
    return {key: value if value.isidentifier() else json.loads(value)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "gpu"], required=True)
    parser.add_argument("--workloads", nargs="+", choices=[*SUITES, *EVERYTHING], default=["core"])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument("--runs", type=int, default=1, help="report the median of so many runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every measurement here")
    parser.add_argument("--size", choices=["cpu", "gpu", "small"], help="by default, the device's")
    parser.add_argument(
        "--set", nargs="+", type=change, default=[], metavar="KEY=VALUE", help="change the sizes"
    )
    parser.add_argument(
        "--warm",
        nargs="*",
        choices=CONTENDERS,
        default=[OURS],
        help="whose first step to take again with warm caches",
    )
    parser.add_argument(
        "--jobs",
        type=int,
        help="processes that import and compile at once: a core each with a GPU, and else 1",
    )
    parser.add_argument(
        "--against",
        type=Path,
        metavar="FILE",
        help="while tuning, show the other contenders from this earlier run",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=240,
        help="seconds for a process to get ready, and for its turn",
    )
    args = parser.parse_args()
    args.workloads = [name for given in args.workloads for name in SUITES.get(given, [given])]

    able = [name for name, contender in CONTENDERS.items() if args.device in contender.devices]
    args.contenders = args.contenders or able
    if unable := [name for name in args.contenders if name not in able]:
        parser.error(f"{unable[0]} does not run on the {args.device}")
    for workload in args.workloads:
        if not any(CONTENDERS[name].enters(workload) for name in args.contenders):
            parser.error(f"none of the contenders runs {workload}")
    if args.jobs is None:
        args.jobs = machine.cores() if args.device == "gpu" else 1
    if min(args.runs, args.jobs) < 1:
        parser.error("--runs and --jobs must be at least 1")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"there is no folder {args.json.parent}")
    changes = {key: value for one in args.set for key, value in one.items()}
    try:
        args.sizes = {
            name: size_of(name, args.size or args.device, **changes) for name in args.workloads
        }
        args.earlier = args.against and Record.read(args.against)
        if args.earlier:
            here = Record(args.device, args.earlier.hardware, args.sizes)
            here.require_like(args.earlier, args.against)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return args


def main() -> int:
    args, start = parse_arguments(), time.monotonic()
    rules = Rules(args.device, args.jobs, args.timeout, tuple(args.warm))
    record = Record(args.device, machine.describe(args.device), args.sizes)
    entries = [
        Entry(name, workload, size)
        for workload, size in args.sizes.items()
        for name in dict.fromkeys(args.contenders)
        if CONTENDERS[name].enters(workload)
    ]
    for run in range(args.runs):
        for (name, workload, _), result in launch(entries, rules):
            runs = record.workloads.setdefault(workload, [])
            if len(runs) == run:
                runs.append({})
            runs[run][name] = result
            line = f"{workload}, {name}: {report.progress(result)}"
            print(f"[{time.monotonic() - start:4.0f} s] {line}", file=sys.stderr, flush=True)
            if args.json:
                record.write(args.json)

    if args.earlier:
        print(f"The other contenders are from {args.against}, on {args.earlier.hardware}.\n")
        for workload, runs in record.workloads.items():
            runs[:] = [args.earlier.workloads.get(workload, [{}])[-1] | race for race in runs]
    print(report.markdown(record))
    races = [race for runs in record.judged().values() for race in runs]
    statuses = {race[name].status for race in races for name in args.contenders if name in race}
    return int(bool(statuses & {"failed", "losses disagree"}))


if __name__ == "__main__":
    sys.exit(main())
