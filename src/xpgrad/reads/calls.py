"""What a call reads and writes, as far as that follows from its callee."""

from __future__ import annotations

import collections
import datetime
import io
import time
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import BuiltinMethodType, FunctionType, MethodType, WrapperDescriptorType
from typing import Any, Protocol, TypeVar

import numpy as np

from xpgrad.core.box import Box
from xpgrad.core.tree.references import CONTAINERS
from xpgrad.reads import buffers, read
from xpgrad.reads.origins import Origin, is_extension, is_users_function, origin_of
from xpgrad.reads.read import MISSING, UNKNOWN, is_atom
from xpgrad.reads.results import Result, Sink, escaping, result_of
from xpgrad.reads.snapshot import Snapshot
from xpgrad.reads.steps import Step

F = TypeVar("F")

# By id, since a callee need not be hashable.
_PURE = {*map(id, [abs, bool, dict, float, format, int, len, list, max, min, repr, round, sorted])}
_PURE |= {*map(id, [str, sum, tuple])}
_OUTPUT = {*map(id, [print, warnings.warn, time.monotonic, time.perf_counter, time.strftime])}
_OUTPUT |= {*map(id, [time.perf_counter_ns, time.process_time, time.time, time.time_ns])}
_TESTS = {*map(id, [callable, id, isinstance, issubclass])}
_REFLECTIONS = {*map(id, [getattr, hasattr, vars])}

_DEFERRING: set[int] = set()

_ADDING = {"add", "append", "appendleft", "extend", "update"}
_GROWING = (list, set, dict, collections.deque)


class Frame(Protocol):
    """What calls need of `frames.FrameReads`."""

    snapshot: Snapshot
    globals: dict[str, Any]
    reflections: set[int]

    def attribute_of(self, base: Result, name: str) -> Result: ...
    def item_of(self, base: Result, key: Step, method: str) -> Result | None: ...
    def effect_of(self, call: Step, f: Any) -> set[Sink] | None: ...


def defers_first_argument(f: F) -> F:
    """Marks a function of ours that leaves its first argument for compiled code to call."""
    _DEFERRING.add(id(f))
    return f


def call(frame: Frame, step: Step, callee: Result, arguments: Sequence[Result]) -> Result:
    f = callee.value
    owner = f.__self__ if type(f) is BuiltinMethodType else None
    if issubclass(type(owner), _GROWING) and f.__name__ in _ADDING:
        return adding(frame.snapshot, owner, arguments)
    callee.is_kept = True
    if result := _partial_read(frame, step, f, owner, arguments):
        return result
    if is_users_function(f):
        function = Result(members=(getattr(f, "__func__", f),))
        result = handed_on(frame.snapshot, [function, *arguments])
        result.effect, result.is_output = frame.effect_of(step, f), True
        return result
    if id(f) in _DEFERRING and arguments and arguments[0].value is not UNKNOWN:
        later = arguments[0].value  # Only which function it is matters, and not what it will read.
        frame.snapshot.fixed.update(map(id, [later, getattr(later, "__self__", later)]))
        arguments = arguments[1:]
    is_output = _is_output(f, owner)
    is_pure = is_output or _is_pure(f, owner)
    result = escaping([callee, *arguments], _may_lift(step, callee), is_pure)
    result.is_output, result.is_seeded = is_output, f is np.random.RandomState and bool(arguments)
    if is_extension(f) or (type(f) is WrapperDescriptorType and f.__name__ == "__getattribute__"):
        result.opened = tuple(x for argument in arguments for x in argument.objects())
    return result


def adding(snapshot: Snapshot, container: Any, added: Iterable[Result]) -> Result:
    """The result of a step that only puts things into a container."""
    snapshot.record(read.members, container)  # So that a change to it shows.
    result = escaping(added)
    result.effect, result.is_output = {(id(container), None)}, True
    return result


def handed_on(snapshot: Snapshot, operands: Iterable[Result]) -> Result:
    """The result of passing objects to an observed function, whose frame reports its reads."""
    result = Result(effect=None)
    for x in operands:
        result.escaping += x.members if snapshot.knows(x.value) else x.objects()
    return result


def _may_lift(step: Step, callee: Result) -> bool:
    """Whether the callee uses an array only by passing it to one operation of xpgrad."""
    f = callee.value
    if type(f) is BuiltinMethodType:  # Such as `sum`, which is many operations.
        return False
    is_python = type(f) in (FunctionType, MethodType) or origin_of(f) is not Origin.SHARED
    return not step.in_loop or callee.module is not None or (is_python and not is_atom(f))


def _is_pure(f: Any, owner: Any) -> bool:
    is_error = issubclass(type(f), type) and issubclass(f, BaseException)
    return id(f) in _PURE or is_error or type(owner) is str


def _is_output(f: Any, owner: Any) -> bool:
    function = f.__func__ if type(f) is MethodType else f
    if type(function) is FunctionType:  # With a closure, it may be a decorator's wrapper.
        return origin_of(function) is Origin.SILENT and not function.__closure__
    is_write = issubclass(type(owner), io.IOBase) and f.__name__ in ("write", "flush")
    return id(f) in _OUTPUT or is_write or owner is datetime.datetime


def _partial_read(
    frame: Frame, step: Step, f: Any, owner: Any, arguments: Sequence[Result]
) -> Result | None:
    """The result of a built-in function that reads only a part of its argument."""
    first, *rest = arguments or [Result()]
    x, snapshot = first.value, frame.snapshot
    if id(f) in _TESTS:
        snapshot.fixed.update(id(x) for y in (arguments if f is id else rest) for x in y.objects())
        return Result()
    if f is globals:
        snapshot.add_root(frame.globals, "globals()")
        return Result(frame.globals)
    if id(f) in _REFLECTIONS:
        result = _reflection(frame, step, first, "__dict__" if f is vars else None, rest)
        return replace(result, value=UNKNOWN) if result and f is hasattr else result
    if issubclass(type(owner), dict) and f.__name__ in ("get", "setdefault") and arguments:
        found = frame.item_of(Result(owner), step.operands[1], "get")
        inserts = f.__name__ == "setdefault" and found and found.value is MISSING
        return None if inserts else _or_default(found, rest)
    if is_atom(x) or rest:
        return None
    if f is type:
        return frame.attribute_of(first, "__class__")
    if f is len and (buffers.is_array(x) or issubclass(type(x), Box)):
        return Result()
    # A loader has the length of its data set, which is not opened.
    is_ours = origin_of(read.class_attribute(type(x), "__len__", None)) is Origin.OURS
    if f is len and (type(x) in CONTAINERS or is_ours):
        return result_of(snapshot.record(read.length, x))
    return None


def _reflection(
    frame: Frame, step: Step, base: Result, name: Any, rest: Sequence[Result]
) -> Result | None:
    name = name or (rest[0].value if rest else UNKNOWN)
    if type(name) is str:
        result = _or_default(frame.attribute_of(base, name), rest[1:])
    elif base.module is not None or not is_atom(base.value):
        result = escaping([base, *rest])
        result.opened = (base.value if base.module is None else type(base.module),)
    else:
        return None
    frame.reflections.add(step.offset)
    return result


def _or_default(result: Result | None, defaults: Sequence[Result]) -> Result | None:
    if result is not None and (result.value is MISSING or result.value is UNKNOWN):
        result.value = UNKNOWN
        result.members += tuple(x for default in defaults for x in default.objects())
    return result
