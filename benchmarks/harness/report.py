"""The results as Markdown."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from statistics import geometric_mean, median

from harness import memory
from harness.contenders import CONTENDERS
from harness.results import Record, Result, speed_up


def median_cell(figures: list[float | None], template: str) -> str:
    """A figure is only given if every run has it: the runs that went well are no fair sample."""
    known = [figure for figure in figures if figure is not None]
    return template.format(median(known)) if len(known) == len(figures) else "-"


def _cell(results: list[Result], figure: Callable[[Result], float | None], template: str) -> str:
    void = [result.status for result in results if result.step_ms is None]
    return void[0] if void else median_cell([figure(result) for result in results], template)


def _in_order(names: Iterable[str], usual: Iterable[str]) -> list[str]:
    present = dict.fromkeys(names)
    return [name for name in dict.fromkeys([*usual, *present]) if name in present]


def _mebibytes(result: Result) -> float | None:
    return None if result.peak_bytes is None else result.peak_bytes / 2**20


def table(title: str, header: list[str], rows: dict[str, list[str]]) -> str:
    lines = [["", *header], ["---", *["--:"] * len(header)]]
    lines += [[workload, *cells] for workload, cells in rows.items()]
    return f"{title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def progress(result: Result) -> str:
    """One line on a result that has just come in."""
    if result.step_ms is None:
        return f"{result.status}: {result.detail}"
    warm = "" if result.warm_first_step_s is None else f" ({result.warm_first_step_s:.2f} s warm)"
    peak = median_cell([_mebibytes(result)], "{:.0f}")
    first = f"the first in {result.first_step_s:.2f} s{warm}"
    return f"{result.step_ms:.4g} ms a step, {first}, {peak} MiB"


def speed_ups(record: Record) -> dict[str, float | None]:
    """Each workload's speed-up. A machine's speed drifts, so each ratio is taken within a run."""
    races = record.judged()
    ratios = {name: [speed_up(run) for run in races.get(name, [])] for name in record.sizes}
    return {name: median(each) if each and all(each) else None for name, each in ratios.items()}


def overall(ratios: dict[str, float | None]) -> float | None:
    """The geometric mean, which is only given if no workload is missing from it."""
    return geometric_mean(ratios.values()) if ratios and all(ratios.values()) else None


def markdown(record: Record) -> str:
    """Tables of time, first step and memory, from the runs of each workload."""
    races = record.judged()
    results = [
        (workload, name, result)
        for workload, runs in races.items()
        for run in runs
        for name, result in run.items()
    ]
    names = _in_order((name for _, name, _ in results), CONTENDERS)

    def rows(
        figure: Callable[[Result], float | None], template: str, names: list[str] = names
    ) -> dict[str, list[str]]:
        return {
            workload: [
                _cell([run.get(name, Result("not run")) for run in runs], figure, template)
                for name in names
            ]
            for workload, runs in races.items()
        }

    times, ratios = rows(lambda result: result.step_ms, "{:.4g}"), speed_ups(record)
    for workload, cells in times.items():
        cells.append(median_cell([ratios[workload]], "{:.2f}x"))
    times["geometric mean"] = [*[""] * len(names), median_cell([overall(ratios)], "{:.2f}x")]

    warmed = list(dict.fromkeys(name for _, name, r in results if r.warm_first_step_s is not None))
    firsts = rows(lambda result: result.first_step_s, "{:.2f}")
    for workload, cells in rows(lambda result: result.warm_first_step_s, "{:.2f}", warmed).items():
        firsts[workload] += cells
    crowded = " and ".join(dict.fromkeys(name for _, name, r in results if r.crowded))

    versions = {name: version for *_, r in results for name, version in r.versions.items()}
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    counts = sorted({len(runs) for runs in races.values()})
    repeats = "One run" if counts == [1] else f"Median of {' or '.join(map(str, counts))} runs"
    notes = [
        f"- {workload}, {name}: {r.status}: {r.detail}" for workload, name, r in results if r.detail
    ]
    sections = [
        ". ".join(filter(None, [record.hardware, software, repeats])) + ".",
        table("Milliseconds a step:", [*names, "speed-up over the fastest peer"], times),
        table(
            "Seconds to finish the first step, with cold kernel caches:",
            [*names, *(f"{name}, warm" for name in warmed)],
            firsts,
        ),
        crowded and f"The first steps of {crowded} shared the machine, and are quicker alone.",
        table(f"Peak MiB, {memory.MEANING[record.device]}:", names, rows(_mebibytes, "{:.0f}")),
        "\n".join(dict.fromkeys(notes)),
    ]
    return "\n\n".join(filter(None, sections))
