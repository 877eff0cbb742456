"""The standard's Fourier transforms.

Integers are transformed in float64 and half precision in float32. A transform of anything that is
not finite is NaN throughout.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.errors import located
from xpgrad.core.public import publish
from xpgrad.core.values import Value, literal
from xpgrad.ops.complex_parts import conj
from xpgrad.ops.elementwise import select
from xpgrad.ops.fourier import fft_p, irfft_p, rfft_p
from xpgrad.ops.matrices import is_finite, not_a_number
from xpgrad.ops.movement import cast, extended, iota, part_of
from xpgrad.ops.reduction import max_p, spread
from xpgrad.xp._elementwise import divide
from xpgrad.xp._manipulation import roll
from xpgrad.xp.operands import (
    Operand,
    array,
    as_ints,
    chosen_device,
    normalize_axes,
    normalize_axis,
)

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

Several: TypeAlias = Sequence[int] | None

#: The forward transform divides by the length to this power, and the inverse by the rest.
_FORWARD_POWER = {"backward": 0.0, None: 0.0, "ortho": 0.5, "forward": 1.0}


class _FFT:
    """One call: the operand, the axes, and the length of the signal along each of them."""

    def __init__(
        self, name: str, x: Operand, s: Several, axes: Several, norm: str, from_half: bool = False
    ) -> None:
        if norm not in _FORWARD_POWER:
            problem = f"{name} takes the norm 'backward', 'ortho' or 'forward', got {norm!r}"
            raise ValueError(located(problem))
        self._name, self._power = name, _FORWARD_POWER[norm]
        value = array(x)._read()
        least = dtypes.float32 if dtypes.is_inexact(value.dtype) else dtypes.float64
        self._value = cast(value, dtypes.promote(value.dtype, least))
        if axes is None:
            axes = range(value.ndim) if s is None else range(-len(as_ints(s)), 0)
        self._axes = normalize_axes(tuple(as_ints(axes)), value.ndim)
        self._sizes = [value.shape[axis] for axis in self._axes]
        if s is not None:
            if len(as_ints(s)) != len(self._axes):
                raise ValueError(located(f"{name} got the sizes {s} for the axes {self._axes}"))
            self._sizes = [own if n == -1 else n for n, own in zip(as_ints(s), self._sizes)]
        elif from_half and self._sizes:
            self._sizes[-1] = 2 * (self._sizes[-1] - 1)
        if any(size < 1 for size in self._sizes):
            raise ValueError(located(f"{name} needs at least one point, got {self._sizes}"))

    def _fitted(self, sizes: Sequence[int]) -> Value:
        x = self._value
        for axis, size in zip(self._axes, sizes):
            short = size - x.shape[axis]
            x = extended(x, axis, 0, short) if short > 0 else part_of(x, axis, range(size))
        return x

    def _last(self) -> tuple[int, int]:
        if not self._axes:
            raise ValueError(located(f"{self._name} needs at least one axis"))
        return self._axes[-1], self._sizes[-1]

    def _finished(self, out: Value, source: Value, inverse: bool) -> Array:
        power = 1 - self._power if inverse else self._power
        if power:
            out = out * math.prod(self._sizes) ** -power
        if not out.size or not self._axes:
            return Array(out)
        # Which results an infinity turns into NaN depends on the algorithm, so here all are.
        axes = tuple(sorted(self._axes))
        bad = max_p(cast(~is_finite(source), dtypes.int32), axes=axes) > 0
        nans = select(bad, not_a_number(out.dtype), literal(0, out.dtype))
        return Array(out + spread(nans, out.shape, axes))

    def complex(self, inverse: bool) -> Array:
        source = self._fitted(self._sizes)
        out = _along(cast(source, dtypes.complex_of(source.dtype)), self._axes, inverse)
        return self._finished(out, source, inverse)

    def to_half(self, inverse: bool) -> Array:
        if self._value.dtype.kind == "c":
            problem = f"{self._name} needs a real array, got {self._value.dtype}"
            raise TypeError(located(problem, "Use fft or fftn, or take xp.real first."))
        source = self._fitted(self._sizes)
        out = _along(rfft_p(source, axis=self._last()[0]), self._axes[:-1], inverse=False)
        return self._finished(conj(out) if inverse else out, source, inverse)

    def from_half(self, inverse: bool) -> Array:
        axis, size = self._last()
        source = self._fitted([*self._sizes[:-1], size // 2 + 1])
        half = cast(source, dtypes.complex_of(source.dtype))
        half = _along(half if inverse else conj(half), self._axes[:-1], inverse=True)
        return self._finished(irfft_p(half, axis=axis, size=size), source, inverse)


def _along(x: Value, axes: Sequence[int], inverse: bool) -> Value:
    for axis in axes:
        x = fft_p(x, axis=axis, inverse=inverse)
    return x


def _fft_1d(
    name: str, x: Operand, n: int | None, axis: int, norm: str, from_half: bool = False
) -> _FFT:
    if n is not None and operator.index(n) < 1:
        raise ValueError(located(f"{name} needs at least one point, got n={n}"))
    return _FFT(name, x, None if n is None else [n], [axis], norm, from_half)


def fft(x: Operand, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    """The discrete Fourier transform along an axis, cut or padded with zeros to length `n`."""
    return _fft_1d("fft", x, n, axis, norm).complex(inverse=False)


def ifft(x: Operand, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    """The inverse of `fft`."""
    return _fft_1d("ifft", x, n, axis, norm).complex(inverse=True)


def rfft(x: Operand, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    """The transform of a real signal, without the negative frequencies."""
    return _fft_1d("rfft", x, n, axis, norm).to_half(inverse=False)


def irfft(x: Operand, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    """The inverse of `rfft`: a real signal of length `n`, which by default is even."""
    return _fft_1d("irfft", x, n, axis, norm, from_half=True).from_half(inverse=True)


def hfft(x: Operand, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    """The real spectrum, of length `n`, of a Hermitian signal given by its first half."""
    return _fft_1d("hfft", x, n, axis, norm, from_half=True).from_half(inverse=False)


def ihfft(x: Operand, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    """The inverse of `hfft`."""
    return _fft_1d("ihfft", x, n, axis, norm).to_half(inverse=True)


def fftn(
    x: Operand, /, *, s: Several = None, axes: Several = None, norm: str = "backward"
) -> Array:
    """`fft` along several axes, with the lengths `s`. A length of -1 is that of the axis."""
    return _FFT("fftn", x, s, axes, norm).complex(inverse=False)


def ifftn(
    x: Operand, /, *, s: Several = None, axes: Several = None, norm: str = "backward"
) -> Array:
    """The inverse of `fftn`."""
    return _FFT("ifftn", x, s, axes, norm).complex(inverse=True)


def rfftn(
    x: Operand, /, *, s: Several = None, axes: Several = None, norm: str = "backward"
) -> Array:
    """`rfft` along the last of `axes`, and `fft` along the others."""
    return _FFT("rfftn", x, s, axes, norm).to_half(inverse=False)


def irfftn(
    x: Operand, /, *, s: Several = None, axes: Several = None, norm: str = "backward"
) -> Array:
    """The inverse of `rfftn`."""
    return _FFT("irfftn", x, s, axes, norm, from_half=True).from_half(inverse=True)


def _frequencies(name: str, n: int, d: Operand, dtype: Any, device: Any) -> Array:
    n, dtype = operator.index(n), dtypes.canonical(dtypes.float64 if dtype is None else dtype)
    if n < 1:
        raise ValueError(located(f"{name} needs at least one point, got n={n}"))
    if dtypes.kind(dtype) != "f":
        raise TypeError(located(f"{name} needs a real floating dtype, got {dtype}"))
    cycles = iota((n if name == "fftfreq" else n // 2 + 1,), 0, chosen_device(device))
    if name == "fftfreq":
        cycles = select(cycles * 2 < n, cycles, cycles - n)
    exact = divide(Array(cast(cycles, dtypes.float64) / n), d)
    return Array(cast(exact._read(), dtype))


def fftfreq(n: int, /, *, d: Operand = 1.0, dtype: Any = None, device: Any = None) -> Array:
    """The frequencies of `fft`'s results, for `n` samples that are `d` apart."""
    return _frequencies("fftfreq", n, d, dtype, device)


def rfftfreq(n: int, /, *, d: Operand = 1.0, dtype: Any = None, device: Any = None) -> Array:
    """The frequencies of `rfft`'s results, for `n` samples that are `d` apart."""
    return _frequencies("rfftfreq", n, d, dtype, device)


def _shifted(x: Operand, axes: int | Several, direction: int) -> Array:
    x = array(x)
    chosen = range(x.ndim) if axes is None else [normalize_axis(n, x.ndim) for n in as_ints(axes)]
    return roll(x, tuple(direction * (x.shape[axis] // 2) for axis in chosen), axis=tuple(chosen))


def fftshift(x: Operand, /, *, axes: int | Several = None) -> Array:
    """Moves the zero frequency to the middle."""
    return _shifted(x, axes, 1)


def ifftshift(x: Operand, /, *, axes: int | Several = None) -> Array:
    """The inverse of `fftshift`."""
    return _shifted(x, axes, -1)


publish(globals())
