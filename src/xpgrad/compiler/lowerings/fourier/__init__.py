"""Fourier transforms of any length as generated kernels."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.kernel.butterflies import roots_of_unity
from xpgrad.compiler.lowerings.fourier.kernels import constant
from xpgrad.compiler.lowerings.fourier.plans import Limits, convolution_length, kernel_lengths
from xpgrad.compiler.lowerings.fourier.real import unpacking_kernel
from xpgrad.compiler.lowerings.fourier.stockham import Step, step_kernel
from xpgrad.compiler.target import How, Lowering, Lowerings
from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.values import Value
from xpgrad.graph import Node
from xpgrad.ops.complex_parts import conj, real
from xpgrad.ops.fourier import fft_p, with_real_ends
from xpgrad.ops.movement import broadcast, cast, concat, extended, flip, part_of, reshape

__all__ = ["LOWERINGS", "Limits", "kernels_within"]


def _around(shape: Shape, axis: int) -> Shape:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _by_steps(
    x: Value,
    n: int,
    sign: int,
    result: tuple[Shape, DType],
    limits: Limits,
    context: CompileContext,
) -> Value:
    """A transform of length `n`. The operand and the result are laid out as `Step` describes."""
    (outer, _, inner), dtype, done = x.shape, dtypes.promote(x.dtype, dtypes.complex64), 1
    for radix in kernel_lengths(outer, n, inner, limits.width(dtype), limits):
        rest = n // done // radix
        target = ((outer, n, inner), dtype) if rest > 1 else result
        step = Step(outer, radix, rest, done, inner, sign, dtype, (x.shape, x.dtype), target)
        x, done = step_kernel(step, limits).run(x, context), done * radix
    return x


def _by_convolution(x: Value, sign: int, limits: Limits, context: CompileContext) -> Value:
    """Bluestein's algorithm: a transform is a convolution with a chirp, which can be padded."""
    n, size = x.shape[1], convolution_length(2 * x.shape[1] - 1)

    def chirp() -> np.ndarray:
        return roots_of_unity(np.arange(n) ** 2, 2 * n, sign)[:, None]

    def response() -> np.ndarray:
        taps = chirp().conj()
        wrapped = np.concatenate([taps, np.zeros((size - 2 * n + 1, 1)), taps[:0:-1]])
        return np.fft.fft(wrapped, axis=0, norm="forward")

    weights, spectrum = (
        constant((f.__name__, n, sign), f, x.dtype, context) for f in (chirp, response)
    )
    weights = broadcast(weights, x.shape)
    y = extended(x * weights, 1, 0, size - n)
    y = _by_steps(y, size, -1, (y.shape, y.dtype), limits, context) * broadcast(spectrum, y.shape)
    return (
        part_of(_by_steps(y, size, 1, (y.shape, y.dtype), limits, context), 1, range(n)) * weights
    )


def _fft(limits: Limits, node: Node, args: list[Value], context: CompileContext) -> Value:
    x = reshape(args[0], _around(node.shape, node.params["axis"]))
    n, sign = x.shape[1], 1 if node.params["inverse"] else -1
    if limits.splits(n):
        x = _by_steps(x, n, sign, (x.shape, x.dtype), limits, context)
    elif n > 1:
        x = _by_convolution(x, sign, limits, context)
    return reshape(x, node.shape)


def _rfft_by_half(limits: Limits, node: Node, args: list[Value], context: CompileContext) -> Value:
    axis, dtype = node.params["axis"], node.dtype
    x, shape = reshape(args[0], _around(args[0].shape, axis)), _around(node.shape, axis)
    x = _by_steps(x, shape[1] - 1, -1, (shape, dtype), limits, context)
    return reshape(
        unpacking_kernel(shape, -1, dtype, limits.width(dtype)).run(x, context), node.shape
    )


def _irfft_by_half(limits: Limits, node: Node, args: list[Value], context: CompileContext) -> Value:
    axis, dtype = node.params["axis"], args[0].dtype
    x = reshape(args[0], _around(args[0].shape, axis))
    x = unpacking_kernel(x.shape, 1, dtype, limits.width(dtype)).run(x, context)
    result = _around(node.shape, axis), node.dtype
    return reshape(_by_steps(x, x.shape[1] - 1, 1, result, limits, context), node.shape)


def _rfft_as_complex(node: Node, args: list[Value], context: CompileContext) -> Value:
    (x,), axis = args, node.params["axis"]
    whole = fft_p(cast(x, node.dtype), axis=axis, inverse=False)
    return with_real_ends(part_of(whole, axis, range(node.shape[axis])), axis, x.shape[axis])


def _irfft_as_complex(node: Node, args: list[Value], context: CompileContext) -> Value:
    axis, size = node.params["axis"], node.params["size"]
    x = with_real_ends(args[0], axis, size)
    if size > 2:
        negatives = flip(part_of(x, axis, range(1, (size + 1) // 2)), (axis,))
        x = concat([x, conj(negatives)], axis)
    return real(fft_p(x, axis=axis, inverse=True))


_AS_COMPLEX = {"rfft": _rfft_as_complex, "irfft": _irfft_as_complex}

#: A lane unrolls a short `fft` itself.
LOWERINGS: Lowerings = {name: [Lowering(How.UNROLLED, rule)] for name, rule in _AS_COMPLEX.items()}


def kernels_within(limits: Limits) -> Lowerings:
    """The entries for a target with these limits."""

    def fits(node: Node) -> bool:
        return 0 < max(node.size, node.args[0].size) <= limits.most_elements

    def halves(node: Node) -> bool:
        size = node.params.get("size", node.args[0].shape[node.params["axis"]])
        return fits(node) and size % 2 == 0 and limits.splits(size // 2)

    by_half = {"rfft": _rfft_by_half, "irfft": _irfft_by_half}
    return {"fft": [Lowering(How.KERNEL, partial(_fft, limits), fits)]} | {
        name: [
            Lowering(How.KERNEL, partial(rule, limits), halves),
            Lowering(How.KERNEL, _AS_COMPLEX[name], fits),
        ]
        for name, rule in by_half.items()
    }
