"""Finding, as fast as may be, the compiled code that serves a call.

There are two tiers. A trace serves all calls with one key, which takes a walk over the whole of
the arguments. A shortcut serves calls with the very same modules, and never looks inside them.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from xpgrad.core.backend import Native
from xpgrad.core.boundary import Call, wants_arrays
from xpgrad.core.cells import Cell
from xpgrad.core.context import context
from xpgrad.core.devices import opened
from xpgrad.core.forks import Turns
from xpgrad.core.objects import TreeObject
from xpgrad.core.structure import Flat
from xpgrad.jit.plan import BoundPlan, Plan
from xpgrad.jit.retracing import TraceCounter
from xpgrad.jit.signature import Same, glance, tree_key
from xpgrad.jit.tracing import Traced, trace
from xpgrad.jit.watch import Watch

_MOST_TRACES = 64
_MOST_SHORTCUTS = 128
_MOST_BOUND_PLANS = 4

#: A whole call, as a function of the roots that `glance` finds.
Repeat: TypeAlias = Callable[[Sequence[Any]], Any]


class _Entry:
    """One trace, with its plans by whether they work in place."""

    def __init__(self, key: Hashable, traced: Traced) -> None:
        self.key, self.traced = key, traced
        self._plans: dict[bool, Plan] = {}

    def serves(self, key: Hashable, arguments: Flat) -> bool:
        return self.key == key and self.traced.closure.holds(arguments)

    def plan(self) -> Plan:
        in_place = context.transaction is None
        if in_place not in self._plans:
            self._plans[in_place] = Plan(self.traced, in_place)
        return self._plans[in_place]


class _Shortcut:
    """A call with particular cells and objects, ready to repeat while its watch holds."""

    def __init__(self, roots: Sequence[Any], forget: Callable[[Any], object]) -> None:
        # The key holds the ids of the roots, so it must go when one of them does.
        kept = [root for root in roots if isinstance(root, (TreeObject, Cell))]
        self._alive = [weakref.ref(root, forget) for root in kept]
        #: Bound plans outlive a change to the objects, so `train` and `eval` can take turns.
        self._bound: dict[Plan, tuple[list[Native], BoundPlan]] = {}
        self.ready: tuple[Watch, Repeat] | None = None

    def aim(self, entry: _Entry, arguments: Flat, roots: Sequence[Any]) -> Repeat:
        plan, given = entry.plan(), entry.traced.given(arguments)
        run, needs = self._bind(plan, given, wants_arrays(arguments.leaves)), plan.needs
        places = [(n, i) for i, n in enumerate(_numbers(roots, arguments)) if n in needs]
        # Holding a root would keep it alive.
        inner = {n: given[n] for n in needs - {n for n, _ in places}}

        def repeat(roots: Sequence[Any]) -> Any:
            now = inner.copy()
            for number, position in places:
                now[number] = roots[position]
            return run(now)

        return repeat

    def _bind(self, plan: Plan, given: Sequence[Any], as_arrays: bool) -> BoundPlan:
        buffers = plan.buffers(given)
        before, run = self._bound.pop(plan, ([], None))
        if run is None or any(a is not b for a, b in zip(buffers, before)):
            run = plan.bind(given, as_arrays)
        self._bound[plan] = buffers, run
        _trim(self._bound, _MOST_BOUND_PLANS)
        return run


def _numbers(roots: Sequence[Any], arguments: Flat) -> list[int]:
    """Each root's number among what a call is given."""
    given = enumerate([*arguments.leaves, *arguments.objects])
    by_identity = {id(x): n for n, x in given if isinstance(x, (TreeObject, Cell))}
    plain = (
        n
        for n, (leaf, owned) in enumerate(zip(arguments.leaves, arguments.owned))
        if not owned and not isinstance(leaf, Cell)
    )
    return [by_identity[id(x)] if isinstance(x, (TreeObject, Cell)) else next(plain) for x in roots]


def _trim(cache: dict[Any, Any], most: int) -> None:
    """Drops the oldest items. Others may go meanwhile, when an object dies."""
    for key in list(cache)[:-most]:
        cache.pop(key, None)


def _overrides() -> Hashable:
    """They are part of a trace's key, since tracing computes with constants."""
    replaced = [device.backend.overrides for device in opened()]
    return tuple(Same(overrides) for overrides in replaced if overrides)


class Dispatcher:
    """The traces and shortcuts of one function."""

    def __init__(self, f: Callable[..., Any]) -> None:
        self._f, self._counter = f, TraceCounter(f)
        self._turns = Turns(threading.RLock)
        #: Least recently used first.
        self._entries: dict[_Entry, None] = {}
        self._shortcuts: dict[Hashable, _Shortcut] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        roots: list[Any] = []
        try:
            glances = glance(args, roots), glance([kwargs], roots) if kwargs else None
        except RecursionError:
            try:
                Flat((args, kwargs))  # It says where the tree contains itself.
            except ValueError as error:
                raise error from None
            raise
        key = glances, context.transaction is None, context.device, context.precision
        shortcut = self._shortcuts.get(key)
        ready = shortcut and shortcut.ready
        if ready and ready[0].holds():
            return ready[1](roots)
        with self._turns.lock:
            repeat = self._prepare(key, roots, Call(args, kwargs))
        return repeat(roots)

    def explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        with self._turns.lock:
            return self._find(Call(args, kwargs)).plan().explain()

    def _prepare(self, key: Hashable, roots: Sequence[Any], call: Call) -> Repeat:
        watch, shortcuts = Watch(), self._shortcuts
        watch.add(call.arguments)
        entry = self._find(call)
        shortcut = shortcuts.pop(key, None) or _Shortcut(roots, lambda _: shortcuts.pop(key, None))
        repeat = shortcut.aim(entry, call.arguments, roots)
        if entry in self._entries:
            entry.traced.closure.join(watch)
            shortcut.ready, shortcuts[key] = (watch, repeat), shortcut
            _trim(shortcuts, _MOST_SHORTCUTS)
        return repeat

    def _find(self, call: Call) -> _Entry:
        """The trace for a call, which is made if need be."""
        arguments, key = call.arguments, _key(call)
        entry = next((e for e in reversed(self._entries) if e.serves(key, arguments)), None)
        if entry is None:
            self._drop_abandoned()
            with call.placing():
                entry = _Entry(key, trace(self._f, arguments))
            self._counter.count(arguments)
            # A function that changes a static value has to run in every call, as it would eagerly.
            if not entry.serves(_key(call), arguments):
                return entry
        self._entries.pop(entry, None)
        self._entries[entry] = None
        _trim(self._entries, _MOST_TRACES)
        return entry

    def _drop_abandoned(self) -> None:
        """Lets go of the closed-over models that the function no longer refers to."""
        for entry in [e for e in self._entries if e.traced.closure.is_abandoned()]:
            del self._entries[entry]
            self._shortcuts.clear()


def _key(call: Call) -> Hashable:
    return tree_key(call.arguments), call.device, context.precision, _overrides()
