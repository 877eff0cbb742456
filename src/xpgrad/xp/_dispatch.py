"""What NumPy's ufuncs and functions do when they are given an `xg.Array`."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

from xpgrad.core.box import Box
from xpgrad.core.errors import located
from xpgrad.xp import _numpy
from xpgrad.xp._operands import Axis, Operand, array

Function: TypeAlias = Callable[..., Any]

_UFUNC_NAMES = {
    **{f"arc{name}": f"a{name}" for name in ["sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"]},
    "absolute": "abs",
    "conjugate": "conj",
    "fabs": "abs",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "power": "pow",
    "right_shift": "bitwise_right_shift",
    "rint": "round",
    "true_divide": "divide",
}
_OTHER_UFUNCS: dict[str, Function] = {
    "exp2": lambda x: 2.0**x,
    "deg2rad": lambda x: x * (math.pi / 180),
    "radians": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "degrees": lambda x: x * (180 / math.pi),
}

#: Functions of `xp` that mean the same in NumPy, with the options that it takes by position.
#: A dot stands for each argument before those.
_STANDARD = {
    **dict.fromkeys(["real", "imag", "nonzero", "broadcast_arrays", "meshgrid", "result_type"], ""),
    **dict.fromkeys(["broadcast_to", "expand_dims", "moveaxis", "tile", "astype", "pad"], ""),
    **dict.fromkeys(["unique_all", "unique_counts", "unique_inverse", "unique_values"], ""),
    **dict.fromkeys(["cumulative_sum", "cumulative_prod", "matrix_transpose", "unstack"], ""),
    **dict.fromkeys(["isin", "can_cast", "reshape", "squeeze", "full_like"], ""),
    **dict.fromkeys(["zeros_like", "ones_like", "empty_like"], ". dtype"),
    **dict.fromkeys(["count_nonzero", "flip", "stack"], ". axis"),
    **dict.fromkeys(["repeat", "roll", "take", "take_along_axis"], ". . axis"),
    **dict.fromkeys(["tril", "triu"], ". k"),
    "diff": ". n axis prepend append",
    "searchsorted": ". . side sorter",
    "tensordot": ". . axes",
    **{
        f"linalg.{name}": ""
        for name in [
            *("cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv"),
            *("matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "outer"),
            *("slogdet", "solve", "svdvals", "tensordot", "trace", "vecdot", "vector_norm"),
        ]
    },
    "linalg.qr": ". mode",
    **{
        f"fft.{name}": ". n axis norm" for name in ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
    },
    **{f"fft.{name}": ". s axes norm" for name in ["fftn", "ifftn", "rfftn", "irfftn"]},
    **{f"fft.{name}": ". axes" for name in ["fftshift", "ifftshift"]},
}
_METHODS = (
    *("all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var"),
    *("copy", "ravel"),
)
_OWN = (
    *("angle", "append", "argsort", "array_equal", "atleast_1d", "atleast_2d", "column_stack"),
    *("cumprod", "cumsum", "diag", "diagonal", "dot", "hstack", "inner", "isclose", "outer"),
    *("round", "size", "sort", "split", "swapaxes", "trace", "vdot", "vstack", "where", "allclose"),
)


def namespace() -> Any:
    return sys.modules["xpgrad.xp"]


def ufunc_named(name: str) -> Function | None:
    """What stands for a ufunc of NumPy, CuPy or SciPy."""
    xp, name = namespace(), _UFUNC_NAMES.get(name, name)
    return getattr(xp, name, None) or _OTHER_UFUNCS.get(name) or getattr(xp.special, name, None)


def _standard(path: str, names: str = "", **defaults: Any) -> Function:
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


def _svd(a: Operand, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    linalg = namespace().linalg
    return linalg.svd(a, full_matrices=full_matrices) if compute_uv else linalg.svdvals(a)


#: By their names in NumPy.
FUNCTIONS: dict[str, Function] = {
    **{path: _standard(path, names) for path, names in _STANDARD.items()},
    **{name: _method(name) for name in _METHODS},
    **{name: getattr(_numpy, name) for name in _OWN},
    **{
        f"fft.{name}2": _standard(f"fft.{name}n", ". s axes norm", axes=(-2, -1))
        for name in ["fft", "ifft", "rfft", "irfft"]
    },
    "amax": _method("max"),
    "amin": _method("min"),
    "around": _numpy.round,
    "clip": _clip,
    "concatenate": _standard("concat", ". axis"),
    "einsum": lambda *args, optimize=None: namespace().einsum(*args),
    "iscomplexobj": lambda x: x.dtype.kind == "c",
    "isrealobj": lambda x: x.dtype.kind != "c",
    "linalg.norm": _norm,
    "linalg.pinv": _standard("linalg.pinv", ". rtol", rtol=1e-15),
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


def call(function: Function, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """NumPy's `function`, computed by xpgrad."""
    name = f"{function.__module__}.{function.__name__}"
    ours = FUNCTIONS.get(name.removeprefix("numpy."))
    if ours is None:
        refuse(name, [*args, *options.values()])
    if options.get("out") is not None:
        raise TypeError(located(f"On an xg.Array, {name} has no out argument"))
    return ours(*args, **{key: value for key, value in options.items() if key != "out"})
