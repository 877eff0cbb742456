"""`jit`: finding, as fast as may be, the compiled code that serves a call."""

from __future__ import annotations

import functools
import inspect
import threading
import types
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from xpgrad.compiler.plan import Plan
from xpgrad.compiler.signature import Watch, leaf_key, static_key, structure_key, tree_key
from xpgrad.compiler.tracing import Traced, WriteGuard
from xpgrad.core.array import Array
from xpgrad.core.backend import Native
from xpgrad.core.boundary import Call, wants_arrays
from xpgrad.core.cells import Cell
from xpgrad.core.context import context
from xpgrad.core.devices import native_device
from xpgrad.core.errors import TraceError
from xpgrad.core.objects import TreeObject
from xpgrad.core.structure import NUMBERS, Flat, Leaf, Path, dotted, tips
from xpgrad.transforms.differential import require_function

_MOST_TRACES = 64
_MOST_SHORTCUTS = 128
_WARN_AT_TRACE = 10


def _is_object(x: Any) -> bool:
    return isinstance(x, TreeObject)


def _glance(leaf: Any) -> Hashable:
    """The key of a plain argument, or None. An object goes by identity, and is not looked into."""
    if issubclass(type(leaf), TreeObject):
        return id(leaf)
    if (device := native_device(leaf)) is not None:
        return leaf.shape, leaf.dtype, id(device)
    return leaf_key(leaf) if isinstance(leaf, (Array, *NUMBERS)) else None


class _Entry:
    """One trace, with its plans by whether they work in place."""

    def __init__(self, key: Hashable, traced: Traced) -> None:
        self.key, self.traced = key, traced
        self._plans: dict[bool, Plan] = {}

    def plan(self, in_place: bool) -> Plan:
        plan = self._plans.get(in_place)
        if plan is None or plan.overrides is not plan.device.backend.overrides:
            plan = self._plans[in_place] = Plan(self.traced, in_place)
        return plan


class _Shortcut:
    """A call with particular objects, ready to repeat without walking them."""

    def __init__(self, roots: Sequence[Any], forget: Callable[[Any], object]) -> None:
        # The key holds the ids of the roots, so it must go when one of them does.
        kept = [root for root in roots if isinstance(root, (TreeObject, Cell))]
        self._alive = [weakref.ref(root, forget) for root in kept]
        #: Bound plans outlive a change to the objects, so `train` and `eval` can take turns.
        self._bound: dict[Plan, tuple[list[Native], Callable[[Sequence[Any]], Any]]] = {}
        self.ready: tuple[Watch, Callable[[Sequence[Any]], Any]] | None = None

    def aim(
        self, plan: Plan, given: list[Any], places: list[tuple[int, int]], as_arrays: bool
    ) -> Callable[[Sequence[Any]], Any]:
        """The call as a function of the roots. `places` says which of `given` are which roots."""
        buffers = plan.buffers(given)
        before, run = self._bound.pop(plan, ([], None))
        if run is None or any(a is not b for a, b in zip(buffers, before)):
            run = plan.bind(buffers, as_arrays)
        self._bound = {**dict(list(self._bound.items())[-3:]), plan: (buffers, run)}
        for number, _ in places:
            given[number] = None

        def call(roots: Sequence[Any]) -> Any:
            now = given.copy()
            for number, position in places:
                now[number] = roots[position]
            return run(now)

        return call


