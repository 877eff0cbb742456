"""What `check` found."""

from __future__ import annotations

import dataclasses
import html
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xpgrad.core.devices import Device
from xpgrad.core.errors import printable

FINITE_DIFFERENCES = "finite differences"
OPERATIONS = "single operations"
PLACEMENT = "with only its arguments moved"
#: The most wrong results that are shown for one run.
_SHOWN = 6


def listed(names: Sequence[str], word: str = "and") -> str:
    """A few names in full, and the count of the rest."""
    shown = [names[0], *(name.removeprefix("gradient of ") for name in names[1:3])]
    shown += [f"{len(names) - 3} more"] * (len(names) > 3)
    return f" {word} ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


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
    #: What happened, where the error does not say it all.
    note: str = ""

    @property
    def run(self) -> str:
        return self.mode if self.mode == FINITE_DIFFERENCES else f"{self.device}, {self.mode}"


@dataclass(frozen=True)
class Culprit:
    """The first operation that is wrong even when its operands are right."""

    #: The public or custom function, or else the layer.
    op: str
    device: Device
    #: "forward", "backward" or "compiled".
    phase: str
    #: The user's line, as in "train.py:31".
    location: str
    #: The part of `op` that is wrong. The names of primitives are provisional.
    primitive: str = ""
    #: The module that was running, as in "blocks.0.norm (LayerNorm)".
    layer: str = ""
    #: The operations that have to be compiled with it for the fault to show.
    fused: tuple[str, ...] = ()
    #: The array that it got from another device, as in "the host constant w, float32[3] (a.py:7)".
    constant: str = ""

    def __str__(self) -> str:
        when = "only when compiled" if self.phase == "compiled" else f"in the {self.phase} pass"
        return printable(f"{self.op} on {self.device}, {when} ({self.location})")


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

    def _headlines(self) -> Iterator[str]:
        if culprit := self.culprit:
            yield f"The first wrong operation is {culprit}."
            if culprit.layer:
                yield f"It is in the layer {culprit.layer}."
            if culprit.primitive.startswith("custom_") and culprit.phase == "backward":
                yield f"Its {culprit.primitive} rule does not agree with the function."
            elif culprit.primitive not in (culprit.op, "custom_jvp", "custom_vjp"):
                yield f"The fault is in the primitive {culprit.primitive}."
            if culprit.constant:
                yield f"It gets {culprit.constant}, which does not move with the arguments."
                yield "Pass that as an argument, or move it with xp.asarray(..., device=x.device)."
            if culprit.fused:
                yield f"It shows when compiled with {listed(culprit.fused)}."
        if not self._judged:
            yield "No gradient could be judged against finite differences."

    def _rows(self) -> Iterator[tuple[str, str, list[str]]]:
        """Each run, its verdict, and what is wrong in it, the worst first."""
        runs: dict[str, list[Comparison]] = {}
        for comparison in self.comparisons:
            runs.setdefault(comparison.run, []).append(comparison)
        for run, comparisons in runs.items():
            results = [c for c in comparisons if not c.quantity.startswith(OPERATIONS)]
            if wrong := sorted((c for c in comparisons if not c.ok), key=lambda c: -c.error):
                details = [f"{c.quantity}: {c.note or f'off by {c.error:.1e}'}" for c in wrong]
                more = [f"and {len(wrong) - _SHOWN} more"] * (len(wrong) > _SHOWN)
                yield run, "WRONG", details[:_SHOWN] + more
                continue
            count = f"{len(results)} result{'s' * (len(results) != 1)}"
            worst = max(results or comparisons, key=lambda c: c.error)
            yield run, f"ok, {count} within {worst.error:.1e}{worst.note and ': '}{worst.note}", []

    @property
    def _title(self) -> str:
        return f"xg.check {'passed' if self.ok else 'FAILED'}"

    def __repr__(self) -> str:
        lines, rows = [self._title, *self._headlines()], list(self._rows())
        width = max((len(run) for run, _, _ in rows), default=0)
        for run, verdict, details in rows:
            lines += [f"  {run:{width}}  {verdict}", *(f"    {detail}" for detail in details)]
        lines += [f"  skipped {what}: {why}" for what, why in self.skipped.items()]
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        def text(*lines: str) -> str:
            # A notebook would typeset what stands between two dollar signs.
            escaped = (html.escape(printable(line)) for line in lines)
            return "<br>".join(escaped).replace("$", "<span>$</span>")

        def row(name: str, colour: str, verdict: str, details: Sequence[str]) -> str:
            cells = (
                text(name),
                f'<span style="color:{colour}">{text(verdict)}</span>',
                text(*details),
            )
            return "".join(
                f'<td style="text-align:left;vertical-align:top">{x}</td>' for x in cells
            )

        rows = [row(run, "#d33" if bad else "#292", x, bad) for run, x, bad in self._rows()]
        rows += [row(what, "#888", "skipped", [why]) for what, why in self.skipped.items()]
        table = "".join(f"<tr>{cells}</tr>" for cells in rows)
        return f"<p><b>{self._title}</b><br>{text(*self._headlines())}</p><table>{table}</table>"
