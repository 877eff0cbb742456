"""Choosing cases and running them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from xpgrad_conformance import probes
from xpgrad_conformance.cases import Case, Record
from xpgrad_conformance.checks import Examination, Problem
from xpgrad_conformance.records import FAMILIES
from xpgrad_conformance.trial import Trial


class Entry(NamedTuple):
    """A case and where it stands in the suite."""

    family: str
    record: Record
    case: Case

    @property
    def name(self) -> str:
        return f"{self.family}/{self.record.name}[{self.case.label}]"


class Result(NamedTuple):
    """What came of one case on one device."""

    family: str
    name: str
    device: str
    status: Literal["passed", "failed", "unsupported", "skipped"]
    problems: Sequence[Problem] = ()


def select(pattern: str = "") -> list[Entry]:
    """The cases whose names, such as ``elementwise/xp.sin[float32]``, contain `pattern`."""
    entries = (
        Entry(family, record, case)
        for family, records in FAMILIES.items()
        for record in records
        for case in record.cases
    )
    return [entry for entry in entries if pattern in entry.name]


def run(
    entries: Iterable[Entry], devices: Sequence[str], missing: Collection[str] = ()
) -> Iterator[Result]:
    """The result of each case on each device. Those on a `missing` device are skipped."""
    for entry in entries:
        trial = Trial(entry.record, entry.case)
        for device in devices:
            if device in missing:
                yield Result(entry.family, entry.name, device, "skipped")
                continue
            examination = Examination(trial, device)
            if problems := examination.problems():
                yield Result(entry.family, entry.name, device, "failed", problems)
            elif reasons := examination.unsupported:
                yield Result(entry.family, entry.name, device, "unsupported", reasons[:1])
            else:
                yield Result(entry.family, entry.name, device, "passed")


def programs(pattern: str = "") -> Iterator[tuple[Callable[..., Any], tuple[Any, ...]]]:
    """What the suite compiles: `xg.jit(function)(*inputs)` for each pair, with host inputs.

    Each function is named after its case. Cases that must raise under `jit` are left out.
    """
    for entry in select(pattern):
        if entry.case.error is None and entry.case.is_traceable:
            trial = Trial(entry.record, entry.case)
            yield probes.together(trial), (probes.on_host(trial),)
