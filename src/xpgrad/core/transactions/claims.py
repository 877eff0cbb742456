"""Reader-writer locks on sets of cells, at a cost that does not grow with the set.

A thread lists its claim in one table. If it is alone there, it goes ahead. Otherwise it looks for
claims that conflict with its own, and polls until they have gone. So there is no lock or condition
that Ctrl-C or a fork could leave held, and a claim that ends has nobody to wake.

Readers are kept out only while xpgrad's own code writes, and never wait for a user's code.
"""

from __future__ import annotations

import copy
import time
import weakref
from collections.abc import Callable, Collection, Iterable
from threading import get_ident
from typing import TYPE_CHECKING, TypeVar

from xpgrad.core.errors import located
from xpgrad.core.forks import after_fork, around_fork
from xpgrad.core.transactions.snapshots import open_snapshots, preserve

if TYPE_CHECKING:
    from xpgrad.core.tree.cells import Cell

A = TypeVar("A")
R = TypeVar("R")

#: The states of a claim. This one has yet to start, and holds nothing.
_QUEUED = "queued"
#: It is reading or writing now.
_RUNNING = "running"
#: Compiled code that has written nothing yet is in a host call, or is returning from one.
_PAUSED, _RESUMING = "paused", "resuming"
#: It keeps other writers out while new values are computed, and writes nothing itself.
_RESERVED = "reserved"

#: The thread of each claim, in the order of their arrival.
claims: dict[Claim, int] = {}


class Claim:
    """A lock on the cells that some work reads and writes. One thread at a time may run it."""

    #: The state in which it does its work.
    _working = _RUNNING

    def __init__(self, used: Iterable[Cell], written: Collection[Cell] = ()) -> None:
        # A compiled step keeps its claim, which must not keep the model alive.
        self._written = [weakref.ref(cell) for cell in written]
        self._writes = {cell._token for cell in written}
        self._uses = {cell._token for cell in used} | self._writes
        self._state = _QUEUED
        #: Makes all of its writes, once it has begun to. To call it twice does no harm.
        self.complete: Callable[[], None] | None = None

    def __or__(self, other: Claim) -> Claim:
        both = copy.copy(self)
        both._written = self._written + other._written
        both._writes, both._uses = self._writes | other._writes, self._uses | other._uses
        return both

    def run(self, function: Callable[[A], R], argument: A) -> R:
        """Calls `function` once it is this claim's turn."""
        self._state = self._working
        try:
            claims[self] = get_ident()
            if open_snapshots or len(claims) > 1:
                self._take_turn(_QUEUED)
            return function(argument)
        finally:
            claims.pop(self, None)

    def _take_turn(self, waiting: str) -> None:
        """Polls, in the state `waiting`, until no claim is in the way."""
        start = time.monotonic()
        while True:
            # Set before the check, so that of two that start together, one sees the other.
            self._state = self._working
            if not self._must_wait(has_started=waiting is not _QUEUED):
                break
            self._state = waiting
            time.sleep(min((time.monotonic() - start) / 16, 2e-3))
        if self._written and self._working is _RUNNING:
            preserve(self._writes, self._written)

    def _overwrites(self, other: Claim) -> bool:
        return other._is_hit_by(self._writes)

    def _is_hit_by(self, writes: set[object]) -> bool:
        return not self._uses.isdisjoint(writes)

    def _conflicts(self, other: Claim) -> bool:
        return self._overwrites(other) or other._overwrites(self)

    def _must_wait(self, has_started: bool) -> bool:
        """Whether a conflicting claim is active or, unless this one has started, queued ahead."""
        table, own, is_earlier, ahead = claims.copy(), get_ident(), True, []
        for other, thread in table.items():
            state = other._state
            if other is self:
                is_earlier = False
            elif thread == own:
                has_started = True
                if other.complete is not None:  # This is a signal's handler, in the midst of that.
                    other.complete()
                if state is _PAUSED and self._overwrites(other):
                    problem = "A callback writes a cell that the jitted call around it is using"
                    raise RuntimeError(located(problem, "Return the value, and write it there."))
            elif state is _RUNNING:
                if self._conflicts(other):
                    return True
            elif state is not _QUEUED and self._overwrites(other):
                return True
            elif state in (_QUEUED, _RESUMING) and is_earlier and self._conflicts(other):
                ahead.append(other)
        return not has_started and any(not other._is_held_up(table) for other in ahead)

    def _is_held_up(self, table: dict[Claim, int]) -> bool:
        """Whether it waits for user code, which may itself be waiting for a later claim."""
        return any(
            thread != table[self]
            and other._state not in (_QUEUED, _RUNNING)
            and self._overwrites(other)
            for other, thread in table.items()
        )


class _Reservation(Claim):
    """Keeps other threads from writing some cells, and lets them read."""

    _working = _RESERVED


def claimed(function: Callable[[], R], used: Iterable[Cell], written: Collection[Cell] = ()) -> R:
    """Calls `function`, which runs none of the user's code, as the only writer of some cells."""
    return Claim(used, written).run(lambda _: function(), None)


def reserved(function: Callable[[], R], cells: Collection[Cell]) -> R:
    """Calls `function` while no other thread writes `cells`."""
    return _Reservation((), cells).run(lambda _: function(), None)


def pausing(function: Callable[[], None]) -> None:
    """Calls `function` from compiled code that has written nothing yet, and lets others read."""
    own = get_ident()
    running = [x for x, thread in claims.copy().items() if thread == own and x._state is _RUNNING]
    for claim in running:
        claim._state = _PAUSED
    function()
    for claim in running:
        claim._take_turn(_RESUMING)


class _Fork(Claim):
    """Reads every cell, so that the child gets none that is half written."""

    def _is_hit_by(self, writes: set[object]) -> bool:
        return bool(writes)


def _before_fork() -> None:
    fork = _Fork(())
    claims[fork] = get_ident()
    fork._take_turn(_QUEUED)


def _after_fork() -> None:
    for claim, thread in claims.copy().items():
        if isinstance(claim, _Fork) and thread == get_ident():
            del claims[claim]


def _forget_other_threads() -> None:
    for claim, thread in claims.copy().items():
        if thread != get_ident():
            del claims[claim]


around_fork(_before_fork, _after_fork)
after_fork(_forget_other_threads)
