"""What is known of one step of a frame when the frame starts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from xpgrad.core.tree.objects import TreeObject
from xpgrad.reads.read import UNKNOWN, Read, is_atom, same_atom

#: Where a value is kept: the id of a holder, and the key there or None for anywhere in it.
Sink: TypeAlias = tuple[int, Any]


@dataclass(slots=True)
class Result:
    value: Any = UNKNOWN
    reads: list[Read] = field(default_factory=list)
    #: The objects that go to code which is not followed.
    escaping: list[Any] = field(default_factory=list)
    #: The outside objects that it may be or hold, if its value is not known.
    members: tuple[Any, ...] = ()
    #: Its value, if that is a module that the function was passed or has made.
    module: TreeObject | None = None
    #: The name of an attribute that is read from an object that is not known.
    wanted: str | None = None
    #: Objects of which any attribute may be read, at any depth.
    opened: tuple[Any, ...] = ()
    #: Whether an array that xpgrad is seen to take at this step has gone nowhere else.
    may_lift: bool = False
    #: The places that the step itself writes, or None if it may do anything.
    effect: set[Sink] | None = field(default_factory=set)
    #: Whether it must be guarded even if nothing live uses it, as the callee of `print` is.
    is_kept: bool = False
    #: Whether it is a call that is made for its output, and not for its result.
    is_output: bool = False
    #: Whether it is a call that asks the system for a seed, and then uses the one given.
    is_seeded: bool = False
    #: All the places that it flows to, or None if it is live.
    sinks: set[Sink] | None = field(default_factory=set)

    def objects(self) -> tuple[Any, ...]:
        """The outside objects that it may be or hold."""
        return self.members if is_atom(self.value) else (self.value, *self.members)

    def take(self, found: Read) -> Any:
        """The value of a read. What the function itself has put there has escaped on the way."""
        self.reads.append(found)
        now = found.again()
        is_same = now is found.value or (is_atom(now) and same_atom(now, found.value))
        return found.value if is_same else UNKNOWN


def result_of(found: Read) -> Result:
    result = Result()
    result.value = result.take(found)
    return result


def escaping(operands: Iterable[Result], may_lift: bool = False, pure: bool = True) -> Result:
    """The result of a step that may do anything with its operands."""
    objects = [x for operand in operands for x in operand.objects()]
    return Result(escaping=objects, may_lift=may_lift, effect=set() if pure else None)
