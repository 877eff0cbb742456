"""What a contender measured, and whether it counts."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Literal, TypeAlias

OURS = "xpgrad"


@dataclass(frozen=True)
class Result:
    #: A result is "unchecked" until its losses have been compared with another contender's.
    status: Literal["ok", "unchecked", "losses disagree", "failed", "not installed"] = "unchecked"
    detail: str = ""
    losses: list[float] = field(default_factory=list)
    loops_ms: list[float] = field(default_factory=list)
    first_step_s: float | None = None
    peak_bytes: int | None = None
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


def judged(race: Race, tolerance: float) -> Race:
    """Voids each time whose losses are not those of a majority. No library is the authority."""
    finished = {name: result.losses for name, result in race.items() if result.losses}

    def verdict(name: str) -> Result:
        gaps = {other: disagreement(finished[name], finished[other]) for other in finished}
        if 2 * sum(gap <= tolerance for gap in gaps.values()) > len(gaps):
            if len(gaps) == 1:
                return replace(race[name], detail="no other contender's losses to compare with")
            return replace(race[name], status="ok")
        if gaps.pop(name) > tolerance:
            detail = "the loss stands still, or is not finite"
        else:
            listed = ", ".join(f"{gap:.2%} from {other}" for other, gap in gaps.items())
            detail = f"{listed}, where {tolerance:.2%} of the loss's movement is allowed"
        return replace(race[name], status="losses disagree", detail=detail)

    return {name: verdict(name) if name in finished else race[name] for name in race}


def speed_up(race: Race) -> float | None:
    """The fastest peer's time over ours, among the times that count."""
    times = {name: median(r.loops_ms) for name, r in race.items() if r.status == "ok"}
    ours = times.pop(OURS, None)
    return min(times.values()) / ours if ours and times else None
