"""The operators and methods of arrays and cells, composed from the namespace's functions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from inspect import signature
from typing import Any, TypeAlias

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.errors import TraceError, located
from xpgrad.core.methods import ArrayMethods
from xpgrad.core.numbers import Number
from xpgrad.core.public import with_parameters
from xpgrad.core.transactions.sharing import modifying
from xpgrad.ops.movement import cast
from xpgrad.xp import (
    _creation,
    _dispatch,
    _dtypes,
    _elementwise as ew,
    _hints,
    _indexing,
    _linalg,
    _manipulation,
    _numpy,
    _repetition,
    _scalars,
    _sets,
    _statistics,
)
from xpgrad.xp._scalars import as_numpy, scalar_op
from xpgrad.xp.operands import Axis, Operand, array, as_ints, is_operand, is_weak

VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)

_Operator: TypeAlias = Callable[[Any, Operand], Array]


def _unary(function: Callable[..., Array], plain: Callable[..., Any]) -> Callable[[Any], Array]:
    return lambda self: scalar_op(function, plain, self) if self._weak else function(self)


def _binary(
    function: Callable[..., Array], plain: Callable[..., Any], swap: bool = False
) -> _Operator:
    def method(self: Any, other: Operand) -> Any:
        if not is_operand(other):
            return NotImplemented
        first, second = (other, self) if swap else (self, other)
        if self._weak and is_weak(other):
            return scalar_op(function, plain, first, second)
        return function(first, second)

    return method


def _in_place(function: Callable[..., Array]) -> Callable[[Any, Operand], Any]:
    def method(self: Any, other: Operand) -> Any:
        if self._weak or not is_operand(other):  # Python then falls back to the plain operator.
            return NotImplemented
        value = function(self, other)._read()
        if value.shape != self.shape:
            problem = f"In place, {function.__name__} cannot turn {self.shape} into {value.shape}"
            raise ValueError(located(problem))
        if dtypes.outranks(value.dtype, self.dtype):
            problem = f"In place, {function.__name__} cannot turn {self.dtype} into {value.dtype}"
            raise TypeError(located(problem))
        self._write(cast(value, self.dtype))
        return self

    return modifying(method)


def _operators(
    function: Callable[..., Array], plain: Callable[..., Any]
) -> tuple[_Operator, _Operator, Callable[[Any, Operand], Any]]:
    return _binary(function, plain), _binary(function, plain, swap=True), _in_place(function)


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    """A reduction with the arguments of NumPy's method, through which `np.sum` and others call."""
    name, own = function.__name__, function.__kwdefaults__ or {}
    declared = list(signature(getattr(ArrayMethods, name)).parameters.values())[1:]
    shown = [x.replace(annotation=x.empty) for x in declared if x.kind is not x.KEYWORD_ONLY]
    by_position = [x.name for x in shown]

    def method(self: Any, *args: Any, **options: Any) -> Array:
        if len(args) > len(by_position) or not options.keys().isdisjoint(by_position[: len(args)]):
            raise TypeError(located(f"{name} takes each of {by_position} at most once"))
        options.update(zip(by_position, args))
        dtype = options.pop("dtype", None)
        if options.pop("out", None) is not None:
            raise TypeError(located(f"{name} has no out argument"))
        if "ddof" in options:
            options["correction"] = options.pop("ddof")
        if dtype is None:
            return function(self, **options)
        if "dtype" in own and dtypes.canonical(dtype) is not dtypes.bool_:
            options["dtype"] = dtype
        return _dtypes.astype(function(_dtypes.astype(self, dtype), **options), dtype)

    method.__name__, method.__doc__ = function.__name__, function.__doc__
    return with_parameters(method, shown)


def _require_c_order(name: str, order: str) -> None:
    if order != "C":
        problem = f"{name} takes only the order 'C', got {order!r}"
        raise TypeError(located(problem, "To go by columns, transpose first."))


