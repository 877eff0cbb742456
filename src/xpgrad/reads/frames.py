"""What one frame reads: its dataflow graph, evaluated as far as its start decides.

A step is live if it can reach a result. The others feed only a counter, a log or `print`.
"""

from __future__ import annotations

import collections
import datetime
import importlib.util
import io
import operator
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import BuiltinMethodType, FrameType, FunctionType, MethodType
from typing import Any, TypeAlias

from xpgrad.core.box import Box
from xpgrad.core.objects import TreeObject
from xpgrad.core.references import CONTAINERS, instance_dict
from xpgrad.reads import buffers, lookups, read
from xpgrad.reads.bytecode import Dataflow, Step
from xpgrad.reads.functions import Functions
from xpgrad.reads.lookups import Lookup, is_value
from xpgrad.reads.origins import Origin, is_users_function, origin_of
from xpgrad.reads.read import MISSING, UNKNOWN, Read, is_atom
from xpgrad.reads.snapshot import Snapshot

#: Where a value is kept: the id of a holder, and the key there or None for anywhere in it.
Sink: TypeAlias = tuple[int, Any]

_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}
#: By id, the built-in functions whose effect, if they have any, no result can depend on.
_HARMLESS = {
    *map(id, [abs, bool, dict, float, format, int, list, max, min, next, print, repr, round, str]),
    *map(id, [len, sorted, sum, tuple, warnings.warn, time.monotonic, time.perf_counter]),
    *map(id, [time.perf_counter_ns, time.process_time, time.strftime, time.time, time.time_ns]),
}
_ADDING = {"add", "append", "appendleft", "extend", "update"}
_GROWING = (list, set, dict, collections.deque)
_TESTS = (callable, id, isinstance, issubclass)


@dataclass(slots=True)
class Result(Lookup):
    #: The outside objects that it may be or hold, if its value is not known.
    members: tuple[Any, ...] = ()
    #: A module that the function was passed, or has made.
    module: TreeObject | None = None
    #: The name of an attribute that is read from an object that is not known.
    wanted: str | None = None
    #: Objects of which any attribute may be read.
    opened: tuple[Any, ...] = ()
    #: Whether an array that xpgrad is seen to take at this step has gone nowhere else.
    may_lift: bool = False
    #: The places that it flows to, or None if it is live.
    sinks: set[Sink] | None = field(default_factory=set)

    def objects(self) -> tuple[Any, ...]:
        """The outside objects that it may be or hold."""
        return self.members if is_atom(self.value) else (self.value, *self.members)


def _result(found: Lookup) -> Result:
    return Result(found.value, found.reads, found.escaping)


def _escaping(operands: Iterable[Result], may_lift: bool = False, live: bool = False) -> Result:
    escaping = [x for operand in operands for x in operand.objects()]
    return Result(escaping=escaping, may_lift=may_lift, sinks=None if live else set())


def _sink(place: Read) -> Sink:
    return id(place.holder), None if place.get is read.sequence_item else place.key


