"""What a contender measured, and whether it counts."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Literal, TypeAlias

from harness.workloads import Size, tolerance_of

OURS = "xpgrad"


@dataclass(frozen=True)
class Result:
    #: A result is "unchecked" until its losses have been compared with another contender's.
    status: Literal["ok", "unchecked", "losses disagree", "failed", "not installed", "not run"] = (
        "unchecked"
    )
    detail: str = ""
    losses: list[float] = field(default_factory=list)
    #: Of a numerical program, a sample of each array that it returns. Its value is its one loss.
    outputs: list[list[float]] = field(default_factory=list)
    loops_ms: list[float] = field(default_factory=list)
    first_step_s: float | None = None
    #: Whether other processes were compiling during that first step.
    crowded: bool = False
    #: The first step of a second process, which finds the caches that the first has filled.
    warm_first_step_s: float | None = None
    peak_bytes: int | None = None
    #: What the process had resident on the host before it had a model.
    idle_bytes: int | None = None
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def step_ms(self) -> float | None:
        """The time of a step, or None if there is none or it is void."""
        return median(self.loops_ms) if self.status in ("ok", "unchecked") else None


#: One run of one workload: the result of each contender.
Race: TypeAlias = dict[str, Result]


def disagreement(ours: list[float], theirs: list[float]) -> float:
    """The largest gap between two series of losses, as a share of how far they move.

    A few small steps hardly change a loss, so next to the loss itself even a missing update
    would pass for rounding.
    """
    movement = min(max(losses) - min(losses) for losses in (ours, theirs))
    if not movement or not all(map(math.isfinite, ours + theirs)):
        return math.inf
    return max(abs(a - b) for a, b in zip(ours, theirs, strict=True)) / movement


def difference(ours: list[float], theirs: list[float]) -> float:
    """The largest gap between two samples of an array, as a share of their largest element."""
    if len(ours) != len(theirs) or not all(map(math.isfinite, ours + theirs)):
        return math.inf
    gap = max(abs(a - b) for a, b in zip(ours, theirs))
    return gap and gap / max(map(abs, ours + theirs))


def _gap(ours: Result, theirs: Result) -> float:
    if ours.outputs:
        return max(difference(*pair) for pair in zip(ours.outputs, theirs.outputs, strict=True))
    return disagreement(ours.losses, theirs.losses)


def judged(race: Race, tolerance: float) -> Race:
    """Voids each time whose losses are not those of a majority. No library is the authority."""
    finished = {name: result for name, result in race.items() if result.losses}

    def verdict(name: str) -> Result:
        gaps = {other: _gap(finished[name], finished[other]) for other in finished}
        if 2 * sum(gap <= tolerance for gap in gaps.values()) > len(gaps):
            if len(gaps) == 1:
                detail = "no other contender's losses to compare with"
                return replace(race[name], status="unchecked", detail=detail)
            return replace(race[name], status="ok", detail="")
        if gaps.pop(name) > tolerance:
            detail = "the loss stands still, or is not finite"
        else:
            listed = ", ".join(f"{gap:.2%} from {other}" for other, gap in gaps.items())
            scale = "the largest element" if race[name].outputs else "the loss's movement"
            detail = f"{listed}, where {tolerance:.2%} of {scale} is allowed"
        return replace(race[name], status="losses disagree", detail=detail)

    return {name: verdict(name) if name in finished else race[name] for name in race}


def speed_up(race: Race) -> float | None:
    """The fastest peer's time over ours, among the times that count."""
    times = {name: median(r.loops_ms) for name, r in race.items() if r.status == "ok"}
    ours = times.pop(OURS, None)
    return min(times.values()) / ours if ours and times else None


@dataclass
class Record:
    """Every measurement on one machine. It is kept unjudged, and judged whenever it is read."""

    device: str
    hardware: str
    sizes: dict[str, Size] = field(default_factory=dict)
    workloads: dict[str, list[Race]] = field(default_factory=dict)

    def judged(self) -> dict[str, list[Race]]:
        return {
            name: [judged(race, tolerance_of(name, self.sizes[name])) for race in runs]
            for name in self.sizes
            if (runs := self.workloads.get(name))
        }

    def write(self, path: Path) -> None:
        """Replaces the file in one move, so that a run that is cut short leaves a whole one."""
        draft = path.with_name(f"{path.name}.part")
        draft.write_text(json.dumps(asdict(self), indent=1) + "\n")
        draft.replace(path)

    @classmethod
    def read(cls, *paths: Path) -> Record:
        """The runs of all the files together."""
        files = [cls(**json.loads(path.read_text())) for path in paths]
        record = cls(files[0].device, files[0].hardware)
        for path, file in zip(paths, files):
            record.require_like(file, path)
            record.sizes |= file.sizes
            for workload, runs in file.workloads.items():
                races = [{name: Result(**result) for name, result in run.items()} for run in runs]
                record.workloads.setdefault(workload, []).extend(races)
        return record

    def require_like(self, other: Record, path: Path) -> None:
        if (other.device, other.hardware) != (self.device, self.hardware):
            raise ValueError(f"{path} was measured on {other.hardware}, not on {self.hardware}")
        for name, size in other.sizes.items():
            if self.sizes.get(name, size) != size:
                raise ValueError(f"{path} has {name} at the size {size}, not {self.sizes[name]}")
