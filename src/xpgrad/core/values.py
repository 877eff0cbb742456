"""Values: the immutable arrays that primitives and transforms work on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import copy_context
from threading import get_ident
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from xpgrad.core.backend import Native
from xpgrad.core.context import context, scoped
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.scopes import Scope, refusal, scopes

if TYPE_CHECKING:
    from xpgrad.core.composite import Composite
    from xpgrad.core.primitive import Primitive

#: The parameters of any primitive, as an interpreter passes them on.
Params: TypeAlias = dict[str, Any]
#: The same in a rule that subclasses override. Each narrows it to a `TypedDict` of its own.
OwnParams: TypeAlias = Any

#: Every primitive by name. The operators below find theirs here.
PRIMITIVES: dict[str, Primitive] = {}

#: NumPy warns of overflow and division by zero, which neither a GPU nor compiled code does.
#: Running in a copy of this context silences it, at a tenth of the cost of `numpy.errstate`.
QUIET = copy_context()
QUIET.run(np.seterr, all="ignore")


def _operator(name: str, swap: bool = False) -> Callable[[Value, Value | float], Value]:
    def method(self: Value, other: Value | float) -> Value:
        if not isinstance(other, Value):
            other = literal(other, self.dtype)
        return PRIMITIVES[name](other, self) if swap else PRIMITIVES[name](self, other)

    return method


class Value:
    """An immutable array.

    Its operators apply primitives directly: they neither promote nor broadcast, except that
    a 0-d value or a Python number may stand for a whole array.
    """

    __slots__ = ("device", "dtype", "shape")
    shape: Shape
    dtype: DType
    device: Device
    trace: Trace | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def carries_derivative(self) -> bool:
        return False

    @property
    def lost_derivative(self) -> bool:
        """Whether it depends on a cell write that dropped a derivative."""
        return False

    @property
    def batched_at(self) -> int:
        """The level of the innermost `vmap` that batches it, or 0."""
        return 0

    @property
    def is_traced(self) -> bool:
        """Whether it belongs to a transform that is running."""
        return self.trace is not None and self.trace.running

    def detach(self) -> Value:
        """The same numbers, constant to every derivative that is being taken."""
        return self

    def concrete(self, purpose: str) -> Concrete:
        """Its numbers. Raises a `TraceError` that names `purpose` if they are unknown."""
        raise NotImplementedError

    def host(self, purpose: str) -> Native:
        """The numbers as a new NumPy array."""
        value = self.concrete(purpose)
        return value.device.backend.download(value.data)

    def __neg__(self) -> Value:
        return PRIMITIVES["negative"](self)

    def __invert__(self) -> Value:
        return PRIMITIVES["bitwise_invert"](self)

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __pow__, __and__, __or__ = _operator("pow"), _operator("bitwise_and"), _operator("bitwise_or")
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)
    # `==` stays identity, so that values can be keys.
    eq, ne = _operator("equal"), _operator("not_equal")


Values: TypeAlias = Sequence[Value]
#: Tangents or cotangents, where None stands for zero.
Derivatives: TypeAlias = Sequence[Value | None]
#: One for each operand or result.
Flags: TypeAlias = Sequence[bool]


class Concrete(Value):
    """A value held in a native array that nothing will ever write to."""

    __slots__ = ("data",)

    def __init__(self, data: Native, shape: Shape, dtype: DType, device: Device) -> None:
        self.data = data
        self.shape = shape
        self.dtype = dtype
        self.device = device

    def concrete(self, purpose: str) -> Concrete:
        return self

    def copy(self) -> Native:
        """The numbers as a new array of the device's library."""
        return self.device.backend.copy(self.data)


class Wrapper(Value):
    """A tracer: a value that one trace follows. Once that ends, it acts as its primal."""

    __slots__ = ("primal", "trace")
    trace: Trace

    def __init__(self, trace: Trace, primal: Value) -> None:
        self.trace = trace
        self.primal = primal
        self.shape, self.dtype, self.device = primal.shape, primal.dtype, primal.device

    @property
    def carries_derivative(self) -> bool:
        return self.primal.carries_derivative

    @property
    def lost_derivative(self) -> bool:
        return self.primal.lost_derivative

    @property
    def batched_at(self) -> int:
        return self.primal.batched_at

    @property
    def is_traced(self) -> bool:
        return self.trace.running or self.primal.is_traced

    def detach(self) -> Value:
        return self.primal.detach()

    def concrete(self, purpose: str) -> Concrete:
        if not context.level and (self.carries_derivative or self.lost_derivative):
            raise refusal(f"{purpose} would drop a derivative that another thread is taking")
        return self.primal.concrete(purpose)

    def host(self, purpose: str) -> Native:
        return self.primal.host(purpose)


def literal(number: Any, dtype: DType) -> Concrete:
    """A number as a 0-d value of `dtype` that belongs to no device."""
    return Concrete(QUIET.copy().run(dtype.type, number), (), dtype, NOWHERE)


def is_literal(value: Value) -> bool:
    return type(value) is Concrete and value.device is NOWHERE and not value.shape


def from_host(array: Native, dtype: DType) -> Concrete:
    """Host data as a value that belongs to no device."""
    data = np.array(array, dtype=dtype)
    return Concrete(data, data.shape, dtype, NOWHERE)


def from_native(array: Native, device: Device) -> Concrete:
    """A copy of an array that its owner may still write to."""
    backend = device.backend
    shape, dtype = backend.describe(array)
    return Concrete(backend.copy(array), shape, dtype, device)


_levels = itertools.count(1)


class Trace:
    """One run of a transform: an interpreter of primitives on the values that belong to it."""

    #: Whether the trace serves a single call. Only under `jit` is one reused.
    once = True
    #: Whether it traces a loop body, once for all iterations.
    repeats = False
    #: Whether another thread has worked on its arrays.
    is_shared = False
    #: The first error of a worker thread, which this trace raises when it ends.
    failure: Exception | None = None
    #: Whether what it records will be transposed, and so has to be visibly linear.
    is_transposed = False
    #: Whether `opt.scale` has multiplied something whose derivative it follows.
    is_scaled = False

    def __init__(self) -> None:
        self.level = next(_levels)
        self.running = False

    def apply(self, op: Primitive, args: tuple[Value, ...], params: Params) -> Value:
        raise NotImplementedError

    def decomposes(self, op: Composite, args: tuple[Value, ...], params: Params) -> bool:
        """Whether this trace sees the decomposition of `op`, instead of `op` itself."""
        return True

    def store(self, value: Value, line: str) -> Value:
        """Returns `value` without its derivative, for a cell that is written at `line`."""
        return value.detach()

    def run(self) -> AbstractContextManager[object]:
        """Inside it, this is the thread's innermost transform."""
        return Running(self)


class Running(scoped):
    """The block in which a trace runs, with `changes` to the context."""

    def __init__(self, trace: Trace, **changes: object) -> None:
        super().__init__(level=trace.level, **changes)
        self._trace = trace

    def __enter__(self) -> Self:
        trace = self._trace
        super().__enter__()
        trace.running, is_batched = True, bool(context.batch_indices)
        scopes[trace.level] = Scope(
            trace, get_ident(), context.transaction, is_batched, context.parent_levels, {}
        )
        return self

    def _restore(self) -> None:
        super()._restore()
        self._trace.running = False
        scopes.pop(self._trace.level, None)

    def _leave(self, error: BaseException | None) -> None:
        self._restore()
        failure = self._trace.failure
        # A worker's failure comes first, since an error in this thread only followed from it.
        if failure is not None and (error is None or isinstance(error, Exception)):
            raise failure from failure.__cause__