class Jitted:
    """A function that is traced once for each kind of call, and compiled."""

    def __init__(self, f: Callable[..., Any]) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f = f
        self._lock = threading.RLock()
        self._entries: OrderedDict[_Entry, None] = OrderedDict()
        self._shortcuts: dict[Hashable, _Shortcut] = {}
        self._traces = 0
        self._last_traced: dict[Path, Hashable] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return jit, (self._f,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if context.level:
            return self._inline(args, kwargs)
        roots: Sequence[Any] = args
        glances: list[Hashable] = [*map(_glance, args)]
        if kwargs or None in glances:
            flat = Flat((args, kwargs), stop=_is_object)
            roots = flat.leaves
            glances = [structure_key(flat.structure), *(_glance(x) or id(x) for x in roots)]
        key = (context.transaction is None, context.device, *glances)
        shortcut = self._shortcuts.get(key)
        ready = shortcut and shortcut.ready
        if ready and ready[0].holds():
            return ready[1](roots)
        return self._prepare(key, roots, args, kwargs)(roots)

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Inside another transform, the function becomes part of that one's work."""
        with Call(args, kwargs) as call:
            args, kwargs = call.inputs()
            guard = WriteGuard((args, kwargs))
            result = self._f(*args, **kwargs)
            guard.verify(result)
            return result

    def _prepare(
        self, key: Hashable, roots: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Sequence[Any]], Any]:
        with self._lock:
            plan, arguments, closure = self._find(args, kwargs)
            watch = Watch(arguments, closure)
            given = arguments.leaves + arguments.objects + closure.leaves + closure.objects
            shortcuts = self._shortcuts
            shortcut = shortcuts.get(key) or _Shortcut(roots, lambda _: shortcuts.pop(key, None))
            as_arrays = wants_arrays(arguments.leaves)
            call = shortcut.aim(plan, given, _places(arguments, args, kwargs), as_arrays)
            shortcut.ready = watch, call
            shortcuts[key] = shortcut
            if len(shortcuts) > _MOST_SHORTCUTS:
                shortcuts.pop(next(iter(shortcuts.copy())), None)
            return call

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Plan, Flat, Flat]:
        """The plan for a call, with its arguments and its closure taken apart."""
        call = Call(args, kwargs)
        arguments = call.arguments
        key = tree_key(arguments), call.device
        for entry in reversed(self._entries):
            if entry.key == key and (closure := entry.traced.match(arguments)) is not None:
                self._entries.move_to_end(entry)
                break
        else:
            arguments.refuse_hidden("jit", TraceError)
            self._count_trace(arguments)
            with call.placing():
                entry = _Entry(key, Traced(self._f, arguments))
            closure = Flat(entry.traced.closed_over)
            self._entries[entry] = None
            if len(self._entries) > _MOST_TRACES:
                self._entries.popitem(last=False)
        return entry.plan(in_place=context.transaction is None), arguments, closure

    def _count_trace(self, arguments: Flat) -> None:
        now = {
            path: leaf_key(arguments.leaves[tip.position])
            if isinstance(tip, Leaf)
            else static_key(tip.value)
            for path, tip in tips(arguments.structure)
        }
        before, self._last_traced = self._last_traced, now
        self._traces += 1
        if self._traces == _WARN_AT_TRACE:
            path = next((path for path in now | before if now.get(path) != before.get(path)), None)
            cause = (
                f"the argument {self._spelled(path)!r}" if path else "a module that it closes over"
            )
            warnings.warn(
                f"jit has traced {getattr(self._f, '__name__', 'a function')} {self._traces} times, "
                f"last because {cause} changed. Shapes, ints, bools, strings and a module's plain "
                "attributes are static. Pass a number that varies as a float or a NumPy scalar, or "
                "keep it in an nn.State.",
                stacklevel=5,
            )

    def _spelled(self, path: Path) -> str:
        """A path into (args, kwargs), starting with the name of the parameter."""
        _, first, *rest = path
        try:
            parameters = list(inspect.signature(self._f).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        names = {n: p.name for n, p in enumerate(parameters) if p.kind < p.VAR_POSITIONAL}
        return dotted((names.get(first, first) if isinstance(first, int) else first, *rest))

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """What this call would run: kernels, library calls, float64 promotions, bytes planned.

        Nothing is run, and no cell changes. The text is provisional.
        """
        with self._lock:
            return self._find(args, kwargs)[0].explain()


def _places(
    arguments: Flat, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[tuple[int, int]]:
    """Each root's number among what a call is given, and its position among the roots."""
    objects = {id(x): n for n, x in enumerate(arguments.objects, len(arguments.leaves))}
    roots = Flat((args, kwargs), stop=_is_object)
    return [
        (objects[id(root)] if _is_object(root) else arguments.positions[path], position)
        for position, (root, path) in enumerate(zip(roots.leaves, roots.paths))
    ]


def jit(f: Callable[..., Any]) -> Jitted:
    """`f`, compiled. It gives what `f` would, or raises `TraceError`.

    Arrays, Python floats and NumPy scalars are traced. Ints, bools, strings and a module's plain
    attributes are static: a new value, shape, dtype, device or structure traces again. Cells and
    modules are tracked even when closed over; other closed-over values are constants.
    """
    require_function(f, "jit")
    return Jitted(f)
