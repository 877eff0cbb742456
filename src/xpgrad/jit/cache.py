"""The cache of a jitted function's traces.

There are two tiers. A trace serves every call with its key while its guards hold, but to compute
that key takes a walk over all the arguments. A fast path serves calls with the very same modules,
and never looks inside them.

A trace is trusted once the next call has traced the same graph, and has changed nothing that it
read. Until then the function runs in every call.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from xpgrad.core.backend import Native
from xpgrad.core.boundary import Call, wants_arrays
from xpgrad.core.context import context
from xpgrad.core.devices import opened
from xpgrad.core.forks import ForkSafeLock
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.structure import Flat
from xpgrad.jit.dispatch import BoundCall, Dispatcher
from xpgrad.jit.fast_guards import Check, FastGuards
from xpgrad.jit.guards import Guards
from xpgrad.jit.keys import Same, fast_key, tree_key
from xpgrad.jit.retracing import TraceCounter
from xpgrad.jit.tracing import Traced, trace
from xpgrad.reads import Drift

_MOST_TRACES = 64
_MOST_FAST_PATHS = 128
_MOST_BOUND_CALLS = 4
#: With how many earlier traces a new one is compared, in the hope of sparing a compilation.
_MOST_COMPARED = 4

#: A whole call, as a function of the roots that `fast_key` finds and the closed-over arrays.
FastCall: TypeAlias = Callable[[Sequence[Any]], Any]


class _Compiled:
    """One graph, with a dispatcher that updates cells in place and one that does not."""

    def __init__(self, traced: Traced) -> None:
        self.traced = traced
        self._dispatchers: dict[bool, Dispatcher] = {}

    def dispatcher(self) -> Dispatcher:
        in_place = context.transaction is None
        if in_place not in self._dispatchers:
            self._dispatchers[in_place] = Dispatcher(self.traced, in_place)
        return self._dispatchers[in_place]


class _Entry:
    """One trace, with the key and the guards under which it is valid."""

    def __init__(self, key: Hashable, traced: Traced, guards: Guards, drift: Drift | None) -> None:
        self.key, self.guards, self.drift = key, guards, drift
        self.compiled = _Compiled(traced)
        self.is_trusted = False
        #: Set once it has been seen to differ for no visible reason. It is then never trusted.
        self.is_erratic = False

    def given(self, arguments: Flat) -> list[Any]:
        """A call's inputs, in the order of their positions in `Traced`."""
        return [*arguments.leaves, *arguments.objects, *self.guards.cells, *self.guards.arrays]

    def confirm(self, earlier: _Entry) -> None:
        """Compares this with the previous call's trace, whose guards still hold."""
        same, equivalence = earlier.compiled.traced.compare(self.compiled.traced)
        if earlier.is_erratic:
            self.is_erratic, self.drift = True, earlier.drift
        if same:
            self.is_trusted = self.drift is None
            if equivalence.is_certain or earlier.drift is None:
                self.compiled = earlier.compiled
        elif earlier.drift is None or self.drift is not None:  # It was not just setting itself up.
            earlier.is_erratic = self.is_erratic or self.drift is None
            earlier.guards = self.guards
            earlier.drift = self.drift or Drift.unseen(equivalence.line)
            raise earlier.drift.error("jit")

    def reuse(self, other: _Entry) -> bool:
        """Takes the compiled code of another trace, if the graphs are surely the same."""
        same, equivalence = other.compiled.traced.compare(self.compiled.traced)
        if same and equivalence.is_certain:
            self.compiled = other.compiled
        return self.compiled is other.compiled


class _FastPath:
    """A call with particular cells and objects, which is repeated while its guards hold."""

    def __init__(self, roots: Sequence[Any], forget: Callable[[Any], object]) -> None:
        # The key holds the ids of the roots, so it must go when one of them does.
        kept = [root for root in roots if isinstance(root, (TreeObject, Cell))]
        self._alive = [weakref.ref(root, forget) for root in kept]
        #: These outlive a change to the objects, so `train` and `eval` can alternate.
        self._bound: dict[Dispatcher, tuple[list[Native], BoundCall]] = {}
        self.ready: tuple[Check, FastCall] | None = None

    def prepare(self, entry: _Entry, arguments: Flat, roots: Sequence[Any]) -> FastCall:
        dispatcher, given = entry.compiled.dispatcher(), entry.given(arguments)
        run, needs = self._bind(dispatcher, given, wants_arrays(arguments.leaves)), dispatcher.needs
        closed_over = range(len(given) - len(entry.guards.arrays), len(given))
        numbers = [*_numbers(roots, arguments), *closed_over]
        places = [(n, i) for i, n in enumerate(numbers) if n in needs]
        # Holding a root would keep it alive.
        inner = {n: given[n] for n in needs - {n for n, _ in places}}

        def fast_call(roots: Sequence[Any]) -> Any:
            now = inner.copy()
            for number, position in places:
                now[number] = roots[position]
            return run(now)

        return fast_call

    def _bind(self, dispatcher: Dispatcher, given: Sequence[Any], as_arrays: bool) -> BoundCall:
        buffers = dispatcher.buffers(given)
        before, run = self._bound.pop(dispatcher, ([], None))
        if run is None or any(a is not b for a, b in zip(buffers, before)):
            run = dispatcher.bind(given, as_arrays)
        self._bound[dispatcher] = buffers, run
        _trim(self._bound, _MOST_BOUND_CALLS)
        return run


