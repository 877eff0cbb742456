"""Primitives: the few operations that backends run and transforms understand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

from xpgrad.core import dtypes
from xpgrad.core.backend import Implementation
from xpgrad.core.context import context, scoped
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.errors import mismatch
from xpgrad.core.values import (
    PRIMITIVES,
    QUIET,
    Concrete,
    Derivatives,
    Flags,
    OwnParams,
    Trace,
    Value,
    Values,
)

Pullback: TypeAlias = Callable[[Value], Value]
V = TypeVar("V", bound=Value)


def unstaged() -> scoped:
    """Inside it, primitives on concrete values run at once, even while a graph is traced."""
    return scoped(staging=None)


def never_run(*args: object, **params: object) -> NoReturn:
    raise AssertionError("This primitive is expanded or lowered before any backend sees it")


def innermost(args: Values) -> Trace | None:
    """The trace with the highest level, which is the first to see an operation on `args`."""
    top = context.staging
    for arg in args:
        trace = arg.trace
        if trace is not None and (top is None or trace.level > top.level):
            top = trace
    return top


class Primitive:
    """An operation that backends run and transforms have rules for.

    `abstract_eval(*values, **params)` gives the result's shape and dtype. `impl(backend, *natives,
    **params)` computes it with the array API alone, so on any library. `batch(*values, **params)`
    is its rule for `vmap`, on operands that all have the batch dimension first. Subclasses add
    `jvp` and `vjp`.
    """

    #: Whether running it can raise, so that it must run even if nothing uses its result.
    can_raise = False
    #: Whether it matters when and how often it runs, so that equal applications are not merged.
    has_effect = False
    #: Whether it does arithmetic, and so works in float32 on operands of half precision.
    computes = True
    #: Whether each element of the result depends on the same element of the operands alone.
    pointwise = False
    #: Whether it has several results.
    multiple_results = False

    def __init__(
        self,
        name: str,
        abstract_eval: Callable[..., tuple[Shape, DType]],
        impl: Implementation,
        batch: Callable[..., Value] | None = None,
    ) -> None:
        self.batch = batch or self
        self.name = name
        self.abstract_eval = abstract_eval
        self.impl = impl
        PRIMITIVES[name] = self

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *args: Value, **params: Any) -> Value:
        if context.hook is not None and not context.hook.is_busy:
            return context.hook.run_primitive(self, args, params)
        if (top := innermost(args)) is None:
            return self.evaluate(args, params)
        return top.apply(self, args, params)

    def place(self, args: Values, params: OwnParams) -> Device:
        """The device of the result."""
        device = NOWHERE
        for arg in args:
            if arg.device is not device and arg.device is not NOWHERE:
                if device is not NOWHERE:
                    raise mismatch(f"{self.name} got arrays on {device} and on {arg.device}")
                device = arg.device
        return device

    def evaluate(self, args: Sequence[Any], params: OwnParams) -> Concrete:
        """Runs the primitive on concrete values."""
        device = self.place(args, params)
        backend = device.backend
        is_half = self.computes and args and dtypes.is_half(args[-1].dtype)
        if is_half and not backend.takes_half(self):
            out: Concrete = self.in_float32(
                lambda op, *xs, **options: op.evaluate(xs, options), args, params
            )
            return out
        shape, dtype = self.abstract_eval(*args, **params)
        operands = [a.data if a.device is device else backend.adopt(self, a.data) for a in args]
        return Concrete(QUIET.copy().run(backend.run, self, operands, params), shape, dtype, device)

    def in_float32(self, apply: Callable[..., V], args: Sequence[V], params: OwnParams) -> V:
        """Computes on half-precision operands in float32, through `apply`, and rounds once."""
        half, cast = args[-1].dtype, PRIMITIVES["cast"]
        wide = [apply(cast, x, dtype=dtypes.float32) if x.dtype is half else x for x in args]
        out = apply(self, *wide, **params)
        return apply(cast, out, dtype=half) if out.dtype is dtypes.float32 else out

    def batched(self, size: int, args: Values, mapped: Flags, params: OwnParams) -> Value:
        """Applies it to a batch of `size`. The `mapped` operands have the batch dimension first."""
        broadcast = PRIMITIVES["broadcast"]
        operands = [
            x if has else broadcast(x, shape=(size, *x.shape)) for x, has in zip(args, mapped)
        ]
        return self.batch(*operands, **params)

    def jvp(
        self, tangents: Derivatives, out: Value, args: Values, params: OwnParams
    ) -> Value | None:
        """The tangent of `out`. None stands for zero, there and in `tangents`."""
        return None

    def vjp(self, index: int, out: Value, args: Values, params: OwnParams) -> Pullback | None:
        """The map from the cotangent of `out` to that of one operand, or None if it is zero.

        What the pullback closes over is kept until the backward pass, and nothing else is.
        """
        return None
