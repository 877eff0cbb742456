"""Running a function under a profile hook, which shows each frame that starts."""

from __future__ import annotations

import dis
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType, FunctionType, ModuleType
from typing import Any, TypeAlias, TypeVar

from xpgrad.core.collector import uncollected
from xpgrad.core.context import context
from xpgrad.core.errors import user_line
from xpgrad.core.tree.structure import Flat, Static, dotted
from xpgrad.reads import buffers, read
from xpgrad.reads.analysis import Analysis, Summary
from xpgrad.reads.dependencies import Dependencies
from xpgrad.reads.origins import (
    Origin,
    is_users_function,
    mutes,
    origin,
    reads_log_level,
    source_of,
    users_line,
)
from xpgrad.reads.read import is_atom

R = TypeVar("R")
Hook: TypeAlias = Callable[[FrameType, Any, Any], object]

#: The instruction that fills the room which Python keeps after some others.
_CACHE = 0
_RAISE = dis.opmap["RAISE_VARARGS"]


class _Active(threading.local):
    #: The outermost first.
    observers: tuple[Observer, ...] = ()


_active = _Active()


@dataclass(slots=True)
class _Running:
    frame: FrameType
    #: None for a frame that is passed over.
    summary: Summary | None
    #: Whether what it calls is passed over.
    is_muted: bool = False
    #: For each array that xpgrad has taken from the frame: the instruction's offset, and its id.
    lifted: set[tuple[int, int]] = field(default_factory=set)

    def offset(self) -> int:
        code, offset = self.frame.f_code.co_code, self.frame.f_lasti
        while code[offset] == _CACHE:
            offset -= 2
        return offset