class Methods(ArrayMethods):
    """It inherits the declarations so that a type checker compares the two."""

    __slots__ = ()

    __add__, __radd__, __iadd__ = _operators(ew.add, operator.add)
    __sub__, __rsub__, __isub__ = _operators(ew.subtract, operator.sub)
    __mul__, __rmul__, __imul__ = _operators(ew.multiply, operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(ew.divide, operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(ew.floor_divide, operator.floordiv)
    __mod__, __rmod__, __imod__ = _operators(ew.remainder, operator.mod)
    __pow__, __rpow__, __ipow__ = _operators(ew.pow, operator.pow)
    __matmul__, __rmatmul__, __imatmul__ = _operators(_linalg.matmul, operator.matmul)
    __and__, __rand__, __iand__ = _operators(ew.bitwise_and, operator.and_)
    __or__, __ror__, __ior__ = _operators(ew.bitwise_or, operator.or_)
    __xor__, __rxor__, __ixor__ = _operators(ew.bitwise_xor, operator.xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(ew.bitwise_left_shift, operator.lshift)
    __rshift__, __rrshift__, __irshift__ = _operators(ew.bitwise_right_shift, operator.rshift)
    __lt__ = _binary(ew.less, operator.lt)
    __le__ = _binary(ew.less_equal, operator.le)
    __gt__ = _binary(ew.greater, operator.gt)
    __ge__ = _binary(ew.greater_equal, operator.ge)
    __eq__: Any = _binary(ew.equal, operator.eq)
    __ne__: Any = _binary(ew.not_equal, operator.ne)
    __neg__ = _unary(ew.negative, operator.neg)
    __pos__ = _unary(ew.positive, operator.pos)
    __abs__ = _unary(ew.abs, operator.abs)
    __invert__ = _unary(ew.bitwise_invert, operator.invert)

    sum, prod = _reduction(_statistics.sum), _reduction(_statistics.prod)
    max, min = _reduction(_statistics.max), _reduction(_statistics.min)
    any, all = _reduction(_statistics.any), _reduction(_statistics.all)
    argmax, argmin = _reduction(_statistics.argmax), _reduction(_statistics.argmin)
    mean, var, std = map(_reduction, (_statistics.mean, _statistics.var, _statistics.std))
    cumsum, cumprod, argsort = _numpy.cumsum, _numpy.cumprod, _numpy.argsort
    diagonal, trace, dot = _numpy.diagonal, _numpy.trace, _numpy.dot
    swapaxes, round, nonzero = _numpy.swapaxes, _numpy.round, _indexing.nonzero

    def __getitem__(self, key: Any) -> Array:
        return _indexing.getitem(self, key)

    @modifying
    def __setitem__(self: Any, key: Any, value: Operand) -> None:
        _indexing.setitem(self, key, value)

    def __contains__(self, item: Operand) -> bool:
        return bool(_statistics.any(ew.equal(self, item)))

    @property
    def real(self) -> Array:
        return _unary(ew.real, np.real)(self)

    @real.setter
    def real(self, value: Operand) -> None:
        ew.real(self)[...] = value

    @property
    def imag(self) -> Array:
        return _unary(ew.imag, np.imag)(self)

    @imag.setter
    def imag(self, value: Operand) -> None:
        ew.imag(self)[...] = value

    conj = conjugate = _unary(ew.conj, operator.methodcaller("conjugate"))

    @property
    def mT(self) -> Array:
        return _manipulation.matrix_transpose(self)

    def transpose(self: Any, *axes: Any) -> Array:
        order = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if order is None else as_ints(order)
        return _manipulation.permute_dims(self, order)

    def reshape(self, *shape: Any, order: str = "C") -> Array:
        _require_c_order("reshape", order)
        return _manipulation.reshape(self, shape[0] if len(shape) == 1 else shape)

    def ravel(self, order: str = "C") -> Array:
        _require_c_order("ravel", order)
        return _manipulation.reshape(self, -1)

    def flatten(self, order: str = "C") -> Array:
        _require_c_order("flatten", order)
        return _manipulation.reshape(self, -1, copy=True)

    def squeeze(self, axis: Axis = None) -> Array:
        return _manipulation.squeeze(self, axis)

    def astype(self, dtype: Any, *, copy: bool = True) -> Array:
        return _dtypes.astype(self, dtype, copy=copy)

    def copy(self, order: str = "C") -> Array:
        return _creation.asarray(self, copy=True)

    def clip(self, min: Operand = None, max: Operand = None, out: None = None) -> Array:
        if out is not None:
            raise TypeError(located("clip has no out argument"))
        return ew.clip(self, min, max)

    def take(self, indices: Operand, axis: int | None = None) -> Array:
        return _indexing.take(self, indices, axis=axis)

    def repeat(self, repeats: Operand, axis: int | None = None) -> Array:
        return _repetition.repeat(self, repeats, axis=axis)

    def searchsorted(self, v: Operand, side: str = "left", sorter: Operand = None) -> Array:
        return _sets.searchsorted(self, v, side=side, sorter=sorter)

    def sort(self, axis: int = -1) -> None:
        self[...] = _indexing.sort(self, axis=axis)

    def to_device(self, device: Any, /, *, stream: None = None) -> Array:
        if stream is not None:
            raise ValueError(located("to_device takes no stream"))
        return _creation.asarray(array(self), device=device)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version is not None and api_version not in VERSIONS:
            raise ValueError(f"xpgrad does not follow version {api_version} of the standard")
        return _dispatch.namespace()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Operand, **options: Any) -> Any:
        """Takes NumPy's and CuPy's ufuncs, and their operators with a native array on the left."""
        name = ufunc.__name__.removeprefix("cupy_")
        function = _dispatch.ufunc_named(name)
        if "out" in options:
            problem = "A native array cannot take the result of an operation on an xg.Array"
            raise TraceError(located(problem, "Write a = a + x, or lift it first with xp.asarray."))
        if function and name == "vecdot" and method == "__call__" and options.keys() == {"axis"}:
            return function(*inputs, **options)
        if function is None or method != "__call__" or options:
            call = name if method == "__call__" else f"{name}.{method}"
            _dispatch.refuse(f"this call of {call}", inputs)
        if isinstance(self, Number) and ufunc in _COMPARISONS and type(inputs[0]) is np.ndarray:
            # On the left of a comparison, a NumPy scalar turns itself into a 0-d array.
            inputs = inputs if inputs[0].ndim else (inputs[0][()], inputs[1])
        if all(map(is_weak, inputs)) and isinstance(ufunc, np.ufunc):
            return scalar_op(function, ufunc, *inputs)
        return function(*inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if isinstance(self, Number):
            return as_numpy(lambda *a, **k: _dispatch.call(function, a, k), function, args, options)
        return _dispatch.call(function, args, options)


def install() -> None:
    """Gives these methods to arrays and cells, which are defined before any primitive is."""
    for name, member in {**vars(Methods), **_hints.MEMBERS}.items():
        if name not in ("__module__", "__doc__", "__slots__"):
            if (declared := vars(ArrayMethods).get(name)) and declared.__doc__:
                member.__doc__ = declared.__doc__
            setattr(ArrayMethods, name, member)
    _scalars.install()
