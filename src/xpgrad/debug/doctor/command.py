"""The command `xpgrad doctor`."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence

from xpgrad.core.cpu_count import usable_cores
from xpgrad.debug.doctor.report import render, summarize
from xpgrad.debug.doctor.runner import backends, run_all_probes

#: Each probe of a GPU holds a context of some hundreds of megabytes.
_MOST_JOBS = 8
_DAY = 86_400


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="xpgrad doctor",
        description="Try each library with a small gradient, and say what is at fault, if any is.",
    )
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="print JSON in place of the report, or write it to FILE as well",
    )
    parser.add_argument(
        "--require",
        nargs="+",
        default=[],
        choices=backends(),
        metavar="BACKEND",
        help="fail unless these, such as gpu, are usable",
    )
    parser.add_argument(
        "--timeout", type=float, default=120, metavar="SECONDS", help="for each probe (default 120)"
    )
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(usable_cores(), _MOST_JOBS),
        metavar="N",
        help="probes at a time (default %(default)s)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 if something that is installed, or required, does not work."""
    parser = _parser()
    options = parser.parse_args(argv)
    if not 0 < options.timeout <= _DAY:
        parser.error(f"--timeout must be above 0 and at most {_DAY}, got {options.timeout:g}")
    if options.jobs < 1:
        parser.error(f"--jobs must be at least 1, got {options.jobs}")

    if sys.stderr.isatty():
        print("Trying each library in a process of its own...\n", file=sys.stderr)
    summary = summarize(run_all_probes(options.timeout, options.jobs), options.require)
    as_json = json.dumps(summary, indent=2)
    print(as_json if options.json == "-" else render(summary))
    if options.json not in (None, "-"):
        try:
            with open(options.json, "w", encoding="utf-8") as file:
                print(as_json, file=file)
        except OSError as error:
            parser.error(f"cannot write {options.json}: {error.strerror}")
    return 0 if summary["ok"] else 1