class Observer:
    """Finds the Python state that one call of a function depends on."""

    def __init__(self) -> None:
        self._analysis = Analysis()
        self.snapshot = self._analysis.snapshot
        self._running: list[_Running] = []
        self._own_hook = self._hook()

    def add_root(self, x: Any, name: str) -> None:
        """Notes that the function is given `x`, which is from outside."""
        self.snapshot.add_root(x, name)
        self._analysis.escapes.escape(x)

    def add_call(self, f: Callable[..., Any], arguments: Flat) -> None:
        """Takes as roots a function, and all that it will find in a tree of (args, kwargs)."""
        if is_users_function(read.class_attribute(type(f), "__call__", None)):
            self.snapshot.add_root(f, "self")  # The method's frame will tell the rest.
            self.add_root(type(f), type(f).__name__)
        else:
            self.add_root(f, f.__name__ if type(f) is FunctionType else "self")
        for node, branch, path, _ in arguments.containers:
            for x in (type(node), branch.extra):
                self.add_root(x, type(node).__name__)
            for key, child in zip(branch.keys, branch.children):
                for x in (key, child.value if isinstance(child, Static) else None):
                    if not is_atom(x):
                        self.add_root(x, f"argument {dotted((*path, key)[1:])}")

    def transposed_from(self, view: Any) -> Any:
        """The outside array whose transpose the function has taken to get `view`, or None."""
        arrays = self.snapshot.transposed.values()
        place = buffers.address(view) if arrays else None
        return next((x for x in arrays if place and buffers.address(x.T) == place), None)

    def lifted(self, array: Any) -> None:
        """Notes that the instruction now running has handed an outside array to xpgrad."""
        if self._running:
            self._running[-1].lifted.add((self._running[-1].offset(), id(array)))

    def call(self, f: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
        """Calls `f`. A profiler that is running goes on, and tracing functions are left alone."""
        outer, around = sys.getprofile(), _active.observers

        def both(frame: FrameType, event: Any, arg: Any) -> None:
            assert outer is not None
            outer(frame, event, arg)
            self._own_hook(frame, event, arg)

        hook = both if callable(outer) else self._own_hook

        def run() -> R:
            # Nested, since Ctrl-C may fall between any two of these.
            try:
                _active.observers = (*around, self)
                try:
                    sys.setprofile(hook)
                    result = f(*args, **kwargs)
                    if sys.getprofile() is not hook:
                        self.snapshot.unguarded.append("code that sets its own profiler")
                    if context.staging is not None and context.staging.is_shared:
                        self.snapshot.unguarded.append("what the function's threads read")
                    return result
                finally:
                    sys.setprofile(outer if callable(outer) else None)
                    if outer is not None and not callable(outer):
                        outer.enable()  # Before Python 3.12, `cProfile` shows as its `Profile`.
            finally:
                _active.observers = around

        # At a debugger's prompt, hooks are suspended. Finalisers are no part of the function.
        result: R = sys.call_tracing(uncollected, (run,))
        return result

    def finish(self, transform: str) -> Dependencies:
        """What the call depended on. Raises `TraceError` if it cannot be repeated."""
        return self._analysis.finish(transform)

    def _hook(self) -> Hook:
        ours: set[object] = {__name__}
        #: The innermost frame that is observed or muted.
        top: FrameType | None = None

        def hook(frame: FrameType, event: str, arg: Any) -> None:
            nonlocal top
            # Nearly all events are xpgrad's own, so those cost the least.
            if event == "call":
                if (module := frame.f_globals.get("__name__")) in ours:
                    return
                if (source := origin(module)) is Origin.OURS:
                    ours.add(module)
                    return
                self._enter(frame, source)
            elif frame is top:
                self._go_on(self._running[-1], event, arg)
            else:
                return
            top = self._running[-1].frame if self._running else None

        return hook

    def _enter(self, frame: FrameType, source: Origin) -> None:
        caller, is_users = self._running[-1] if self._running else None, source is Origin.USER
        if caller and caller.is_muted:  # A log handler is not observed, but what is decorated is.
            is_observed = is_users and self._analysis.functions.is_found(frame.f_code)
        elif source is Origin.SILENT and not reads_log_level(frame):
            self._running.append(_Running(frame, None, is_muted=mutes(frame)))
            return
        else:
            is_direct = caller and caller.summary and frame.f_back is caller.frame
            is_observed = is_users or bool(is_direct)
        if is_observed:
            self._running.append(_Running(frame, self._analysis.enter(frame, is_users)))

    def _go_on(self, top: _Running, event: str, arg: Any) -> None:
        if event == "return":
            self._leave(self._running.pop(), arg)
        elif top.summary is not None:
            top.is_muted = event == "c_call" and arg is print
            if event == "c_call":
                self._call_builtin(top, top.summary, arg)

    def _leave(self, left: _Running, returned: Any) -> None:
        if left.summary is not None:
            self._analysis.leave(left.summary, left.lifted)
            if returned is None and left.frame.f_code.co_code[left.offset()] == _RAISE:
                self._analysis.note_raise(left.frame.f_code)
        elif type(returned) is ModuleType and self._running:  # It has been imported.
            self.add_root(returned, returned.__name__)

    def _call_builtin(self, caller: _Running, summary: Summary, builtin: Any) -> None:
        if builtin is getattr or builtin is hasattr or builtin is vars:
            if caller.offset() not in summary.reflections:
                self._analysis.escapes.want_all()
        elif builtin is setattr or builtin is delattr:
            self._analysis.assigned.add(None)
        elif (source := source_of(builtin)) and not any(map(_is_seeding, self._running)):
            self._analysis.ask(summary, caller.offset(), source, users_line(caller.frame))


def _is_seeding(running: _Running) -> bool:
    call = running.summary and running.summary.calls.get(running.offset())
    return bool(call and call.is_seeded)


def asks(source: str) -> None:
    """Tells the observers that xpgrad itself is reading outside state, such as a file."""
    for observer in _active.observers:
        observer._analysis.escapes.volatile.append((source, user_line()))


def unobserved(f: Callable[[], R]) -> R:
    """Calls `f`, which runs none of the user's code, at the speed that it has without the hook."""
    observers, hook = _active.observers, sys.getprofile()
    if len(observers) != 1 or hook is not observers[0]._own_hook:
        return f()
    try:
        sys.setprofile(None)
        return f()
    finally:
        sys.setprofile(hook)