class FrameReads:
    """The result of each step, for one set of globals and arguments."""

    def __init__(
        self, frame: FrameType, flow: Dataflow, snapshot: Snapshot, functions: Functions
    ) -> None:
        self._flow, self._snapshot, self._functions = flow, snapshot, functions
        self._globals, self._builtins = frame.f_globals, frame.f_builtins
        self._locals = frame.f_locals
        self.results: dict[Step, Result] = {}
        #: The outside places that it may assign to.
        self.stores: list[Read] = []
        #: Each container that is indexed by a variable, with the reads that gave the index.
        self.indexed: list[tuple[Any, list[Read]]] = []
        #: The offsets of the calls of `getattr` and its kin that have been followed.
        self.reflections: set[int] = set()
        places = {step.operands[0] for step in flow.steps if step.kind == "store"}
        file = os.path.basename(frame.f_code.co_filename)
        for step in flow.steps:
            snapshot.line = f"{file}:{step.line}"
            operands = [self.results.get(x) or Result() for x in step.operands]
            evaluate = self._place if step in places else getattr(self, f"_{step.kind}")
            self.results[step] = evaluate(step, *operands)
        del self._locals
        self._propagate()

    def _propagate(self) -> None:
        for step, result in reversed(self.results.items()):
            for operand in filter(None, map(self.results.get, step.operands + step.controls)):
                if result.sinks is None:
                    operand.sinks = None
                elif operand.sinks is not None:
                    operand.sinks |= result.sinks

    def _constant(self, step: Step) -> Result:
        return Result(step.detail if is_atom(step.detail) else UNKNOWN)

    def _argument(self, step: Step) -> Result:
        value = self._locals.get(step.detail, UNKNOWN)
        if self._snapshot.knows(value) or (is_atom(value) and step.detail in self._flow.selectors):
            return Result(value)
        if step.detail in self._flow.starred and type(value) in (tuple, dict):
            held = value.values() if type(value) is dict else value
            return Result(members=tuple(filter(self._snapshot.knows, held)))
        return Result(module=value if issubclass(type(value), TreeObject) else None)

    def _free(self, step: Step) -> Result:
        value = self._locals.get(step.detail, MISSING)
        if not (variables := self._functions.variables(step.detail, value)):
            # The function has made the variable, and may change it before it is read.
            return Result() if is_atom(value) else self._argument(step)
        result = Result()
        for variable in variables:
            variable.line = variable.line or self._snapshot.line
            result.value = result.take(variable)
        return result

    def _global(self, step: Step) -> Result:
        result = Result()
        result.value = result.take(self._global_place(step.detail))
        if result.value is MISSING:
            result.value = self._builtins.get(step.detail, UNKNOWN)
        if step.detail in self._locals and self._locals is not self._globals:  # As in a class body.
            return Result(reads=result.reads, members=result.objects())
        return result

    def _global_place(self, name: str) -> Read:
        return self._snapshot.record(dict.get, self._globals, name, name)

    def _import(self, step: Step, *_: Result) -> Result:
        level, names = (x.detail for x in step.operands)
        name = step.detail if names else step.detail.partition(".")[0]
        if level and (package := self._globals.get("__package__")):
            name = importlib.util.resolve_name("." * level + name, package)
        result = Result()
        result.value = result.take(self._snapshot.record(dict.get, sys.modules, name, name))
        return result

    def _attribute(self, step: Step, base: Result) -> Result:
        result = self._attribute_of(base, step.detail)
        if step.operands[0].kind == "argument" and not (is_atom(base.value) or result.escaping):
            result.wanted = None  # Nothing can have taken the place of an argument.
        return result

    def _attribute_of(self, base: Result, name: str) -> Result:
        if type(base.value) is str and hasattr(str, name):
            return Result(getattr(base.value, name))
        if is_atom(base.value):
            result = _escaping([base])
            held = (instance_dict(base.module) or {}).get(name)
            if issubclass(type(held), TreeObject) and not self._snapshot.knows(held):
                result.module = held
            elif self._snapshot.knows(held) and not buffers.is_array(held):
                result.value = held
        else:
            result = _result(lookups.attribute(self._snapshot, base.value, name))
        # The function may have changed what the base means by the time that it is read.
        if name != "__dict__" or (result.value is UNKNOWN and base.module is None):
            result.wanted = name
        return result

    def _key(self, step: Step) -> Any:
        """The value of a step as an index, which may be a tuple or a slice of other steps."""
        if step.kind == "constant":
            return step.detail
        if step.kind == "build" and step.detail == "BUILD_TUPLE":
            parts = tuple(map(self._key, step.operands))
            return UNKNOWN if any(part is UNKNOWN for part in parts) else parts
        if step.kind == "operator" and step.detail == ":":
            parts = tuple(map(self._key, step.operands))
            is_plain = all(part is None or type(part) is int for part in parts)
            return slice(*parts) if is_plain else UNKNOWN
        value = self.results[step].value if step in self.results else UNKNOWN
        return value if is_value(value) or type(value) is type else UNKNOWN

    def _look_up(self, base: Result, key: Step, method: str) -> Result | None:
        if is_atom(base.value):
            return None
        if (found := lookups.item(self._snapshot, base.value, self._key(key), method)) is None:
            return None
        if key.kind != "constant":
            self.indexed.append((base.value, self._reads_behind(key)))
        return _result(found)

    def _reads_behind(self, step: Step) -> list[Read]:
        found, pending = {}, [step]
        while pending:
            if (step := pending.pop()) in self.results and step not in found:
                found[step] = self.results[step].reads
                pending += step.operands
        return [each for reads in found.values() for each in reads]

    def _item(self, step: Step, base: Result, key: Result) -> Result:
        found = self._look_up(base, step.operands[1], "__getitem__")
        return found or _escaping([base, key], not step.in_loop)

    def _contains(self, step: Step, key: Result, base: Result) -> Result:
        found = self._look_up(base, step.operands[0], "__contains__")
        # What is there may be replaced by its like, unless something else reads it.
        return Result(reads=found.reads) if found else _escaping([key, base])

    def _unpack(self, step: Step, whole: Result) -> Result:
        cls = type(whole.value)
        if not issubclass(cls, (tuple, list)) or read.is_in_python(cls, "__iter__"):
            return _escaping([whole], live=True)
        result = Result()
        result.take(self._snapshot.record(read.length, whole.value))
        if found := lookups.item(self._snapshot, whole.value, step.detail):
            return Result(found.value, result.reads + found.reads)
        return _escaping([whole], live=True)

    def _identical(self, step: Step, *operands: Result) -> Result:
        if len(operands) > 1 and not any(is_value(x.value) for x in operands):
            self._snapshot.fixed.update(id(x) for operand in operands for x in operand.objects())
        return Result()

    def _operator(self, step: Step, *operands: Result) -> Result:
        numbers, compute = [x.value for x in operands], _ARITHMETIC.get(step.detail.rstrip("="))
        if compute and all(type(x) is int for x in numbers):
            return Result(compute(*numbers) if numbers[1] or step.detail[0] in "+-*" else UNKNOWN)
        return _escaping(operands, not step.in_loop)

    def _augment(self, step: Step, left: Result, right: Result) -> Result:
        if is_value(left.value):
            return self._operator(step, left, right)
        if type(left.value) is list:
            result = self._adding(left.value, [right])
            result.value = left.value
            return result
        return _escaping([left, right], not step.in_loop, live=True)

    def _adding(self, container: Any, added: Iterable[Result]) -> Result:
        self._snapshot.record(read.members, container)  # So that a change to it shows.
        result = _escaping(added)
        result.sinks = {(id(container), None)}
        return result

    def _build(self, step: Step, *operands: Result) -> Result:
        members = {id(x): x for operand in operands for x in operand.objects()}
        return Result(members=tuple(members.values()))

    _merge = _build

    def _capture(self, step: Step, operand: Result) -> Result:
        return self._handed_on([operand])

    def _handed_on(self, operands: Iterable[Result]) -> Result:
        """Another frame will get these, and tell what it does with those that it can recognise."""
        result = Result(sinks=None)
        for x in operands:
            result.escaping += x.members if self._snapshot.knows(x.value) else x.objects()
        return result

    def _use(self, step: Step, *operands: Result) -> Result:
        return _escaping(operands, live=True)

    def _place(self, step: Step, *operands: Result) -> Result:
        """The place that a store assigns to. Its `members` are the reads of it, if it is known."""
        snapshot, result, name = self._snapshot, Result(sinks=None), step.detail
        base = operands[0].value if operands else UNKNOWN
        found: list[Read | None] = []
        if step.kind == "global":
            found = [self._global_place(name)]
        elif step.kind == "free":
            found = [*self._functions.variables(name, self._locals.get(name, MISSING))]
        elif step.kind == "item" and not is_atom(base):
            found = [lookups.item_place(snapshot, base, self._key(step.operands[1]), "__setitem__")]
        elif not is_atom(base):
            found = [lookups.attribute_place(snapshot, result, base, name)]
        result.members = tuple(filter(None, found))
        self.stores += result.members
        if not result.members:
            result.escaping = _escaping(operands).escaping
        return result

    def _store(self, step: Step, place: Result, value: Result) -> Result:
        result = _escaping([value], live=not place.members)
        if place.members:
            result.sinks = set(map(_sink, place.members))
        return result

    def _call(self, step: Step, callee: Result, *arguments: Result) -> Result:
        f = callee.value
        owner = f.__self__ if type(f) is BuiltinMethodType else None
        if issubclass(type(owner), _GROWING) and f.__name__ in _ADDING:
            return self._adding(owner, arguments)
        callee.sinks = None
        if result := self._builtin_call(step, f, owner, arguments):
            return result
        if is_users_function(f):
            return self._handed_on([Result(members=(getattr(f, "__func__", f),)), *arguments])
        is_python = type(f) in (FunctionType, MethodType) or origin_of(f) is not Origin.SHARED
        may_lift = not step.in_loop or callee.module is not None or (is_python and not is_atom(f))
        return _escaping([callee, *arguments], may_lift, live=not _is_harmless(f, owner))

    def _builtin_call(
        self, step: Step, f: Any, owner: Any, arguments: tuple[Result, ...]
    ) -> Result | None:
        """The result of a built-in function that reads only a part of its argument."""
        first, *rest = arguments or [Result()]
        x, snapshot = first.value, self._snapshot
        if any(f is test for test in _TESTS):
            self._identical(step, Result(), *(arguments if f is id else rest))
            return Result()
        if f is globals:
            snapshot.add_root(self._globals, "globals()")
            return Result(self._globals)
        if f is getattr or f is hasattr or f is vars:
            return self._reflection(step, first, "__dict__" if f is vars else None, rest)
        if issubclass(type(owner), dict) and f.__name__ == "get" and arguments:
            return _or_default(self._look_up(Result(owner), step.operands[1], "get"), rest)
        if is_atom(x) or rest:
            return None
        if f is type:
            return self._attribute_of(first, "__class__")
        if f is len and (buffers.is_array(x) or issubclass(type(x), Box)):
            return Result()
        # A loader has the length of its data set, which is not opened.
        is_ours = origin_of(read.class_attribute(type(x), "__len__", None)) is Origin.OURS
        if f is len and (type(x) in CONTAINERS or is_ours):
            result = Result()
            result.value = result.take(snapshot.record(read.length, x))
            return result
        return None

    def _reflection(self, step: Step, base: Result, name: Any, rest: list[Result]) -> Result | None:
        name = name or (rest[0].value if rest else UNKNOWN)
        if type(name) is str:
            result = _or_default(self._attribute_of(base, name), rest[1:])
        elif base.module is not None or not is_atom(base.value):
            result = _escaping([base, *rest])
            result.opened = (base.value if base.module is None else type(base.module),)
        else:
            return None
        self.reflections.add(step.offset)
        return result


def _or_default(result: Result | None, defaults: list[Result]) -> Result | None:
    if result is not None and (result.value is MISSING or result.value is UNKNOWN):
        result.value = UNKNOWN
        result.members += tuple(x for default in defaults for x in default.objects())
    return result


def _is_harmless(f: Any, owner: Any) -> bool:
    """Whether to skip a call, whose result is not used, could change no result."""
    function = f.__func__ if type(f) is MethodType else f
    if type(function) is FunctionType:
        return origin_of(function) is Origin.SILENT
    is_output = issubclass(type(owner), io.IOBase) and f.__name__ in ("write", "flush")
    return id(f) in _HARMLESS or is_output or type(owner) is str or owner is datetime.datetime
