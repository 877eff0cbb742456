"""From the reads of each frame to those that a whole call depends on."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Container, Iterable, Mapping
from operator import is_
from types import CodeType, FrameType
from typing import Any, NamedTuple

from xpgrad.core.array import Array
from xpgrad.core.box import Box
from xpgrad.core.errors import TraceError, located
from xpgrad.core.tree.contents import is_a, search
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.references import references
from xpgrad.reads import buffers, read
from xpgrad.reads.bytecode import dataflow
from xpgrad.reads.dependencies import KEEP_IN_STATE, USE_KEYS, Dependencies, Drift
from xpgrad.reads.escapes import Escapes
from xpgrad.reads.frames import FrameReads, FrameStart
from xpgrad.reads.functions import Functions
from xpgrad.reads.liveness import propagate, unreachable
from xpgrad.reads.matching import Match
from xpgrad.reads.origins import users_line, waits_for_others
from xpgrad.reads.read import MISSING, GuardBy, Read, is_atom
from xpgrad.reads.results import Result, Sink
from xpgrad.reads.snapshot import Snapshot
from xpgrad.reads.steps import Step

_MOST_VARIANTS = 32


class Summary(NamedTuple):
    """The facts about a frame's reads that can only be settled while it runs."""

    #: The arrays that each instruction may hand to xpgrad alone, by its offset.
    arrays: list[tuple[int, Any]]
    reflections: Container[int]
    calls: dict[int, Result]


