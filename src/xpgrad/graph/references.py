"""A bounded search of what a function refers to: its variables, and what those hold."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sized
from typing import Any, NamedTuple

from xpgrad.core.objects import TreeObject
from xpgrad.core.structure import Flat, Static, tips

_DEEPEST = 8
_WIDEST = 256
_MOST_REFERENCES = 10_000


class Reference(NamedTuple):
    """A variable, item or attribute of `holder`, whose value is `target` for now."""

    holder: Any
    target: Any
    #: Gives the present value. None if that cannot change.
    read: Callable[[], Any] | None = None


def _is_ours(module_name: object) -> bool:
    return str(module_name).partition(".")[0] == "xpgrad"


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _items(holder: Any, container: Any, keys: Iterable[Any]) -> Iterator[Reference]:
    for key in list(keys):
        yield Reference(holder, container[key], functools.partial(container.__getitem__, key))


def _variables(f: types.FunctionType) -> Iterator[Reference]:
    for variable in f.__closure__ or ():
        read = functools.partial(getattr, variable, "cell_contents")
        try:
            yield Reference(f, read(), read)
        except ValueError:  # It has not been assigned yet.
            continue
    yield from (Reference(f, x) for x in (f.__defaults__, f.__kwdefaults__))
    if not _is_ours(f.__globals__.get("__name__")):
        yield from _items(f, f.__globals__, f.__globals__.keys() & set(_names(f.__code__)))


def _methods(cls: type) -> list[Any]:
    own = [base for base in cls.__mro__[:-1] if not _is_ours(base.__module__)]
    return [x for base in own for x in vars(base).values() if callable(x)]


def roots_in(flat: Flat) -> list[Any]:
    """Where to search from for a tree: its static values, and the methods of its objects."""
    statics = [tip.value for _, tip in tips(flat.structure) if isinstance(tip, Static)]
    return statics + [x for cls in set(map(type, flat.objects)) for x in _methods(cls)]


def _references_in(x: Any) -> Iterator[Reference]:
    if isinstance(x, types.FunctionType):
        yield from _variables(x)
    elif isinstance(x, types.MethodType):
        yield from (Reference(x, part) for part in (x.__func__, x.__self__))
    elif isinstance(x, functools.partial):
        yield from (Reference(x, part) for part in (x.func, x.args, x.keywords))
    elif isinstance(x, (tuple, list, dict)):
        if len(x) <= _WIDEST:
            yield from _items(x, x, x if isinstance(x, dict) else range(len(x)))
    elif not isinstance(x, (type, types.ModuleType, TreeObject)):
        attributes = getattr(x, "__dict__", {})
        # What wraps a function, as `jit` does, holds nothing else that a trace could use.
        yield from _items(x, attributes, attributes.keys() & {"__wrapped__"} or attributes)
        if attributes:
            yield from (Reference(x, method) for method in _methods(type(x)))


def references(roots: Iterable[Any]) -> list[Reference]:
    """The references that lead away from `roots`, nearest first. They end at cells and objects."""
    found: list[Reference] = []
    layer = {id(root): root for root in roots}
    seen = set(layer)
    for _ in range(_DEEPEST):
        start = len(found)
        for holder in layer.values():
            if len(found) < _MOST_REFERENCES:
                found += _references_in(holder)
        layer = {id(x): x for _, x, _ in found[start:] if id(x) not in seen}
        seen |= layer.keys()
    return found


class Routes:
    """The references among `found` that lead to the objects whose ids are `targets`."""

    def __init__(self, found: list[Reference], targets: Collection[int]) -> None:
        self._reads: list[Callable[[], Any]] = []
        self._targets: list[Any] = []
        #: An item added to one of these could be one more model to go through.
        self._containers: list[Sized] = []
        on_route: set[int] = set()
        for holder, target, read in reversed(found):
            if id(target) in targets or id(target) in on_route:
                if isinstance(holder, (list, dict)) and id(holder) not in on_route:
                    self._containers.append(holder)
                if read is not None and not isinstance(holder, tuple):
                    self._reads.append(read)
                    self._targets.append(target)
                on_route.add(id(holder))
        self._lengths = [*map(len, self._containers)]

    def __bool__(self) -> bool:
        return bool(self._reads)

    def hold(self) -> bool:
        """Whether they all still lead there."""
        try:
            same = all(map(operator.is_, map(operator.call, self._reads), self._targets))
        except (LookupError, ValueError):  # One was deleted.
            return False
        return same and [*map(len, self._containers)] == self._lengths
