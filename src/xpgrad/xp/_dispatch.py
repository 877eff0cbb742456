"""What NumPy's ufuncs and functions do when they are given an `xg.Array`."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

from xpgrad.core.box import Box
from xpgrad.core.errors import located
from xpgrad.xp import _numpy
from xpgrad.xp.operands import Axis, Operand, array

Function: TypeAlias = Callable[..., Any]

_UFUNC_NAMES = {
    **{f"arc{name}": f"a{name}" for name in ["sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"]},
    "absolute": "abs",
    "conjugate": "conj",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "power": "pow",
    "right_shift": "bitwise_right_shift",
    "true_divide": "divide",
}
_OTHER_UFUNCS: dict[str, Function] = {
    "fabs": lambda x: namespace().copysign(x, 1.0),
    "rint": lambda x: namespace().round(x * 1.0),
    "exp2": lambda x: 2.0**x,
    **dict.fromkeys(["deg2rad", "radians"], lambda x: x * (math.pi / 180)),
    **dict.fromkeys(["rad2deg", "degrees"], lambda x: x * (180 / math.pi)),
}

#: Functions of `xp` that mean the same in NumPy, by the options that it takes by position.
#: A dot stands for each argument before those.
_STANDARD = {
    "": """
        astype broadcast_arrays broadcast_to can_cast cumulative_prod cumulative_sum expand_dims
        full_like imag isin matrix_transpose meshgrid moveaxis nonzero pad real reshape result_type
        squeeze tile unique_all unique_counts unique_inverse unique_values unstack
        linalg.cholesky linalg.cross linalg.det linalg.diagonal linalg.eig linalg.eigvals linalg.inv
        linalg.matmul linalg.matrix_norm linalg.matrix_power linalg.matrix_transpose linalg.outer
        linalg.slogdet linalg.solve linalg.svdvals linalg.tensordot linalg.trace linalg.vecdot
        linalg.vector_norm
    """,
    ". dtype": "zeros_like ones_like empty_like",
    ". axis": "count_nonzero flip",
    ". . axis": "repeat roll take take_along_axis",
    ". k": "tril triu",
    ". n axis prepend append": "diff",
    ". . side sorter": "searchsorted",
    ". . axes": "tensordot",
    ". n axis norm": "fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft",
    ". s axes norm": "fft.fftn fft.ifftn fft.rfftn fft.irfftn",
    ". axes": "fft.fftshift fft.ifftshift",
}
_METHODS = (
    *("all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var"),
    *("copy", "ravel"),
)
OWN = (
    *("angle", "append", "argsort", "array_equal", "atleast_1d", "atleast_2d", "column_stack"),
    *("cumprod", "cumsum", "diag", "diagonal", "dot", "hstack", "inner", "isclose", "outer"),
    *("round", "size", "sort", "split", "swapaxes", "trace", "vdot", "vstack", "where", "allclose"),
)


def namespace() -> Any:
    return sys.modules["xpgrad.xp"]


def ufunc_named(name: str) -> Function | None:
    """Our function for a ufunc of NumPy, CuPy or SciPy."""
    xp, name = namespace(), _UFUNC_NAMES.get(name, name)
    return getattr(xp, name, None) or _OTHER_UFUNCS.get(name) or getattr(xp.special, name, None)


def _standard(path: str, names: str, **defaults: Any) -> Function:
    options = [name for name in names.split() if name != "."]

    def call(*args: Any, **given: Any) -> Any:
        count = names.count(".") or len(args)
        if len(args) > count + len(options):
            raise TypeError(located(f"On an xg.Array, {path} has only the options {options}"))
        function = functools.reduce(getattr, path.split("."), namespace())
        return function(*args[:count], **defaults | dict(zip(options, args[count:])) | given)

    return call


def _method(name: str) -> Function:
    return lambda a, *args, **options: getattr(array(a), name)(*args, **options)


def _clip(a: Operand, a_min: Operand = None, a_max: Operand = None, **bounds: Operand) -> Any:
    return namespace().clip(a, **{"min": a_min, "max": a_max} | bounds)


def _norm(x: Operand, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Any:
    linalg, x = namespace().linalg, array(x)
    axes = tuple(range(x.ndim)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    if ord is None or len(axes) == 1:
        return linalg.vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    norms = linalg.matrix_norm(namespace().moveaxis(x, axes, (-2, -1)), ord=ord)
    return namespace().expand_dims(norms, axes) if keepdims else norms


def _joining(name: str) -> Function:
    """To NumPy, an array is the list of its rows."""
    join = _standard(name, ". axis")
    return lambda arrays, *args, **options: join(list(arrays), *args, **options)


def _of_triangle(name: str) -> Function:
    def call(a: Operand, UPLO: str = "L") -> Any:
        if UPLO.upper() not in ("L", "U"):
            raise ValueError(located(f"UPLO must be 'L' or 'U', got {UPLO!r}"))
        return getattr(namespace().linalg, name)(a if UPLO.upper() == "L" else a.mT.conj())

    return call


def _matrix_rank(a: Operand, tol: Operand = None, *, rtol: Operand = None) -> Any:
    xp = namespace()
    if tol is None:
        return xp.linalg.matrix_rank(a, rtol=rtol)
    if rtol is not None:
        raise ValueError(located("matrix_rank takes tol or rtol, not both"))
    return xp.count_nonzero(xp.moveaxis(xp.linalg.svdvals(a), -1, 0) > tol, axis=0)


def _pinv(a: Operand, rcond: Operand = None, *, rtol: Operand = 1e-15) -> Any:
    return namespace().linalg.pinv(a, rtol=rtol if rcond is None else rcond)


def _qr(a: Operand, mode: str = "reduced") -> Any:
    linalg = namespace().linalg
    return linalg.qr(a).R if mode == "r" else linalg.qr(a, mode=mode)


def _svd(a: Operand, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    linalg = namespace().linalg
    return linalg.svd(a, full_matrices=full_matrices) if compute_uv else linalg.svdvals(a)


#: By their names in NumPy.
FUNCTIONS: dict[str, Function] = {
    **{f: _standard(f, names) for names, paths in _STANDARD.items() for f in paths.split()},
    **{name: _method(name) for name in _METHODS},
    **{name: getattr(_numpy, name) for name in OWN},
    **{
        f"fft.{name}2": _standard(f"fft.{name}n", ". s axes norm", axes=(-2, -1))
        for name in ["fft", "ifft", "rfft", "irfft"]
    },
    "amax": _method("max"),
    "amin": _method("min"),
    "around": _numpy.round,
    "clip": _clip,
    "concatenate": _joining("concat"),
    "stack": _joining("stack"),
    "einsum": lambda *args, optimize=None: namespace().einsum(*args),
    "iscomplexobj": lambda x: x.dtype.kind == "c",
    "isrealobj": lambda x: x.dtype.kind != "c",
    "linalg.norm": _norm,
    **{f"linalg.{name}": _of_triangle(name) for name in ["eigh", "eigvalsh"]},
    "linalg.matrix_rank": _matrix_rank,
    "linalg.pinv": _pinv,
    "linalg.qr": _qr,
    "linalg.svd": _svd,
    "linspace": lambda start, stop, num=50, **options: namespace().linspace(
        start, stop, num, **options
    ),
    "ndim": lambda a: a.ndim,
    "shape": lambda a: a.shape,
    "transpose": lambda a, axes=None: a.transpose(axes),
}


def _boxes(operands: Sequence[Any]) -> Iterator[Box]:
    for x in operands:
        if isinstance(x, Box):
            yield x
        elif isinstance(x, (list, tuple)):
            yield from _boxes(x)


def refuse(name: str, operands: Sequence[Any]) -> NoReturn:
    """Raises `TraceError` if computing it elsewhere would drop a derivative, else `TypeError`."""
    for x in _boxes(operands):
        x._constant(f"xpgrad does not support {name}, and computing it elsewhere")
    repair = "Use xg.xp, or xg.to_numpy(x) where no derivative is needed."
    raise TypeError(located(f"An xg.Array does not support {name}", repair))


@functools.cache
def _signature(function: Function) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # Older releases of NumPy have none for what is written in C.
        return None


def _in_one_form(
    function: Function, args: Sequence[Any], options: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """The same call with operands by position, options by name, and defaults left out."""
    if (signature := _signature(function)) is None:
        return args, options
    operands: list[Any] = []
    named: dict[str, Any] = {}
    for name, given in signature.bind(*args, **options).arguments.items():
        parameter = signature.parameters[name]
        default = parameter.default
        if parameter.kind is parameter.VAR_POSITIONAL:
            operands += given
        elif parameter.kind is parameter.VAR_KEYWORD:
            named |= given
        elif parameter.kind is parameter.POSITIONAL_ONLY or default is parameter.empty:
            operands.append(given)
        elif given is not default and not (isinstance(given, str) and given == default):
            named[name] = given
    return operands, named


def call(function: Function, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """NumPy's `function`, computed by xpgrad."""
    name = f"{function.__module__}.{function.__name__}"
    ours = FUNCTIONS.get(name.removeprefix("numpy."))
    if ours is None:
        refuse(name, [*args, *options.values()])
    args, options = _in_one_form(function, args, options)
    if options.get("out") is not None:
        raise TypeError(located(f"On an xg.Array, {name} has no out argument"))
    return ours(*args, **{key: value for key, value in options.items() if key != "out"})
