"""Discrete Fourier transforms along one axis that is not empty, with no normalisation."""

from __future__ import annotations

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.primitive import Pullback
from xpgrad.core.values import Value, literal
from xpgrad.ops.complex_parts import complex_p, imag, real
from xpgrad.ops.elementwise import select
from xpgrad.ops.linear import LinearOp
from xpgrad.ops.movement import iota, with_size


def _fft(lib: Backend, x: Native, *, axis: int, inverse: bool) -> Native:
    fft = lib.xp.fft
    return fft.ifft(x, axis=axis, norm="forward") if inverse else fft.fft(x, axis=axis)


fft_p: LinearOp = LinearOp(
    "fft",
    lambda x, *, axis, inverse: (x.shape, x.dtype),
    _fft,
    lambda index, x, *, axis, inverse: lambda g: fft_p(g, axis=axis, inverse=not inverse),
    lambda x, *, axis, inverse: fft_p(x, axis=axis + 1, inverse=inverse),
)


def _is_paired(half: Value, axis: int, size: int) -> Value:
    """Which frequencies of half a spectrum also stand for their negatives."""
    frequency = iota(half.shape, axis, half.device)
    return (frequency > 0) & (frequency * 2 < size)


def _weigh_pairs(half: Value, axis: int, size: int, weight: float) -> Value:
    return half * select(_is_paired(half, axis, size), weight, literal(1, half.dtype))


def with_real_ends(half: Value, axis: int, size: int) -> Value:
    """Half a spectrum, with no imaginary part in a frequency that is its own negative."""
    return complex_p(real(half), select(_is_paired(half, axis, size), imag(half), 0))


def _rfft_transpose(index: int, x: Value, *, axis: int) -> Pullback:
    size = x.shape[axis]
    return lambda g: irfft_p(_weigh_pairs(g, axis, size, 0.5), axis=axis, size=size)


rfft_p: LinearOp = LinearOp(
    "rfft",
    lambda x, *, axis: (
        with_size(x.shape, axis, x.shape[axis] // 2 + 1),
        dtypes.complex_of(x.dtype),
    ),
    lambda lib, x, *, axis: lib.xp.fft.rfft(x, axis=axis),
    _rfft_transpose,
    lambda x, *, axis: rfft_p(x, axis=axis + 1),
)


def _irfft(lib: Backend, x: Native, *, axis: int, size: int) -> Native:
    # A frequency that is its own negative has no imaginary part. NumPy ignores one; cuFFT may not.
    xp = lib.xp
    frequency = xp.arange(x.shape[axis], device=lib.native_device)
    frequency = xp.reshape(frequency, (-1, *(1,) * (x.ndim - axis - 1)))
    x = xp.where((frequency > 0) & (frequency * 2 < size), x, xp.astype(xp.real(x), x.dtype))
    return xp.fft.irfft(x, n=size, axis=axis, norm="forward")


#: From the first `size // 2 + 1` frequencies.
irfft_p: LinearOp = LinearOp(
    "irfft",
    lambda x, *, axis, size: (with_size(x.shape, axis, size), dtypes.real_of(x.dtype)),
    _irfft,
    lambda index, x, *, axis, size: lambda g: _weigh_pairs(rfft_p(g, axis=axis), axis, size, 2),
    lambda x, *, axis, size: irfft_p(x, axis=axis + 1, size=size),
)
