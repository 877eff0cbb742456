"""The command `xpgrad conformance`."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

from tqdm import tqdm

from xpgrad_conformance.runner import PROGRAMS, Entry, Result, programs_to_reach, select
from xpgrad_conformance.workers import Workers, default_jobs

DEFAULT_DEVICES = ("cpu", "strict", "gpu")
STATUSES = ("passed", "failed", "unsupported", "skipped")
_FOR_A_LOG = {"delay": 20, "mininterval": 20, "bar_format": "{n} of {total} cases in {elapsed}\n"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="xpgrad conformance",
        description="Check every operation and its derivatives on each device, eagerly and in jit.",
    )
    parser.add_argument(
        "--devices",
        nargs="+",
        metavar="DEVICE",
        help=f"each must be usable (default: those that are, of {', '.join(DEFAULT_DEVICES)})",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every result here")
    parser.add_argument(
        "-k",
        dest="filters",
        action="append",
        metavar="TEXT",
        help="run only the cases whose names contain this text; repeat it to run more",
    )
    parser.add_argument("-x", "--exitfirst", action="store_true", help="stop at the first failure")
    parser.add_argument(
        "-j", "--jobs", type=int, metavar="N", help="processes to run (default: one for each core)"
    )
    parser.add_argument(
        "--programs",
        type=int,
        default=PROGRAMS,
        metavar="N",
        help="random programs to try on the compiler (default: %(default)s)",
    )
    return parser


def _counts(results: Iterable[Result]) -> str:
    counts: Counter[str] = Counter(result.status for result in results)
    return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])


def _table(results: Sequence[Result], devices: Sequence[str]) -> str:
    rows = [["", *devices]]
    for family in dict.fromkeys(result.family for result in results):
        own = [result for result in results if result.family == family]
        rows.append([family, *(_counts(r for r in own if r.device == d) for d in devices)])
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def _failure(result: Result) -> str:
    rerun = ["xpgrad", "conformance", "--devices", result.device, "-k", result.name]
    if result.family == "programs":
        rerun += ["--programs", str(programs_to_reach(result.name))]
    lines = [f"{problem.check}: {problem.message}" for problem in result.problems]
    heading = f"FAILED {result.name} on {result.device}"
    return "\n    ".join([heading, *lines, f"rerun: {shlex.join(rerun)}"])


def _gathered(cases: Iterable[list[Result]], total: int, stops: bool) -> list[Result]:
    """Shows progress on stderr, and each failure as it comes."""
    results: list[Result] = []
    # A log gets a line now and then, in place of a bar.
    quiet = {} if sys.stderr.isatty() else _FOR_A_LOG
    tqdm.monitor_interval = 0  # Its thread would be running when the workers are forked.
    with tqdm(total=total, unit="case", miniters=1, leave=False, **quiet) as progress:
        for outcomes in cases:
            results += outcomes
            progress.update()
            failures = [result for result in outcomes if result.status == "failed"]
            for failure in failures:
                progress.write(_failure(failure), sys.stdout, end="\n\n")
            if failures and stops:
                break
    return results


def _as_json(results: Sequence[Result], missing: Mapping[str, str], ok: bool) -> str:
    report = {
        "xpgrad": version("xpgrad"),
        "ok": ok,
        "counts": {status: sum(r.status == status for r in results) for status in STATUSES},
        "missing_devices": missing,
        "results": [r._asdict() | {"problems": [p._asdict() for p in r.problems]} for r in results],
    }
    return json.dumps(report, indent=1) + "\n"


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.programs < 0 or (options.jobs is not None and options.jobs < 1):
        parser.error("--programs must be at least 0, and --jobs at least 1")
    entries: dict[str, Entry] = {}
    for text in options.filters or [""]:
        if not (chosen := select(text, options.programs)):
            parser.error(f"no case has {text!r} in its name")
        entries |= {entry.name: entry for entry in chosen}
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"cannot write the file {options.json}")

    required = list(options.devices or [])
    if not required and os.environ.get("XPGRAD_REQUIRE_GPU", "") not in ("", "0"):
        required = ["gpu"]
    devices = list(dict.fromkeys(options.devices or DEFAULT_DEVICES))
    jobs = options.jobs or default_jobs(len(entries))
    workers = Workers([*entries.values()], jobs, options.programs)
    missing = workers.missing(devices)
    lacking = [device for device in missing if device in required]

    start = time.perf_counter()
    results = _gathered(workers.results(devices, missing), len(entries), options.exitfirst)
    seconds = time.perf_counter() - start
    ok = not lacking and all(result.status != "failed" for result in results)

    print(_table(results, devices), end="\n\n")
    for device, reason in missing.items():
        verdict = "is required, but missing" if device in lacking else "was skipped"
        print(f"{device} {verdict}: {reason}")
    for problem in sorted({p for r in results if r.status == "skipped" for p in r.problems}):
        print(f"Each {problem.check} was skipped: {problem.message}")
    if options.json:
        options.json.write_text(_as_json(results, missing, ok))
    print(f"Conformance {'passed' if ok else 'FAILED'}: {_counts(results)} in {seconds:.0f} s.")
    return 0 if ok else 1
