"""Escape analysis: guarding all that unknown code could read from an object.

That is every item of a container, at any depth and size. An attribute counts only once some frame
names it, so a trainer's history or a data set that lies beside a setting costs nothing.
"""

from __future__ import annotations

import collections
import contextvars
import dataclasses
import functools
import inspect
import io
import operator
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from types import (
    BuiltinMethodType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, TypeAlias

import numpy as np

from xpgrad.core.backend import Backend
from xpgrad.core.box import Box
from xpgrad.core.primitive import Primitive
from xpgrad.core.transactions.transaction import Transaction
from xpgrad.core.tree.contents import is_library
from xpgrad.core.tree.nodes import node_kind
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.references import CONTAINERS, instance_dict, references, slots
from xpgrad.core.values import Trace, Value
from xpgrad.reads import buffers, read
from xpgrad.reads.origins import Origin, is_mutable_class, is_users_function, origin, origin_of
from xpgrad.reads.read import Getter, Read, is_atom
from xpgrad.reads.snapshot import Snapshot

Action: TypeAlias = Callable[[], object]

#: What users cannot change, or change only through a transaction.
_CLOSED = (Box, Value, Primitive, Backend, Trace, Transaction)
_BOUND = (MethodType, BuiltinMethodType, MethodWrapperType)
#: Their own code, which is in C, uses what they hold.
_WRAPPERS = (functools.partial, property, staticmethod, classmethod, collections.defaultdict)


def _advances_unseen(x: Any) -> bool:
    """Whether `x` is an iterator whose position is not in any attribute."""
    advance = read.class_attribute(type(x), "__next__", None)
    if advance is None or type(advance) is FunctionType:
        return False
    return not issubclass(type(x), io.IOBase) or (not x.closed and x.readable())


def _is_special(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def _computed_fields(cls: type) -> list[str]:
    """The attributes that a compiled base class gives by a getter, as Cython's classes do."""
    members = (item for base in cls.__mro__[:-1] for item in vars(base).items())
    return [n for n, x in members if type(x) is GetSetDescriptorType and not _is_special(n)]


def _may_be_named(member: Any, module: str) -> bool:
    """Whether a computed name may mean this member of a class or of a Python module.

    If it could mean a module, or a library's function, it would lead through all of Python.
    """
    is_code = callable(member) or hasattr(type(member), "__get__")
    return type(member) is not ModuleType and not (is_code and is_library(str(module)))


class Escapes:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.generators: list[Read] = []
        #: What may give something else in the next call, however it looks now, with the line.
        self.volatile: list[tuple[str, str]] = []
        self._escaped: set[int] = set()
        self._opened: set[int] = set()
        self._pending: collections.deque[Action] = collections.deque()
        #: The names of the attributes that are read from objects that are not known.
        self._wanted: set[str] = {"__call__", "__wrapped__", "forward"}
        #: For each other name, how to read it from each escaped object that has it.
        self._by_name: dict[str, list[Action]] = collections.defaultdict(list)
        #: The same by the id of the object, for code that computes the name.
        self._by_holder: dict[int, list[Action]] = collections.defaultdict(list)
        self._wants_all = False

    def escape(self, x: Any) -> None:
        self._later(x)
        self._drain()

    def escape_tree(self, x: Any) -> list[Any]:
        """As `escape`, but gives the arrays among the leaves of `x` instead of exposing them."""
        snapshot, arrays, seen, pending = self._snapshot, [], set(), [x]
        while pending:
            x = pending.pop()
            if is_atom(x) or id(x) in seen:
                continue
            seen.add(id(x))
            cls, attributes = type(x), instance_dict(x)
            if buffers.holds_only_numbers(x):
                arrays.append(x)
                self._open_tensor(x)
            elif issubclass(cls, CONTAINERS) and not attributes and x is not sys.modules:
                pending += snapshot.guard(read.members, x)
                self._later(cls)
            elif dataclasses.is_dataclass(cls) and attributes and not issubclass(cls, TreeObject):
                snapshot.guard(read.namespace, x, "__dict__")
                pending.append(attributes)
                self._later(cls)
            else:
                self._later(x)
        self._drain()
        return arrays

    def want(self, names: Iterable[str]) -> None:
        """Notes that attributes of these names may be read from any object that has escaped."""
        for name in names:
            if name in ("__dict__", "__getattribute__"):
                self.want_all()
            elif name not in self._wanted:
                self._wanted.add(name)
                self._pending += self._by_name.pop(name, ())
        self._drain()

    def want_all_of(self, x: Any) -> None:
        """Notes that any attribute of `x` may be read, and of what those hold."""
        pending = [x]
        while pending:
            if is_atom(x := pending.pop()) or id(x) in self._opened:
                continue
            self._opened.add(id(x))
            self.escape(x)
            for holder in [x, *(x if issubclass(type(x), type) else type(x)).__mro__]:
                self._pending += self._by_holder.pop(id(holder), ())
            self._drain()
            if not callable(x):
                pending += [held for _, held in references(x) if id(held) in self._escaped]

    def want_all(self) -> None:
        """Notes that any attribute of any object may be read."""
        self._wants_all = True
        while self._by_holder:
            self._pending += self._by_holder.popitem()[1]
        self._drain()

    def _later(self, x: Any) -> None:
        if not is_atom(x) and id(x) not in self._escaped and x is not sys.modules:
            self._snapshot.add(x, type(x).__name__)
            self._escaped.add(id(x))
            self._pending.append(functools.partial(self._open, x))

    def _drain(self) -> None:
        while self._pending:
            self._pending.popleft()()

    def _follow(self, get: Getter, holder: Any, key: Any = None, name: str = "") -> None:
        found = self._snapshot.record(get, holder, key, name)
        self._snapshot.depend(found)
        for x in found.objects():
            self._later(x)

    def _when_wanted(self, holder: Any, name: str, action: Action, by_any: bool = True) -> None:
        """Runs `action` once a frame names `name` or, if `by_any`, computes an attribute's name."""
        # A logger leads on to every handler and all that has been logged.
        by_any = by_any and not _is_special(name) and origin_of(holder) is not Origin.SILENT
        if name in self._wanted or (by_any and self._wants_all):
            self._pending.append(action)
            return
        self._by_name[name].append(action)
        if by_any:
            self._by_holder[id(holder)].append(action)

    def _open(self, x: Any) -> None:
        cls = type(x)
        if buffers.is_array(x) or issubclass(cls, buffers.BUFFERS):
            self._open_array(x)
        elif cls is FunctionType and origin_of(x) is not Origin.USER:
            # Its frame may not be observed, and it may wrap a function of the user's.
            for name, held in references(x):
                if name == "__wrapped__" or not _is_special(name):
                    self._later(held)
        elif issubclass(cls, _CLOSED):
            return
        elif x is getattr or x is vars:  # Some other code will call it.
            self._pending.append(self.want_all)
        elif issubclass(cls, type):
            self._open_class(x)
        elif issubclass(cls, TreeObject):
            self._open_module(x)
        elif issubclass(cls, ModuleType):
            self._open_python_module(x)
        elif cls in _BOUND:
            self._open_method(x)
        elif cls is functools.partial and is_users_function(x.func):
            self._open_partial(x)
        elif issubclass(cls, (weakref.ref, *weakref.ProxyTypes)):
            self._follow(read.referent, x)
        elif buffers.random_state(x) is not None:
            self.generators.append(self._snapshot.summarize(buffers.random_state, x))
        elif cls is GeneratorType and buffers.progress(x) != inspect.GEN_SUSPENDED:
            self._snapshot.depend(self._snapshot.summarize(buffers.progress, x))
        elif cls is not FunctionType and callable(x) and "__name__" in vars(cls):
            return  # A compiled function has many attributes, and no settings.
        elif _advances_unseen(x):
            self.volatile.append((f"the iterator {self._snapshot.name_of(x)}", self._snapshot.line))
        else:
            self._open_builtin_part(x)
            self._open_attributes(x)

    def _open_array(self, x: Any) -> None:
        if not issubclass(type(x), Box):
            self._snapshot.expose(x)
            self._open_tensor(x)
        if issubclass(type(x), np.ndarray):
            if x.dtype == object:
                self._follow(read.members, x)
            if not buffers.holds_only_numbers(x):
                self._open_attributes(x, every=True)

    def _open_tensor(self, x: Any) -> None:
        for name in buffers.TENSOR_STATE:
            if hasattr(type(x), name) and not issubclass(type(x), Box):
                self._when_wanted(x, name, functools.partial(self._follow_field, x, name))

    def _follow_field(self, x: Any, name: str) -> None:
        if read.is_stable(read.slot, x, name):
            self._follow(read.slot, x, name, f"{self._snapshot.name_of(x)}.{name}")

    def _open_method(self, x: Any) -> None:
        owner = x.__self__
        self._later(getattr(x, "__func__", None))
        if is_users_function(x):  # Its own frame will tell what it reads.
            self._snapshot.add_root(owner, "self")
        elif type(owner) is not ModuleType:
            self._later(owner)

    def _open_partial(self, x: functools.partial[Any]) -> None:
        self._later(x.func)
        for arguments in (x.args, x.keywords):
            self._snapshot.guard(read.members, arguments, None, "partial")

    def _open_builtin_part(self, x: Any) -> None:
        cls = type(x)
        if issubclass(cls, CONTAINERS) or cls in read.VIEWS:
            self._follow(read.members, x)
        elif cls is contextvars.ContextVar:
            self._follow(read.context_value, x)
        elif cls in (operator.attrgetter, operator.methodcaller):
            self._pending.append(lambda: self.want(re.findall(r"\w+", repr(x))))

    def _open_class(self, cls: type) -> None:
        if issubclass(cls, TreeObject) and hasattr(cls, "forward"):
            self._follow_member(cls, "forward")
        for base in cls.__mro__[1:]:
            if is_mutable_class(base) and origin_of(base) is not Origin.OURS:
                self._later(base)
        if is_mutable_class(cls) and origin_of(cls) is not Origin.OURS:
            # A new attribute could hide that of a base, or answer a `hasattr`.
            self._snapshot.guard(read.keys, vars(cls), None, cls.__name__)
            for name, member in vars(cls).items():
                action = functools.partial(self._follow_member, cls, name)
                self._when_wanted(cls, name, action, _may_be_named(member, cls.__module__))

    def _follow_member(self, cls: type, name: str) -> None:
        self._later(self._snapshot.depend(self._snapshot.class_member(cls, name)))

    def _open_attributes(self, x: Any, every: bool = False) -> None:
        snapshot, cls = self._snapshot, type(x)
        is_ours = origin_of(x) is Origin.OURS
        # The tree walk reads every field, and xpgrad's frames are not observed.
        every = every or is_ours or dataclasses.is_dataclass(cls)

        def add(get: Getter, holder: Any, name: str, now: bool) -> None:
            label = f"{snapshot.name_of(x)}.{name}"
            action = functools.partial(self._follow, get, holder, name, label)
            self._pending.append(action) if now else self._when_wanted(x, name, action)

        if is_mutable_class(cls) and not is_ours:
            self._follow(read.class_of, x)
        for name, member in slots(cls).items() if cls is not FunctionType else ():
            if name != "__dict__" and not is_ours:  # Ours keep caches in slots.
                add(read.slot, x, name, every or member.__objclass__ in _WRAPPERS)
        for name in _computed_fields(cls):
            self._when_wanted(x, name, functools.partial(self._follow_field, x, name), False)
        get: Getter = getattr if issubclass(cls, threading.local) else read.namespace
        attributes = get(x, "__dict__", None)
        if attributes is not None and (attributes or cls is not FunctionType):
            snapshot.guard(get, x, "__dict__")
            snapshot.guard(read.keys, attributes)
            for name in attributes:
                add(dict.get, attributes, name, every)

    def _open_python_module(self, module: ModuleType) -> None:
        attributes = instance_dict(module) or {}
        own_name = str(attributes.get("__name__"))
        is_users = origin(own_name) is Origin.USER
        prefix = self._snapshot.name_of(module)
        if is_users:
            self._snapshot.guard(read.keys, attributes, None, prefix)
        for name, value in list(attributes.items()):
            action = functools.partial(self._follow, dict.get, attributes, name, f"{prefix}.{name}")
            self._when_wanted(module, name, action, is_users and _may_be_named(value, own_name))

    def _open_module(self, module: TreeObject) -> None:
        """Guards every attribute of a module, as the key does for one that is an argument."""
        snapshot = self._snapshot
        attributes = snapshot.attributes_of(module)
        self._later(type(module))
        snapshot.guard(read.keys, attributes)
        for name in list(attributes):
            label = f"{snapshot.name_of(module)}.{name}"
            value = snapshot.guard(dict.get, attributes, name, label)
            if name in type(module)._sealed:
                self._seal(module, value)
            # Reading an array that is an attribute makes it an `xg.Array`, so NumPy never sees it.
            if not buffers.is_array(value):
                self._later(value)

    def _seal(self, module: TreeObject, tree: Any) -> None:
        pending = [tree]
        while pending:
            x = pending.pop()
            if node_kind(type(x)) is not None and not issubclass(type(x), TreeObject):
                self._snapshot.modules |= {id(x): module, id(instance_dict(x) or x): module}
                pending += [held for _, held in references(x)]
