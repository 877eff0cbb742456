"""Finding the function that a frame runs, since a frame shows only its code and its values."""

from __future__ import annotations

import gc
from collections import defaultdict
from types import CodeType, FunctionType
from typing import Any

from xpgrad.core.tree.references import variables
from xpgrad.reads import read
from xpgrad.reads.escapes import Escapes
from xpgrad.reads.origins import Origin, is_mutable_class, origin_of
from xpgrad.reads.read import Read
from xpgrad.reads.snapshot import Snapshot


class Functions:
    """Reads the code, defaults and variables of each outside function that runs."""

    def __init__(self, snapshot: Snapshot, escapes: Escapes) -> None:
        self._snapshot, self._escapes = snapshot, escapes
        #: By the id of their code: the functions that have yet to run, and the code that has.
        self._idle: dict[int, list[FunctionType]] = defaultdict(list)
        self._ran: dict[int, CodeType] = {}
        #: The ids of the code of all functions found, and of the inner functions of what ran.
        self._found: set[int] = set()
        self._inner: set[int] = set()
        #: The user's code with free variables that has run.
        self._unplaced: dict[int, CodeType] = {}
        #: Where classes have a method, by its name or else by the id of its code.
        self._methods: dict[object, list[tuple[type, str]]] = defaultdict(list)
        self._classes: set[int] = set()
        self._variables: dict[str, list[Read]] = defaultdict(list)

    def enter(self, code: CodeType, is_users: bool) -> None:
        """Called when a frame is about to run `code`."""
        if id(code) in self._ran and not self._snapshot.definitions:
            return
        self.catch_up()
        # Python and xpgrad call methods that no frame names, such as `__getitem__`.
        for cls, name in self._methods.pop(code.co_name, []) + self._methods.pop(id(code), []):
            self._escapes.escape(self._snapshot.depend(self._snapshot.class_member(cls, name)))
        self.catch_up()
        if is_users and id(code) not in self._ran and set(code.co_freevars) - {"__class__"}:
            self._unplaced[id(code)] = code
        self._ran[id(code)] = code
        self._inner.update(id(x) for x in code.co_consts if isinstance(x, CodeType))
        for function in self._idle.pop(id(code), ()):
            self._read(function)

    def is_found(self, code: CodeType) -> bool:
        """Whether some read has led to a function with this code."""
        self.catch_up()
        return id(code) in self._found

    def find_the_rest(self) -> None:
        """Looks through the whole process for the closures that ran, but that no read led to."""
        self.catch_up()
        placed = self._found | self._inner
        lost = [code for key, code in self._unplaced.items() if key not in placed]
        for x in gc.get_referrers(*lost) if lost else ():
            if type(x) is FunctionType and any(x.__code__ is code for code in lost):
                self._snapshot.add_root(x, x.__name__)

    def catch_up(self) -> None:
        """Records the reads of the functions and classes that were found since the last call."""
        while self._snapshot.definitions:
            x = self._snapshot.definitions.pop()
            if type(x) is not FunctionType:
                self._index_methods(x)
                continue
            self._found.add(id(x.__code__))
            if id(x.__code__) not in self._ran:
                self._idle[id(x.__code__)].append(x)
            else:  # It may have run already, and then what it read is not known.
                for found in self._read(x):
                    self._escapes.escape(self._snapshot.depend(found))

    def variables(self, name: str, value: Any) -> list[Read]:
        """The outside variables that a frame's free variable may be, by its name and value."""
        return [found for found in self._variables[name] if found.again() is value]

    def _index_methods(self, cls: type) -> None:
        if id(cls) in self._classes:
            return
        self._classes.add(id(cls))
        for base in cls.__mro__:
            if is_mutable_class(base) and origin_of(base) in (Origin.USER, Origin.SHARED):
                for name, member in vars(base).items():
                    is_renamed = type(member) is FunctionType and member.__code__.co_name != name
                    for key in [name, id(member.__code__)] if is_renamed else [name]:
                        self._methods[key] += [(cls, name), (base, name)]

    def _read(self, f: FunctionType) -> list[Read]:
        snapshot = self._snapshot
        snapshot.guard(getattr, f, "__code__")
        snapshot.line = ""  # The first step to read a variable will fill in its own.
        found = [snapshot.record(read.cell_contents, c, n, n) for n, c in variables(f).items()]
        for variable in found:
            self._variables[variable.key].append(variable)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(f, name) is not None:
                found.append(snapshot.record(getattr, f, name, f"the defaults of {f.__name__}"))
                snapshot.guard(read.members, snapshot.depend(found[-1]))
        return found
