"""Whether reads still give what they gave, or something that would be traced in the same way."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Container, Iterable
from types import SimpleNamespace
from typing import Any

from xpgrad.core.tree.references import CONTAINERS
from xpgrad.reads.buffers import is_array, is_tracer
from xpgrad.reads.read import MISSING, GuardBy, Read, is_atom, same_atom


def _is_replaceable(x: Any) -> bool:
    """Whether `x` is mere data, of which the function knows only what further reads tell."""
    cls = type(x)
    is_record = issubclass(cls, (*CONTAINERS, SimpleNamespace)) or dataclasses.is_dataclass(cls)
    return is_record or is_array(x)


class Match:
    """Repeats reads in their order, on the objects that earlier ones now lead to.

    An array or a container may have been replaced by another, unless its id is among `fixed`.
    """

    def __init__(self, fixed: Container[int]) -> None:
        self._fixed = fixed
        #: What stands for each object now, by the id of the one that was read.
        self._now: dict[int, Any] = {}
        #: What each read gives now, if that is not the very same as before.
        self.found: dict[Read, Any] = {}

    def current(self, x: Any) -> Any:
        return self._now.get(id(x), x)

    def first_change(self, reads: Iterable[Read]) -> Read | None:
        for read in reads:
            if not self.holds(read):
                return read
        return None

    def replaced_array(self) -> Read | None:
        """A read that gives another array than it did."""
        for read, found in self.found.items():
            is_listing = read.comparison is GuardBy.LISTING
            pairs = zip(read.value, found) if is_listing else [(read.value, found)]
            if any(before is not now and is_array(now) for before, now in pairs):
                return read
        return None

    def has_moved(self, read: Read) -> bool:
        return read in self.found or self.current(read.holder) is not read.holder

    def updated(self, reads: Iterable[Read]) -> list[Read]:
        """Reads that have all held, with the present objects in place of the former ones."""
        return [
            dataclasses.replace(x, holder=self.current(x.holder), value=self.found.get(x, x.value))
            if self.has_moved(x)
            else x
            for x in reads
        ]

    def holds(self, read: Read) -> bool:
        holder = self._now.setdefault(id(read.holder), read.holder)
        found, before = read.get(holder, read.key, MISSING), read.value
        if read.comparison is GuardBy.SUMMARY:
            return bool(found == before)
        if read.comparison is GuardBy.OBJECT:
            if found is not before:
                self.found[read] = found
            return self._accepts(before, found)
        if len(found) != len(before) or not all(map(operator.is_, found, before)):
            self.found[read] = found
        return len(found) == len(before) and all(map(self._accepts, before, found))

    def _accepts(self, before: Any, found: Any) -> bool:
        if is_atom(before):
            return found is before or same_atom(before, found)
        if found is not before:
            if is_tracer(before):  # To compute with what an earlier trace left behind raises.
                return is_tracer(found)
            is_like = type(found) is type(before) and not is_tracer(found)
            if not is_like or id(before) in self._fixed or not _is_replaceable(before):
                return False
        return self._now.setdefault(id(before), found) is found