class Analysis:
    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self.escapes = Escapes(self.snapshot)
        self.functions = Functions(self.snapshot, self.escapes)
        #: With the objects whose ids are in its key.
        self._summaries: dict[tuple[Any, ...], tuple[Summary, Any]] = {}
        self._variants: collections.Counter[int] = collections.Counter()
        #: Each frame's steps, with those that it is taken never to come to.
        self._frames: list[tuple[FrameReads, set[Step]]] = []
        #: The steps that are not live so far, each with its line and what it asks, if anything.
        self._dormant: list[tuple[Result, str, str | None]] = []
        self._stores: dict[Read, None] = {}
        #: The ids of the containers that are added to.
        self._grown: set[int] = set()
        #: The names that are assigned to on objects that are not known. None means any.
        self.assigned: set[Any] = set()
        self._raised: set[Sink] = set()

    def enter(self, frame: FrameType, is_users: bool) -> Summary:
        """Records what a frame may read. Called before the frame has run any instruction."""
        code = frame.f_code
        self.functions.enter(code, is_users)
        if not is_users and waits_for_others(frame):
            self.escapes.volatile.append(("another thread or process", users_line(frame)))
        start = frame.f_locals
        if self._variants[id(code)] > _MOST_VARIANTS:  # Its arguments' numbers are then ignored.
            start = {k: x for k, x in start.items() if not is_atom(x) or k in code.co_freevars}
        known = self._known_locals(code, start)
        labels = [x if is_atom(x) and x == x else (id(x),) for x in known.values()]
        key = id(code), id(frame.f_globals), *known, *map(type, known.values()), *labels
        if key not in self._summaries:
            self._variants[id(code)] += 1
            scope = FrameStart(code, frame.f_globals, frame.f_builtins, start)
            self._summaries[key] = self._summarize(scope), (known, frame.f_globals)
        return self._summaries[key][0]

    def _known_locals(self, code: CodeType, start: Mapping[str, Any]) -> dict[Any, Any]:
        """The arguments and free variables that can affect which reads a frame makes."""
        known: dict[Any, Any] = {}
        flow = dataflow(code)
        for name, x in start.items():
            if name in flow.starred and type(x) in (tuple, dict):
                held = x.values() if type(x) is dict else x
                known |= {(name, n): y for n, y in enumerate(held) if self.snapshot.knows(y)}
            elif is_atom(x):
                if name in code.co_freevars:
                    known |= {v: v for v in self.functions.variables(name, x)}
                elif flow.keeps(name, x):
                    known[name] = x
            elif self.snapshot.knows(x) or issubclass(type(x), TreeObject):
                known[name] = x
        return known

    def _summarize(self, scope: FrameStart) -> Summary:
        frame = FrameReads(scope, self.snapshot, self.functions)
        calls = {x.offset: result for x, result in frame.results.items() if x.kind == "call"}
        self.escapes.want(frame.flow.spelled)
        stored = {x for step in frame.places for x in frame.results[step].members}
        skipped = self._unreachable(frame, stored)
        self._frames.append((frame, skipped))
        return Summary(self._take(frame, skipped), frame.reflections, calls)

    def _unreachable(self, frame: FrameReads, stored: Container[Read] = ()) -> set[Step]:
        def is_steady(branch: Step) -> bool:
            return self._are_steady(frame.reads_behind(branch), stored)

        return unreachable(frame.flow, frame.results, is_steady)

    def _are_steady(self, reads: Iterable[Read], stored: Container[Read] = ()) -> bool:
        """Whether no store seen so far can have changed these reads since the frame started."""
        return not any(
            x in self._stores
            or x in stored
            or not self.assigned.isdisjoint([None, x.key] if type(x.key) is str else [])
            or (read.members, id(x.holder), None) in self.snapshot.reads
            for x in reads
        )

    def _take(self, frame: FrameReads, skipped: set[Step]) -> list[tuple[int, Any]]:
        """Sorts the steps into live and dormant, and gives the `arrays` of a summary."""
        propagate(frame.flow, frame.results, skipped)
        arrays = []
        for step, result in frame.results.items():
            if step in skipped:
                continue
            if step in frame.places:
                self._stores |= dict.fromkeys(result.members)
                if step.kind == "attribute" and not result.members:
                    self.assigned.add(step.detail)
            self._grown.update(holder for holder, key in result.effect or () if key is None)
            line = f"{frame.file}:{step.line}"
            if result.sinks is None:
                arrays += [(step.offset, x) for x in self._activate(result, line)]
            elif result.reads or result.escaping or result.wanted:
                self._dormant.append((result, line, None))
        return arrays

    def _reconsider(self) -> None:
        """Undoes conclusions that were drawn from values which the function may have changed."""
        for frame, skipped in self._frames:
            for container, index in frame.indexed:
                if not self._are_steady(frame.reads_behind(index)):
                    self.escapes.escape(container)
            # A counter that only skipped code reads must go on counting, in case that code wakes.
            reads = [x for step in skipped for x in frame.results[step].reads]
            is_counted = any(x in self._stores or id(x.value) in self._grown for x in reads)
            still = set() if is_counted or not skipped else skipped & self._unreachable(frame)
            for _, array in self._take(frame, still) if still != skipped else ():
                self.snapshot.expose(array)

    def _activate(self, result: Result, line: str) -> list[Any]:
        """Marks a step live. Gives the arrays that it may pass straight to xpgrad."""
        self.snapshot.line = line
        self.snapshot.live.update(result.reads)
        self.escapes.want([result.wanted] if result.wanted else [])
        for x in result.opened:
            self.escapes.want_all_of(x)
        arrays = [array for x in result.escaping for array in self.escapes.escape_tree(x)]
        natives = [x for x in arrays if not issubclass(type(x), Box)]
        for array in natives:  # Either way its numbers are noted now, before anything writes.
            self.snapshot.contents(array) if result.may_lift else self.snapshot.expose(array)
        return natives if result.may_lift else []

    def leave(self, summary: Summary, lifted: Container[tuple[int, int]]) -> None:
        """Guards the contents of the arrays that xpgrad did not get, which NumPy may have read."""
        for offset, array in summary.arrays:
            if (offset, id(array)) not in lifted:
                self.snapshot.expose(array)

    def note_raise(self, code: CodeType) -> None:
        """Notes that a frame has ended in a `raise`, so that its error may yet feed a result."""
        self._raised.add((id(code), None))

    def ask(self, summary: Summary, offset: int, source: str, line: str) -> None:
        """Records that the call at `offset` reads the clock, a file or the like."""
        self._dormant.append((summary.calls.get(offset) or Result(sinks=None), line, source))

    def _wake(self) -> None:
        """Marks live each step that writes to a place which a live step reads."""
        while True:
            self.functions.catch_up()
            live = self.snapshot.live
            anywhere = {id(x.holder) for x in live if x.get is read.members}
            places: set[Sink] = self._raised | {(id(x.holder), None) for x in live}
            places |= {(id(x.holder), x.key) for x in live if x.comparison is GuardBy.OBJECT}
            dormant, self._dormant = self._dormant, []
            for result, line, source in dormant:
                sinks = result.sinks
                if sinks is not None and not any(x in places or x[0] in anywhere for x in sinks):
                    self._dormant.append((result, line, source))
                elif source:
                    self.escapes.volatile.append((source, line))
                else:
                    for array in self._activate(result, line):
                        self.snapshot.expose(array)
            if len(self._dormant) == len(dormant):
                return

    def finish(self, transform: str) -> Dependencies:
        snapshot = self.snapshot
        self.functions.find_the_rest()
        self._reconsider()
        self._wake()
        reads = [x for x in snapshot.reads.values() if x in snapshot.live]
        self._refuse_effects(reads, transform)
        cached = _cached_tracers(reads)
        match = Match(snapshot.fixed)
        changed = match.first_change(reads) or match.replaced_array()
        if changed is None:
            reads, drift = match.updated(reads), None
        else:
            reads = list(map(_as_it_stands, reads))
            drift = Drift.of(changed)
        # What it only assigns must stay assigned, or else it has to run again.
        loaded = snapshot.live.union(*(result.reads for result, _, _ in self._dormant))
        reads += [_as_it_stands(x) for x in self._stores if x not in loaded]
        overwritten = [x for x in self._stores if x.value is not MISSING]
        return Dependencies(
            reads,
            snapshot.fixed,
            snapshot.modules,
            next((Drift(*each) for each in self.escapes.volatile), drift),
            next(iter(snapshot.unguarded), None),
            bool(self._summaries),
            [x for x in overwritten if buffers.is_tracer(x.again())],
            cached,
        )

    def _refuse_effects(self, reads: list[Read], transform: str) -> None:
        for generator in self.escapes.generators:
            if generator.again() != generator.value:
                problem = f"Under {transform}, a random generator would repeat its first draw"
                raise TraceError(f"{problem} ({generator.line or 'unknown line'}).\n{USE_KEYS}")
        for x in reads:
            if x.get is buffers.contents and buffers.is_array(x.holder) and x.again() != x.value:
                problem = f"Under {transform}, the write to {x.name} would happen only once"
                raise TraceError(located(problem, KEEP_IN_STATE))


def _as_it_stands(found: Read) -> Read:
    return dataclasses.replace(found, value=buffers.detached(found.again(), found.holder))


def _cached_tracers(reads: list[Read]) -> list[Array]:
    """The tracers in what is new at the places that are read, where there was no array before."""
    new: list[Any] = []
    for x in reads:
        if x.comparison is GuardBy.OBJECT and is_atom(x.value):
            new.append(x.again())
        elif x.get is read.members and not all(map(is_, now := x.again(), [*x.value, MISSING])):
            before = set(map(id, x.value))
            new += [item for item in now if id(item) not in before]

    def inside(x: Any) -> list[Any]:
        return [] if callable(x) or is_a(x, Box) else [held for _, held in references(x)]

    return list(filter(buffers.is_tracer, search(new, inside)))
