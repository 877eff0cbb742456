"""`detect_nonfinite`: stopping at the operation that first makes a NaN or an infinity."""

from __future__ import annotations

import cmath
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any, TypeVar

from xpgrad.core import dtypes
from xpgrad.core.context import context, scoped
from xpgrad.core.errors import NonFiniteError, user_line
from xpgrad.core.hooks import Edge, Hook
from xpgrad.core.primitive import Primitive
from xpgrad.core.tree.structure import Flat
from xpgrad.core.tuples import TupleValue
from xpgrad.core.values import Concrete, Params, Value, literal
from xpgrad.ops.elementwise import where
from xpgrad.ops.indexing import Bounds, check
from xpgrad.ops.movement import cast
from xpgrad.ops.reduction import max_p
from xpgrad.transforms.ad.forward import Dual
from xpgrad.transforms.arguments import leaf_value
from xpgrad.transforms.batching import layers
from xpgrad.transforms.control_flow.base import ControlFlow

T = TypeVar("T")

#: Indexed by the integer that is checked, where zero means that all is well.
_FINDINGS = ("", "made an infinity", "made a NaN", "was given a NaN")


class _Finding(Bounds):
    """A check, so that it also works under `vmap` and inside loops and branches."""

    def enforce(self, least: int, greatest: int, line: str | None = None) -> None:
        if greatest:
            raise self.error(self.message.replace("{}", _FINDINGS[greatest], 1))


def _floating(x: Any) -> list[Value]:
    """The values that could be non-finite, among results or cotangents in any of their forms."""
    if isinstance(x, (TupleValue, dict)):
        x = x.parts if isinstance(x, TupleValue) else list(x.values())
    if isinstance(x, (list, tuple)):
        return [value for item in x for value in _floating(item)]
    return [x] if x is not None and x.size and dtypes.is_inexact(x.dtype) else []


def _floating_in(tree: Any) -> list[Value]:
    leaves = Flat(tree, stop=lambda x: isinstance(x, Value)).leaves
    return _floating(
        [x if isinstance(x, Value) else leaf_value(x) for x in leaves if type(x) is not int]
    )


def _tangents(values: Sequence[Value]) -> list[Value]:
    """The tangents of `values`, of every order, beneath whatever transforms wrap them."""
    found = [layer.tangent for x in values for layer in layers(x) if isinstance(layer, Dual)]
    return _floating([[tangent, _tangents([tangent])] for tangent in found])


def _nonfinite(x: Value) -> Value:
    x = x.detach()
    return (x - x).ne(0)


def _any(mask: Value) -> Value:
    axes = tuple(range(mask.ndim))
    return cast(max_p(cast(mask, dtypes.int8), axes=axes), dtypes.bool_) if axes else mask


def _check(out: Value, operands: Sequence[Value], pointwise: bool, message: str) -> None:
    """Raises if `out` has a NaN, or an infinity that no operand accounts for, as a mask's would."""
    suspect = _nonfinite(out)
    if isinstance(found := _any(suspect), Concrete) and not found.host(""):
        return
    none = literal(False, dtypes.bool_)
    causes = [_nonfinite(x) for x in operands]
    causes = [x if pointwise and x.shape == out.shape else _any(x) for x in causes]
    given = reduce(or_, [_any(x.ne(x)) for x in operands], none)
    zero, infinity, made, passed = (literal(n, dtypes.int64) for n in range(len(_FINDINGS)))
    finding = where(_any(suspect & ~reduce(or_, causes, none)), infinity, zero)
    finding = where(_any(out.ne(out)), where(given, passed, made), finding)
    check(finding, _Finding(0, 0, NonFiniteError, message))


def _check_tangents(results: list[Value], operands: list[Value], of: str, line: str) -> None:
    message = f"The derivative of {of} {{}} in forward mode ({line})."
    for x in _tangents(results):
        _check(x, _tangents(operands), False, message)


@dataclass
class _Subgraph:
    """The entries that one operation has put on one tape."""

    entries: set[int] = field(default_factory=set)
    #: The entries that those lead back to. The rest are the operation's results.
    sources: set[int] = field(default_factory=set)
    #: The cotangents of its results, and the entry that the backward pass has come to.
    _given: dict[int, list[Value]] = field(default_factory=dict)
    _reached: int = 0

    def reach(self, entry: int, cotangent: Any) -> list[Value]:
        """Notes that the backward pass is at `entry`. Returns its cotangents from outside."""
        if entry > self._reached:  # A pass goes downwards, so this is a new one.
            self._given.clear()
        self._reached = entry
        if entry not in self.sources:
            self._given[entry] = _floating(cotangent)
        return [x for given in self._given.values() for x in given]


