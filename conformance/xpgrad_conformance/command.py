"""The command `xpgrad conformance`."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from tqdm import tqdm

import xpgrad as xg
from xpgrad_conformance.runner import Result, run, select

DEFAULT_DEVICES = ("cpu", "strict", "gpu")
STATUSES = ("passed", "failed", "unsupported", "skipped")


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
        "-k", dest="filter", default="", help="run only the cases whose names contain this text"
    )
    return parser


def _missing(devices: Iterable[str]) -> dict[str, str]:
    """The devices that cannot be used, each with the reason."""
    reasons = {}
    for device in devices:
        try:
            xg.to_device((), device)
        except xg.DeviceError as error:
            reasons[device] = str(error)
    return reasons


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
    lines = [f"{problem.check}: {problem.message}" for problem in result.problems]
    heading = f"FAILED {result.name} on {result.device}"
    return "\n    ".join([heading, *lines, f"rerun: {shlex.join(rerun)}"])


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
    entries = select(options.filter)
    if not entries:
        parser.error(f"no case has {options.filter!r} in its name")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"cannot write the file {options.json}")

    required = list(options.devices or [])
    if not required and os.environ.get("XPGRAD_REQUIRE_GPU", "") not in ("", "0"):
        required = ["gpu"]
    devices = list(dict.fromkeys(options.devices or DEFAULT_DEVICES))
    missing = _missing(devices)
    if any(d.lower().partition(":")[0] == "jax" and d not in missing for d in devices):
        import_module("jax").config.update("jax_enable_x64", True)
    lacking = [device for device in missing if device in required]

    start = time.perf_counter()
    # The bar goes to stderr, and only if that is a terminal.
    progress = tqdm(entries, unit="case", leave=False, disable=None)
    results = list(run(progress, devices, missing))
    seconds = time.perf_counter() - start
    failures = [result for result in results if result.status == "failed"]
    ok = not failures and not lacking

    for failure in failures:
        print(_failure(failure), end="\n\n")
    print(_table(results, devices), end="\n\n")
    for device, reason in missing.items():
        verdict = "is required, but missing" if device in lacking else "was skipped"
        print(f"{device} {verdict}: {reason}")
    if options.json:
        options.json.write_text(_as_json(results, missing, ok))
    print(f"Conformance {'passed' if ok else 'FAILED'}: {_counts(results)} in {seconds:.0f} s.")
    return 0 if ok else 1
