"""`detect_nonfinite`: stopping at the operation that first makes a NaN or an infinity."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from operator import or_
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.context import context
from xpgrad.core.errors import NonFiniteError, user_line
from xpgrad.core.multiple import Bundle
from xpgrad.core.primitive import Primitive
from xpgrad.core.values import Concrete, Params, Value, literal
from xpgrad.ops.elementwise import where
from xpgrad.ops.indexing import Bounds, check
from xpgrad.ops.movement import cast
from xpgrad.ops.reduction import max_p
from xpgrad.transforms.differential import Differential
from xpgrad.transforms.forward import Dual
from xpgrad.transforms.tape import WayBack

#: By the number that a check sees. Zero is for none of them.
_FINDINGS = ("", "made an infinity", "made a NaN", "was given a NaN")


class _Finding(Bounds):
    """As a check, it holds in every lane of `vmap` and in every step of `scan`."""

    def enforce(self, least: int, greatest: int, line: str | None = None) -> None:
        if greatest:
            raise self.error(self.message.replace("{}", _FINDINGS[greatest], 1))


def _floating(x: Any) -> list[Value]:
    """The values that could be non-finite, among results or cotangents in any of their forms."""
    if isinstance(x, (Bundle, dict)):
        x = x.parts if isinstance(x, Bundle) else list(x.values())
    if isinstance(x, (list, tuple)):
        return [value for item in x for value in _floating(item)]
    return [x] if x is not None and x.size and dtypes.is_inexact(x.dtype) else []


def _tangents(values: Sequence[Value]) -> list[Value]:
    found = []
    for x in values:
        while isinstance(x, Differential):
            found += [x.tangent] if isinstance(x, Dual) else []
            x = x.primal
    return _floating(found)


def _nonfinite(x: Value) -> Value:
    x = x.detach()
    return (x - x).ne(0)


def _any(mask: Value) -> Value:
    axes = tuple(range(mask.ndim))
    return cast(max_p(cast(mask, dtypes.int8), axes=axes), dtypes.bool_) if axes else mask


def _judge(out: Value, operands: Sequence[Value], by_element: bool, message: str) -> None:
    """Raises if `out` has a NaN, or an infinity that no operand accounts for, as a mask's would."""
    suspect = _nonfinite(out)
    if isinstance(found := _any(suspect), Concrete) and not found.host(""):
        return
    none = literal(False, dtypes.bool_)
    causes = [_nonfinite(x) if by_element else _any(_nonfinite(x)) for x in operands]
    given = reduce(or_, [_any(x.ne(x)) for x in operands], none)
    zero, infinity, made, passed = (literal(n, dtypes.int64) for n in range(len(_FINDINGS)))
    finding = where(_any(suspect & ~reduce(or_, causes, none)), infinity, zero)
    finding = where(_any(out.ne(out)), where(given, passed, made), finding)
    check(finding, _Finding(0, 0, NonFiniteError, message))


class Detector:
    """Examines the result of each operation and of each pullback.

    It does not look inside them: a rule may well pass through an infinity to a finite derivative.
    """

    def __init__(self) -> None:
        #: The name and the user's line of the operation that is under way.
        self.inside: tuple[str, str] | None = None

    @contextmanager
    def _within(self, name: str, line: str) -> Iterator[None]:
        self.inside = name, line
        try:
            yield
        finally:
            self.inside = None

    def apply(self, op: Primitive, args: Sequence[Value], params: Params) -> Value:
        name, line = params.get("name", op.name), user_line()
        with self._within(name, line):
            out = Primitive.__call__(op, *args, **params)
            narrows = name == "cast" and out.dtype.itemsize <= args[0].dtype.itemsize
            if op.computes or op.multiple or narrows:
                operands, results = _floating(args), _floating(out)
                for x in results:
                    _judge(x, operands, op.pointwise, f"{name} {{}} ({line}).")
                message = f"The derivative of {name} {{}} in forward mode ({line})."
                for x in _tangents(results):
                    _judge(x, _tangents(operands), False, message)
            return out

    def guarded(self, ways_back: Sequence[WayBack]) -> Sequence[WayBack]:
        """The pullbacks of the operation under way, which will name it and its line."""
        if self.inside is None:
            return ways_back
        return [(entry, partial(_pull, pullback, *self.inside)) for entry, pullback in ways_back]


def _pull(pullback: Callable[[Any], Any], name: str, line: str, cotangent: Any) -> Any:
    detector = context.detector
    if detector is None or detector.inside:
        return pullback(cotangent)
    with detector._within(name, line):
        result = pullback(cotangent)
        message = f"The gradient of {name} {{}} in the backward pass ({line})."
        for x in _floating(result):
            _judge(x, _floating(cotangent), False, message)
        return result


@contextmanager
def detect_nonfinite() -> Iterator[None]:
    """Inside it, the first NaN or new infinity raises `NonFiniteError`, naming its op and line.

    It covers values and derivatives, in this thread. An infinity that is written out or passed in,
    as in a mask, may pass. It waits for every operation, and jitted functions run op by op.
    """
    outer, context.detector = context.detector, Detector()
    try:
        yield
    finally:
        context.detector = outer