@dataclass
class _Operation:
    """A primitive, or one of xpgrad's functions that is checked as a whole."""

    name: str
    line: str
    #: By the tape's level. What its own backward pass puts on an outer tape is part of it.
    subgraphs: dict[int, _Subgraph] = field(default_factory=dict)


class _Detector(Hook):
    """Checks the results of each operation, and the cotangents that leave it.

    It does not look inside: a formula may well pass through an infinity to a finite answer.
    """

    def __init__(self) -> None:
        self._running: _Operation | None = None
        #: The latest numbers that were too large for the dtype of the arrays they met.
        self._overflowed: deque[Value] = deque(maxlen=8)

    def note_literal(self, number: complex, value: Concrete) -> None:
        """A finite number that was rounded to infinity must not excuse an infinite result."""
        if dtypes.is_inexact(value.dtype) and cmath.isinf(value.data) and cmath.isfinite(number):
            self._overflowed.append(value)

    @contextmanager
    def _within(self, operation: _Operation) -> Iterator[None]:
        self.is_busy, self._running = True, operation
        try:
            yield
        finally:
            self.is_busy, self._running = False, None

    def run_primitive(self, op: Primitive, args: Sequence[Value], params: Params) -> Value:
        """Runs a primitive. If it only moves numbers, its gradient alone can be at fault."""
        with self._within(running := _Operation(params.get("name", op.name), user_line())):
            out = op(*args, **params)
            narrows = op.name == "cast" and out.dtype.itemsize <= args[0].dtype.itemsize
            if isinstance(op, ControlFlow):  # Its bodies hold the checks of their own values.
                _check_tangents(_floating(out), _floating(args), running.name, running.line)
            elif op.computes or op.multiple_results or narrows:
                self._examine(_floating(out), _floating(args), op.pointwise)
            return out

    def run_function(
        self, name: str, pointwise: bool, function: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> T:
        with self._within(_Operation(name, user_line())):
            # Read first, since it may write to a cell. A norm's infinite order is no operand.
            operands = _floating_in((args, kwargs | {"ord": None}))
            result = function(*args, **kwargs)
            self._examine(_floating_in(result), operands, pointwise)
            return result

    def _examine(self, results: list[Value], operands: list[Value], pointwise: bool) -> None:
        assert self._running is not None
        name, line = self._running.name, self._running.line
        operands = [x for x in operands if x not in self._overflowed]
        for x in results:
            _check(x, operands, pointwise, f"{name} {{}} ({line}).")
        _check_tangents(results, operands, name, line)

    def wrap_edges(self, level: int, entry: int, edges: Sequence[Edge]) -> Sequence[Edge]:
        """Wraps the pullbacks of a new entry, so that they name the running operation."""
        if (operation := self._running) is None:
            return edges
        subgraph = operation.subgraphs.setdefault(level, _Subgraph())
        subgraph.entries.add(entry)
        subgraph.sources.update(to for to, _ in edges)
        return [
            (to, _CheckedPullback(pullback, operation, subgraph, entry, to))
            for to, pullback in edges
        ]

    def accumulating(self, pullback: Callable[[Any], Any]) -> AbstractContextManager[None]:
        """A sum of cotangents inside one operation is not checked."""
        if isinstance(pullback, _CheckedPullback) and not pullback.leaves and not self.is_busy:
            return self._within(pullback.of)
        return nullcontext()


@dataclass
class _CheckedPullback:
    """A pullback from one entry to another, which is checked if it leaves its operation."""

    pullback: Callable[[Any], Any]
    of: _Operation
    subgraph: _Subgraph
    entry: int
    to: int

    @property
    def leaves(self) -> bool:
        return self.to not in self.subgraph.entries

    def __call__(self, cotangent: Any) -> Any:
        detector = context.hook  # A pullback may outlive the detector that guarded it.
        if not isinstance(detector, _Detector) or detector.is_busy:
            return self.pullback(cotangent)
        name, line = self.of.name, self.of.line
        with detector._within(self.of):
            given, result = self.subgraph.reach(self.entry, cotangent), self.pullback(cotangent)
            leaving = _floating(result) if self.leaves else []
            message = f"The gradient of {name} {{}} in the backward pass ({line})."
            for x in leaving:
                _check(x, given, False, message)
            _check_tangents(leaving, given, f"the gradient of {name}", line)
            return result


@contextmanager
def detect_nonfinite() -> Iterator[None]:
    """Inside it, the first NaN or new infinity raises `NonFiniteError`, naming its op and line.

    It covers values and derivatives, in this thread. An infinity that is written out or passed in,
    as in a mask, may pass. It waits for every operation, and jitted functions run op by op.
    """
    with scoped(hook=_Detector()):
        yield
