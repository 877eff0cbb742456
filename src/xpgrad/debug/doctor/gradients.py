"""Small gradients with known answers, each of which exercises one kind of library.

The answers are closed forms, computed without the BLAS, LAPACK or FFT that are being tested.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpgrad import nn, xp
from xpgrad.core.backend import Native
from xpgrad.core.checkup import Broken
from xpgrad.jit import jit
from xpgrad.ops.precision import precision
from xpgrad.placement import to_device, to_numpy
from xpgrad.transforms.ad.reverse import grad

#: Errors are relative to an array's largest value. float32 leaves 1e-6 and TF32 3e-4.
#: float16 has 11 bits and bfloat16 8, and attention rounds to them several times.
_TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}


@dataclass(frozen=True)
class Example:
    """A function at one point, with its right value and its right gradients for `cotangent`."""

    name: str
    function: Callable[..., Any]
    inputs: Sequence[Native]
    cotangent: Native
    value: Native
    gradients: Sequence[Native]
    precision: str = "float32"

    def verify(self, device: str) -> None:
        """Raises `Broken` if the answer on `device` is wrong."""
        with precision(self.precision):
            self._judge(self._both(*self._arguments(device)), f"on {device}")

    def verify_compiled(self, device: str, calls: int = 1) -> str:
        """The same under `jit`, for each of some calls. Gives what `explain` says of them."""
        compiled, arguments = jit(self._both), self._arguments(device)
        with precision(self.precision):
            for _ in range(calls):
                self._judge(compiled(*arguments), f"on {device} under jit")
            return compiled.explain(*arguments)

    def _arguments(self, device: str) -> Any:
        return to_device([x.astype(np.float32) for x in (self.cotangent, *self.inputs)], device)

    def _both(self, cotangent: Any, *inputs: Any) -> list[Any]:
        def weighted(inputs: Sequence[Any], cotangent: Any) -> tuple[Any, Any]:
            value = self.function(*inputs)
            return xp.sum(value * cotangent), value

        gradients, value = grad(weighted, has_aux=True)(inputs, cotangent)
        return [value, *gradients]

    def _judge(self, results: list[Any], where: str) -> None:
        for n, (got, right) in enumerate(zip(to_numpy(results), [self.value, *self.gradients])):
            errors = np.abs(got - right)
            if not errors.max() <= _TOLERANCES[self.precision] * np.abs(right).max():
                worst = errors.argmax()
                raise Broken(
                    f"Wrong number: the {'gradient' if n else 'value'} of {self.name} {where} has "
                    f"{got.flat[worst]:.6g} where {right.flat[worst]:.6g} is right."
                )


def _normal(*shapes: tuple[int, ...]) -> list[Native]:
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape) for shape in shapes]


def elementwise() -> Example:
    """Arithmetic and a mean, over more elements than one block of a GPU takes."""
    x, w = _normal((1500,), (1500,))
    value = np.vectorize(math.tanh)(x) + (x * x).mean()
    slope = np.vectorize(math.cosh)(x) ** -2 * w + 2 * x * w.mean()
    return Example(
        "tanh(x) + mean(x**2)", lambda x: xp.tanh(x) + xp.mean(x**2), [x], w, value, [slope]
    )


def special() -> Example:
    x, w = _normal((50,), (50,))
    slope = 2 / math.sqrt(math.pi) * np.vectorize(math.exp)(-x * x)
    return Example("erf", xp.special.erf, [x], w, np.vectorize(math.erf)(x), [slope * w])


def product(mode: str = "float32") -> Example:
    """A matmul so large that `jit` calls a library for it."""
    a, b, w = _normal((192, 256), (256, 160), (192, 160))
    gradients = np.einsum("ik,jk", w, b), np.einsum("ij,ik", a, w)
    value = np.einsum("ij,jk", a, b)
    return Example(f"a {mode} matrix product", xp.matmul, [a, b], w, value, gradients, mode)


def eigenvalues() -> Example:
    """A matrix that is built from its eigenvalues and a reflection."""
    v, w = _normal((12,), (12,))
    vectors, values = np.eye(12) - 2 * np.outer(v, v) / (v * v).sum(), np.arange(1.0, 13)
    a, slope = (np.einsum("ij,j,kj->ik", vectors, x, vectors) for x in (values, w))
    return Example(
        "eigvalsh", lambda a: xp.linalg.eigvalsh((a + a.mT) / 2), [a], w, values, [slope]
    )


def fourier() -> Example:
    """The real part of a transform less the imaginary, which is a symmetric linear map."""

    def hartley(x: Any) -> Any:
        spectrum = xp.fft.fft(xp.astype(x, xp.complex64))
        return xp.real(spectrum) - xp.imag(spectrum)

    x, w = _normal((96,), (96,))
    angles = 2 * np.pi / 96 * np.outer(np.arange(96), np.arange(96))
    value, slope = (np.einsum("ij,j", np.cos(angles) + np.sin(angles), y) for y in (x, w))
    return Example("an FFT", hartley, [x], w, value, [slope])


def convolution(channels: int, size: int, mode: str = "float32") -> Example:
    """A 3 x 3 convolution of one square image to 128 channels, with "same" padding."""

    def windows(image: Native) -> Native:
        padded = np.pad(image[0], [(0, 0), (1, 1), (1, 1)])
        return np.lib.stride_tricks.sliding_window_view(padded, (size, size), axis=(1, 2))

    def convolve(x: Any, kernel: Any) -> Any:
        return nn.conv2d(x, kernel, padding="same")

    x, kernel, w = _normal((1, channels, size, size), (128, channels, 3, 3), (1, 128, size, size))
    value = np.einsum("cijyx,ocij->oyx", windows(x), kernel)[None]
    gradients = (
        np.einsum("oijyx,ocij->cyx", windows(w), kernel[..., ::-1, ::-1])[None],
        np.einsum("cijyx,oyx->ocij", windows(x), w[0]),
    )
    return Example(f"a {mode} convolution", convolve, [x, kernel], w, value, gradients, mode)


def attention(mode: str = "float32") -> Example:
    """Causal attention with two heads of width 64."""

    def times(a: Native, b: Native) -> Native:
        return np.einsum("...ij,...jk", a, b)

    def attend(q: Any, k: Any, v: Any) -> Any:
        return nn.scaled_dot_product_attention(q, k, v, is_causal=True)

    q, k, v, w = _normal(*[(2, 2, 128, 64)] * 4)
    weights = np.tril(np.exp(times(q, k.mT) / 8))
    weights /= weights.sum(-1, keepdims=True)
    value = times(weights, v)
    scores = weights * (times(w, v.mT) - (w * value).sum(-1, keepdims=True)) / 8
    gradients = times(scores, k), times(scores.mT, q), times(weights.mT, w)
    return Example(f"{mode} attention", attend, [q, k, v], w, value, gradients, mode)
