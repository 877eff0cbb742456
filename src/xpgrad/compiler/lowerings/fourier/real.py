"""A real transform of an even length, from a complex one of half that.

The even samples are the real parts of the shorter signal, and the odd ones its imaginary parts.
Frequencies k and `half - k` of either spectrum give the same two of the other.
"""

from __future__ import annotations

import functools

from xpgrad.compiler.kernel.butterflies import times_i, twiddled
from xpgrad.compiler.lowerings.fourier.kernels import FourierKernel, GridBuilder, Roots
from xpgrad.core.dtypes import DType, Shape


@functools.lru_cache(256)
def unpacking_kernel(shape: Shape, sign: int, dtype: DType, width: int) -> FourierKernel:
    """From the shorter spectrum to the real signal's, or back if `sign` is positive.

    Both have the `shape` (outer, half + 1, inner). The shorter leaves its last frequency unused.
    """
    outer, half, inner = shape[0], shape[1] - 1, shape[2]
    b = GridBuilder("fft_pack" if sign > 0 else "fft_unpack", (outer, half // 2 + 1, inner), width)
    m, (row, k, column) = b.math, b.point
    source, target = b.operand(shape, dtype), b.result(shape, dtype)
    root = b.table(Roots((half // 2 + 1,), 2 * half, sign, dtype))[k]
    own, opposite = (row, k, column), (row, b.affine((b.integer(k), -1), offset=half), column)
    z, w, is_first = source[own], source[opposite], b.integer(k) == 0
    if sign > 0:  # A frequency that is its own negative has no imaginary part.
        z, w = (m.complex(m.real(x), m.where(is_first, 0, m.imag(x))) for x in (z, w))
    else:
        z, w = (m.complex(*(part * 0.5 for part in x.parts)) for x in (z, m.where(is_first, z, w)))
    even, odd = z + m.conj(w), times_i(m, twiddled(m, z - m.conj(w), root))
    odd = odd if sign > 0 else -odd
    target[own], target[opposite] = even + odd, m.conj(even - odd)
    return b.kernel()
