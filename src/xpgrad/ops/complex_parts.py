"""The parts of complex numbers. These are linear over the reals, and so are their pullbacks."""

from __future__ import annotations

from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.values import Value
from xpgrad.ops.linear import LinearOp, zeros_like


def _pointwise(*definition: Any) -> LinearOp:
    op = LinearOp(*definition)
    op.pointwise = True
    return op


conj_p = _pointwise(
    "conj", lambda z: (z.shape, z.dtype), lambda lib, z: lib.xp.conj(z), lambda index, z: conj
)
real_p = _pointwise(
    "real",
    lambda z: (z.shape, dtypes.real_of(z.dtype)),
    lambda lib, z: lib.xp.real(z),
    lambda index, z: lambda g: complex_p(g, zeros_like(g)),
)
imag_p = _pointwise(
    "imag",
    lambda z: (z.shape, dtypes.real_of(z.dtype)),
    lambda lib, z: lib.xp.imag(z),
    lambda index, z: lambda g: complex_p(zeros_like(g), g),
)


def _complex(lib: Backend, re: Native, im: Native) -> Native:
    xp = lib.xp
    dtype = lib.dtype(dtypes.complex_of(lib.describe(re)[1]))
    # Multiplying an infinity or a NaN by 1j would spoil the real part.
    imaginary = xp.astype(xp.where(xp.isfinite(im), im, 0.0), dtype) * 1j
    for special in (float("inf"), -float("inf"), float("nan")):
        found = xp.isnan(im) if special != special else im == special
        imaginary = xp.where(found, complex(0, special), imaginary)
    return xp.astype(re, dtype) + imaginary


#: From a real and an imaginary part of one shape, in float32 or float64.
complex_p: LinearOp = _pointwise(
    "complex",
    lambda re, im: (re.shape, dtypes.complex_of(re.dtype)),
    _complex,
    lambda index, re, im: imag_p if index else real_p,
)


def conj(z: Value) -> Value:
    return conj_p(z) if z.dtype.kind == "c" else z


def real(z: Value) -> Value:
    return real_p(z) if z.dtype.kind == "c" else z


def imag(z: Value) -> Value:
    return imag_p(z) if z.dtype.kind == "c" else zeros_like(z)
