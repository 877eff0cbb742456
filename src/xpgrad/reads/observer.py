"""Running a function under a profile hook, which shows each frame that starts."""

from __future__ import annotations

import gc
import inspect
import sys
import weakref
from collections.abc import Callable
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias, TypeVar

from xpgrad.core.context import context
from xpgrad.core.structure import Flat, Static, dotted
from xpgrad.reads.dependencies import Analysis, Dependencies, Summary
from xpgrad.reads.origins import Origin, origin, source_of, users_line
from xpgrad.reads.read import is_atom

R = TypeVar("R")
Hook: TypeAlias = Callable[[FrameType, Any, Any], object]

#: The instruction that fills the room which Python keeps after some others.
_CACHE = 0
#: The hooks that pass events on to no other.
_lone_hooks: weakref.WeakSet[Hook] = weakref.WeakSet()


class _Running(NamedTuple):
    frame: FrameType
    summary: Summary
    #: For each array that xpgrad has taken from the frame: the instruction's offset, and its id.
    lifted: set[tuple[int, int]]

    def offset(self) -> int:
        code, offset = self.frame.f_code.co_code, self.frame.f_lasti
        while code[offset] == _CACHE:
            offset -= 2
        return offset


class Observer:
    """Finds the Python state that one call of a function depends on."""

    def __init__(self) -> None:
        self._analysis = Analysis()
        self._running: list[_Running] = []

    def add_root(self, x: Any, name: str) -> None:
        """Notes that the function is given `x`, which is from outside."""
        self._analysis.snapshot.add_root(x, name)
        self._analysis.escapes.escape(x)

    def add_call(self, f: Callable[..., Any], arguments: Flat) -> None:
        """Takes as roots a function, and all that it will find in a tree of (args, kwargs)."""
        self.add_root(f, f.__name__ if type(f) is FunctionType else "self")
        for node, branch, path, _ in arguments.containers:
            for x in (type(node), branch.extra):
                self.add_root(x, type(node).__name__)
            for key, child in zip(branch.keys, branch.children):
                for x in (key, child.value if isinstance(child, Static) else None):
                    if not is_atom(x):
                        self.add_root(x, f"argument {dotted((*path, key)[1:])}")

    def knows(self, x: Any) -> bool:
        """Whether `x` is from outside, and a read or a root leads to it."""
        return self._analysis.snapshot.knows(x)

    def lifted(self, array: Any) -> None:
        """Notes that the instruction now running has handed an outside array to xpgrad."""
        if self._running:
            self._running[-1].lifted.add((self._running[-1].offset(), id(array)))

    def expose(self, array: Any) -> None:
        """Notes that the trace depends on the numbers of an outside array."""
        self._analysis.snapshot.expose(array)

    def call(self, f: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
        """Calls `f`. A profiler that is running goes on, and tracing functions are left alone."""
        outer, collects = sys.getprofile(), gc.isenabled()
        hook = self._hook(outer if callable(outer) else None)

        def run() -> R:
            # Nested, since Ctrl-C may fall between any two of these.
            try:
                gc.disable()  # Finalisers are no part of the function.
                try:
                    sys.setprofile(hook)
                    result = f(*args, **kwargs)
                    if sys.getprofile() is not hook:
                        self._analysis.snapshot.unguarded.append("code that sets its own profiler")
                    if context.staging is not None and context.staging.is_shared:
                        self._analysis.snapshot.unguarded.append("what the function's threads read")
                    return result
                finally:
                    sys.setprofile(outer if callable(outer) else None)
                    if outer is not None and not callable(outer):
                        outer.enable()  # Before Python 3.12, `cProfile` shows as its `Profile`.
            finally:
                if collects:
                    gc.enable()

        # At a debugger's prompt, hooks are suspended.
        result: R = sys.call_tracing(run, ())
        return result

    def finish(self, transform: str) -> Dependencies:
        """What the call depended on. Raises `TraceError` if it cannot be repeated."""
        return self._analysis.finish(transform)

    def _hook(self, outer: Hook | None) -> Hook:
        ours: set[object] = {__name__}
        #: The innermost frame that is observed or, with the events that end that, muted.
        top: FrameType | None = None
        until: tuple[str, ...] = ()

        def hook(frame: FrameType, event: str, arg: Any) -> None:
            nonlocal top, until
            # Nearly all events are xpgrad's own, so those cost the least.
            if event == "call":
                if not until and (module := frame.f_globals.get("__name__")) not in ours:
                    source = origin(module)
                    if source is Origin.OURS:
                        ours.add(module)
                    elif source is Origin.SILENT:
                        # A progress bar may be driving a generator of the user's.
                        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
                            top, until = frame, ("return",)
                    elif source is Origin.USER or (top is not None and frame.f_back is top):
                        self._running.append(_Running(frame, self._analysis.enter(frame), set()))
                        top = frame
            elif frame is top:
                if until:
                    if event in until:
                        top, until = self._unmute(arg), ()
                elif event == "return":
                    top = self._leave()
                elif event == "c_call":
                    until = ("c_return", "c_exception") if arg is print else ()
                    self._call_builtin(self._running[-1], arg)

        def both(frame: FrameType, event: str, arg: Any) -> None:
            assert outer is not None
            outer(frame, event, arg)
            hook(frame, event, arg)

        _lone_hooks.add(hook)
        return hook if outer is None else both

    def _top(self) -> FrameType | None:
        return self._running[-1].frame if self._running else None

    def _leave(self) -> FrameType | None:
        _, summary, lifted = self._running.pop()
        self._analysis.leave(summary, lifted)
        return self._top()

    def _unmute(self, returned: Any) -> FrameType | None:
        if type(returned) is ModuleType and self._running:  # It has been imported.
            self.add_root(returned, returned.__name__)
        return self._top()

    def _call_builtin(self, caller: _Running, builtin: Any) -> None:
        if builtin is getattr or builtin is hasattr or builtin is vars:
            if caller.offset() not in caller.summary.reflections:
                self._analysis.escapes.want_all()
        elif source := source_of(builtin):
            self._analysis.ask(caller.summary, caller.offset(), source, users_line(caller.frame))


def unobserved(f: Callable[[], R]) -> R:
    """Calls `f`, which runs none of the user's code, at the speed that it has without the hook."""
    hook = sys.getprofile()
    if hook is None or hook not in _lone_hooks:
        return f()
    try:
        sys.setprofile(None)
        return f()
    finally:
        sys.setprofile(hook)
