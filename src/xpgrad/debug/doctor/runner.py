"""Runs every backend's probes in parallel, and blames each failure on one part."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import entry_points

from xpgrad.debug.doctor import general
from xpgrad.debug.doctor.isolation import Outcome, isolated


@dataclass
class Part:
    """A probe as the parent process knows it."""

    section: str
    name: str
    needs: Sequence[Part] = ()
    repair: str = ""
    fast_path: str = ""
    optional: bool = False
    outcome: Outcome = field(default_factory=lambda: Outcome("waiting"))

    def failed_need(self) -> Part | None:
        """The first part that this one relies on and that is known not to work."""
        for need in self.needs:
            if found := need.failed_need():
                return found
            if need.outcome.status in ("off", "failed") and not need.outcome.busy:
                return need
        return None


@dataclass
class ProbeResults:
    parts: list[Part]
    #: The environment variables that are set and matter, each with its effect.
    variables: dict[str, str]


def backends() -> list[str]:
    """The names of the registered backends, the CPU first."""
    return sorted(entry_points(group="xpgrad.backends").names, key=lambda n: (n != "cpu", n))


def _listed_parts(outlines: Mapping[str, Outcome]) -> ProbeResults:
    found = ProbeResults([], {})
    for section, outcome in outlines.items():
        if outcome.outline is None:
            repair = f"Reinstall or remove the package that registers the backend {section!r}."
            found.parts.append(Part(section, "plugin", repair=repair, outcome=outcome))
    # xpgrad loads all plugins together, so one that cannot be loaded stops every device.
    unloadable = list(found.parts)
    for section, outcome in outlines.items():
        if outcome.outline is not None:
            parts: dict[str, Part] = {}
            for probe in outcome.outline["probes"]:
                needs = [*unloadable, *(parts[name] for name in probe["needs"])]
                parts[probe["name"]] = Part(section, **probe | {"needs": needs})
            found.parts += parts.values()
            effects = outcome.outline["variables"]
            found.variables |= {name: effects[name] for name in effects if name in os.environ}
    return found


def run_probes(sections: Iterable[str], limit: float, jobs: int) -> ProbeResults:
    """Runs the probes of `sections`, `jobs` at a time, each for at most `limit` seconds."""

    def attempt(part: Part) -> None:
        # A probe does not wait for its dependencies. If one fails meanwhile, its outcome is
        # dropped.
        if part.outcome.status == "waiting" and not part.failed_need():
            part.outcome = isolated(part.section, part.name, limit)

    pool = ThreadPoolExecutor(jobs)
    try:
        outlines = {section: pool.submit(isolated, section, None, limit) for section in sections}
        found = _listed_parts({section: outline.result() for section, outline in outlines.items()})
        list(pool.map(attempt, found.parts))
    finally:
        pool.shutdown(cancel_futures=True)

    for part in found.parts:
        if failed_need := part.failed_need():
            part.outcome = Outcome("skipped", f"needs {failed_need.name}")
        elif part.outcome.busy:
            part.outcome = isolated(part.section, part.name, limit)
            part.outcome.busy = False
        if part.outcome.status == "failed":
            part.outcome.repair = part.outcome.repair or part.repair
    return found


def run_all_probes(limit: float, jobs: int) -> ProbeResults:
    """Runs the general probes and those of every backend."""
    found = run_probes([general.SECTION, *backends()], limit, jobs)
    own = [Part(general.SECTION, "installation", outcome=general.installation(backends()))]
    fast_path = "compiling once"
    own.append(Part(general.SECTION, "kernel cache", fast_path=fast_path, outcome=general.cache()))
    return ProbeResults([*own, *found.parts], found.variables)