def _numbers(roots: Sequence[Any], arguments: Flat) -> list[int]:
    """Each root's position among a call's inputs."""
    given = enumerate([*arguments.leaves, *arguments.objects])
    by_identity = {id(x): n for n, x in given if isinstance(x, (TreeObject, Cell))}
    plain = (
        n
        for n, (leaf, owned) in enumerate(zip(arguments.leaves, arguments.owned))
        if not owned and not isinstance(leaf, Cell)
    )
    return [by_identity[id(x)] if isinstance(x, (TreeObject, Cell)) else next(plain) for x in roots]


def _trim(cache: dict[Any, Any], most: int) -> None:
    """Drops the oldest items. A weak reference's callback may remove others meanwhile."""
    for key in list(cache)[:-most]:
        cache.pop(key, None)


def _overrides() -> Hashable:
    """The backends' overrides. They are part of the key, since tracing folds constants."""
    replaced = [device.backend.overrides for device in opened()]
    return tuple(Same(overrides) for overrides in replaced if overrides)


class TraceCache:
    """The traces and fast paths of one function."""

    def __init__(self, f: Callable[..., Any]) -> None:
        self._f, self._counter = f, TraceCounter(f)
        self._mutex = ForkSafeLock(threading.RLock)
        #: Least recently used first.
        self._entries: dict[_Entry, None] = {}
        self._fast_paths: dict[Hashable, _FastPath] = {}
        #: By id, the objects whose traces have been dropped, and which are still alive.
        self._released: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        roots: list[Any] = []
        try:
            keys = fast_key(args, roots), fast_key([kwargs], roots) if kwargs else None
        except RecursionError:
            try:
                Flat((args, kwargs))  # It says where the tree contains itself.
            except ValueError as error:
                raise error from None
            raise
        key = keys, context.transaction is None, context.device, context.precision
        path = self._fast_paths.get(key)
        ready = path and path.ready
        if ready and (arrays := ready[0]()) is not None:
            fast_call = ready[1]
        else:
            with self._mutex.lock:
                fast_call, arrays = self._prepare(key, roots, Call(args, kwargs))
        roots += arrays
        return fast_call(roots)

    def explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        with self._mutex.lock:
            return self._find(Call(args, kwargs)).compiled.dispatcher().explain()

    def _prepare(
        self, key: Hashable, roots: Sequence[Any], call: Call
    ) -> tuple[FastCall, Sequence[Any]]:
        fast, paths = FastGuards(), self._fast_paths
        fast.add_arguments(call.arguments)
        entry = self._find(call)
        path = paths.pop(key, None) or _FastPath(roots, lambda _: paths.pop(key, None))
        fast_call = path.prepare(entry, call.arguments, roots)
        path.ready, paths[key] = None, path
        if entry.is_trusted:
            path.ready = entry.guards.fast_check(fast), fast_call
        _trim(paths, _MOST_FAST_PATHS)
        return fast_call, entry.guards.arrays

    def _find(self, call: Call) -> _Entry:
        """The trace for a call, which is made if need be."""
        key = tree_key(call.arguments), call.device, context.precision, _overrides()
        alike = [entry for entry in reversed(self._entries) if entry.key == key]
        earlier = entry = next((x for x in alike if x.guards.hold(call.arguments)), None)
        if entry is None or not entry.is_trusted:
            with call.placing():
                entry = _Entry(key, *trace(self._f, call.arguments))
            if earlier is None:
                any(map(entry.reuse, alike[:_MOST_COMPARED]))  # Each has failed a guard.
                self._counter.count(call.arguments, alike[0].guards.reason() if alike else None)
                self._drop_abandoned()
            else:
                entry.confirm(earlier)
                if entry.drift is not None and earlier.drift is not None:
                    self._counter.count(call.arguments, entry.drift.reason)
        self._entries.pop(earlier or entry, None)
        self._entries[entry] = None
        _trim(self._entries, _MOST_TRACES)
        return entry

    def _drop_abandoned(self) -> None:
        """Drops the traces of objects that the function no longer uses, unless it alternates."""
        formers = {entry: entry.guards.former() for entry in self._entries}
        gone = {e: x for e, x in formers.items() if x is not None and id(x) not in self._released}
        for entry in self._entries.copy():
            if entry in gone or entry.guards.unguarded:
                del self._entries[entry]
                self._fast_paths.clear()
        for x in gone.values():
            with contextlib.suppress(TypeError):  # A list has no weak references.
                self._released[id(x)] = x
