"""What `check` found."""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass

from xpgrad.core.devices import Device

FINITE_DIFFERENCES = "finite differences"


@dataclass(frozen=True)
class Comparison:
    """One result of one run against the float64 reference, or the reference against differences."""

    device: str
    #: "eager", "jit" or "finite differences".
    mode: str
    #: Such as "value" or "gradient of 0.weight".
    quantity: str
    ok: bool
    #: The largest difference, relative to the largest element.
    error: float = math.inf
    #: What happened, if there were no numbers to compare.
    note: str = ""

    @property
    def run(self) -> str:
        return self.mode if self.mode == FINITE_DIFFERENCES else f"{self.device}, {self.mode}"


@dataclass(frozen=True)
class Culprit:
    """The first operation that is wrong even when its operands are right."""

    op: str
    device: Device
    #: "forward", "backward" or "compiled".
    phase: str
    location: str

    def __str__(self) -> str:
        when = "only when compiled" if self.phase == "compiled" else f"in the {self.phase} pass"
        return f"{self.op} on {self.device}, {when} ({self.location})"


@dataclass(frozen=True, repr=False)
class Report:
    """The outcome of `check`. It is true if all is well, so `assert xg.check(...)` works."""

    #: The devices that the function ran on.
    devices: list[Device]
    comparisons: list[Comparison]
    #: What could not be run or judged, and why.
    skipped: dict[str, str]
    culprit: Culprit | None = None

    @property
    def ok(self) -> bool:
        """Whether everything agreed, and some gradient was judged against finite differences."""
        return self._judged and all(comparison.ok for comparison in self.comparisons)

    @property
    def _judged(self) -> bool:
        return any(comparison.mode == FINITE_DIFFERENCES for comparison in self.comparisons)

    def __bool__(self) -> bool:
        return self.ok

    def raise_if_failed(self) -> None:
        """Raises `AssertionError` with the whole report, unless it is `ok`."""
        if not self.ok:
            raise AssertionError(repr(self))

    def to_json(self) -> str:
        """The report as JSON text. An error that is not finite is null."""
        culprit = self.culprit and {**vars(self.culprit), "device": str(self.culprit.device)}
        comparisons = [
            dataclasses.asdict(c) | {"error": c.error if math.isfinite(c.error) else None}
            for c in self.comparisons
        ]
        fields = {"ok": self.ok, "devices": list(map(str, self.devices)), "culprit": culprit}
        return json.dumps(fields | {"skipped": self.skipped, "comparisons": comparisons}, indent=2)

    def __repr__(self) -> str:
        lines = [f"xg.check {'passed' if self.ok else 'FAILED'}"]
        if self.culprit:
            lines.append(f"The first wrong operation is {self.culprit}.")
        if not self._judged:
            lines.append("No gradient could be judged against finite differences.")
        runs: dict[str, list[Comparison]] = {}
        for comparison in self.comparisons:
            runs.setdefault(comparison.run, []).append(comparison)
        width = max(map(len, runs), default=0)
        for run, comparisons in runs.items():
            wrong = [c for c in comparisons if not c.ok]
            if wrong:
                lines.append(f"  {run:{width}}  WRONG")
                lines += [f"    {c.quantity}: {c.note or f'off by {c.error:.1e}'}" for c in wrong]
            else:
                worst = max(c.error for c in comparisons)
                lines.append(f"  {run:{width}}  ok, {len(comparisons)} results within {worst:.1e}")
        lines += [f"  skipped {what}: {why}" for what, why in self.skipped.items()]
        return "\n".join(lines)
