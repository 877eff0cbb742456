"""Where each recorded primitive came from: the user's line, the public function, the layer."""

from __future__ import annotations

import functools
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from xpgrad import nn, random, xp
from xpgrad.core.context import context
from xpgrad.core.errors import is_ours, line_of
from xpgrad.core.hooks import Edge, Hook
from xpgrad.core.interrupts import block
from xpgrad.core.primitive import Primitive
from xpgrad.core.values import Params, Value
from xpgrad.graph import GraphTrace, Node
from xpgrad.transforms.batching import layers
from xpgrad.transforms.checkpoint import run_checkpointed
from xpgrad.transforms.control_flow.base import ControlFlow
from xpgrad.transforms.control_flow.branches import cond, switch
from xpgrad.transforms.control_flow.loops import fori_loop, while_loop
from xpgrad.transforms.control_flow.scan import scan
from xpgrad.transforms.custom.primitives import Custom
from xpgrad.transforms.staging import StagingTrace

_INDEXING = ("__getitem__", "__setitem__")
_NESTING = {
    run_checkpointed.__code__: "checkpoint",
    **{f.__code__: f.__name__ for f in (scan, cond, switch, while_loop, fori_loop)},
}


class SourceLine(str):
    """A source line with context. Graphs pass lines on, so it survives `scan` and the like."""

    #: The public or custom function that was running.
    function = ""
    #: The modules that were running, the innermost first.
    modules: Sequence[nn.Module] = ()
    #: The loop, branch or `checkpoint` that it was in, and the line that called that.
    around: tuple[str, str] | None = None
    #: Whether it ran in the backward pass.
    backward = False
    #: Whether it was part of a rule for derivatives, in either pass.
    in_rule = False

    def reversed(self) -> SourceLine:
        origin = SourceLine(self)
        vars(origin).update(vars(self), backward=True, in_rule=True)
        return origin

    @property
    def layer(self) -> str:
        """The innermost module, as in ``blocks.0.norm (LayerNorm)``."""
        if not self.modules:
            return ""
        inner, paths = self.modules[0], self.modules[-1].named_modules()
        path = next((path for path, module in paths if module is inner), "")
        return f"{path} ({type(inner).__name__})" if path else type(inner).__name__


@functools.cache
def _public() -> dict[CodeType, list[tuple[str, dict[str, Any]]]]:
    """The public functions by their code. Those that share it differ in what they close over."""
    found: dict[CodeType, list[tuple[str, dict[str, Any]]]] = {}
    for space in (xp, xp.linalg, xp.fft, xp.special, nn, random):
        for name, member in vars(space).items():
            if name in space.__all__ and isinstance(member, FunctionType):
                function = inspect.unwrap(member)
                cells = zip(function.__code__.co_freevars, function.__closure__ or ())
                closed = {variable: cell.cell_contents for variable, cell in cells}
                found.setdefault(function.__code__, []).append((name, closed))
    return found


def _name_of(frame: FrameType) -> str:
    for name, closed in _public().get(frame.f_code, ()):
        if all(frame.f_locals.get(variable) is x for variable, x in closed.items()):
            return name
    return frame.f_code.co_name if frame.f_code.co_name in _INDEXING else ""


def origin_in(frames: Iterable[FrameType], default: str) -> SourceLine:
    """The provenance of what runs in `frames`, which are given innermost first.

    The function is the outermost public one that the innermost layer, or the user, called.
    """
    function, is_inside, nested, around, line = "", True, "", None, ""
    modules: list[nn.Module] = []
    for frame in frames:
        if frame.f_code is nn.Module.__call__.__code__:
            modules.append(frame.f_locals["self"])
            if is_inside:
                function, is_inside = function or type(modules[0]).__name__, False
        elif not is_ours(frame):
            is_inside, line = False, line or line_of(frame)
            if nested and around is None:
                around = nested, line_of(frame)
        elif frame.f_code in _NESTING:
            nested = nested or _NESTING[frame.f_code]
        elif is_inside:
            function = _name_of(frame) or function
    origin = SourceLine(line or "unknown line")
    origin.function, origin.modules, origin.around = function or default, modules, around
    return origin


def callers() -> Iterator[FrameType]:
    """The stack, from the innermost frame outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _here(op: Primitive, params: Params) -> SourceLine:
    origin = origin_in(callers(), op.name)
    origin.function, origin.in_rule = params.get("name") or origin.function, isinstance(op, Custom)
    return origin


class TransformedOp(NamedTuple):
    """A primitive as a transform inside the function saw it."""

    op: Primitive
    args: Sequence[Value]
    params: Params
    origin: SourceLine


def _has_numbers(x: Value) -> bool:
    return isinstance(x, Node) and x.known is not None and not isinstance(x.trace, StagingTrace)


class ProvenanceTracker(Hook):
    """Watches a run, and gives each node a `SourceLine`."""

    def __init__(self) -> None:
        #: That of the running operation, for nodes that have only a plain line.
        self.origin = SourceLine("unknown line")
        #: The first two of each primitive, or of each loop or branch, under each mix of transforms.
        self.transformed: list[TransformedOp] = []
        self._counts: Counter[object] = Counter()

    def current(self) -> SourceLine:
        line = getattr(context.staging, "line", None)
        return line if isinstance(line, SourceLine) else self.origin

    @block
    def _at(self, origin: SourceLine) -> Iterator[None]:
        trace, before = context.staging, self.origin
        if not isinstance(trace, GraphTrace):
            yield
            return
        line, trace.line, self.origin = trace.line, origin, origin
        try:
            yield
        finally:
            trace.line, self.origin = line, before

    def run_primitive(self, op: Primitive, args: Sequence[Value], params: Params) -> Value:
        is_known = getattr(context.staging, "line", None) is not None or self.origin.backward
        origin = self.current() if is_known else _here(op, params)
        self.is_busy = True
        try:
            with self._at(origin):
                out = op(*args, **params)
        finally:
            self.is_busy = False
        self._notice(TransformedOp(op, args, params, origin))
        return out

    def _notice(self, seen: TransformedOp) -> None:
        stacks = [layers(x) for x in seen.args]
        wrappers = tuple(tuple(map(type, stack[:-1])) for stack in stacks)
        # The body of a scan, say, has no numbers while it is traced.
        bases = (stack[-1] for stack in stacks)
        if any(wrappers) and all(x.size and (x.trace is None or _has_numbers(x)) for x in bases):
            name = str(seen.origin) if isinstance(seen.op, ControlFlow) else seen.params.get("name")
            key = seen.op, name, wrappers
            self._counts[key] += 1
            self.transformed += [seen] * (self._counts[key] <= 2)

    def wrap_edges(self, level: int, entry: int, edges: Sequence[Edge]) -> Sequence[Edge]:
        origin = self.current().reversed()

        def pull(pullback: Callable[[Any], Any], cotangent: Any) -> Any:
            with self._at(origin):
                return pullback(cotangent)

        return [(to, functools.partial(pull, way)) for to, way in edges]
