"""From the reads of each frame to those that a whole call depends on."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Container
from types import FrameType
from typing import Any, NamedTuple

from xpgrad.core.box import Box
from xpgrad.core.errors import TraceError, located, user_line
from xpgrad.core.objects import TreeObject
from xpgrad.reads import buffers, read
from xpgrad.reads.bytecode import Dataflow, dataflow
from xpgrad.reads.escapes import Escapes
from xpgrad.reads.frames import FrameReads, Result, Sink
from xpgrad.reads.functions import Functions
from xpgrad.reads.matching import Match
from xpgrad.reads.origins import users_line, waits_for_others
from xpgrad.reads.read import MISSING, Comparison, Read, is_atom
from xpgrad.reads.snapshot import Snapshot

_KEEP_IN_STATE = "Keep what changes in an nn.State, or pass it as an argument."
_USE_KEYS = "Use xg.random with xg.random.next_key()."


class Drift(NamedTuple):
    """Why running a function again may give something else, though nobody has changed a thing."""

    cause: str
    line: str

    @classmethod
    def of(cls, place: Read) -> Drift:
        return cls(f"{place.name}, which the function itself changes", place.line)

    @classmethod
    def unseen(cls, line: str) -> Drift:
        """For two traces that differ, though all that was read is the same."""
        return cls("a random generator or other state that changes by itself", line or user_line())

    @property
    def reason(self) -> str:
        return f"it reads {self.cause} ({self.line})"

    def error(self, transform: str) -> TraceError:
        problem = f"Under {transform} the result would be frozen, but it depends on {self.cause}"
        repair = f"{_KEEP_IN_STATE} For random numbers, use xg.random with xg.random.next_key()."
        return TraceError(f"{problem} ({self.line}).\n{repair}")


class Dependencies(NamedTuple):
    #: In their order, as they stand after the call.
    reads: list[Read]
    fixed: set[int]
    modules: dict[int, TreeObject]
    drift: Drift | None
    #: The name of something that cannot be guarded, if there is any.
    unguarded: str | None
    #: Whether any code ran but xpgrad's own.
    ran_users_code: bool
    #: The places that it assigned a tracer to, each with what it held before.
    overwritten: list[Read]

    def restore(self) -> None:
        """Puts back what tracers have replaced, so that an error loses nothing."""
        for place in self.overwritten:
            if place.get is read.cell_contents:
                place.holder.cell_contents = place.value
            elif place.get in (dict.get, read.sequence_item):
                place.holder[place.key] = place.value
            else:
                setattr(place.holder, place.key, place.value)


class Summary(NamedTuple):
    """What is left to decide while a frame runs."""

    #: The arrays that each instruction may hand to xpgrad alone, by its offset.
    arrays: list[tuple[int, Any]]
    reflections: Container[int]
    calls: dict[int, Result]


class Analysis:
    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self.escapes = Escapes(self.snapshot)
        self._functions = Functions(self.snapshot, self.escapes)
        #: With the objects whose ids are in its key.
        self._summaries: dict[tuple[Any, ...], tuple[Summary, Any]] = {}
        #: The steps that are not live so far, each with its line and what it asks, if anything.
        self._dormant: list[tuple[Result, str, str | None]] = []
        self._stores: dict[Read, None] = {}
        self._indexed: list[tuple[Any, list[Read]]] = []

    def enter(self, frame: FrameType) -> Summary:
        """Takes in what a frame may read, before it has done anything."""
        code, flow = frame.f_code, dataflow(frame.f_code)
        self._functions.enter(code)
        if waits_for_others(frame):
            self.escapes.volatile.append(("another thread or process", users_line(frame)))
        known = self._known_locals(frame, flow)
        labels = [x if is_atom(x) and x == x else (id(x),) for x in known.values()]
        key = id(code), id(frame.f_globals), *known, *map(type, known.values()), *labels
        if key not in self._summaries:
            self._summaries[key] = self._summarize(frame, flow), (known, frame.f_globals)
        return self._summaries[key][0]

    def _known_locals(self, frame: FrameType, flow: Dataflow) -> dict[Any, Any]:
        """All of a frame's start that can make a difference to what it is found to read."""
        known: dict[Any, Any] = {}
        for name, x in frame.f_locals.items():
            if name in flow.starred and type(x) in (tuple, dict):
                held = x.values() if type(x) is dict else x
                known |= {(name, n): y for n, y in enumerate(held) if self.snapshot.knows(y)}
            elif is_atom(x):
                if name in flow.selectors:
                    known[name] = x
                elif name in frame.f_code.co_freevars:
                    known |= {v: v for v in self._functions.variables(name, x)}
            elif self.snapshot.knows(x) or issubclass(type(x), TreeObject):
                known[name] = x
        return known

    def _summarize(self, frame: FrameType, flow: Dataflow) -> Summary:
        found = FrameReads(frame, flow, self.snapshot, self._functions)
        file = os.path.basename(frame.f_code.co_filename)
        calls = {x.offset: result for x, result in found.results.items() if x.kind == "call"}
        summary = Summary([], found.reflections, calls)
        self._stores |= dict.fromkeys(found.stores)
        self._indexed += found.indexed
        self.escapes.want(flow.spelled)
        for step, result in found.results.items():
            line = f"{file}:{step.line}"
            if result.sinks is None:
                summary.arrays.extend((step.offset, x) for x in self._activate(result, line))
            elif result.reads or result.escaping or result.wanted:
                self._dormant.append((result, line, None))
        return summary

    def _activate(self, result: Result, line: str) -> list[Any]:
        """Makes a step live, and gives the arrays that it may hand to xpgrad alone."""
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
        """An array that xpgrad was not seen to take may have been read by its own library."""
        for offset, array in summary.arrays:
            if (offset, id(array)) not in lifted:
                self.snapshot.expose(array)

    def ask(self, summary: Summary, offset: int, source: str, line: str) -> None:
        """Notes that the call at `offset` asks the clock, a file or the like."""
        self._dormant.append((summary.calls.get(offset) or Result(sinks=None), line, source))

    def _wake(self) -> None:
        """Makes live what flows to a place that a live step reads."""
        while True:
            self._functions.catch_up()
            live = self.snapshot.live
            anywhere = {id(x.holder) for x in live if x.get is read.members}
            places: set[Sink] = {(id(x.holder), None) for x in live}
            places |= {(id(x.holder), x.key) for x in live if x.comparison is Comparison.OBJECT}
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
        for container, behind in self._indexed:
            if not self._stores.keys().isdisjoint(behind):  # The index may have moved meanwhile.
                self.escapes.escape(container)
        self._wake()
        reads = [x for x in snapshot.reads.values() if x in snapshot.live]
        self._refuse_effects(reads, transform)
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
        )

    def _refuse_effects(self, reads: list[Read], transform: str) -> None:
        for generator in self.escapes.generators:
            if generator.again() != generator.value:
                problem = f"Under {transform}, a random generator would repeat its first draw"
                raise TraceError(f"{problem} ({generator.line or 'unknown line'}).\n{_USE_KEYS}")
        for x in reads:
            if x.get is buffers.contents and buffers.is_array(x.holder) and x.again() != x.value:
                problem = f"Under {transform}, the write to {x.name} would happen only once"
                raise TraceError(located(problem, _KEEP_IN_STATE))


def _as_it_stands(found: Read) -> Read:
    return dataclasses.replace(found, value=buffers.detached(found.again()))
