"""Prints Markdown tables from what `run.py --json` wrote, and draws a chart.

    python benchmarks/publish.py gpu.json --svg docs/gpu.svg
    python benchmarks/publish.py cpu-1.json cpu-2.json cpu-3.json

Each figure is the median over all the runs in the files, which must come from one kind of machine.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from harness import chart, report
from harness.results import Record


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--svg", type=Path, metavar="FILE", help="write the chart here")
    args = parser.parse_args()
    try:
        record = Record.read(*args.files)
        print(report.markdown(record))
        if args.svg:
            args.svg.write_text(chart.svg(record))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
