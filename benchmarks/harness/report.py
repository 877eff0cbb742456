"""The results as Markdown."""

from __future__ import annotations

from collections.abc import Callable
from statistics import median

from harness import memory
from harness.results import Race, Result, speed_up


def _median(figures: list[float | None], template: str) -> str:
    """A figure is only given if every run has it: the runs that went well are no fair sample."""
    known = [figure for figure in figures if figure is not None]
    return template.format(median(known)) if len(known) == len(figures) else "-"


def _cell(results: list[Result], figure: Callable[[Result], float | None], template: str) -> str:
    void = [result.status for result in results if result.step_ms is None]
    return void[0] if void else _median([figure(result) for result in results], template)


def _mebibytes(result: Result) -> float | None:
    return None if result.peak_bytes is None else result.peak_bytes / 2**20


def _table(title: str, header: list[str], rows: dict[str, list[str]]) -> str:
    lines = [["", *header], ["---", *["--:"] * len(header)]]
    lines += [[workload, *cells] for workload, cells in rows.items()]
    return f"{title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def progress(result: Result) -> str:
    """One line on a result that has just come in."""
    if result.step_ms is None:
        return f"{result.status}: {result.detail}"
    return f"{result.step_ms:.4g} ms a step, the first in {result.first_step_s:.2f} s"


def markdown(races: dict[str, list[Race]], device: str, hardware: str) -> str:
    """Tables of time, first step and memory, from the runs of each workload."""
    some_runs = next(iter(races.values()))
    names = list(some_runs[0])

    def rows(figure: Callable[[Result], float | None], template: str) -> dict[str, list[str]]:
        return {
            workload: [_cell([run[name] for run in runs], figure, template) for name in names]
            for workload, runs in races.items()
        }

    times = rows(lambda result: result.step_ms, "{:.4g}")
    versions, notes = {}, []
    for workload, runs in races.items():
        # A machine's speed drifts, so each ratio is taken within a run.
        times[workload].append(_median([speed_up(run) for run in runs], "{:.2f}x"))
        for name, result in (entry for run in runs for entry in run.items()):
            versions |= result.versions
            if result.detail:
                notes.append(f"- {workload}, {name}: {result.status}: {result.detail}")

    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    repeats = f"Median of {len(some_runs)} runs" if len(some_runs) > 1 else "One run"
    sections = [
        ". ".join(filter(None, [hardware, software, repeats])) + ".",
        _table("Milliseconds a step:", [*names, "speed-up over the fastest peer"], times),
        _table(
            "Seconds to finish the first step, with cold kernel caches:",
            names,
            rows(lambda result: result.first_step_s, "{:.2f}"),
        ),
        _table(f"Peak MiB, {memory.MEANING[device]}:", names, rows(_mebibytes, "{:.0f}")),
        "\n".join(dict.fromkeys(notes)),
    ]
    return "\n\n".join(filter(None, sections))
