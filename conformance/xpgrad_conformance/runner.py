"""Choosing cases and running them."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from xpgrad.core.backend import MissingDType
from xpgrad_conformance import probes
from xpgrad_conformance.agreement import VariantChecks
from xpgrad_conformance.allowances import may_lack_half
from xpgrad_conformance.cases import Case, Record
from xpgrad_conformance.checks import CaseChecks
from xpgrad_conformance.large import LargeChecks, LargeTrial, ScriptChecks
from xpgrad_conformance.problems import Checks, Problem, describe
from xpgrad_conformance.records import FAMILIES
from xpgrad_conformance.trial import Trial
from xpgrad_conformance.variants import Variants

if TYPE_CHECKING:
    from xpgrad_conformance.accuracy.sweeps import Sweep

Status: TypeAlias = Literal["passed", "failed", "unsupported", "skipped"]
Outcome: TypeAlias = tuple[Status, Sequence[Problem]]

#: How many random programs a default run tries, and how many of them make one case.
PROGRAMS, BATCH = 72, 12
#: For every `PROGRAMS` of those, one more case has so many with loops and branches.
WITH_CONTROL_FLOW = 6
_PROGRAM_DTYPES = ("float32", "float64", "float16", "float32", "float64", "bfloat16")
#: The CPU's backend reads this once, when it first has a loop to share.
_THREADS = "XPGRAD_NUM_THREADS"


def _outcome(checks: Checks) -> Outcome:
    if problems := checks.problems():
        return "failed", problems
    return ("unsupported", checks.unsupported[:1]) if checks.unsupported else ("passed", ())


@dataclass(frozen=True)
class Entry:
    """A case and where it stands in the suite."""

    family: str
    subject: str
    label: str
    #: Does the host's work once, and returns a function that runs the case on a device.
    prepare: Callable[[], Callable[[str], Outcome]]

    @property
    def name(self) -> str:
        return f"{self.family}/{self.subject}[{self.label}]"


class Result(NamedTuple):
    """What came of one case on one device."""

    family: str
    name: str
    device: str
    status: Status
    problems: Sequence[Problem] = ()


def listed_case(family: str, record: Record, case: Case) -> Entry:
    """The entry of a case that a record lists."""

    def prepare() -> Callable[[str], Outcome]:
        trial = (LargeTrial if case.is_large else Trial)(record, case)
        kind = ScriptChecks if case.is_script else LargeChecks if case.is_large else CaseChecks
        return lambda device: _outcome(kind(trial, device))

    return Entry(family, record.name, case.label, prepare)


def _varied_case(family: str, record: Record, label: str) -> Entry:
    def prepare() -> Callable[[str], Outcome]:
        varied = Variants(record)
        base, variants = varied.base, varied.groups()[label]
        assert base is not None
        return lambda device: _outcome(VariantChecks(base, variants, device))

    return Entry(family, record.name, label, prepare)


def _random_programs(number: int, dtype: str, has_control_flow: bool = False) -> Entry:
    label, count = f"{dtype}-{number}", WITH_CONTROL_FLOW if has_control_flow else BATCH

    def judge(device: str) -> Outcome:
        if find_spec("hypothesis") is None:
            return "skipped", [Problem("random program", "it needs `pip install hypothesis`")]
        from xpgrad_conformance.programs.search import search

        try:
            problem = search(label, dtype, count, device, has_control_flow=has_control_flow)
        except MissingDType as error:
            status: Status = "unsupported" if may_lack_half(error, device) else "failed"
            return status, [Problem("random program", str(error).splitlines()[0])]
        return ("passed", ()) if problem is None else ("failed", [problem])

    return Entry("programs", "control-flow" if has_control_flow else "random", label, lambda: judge)


def _swept(sweep: Sweep, dtype: str) -> Entry:
    def prepare() -> Callable[[str], Outcome]:
        from xpgrad_conformance.accuracy.judging import problems
        from xpgrad_conformance.accuracy.oracle import Oracle

        return partial(judge, partial(problems, Oracle(sweep, dtype)))

    def judge(problems: Callable[[str], Iterable[Problem]], device: str) -> Outcome:
        try:
            found = list(problems(device))
        except Exception as error:
            lacks = isinstance(error, MissingDType) and may_lack_half(error, device)
            problem = Problem("accuracy sweep", f"raised {describe(error)}")
            return "unsupported" if lacks else "failed", [problem]
        return ("failed", found) if found else ("passed", ())

    return Entry("accuracy", sweep.name, dtype, prepare)


def _accuracy_sweep() -> list[Entry]:
    if find_spec("mpmath") is None:
        skipped: Outcome = "skipped", [Problem("accuracy sweep", "it needs `pip install mpmath`")]
        return [Entry("accuracy", "sweep", "all", lambda: lambda device: skipped)]
    from xpgrad_conformance.accuracy.families import SWEEPS

    return [_swept(sweep, dtype) for sweep in SWEEPS for dtype in sweep.dtypes]


def programs_to_reach(name: str) -> int:
    """How many random programs a run needs, to include the case of them that has this name."""
    return (int(name.rstrip("]").rpartition("-")[2]) + 1) * BATCH


def select(pattern: str = "", programs: int = PROGRAMS) -> list[Entry]:
    """The cases whose names, such as ``elementwise/xp.sin[float32]``, contain `pattern`."""
    entries: list[Entry] = []
    for family, records in FAMILIES.items():
        for record in records:
            entries += (listed_case(family, record, case) for case in record.cases)
            # Finding out which groups a record has takes drawing its inputs.
            if any(pattern in f"{family}/{record.name}[varied{end}]" for end in ("", "-half")):
                entries += (_varied_case(family, record, x) for x in Variants(record).groups())
    entries += _accuracy_sweep()
    batches = range(-(-programs // BATCH))
    entries += map(_random_programs, batches, cycle(_PROGRAM_DTYPES))
    some = zip(batches[:: PROGRAMS // BATCH], islice(cycle(_PROGRAM_DTYPES), 1, None))
    entries += (_random_programs(*each, has_control_flow=True) for each in some)
    return [entry for entry in entries if pattern in entry.name]


@contextmanager
def _sharing_loops() -> Iterator[None]:
    """Has the CPU divide large loops between threads even on one core, unless told otherwise."""
    with ExitStack() as stack:
        if _THREADS not in os.environ:
            stack.callback(os.environ.pop, _THREADS, None)
            os.environ[_THREADS] = "3"
        yield


def run(
    entries: Iterable[Entry], devices: Sequence[str], missing: Collection[str] = ()
) -> Iterator[Result]:
    """The result of each case on each device. Those on a `missing` device are skipped."""
    for entry in entries:
        judge = entry.prepare()
        for device in devices:
            with _sharing_loops():
                outcome: Outcome = ("skipped", ()) if device in missing else judge(device)
            yield Result(entry.family, entry.name, device, *outcome)


def programs(pattern: str = "") -> Iterator[tuple[Callable[..., Any], tuple[Any, ...]]]:
    """What the records compile: `xg.jit(function)(*inputs)` for each pair, with host inputs.

    Each function is named after its case. Scripts are left out, and what must raise under `jit`.
    """
    for family, records in FAMILIES.items():
        for record in records:
            for case in record.cases:
                is_chosen = pattern in listed_case(family, record, case).name
                if is_chosen and case.error is None and case.is_traceable and not case.is_script:
                    trial = Trial(record, case)
                    yield probes.together(trial), (probes.on_host(trial),)
