"""What one call of a function depended on."""

from __future__ import annotations

from typing import NamedTuple

from xpgrad.core.array import Array
from xpgrad.core.errors import TraceError, user_line
from xpgrad.core.tree.objects import TreeObject
from xpgrad.reads import read
from xpgrad.reads.read import Read

KEEP_IN_STATE = "Keep what changes in an nn.State, or pass it as an argument."
USE_KEYS = "For random numbers, use xg.random with xg.random.next_key()."


class Drift(NamedTuple):
    """Why a second call may give another result, though the caller has changed nothing."""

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
        repair = f"{KEEP_IN_STATE} {USE_KEYS}"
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
    #: The tracers that it has put into a cache, from which its next run will take them.
    cached: list[Array]

    def restore(self) -> None:
        """Puts back what tracers have replaced, so that an error loses nothing."""
        for place in self.overwritten:
            if place.get is read.cell_contents:
                place.holder.cell_contents = place.value
            elif place.get in (dict.get, read.sequence_item):
                place.holder[place.key] = place.value
            else:
                setattr(place.holder, place.key, place.value)
