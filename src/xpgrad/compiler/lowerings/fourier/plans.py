"""How a Fourier transform is cut into kernels, and a kernel into stages."""

from __future__ import annotations

import math
from typing import NamedTuple

from xpgrad.compiler.kernel.butterflies import prime_factors
from xpgrad.core.dtypes import DType

#: The butterfly of a larger prime is a loop.
LARGEST_UNROLLED = 13
#: A transform of this length is not worth a second kernel.
_SHORT = 16
#: About how many complex numbers a cache holds.
_CACHED = 2**17


class Limits(NamedTuple):
    """What suits a target."""

    #: How many bytes of neighbouring lanes run in step. Zero if each lane is a thread.
    vector_bytes: int
    #: The longest transform that one lane does.
    longest: int
    #: The largest power of two that is one butterfly.
    radix: int
    #: A length with a larger prime factor takes Bluestein's algorithm.
    largest_prime: int
    #: A larger array is left to the host call.
    most_elements: float = math.inf

    def width(self, dtype: DType) -> int:
        """How many lanes run in step, for a complex dtype."""
        return max(2 * self.vector_bytes // dtype.itemsize, 1)

    def splits(self, n: int) -> bool:
        """Whether a transform of this length is made of butterflies."""
        return n > 1 and prime_factors(n)[-1] <= self.largest_prime


def _balanced(n: int, most: int, fewest: int = 1) -> list[int]:
    """As few factors of `n` as can be, and as equal. Only a prime may be more than `most`."""
    primes = prime_factors(n)
    for count in range(fewest, len(primes)):
        factors = [1] * count
        for prime in reversed(primes):
            factors[factors.index(min(factors))] *= prime
        if all(x <= most or x in primes for x in factors):
            return sorted(factors, reverse=True)
    return primes[::-1]


def kernel_lengths(outer: int, n: int, inner: int, width: int, limits: Limits) -> list[int]:
    """The length that each kernel transforms. With too few signals, the lanes share each one."""
    has_lanes = max(outer, inner) >= width or n <= _SHORT
    lengths = _balanced(n, limits.longest, fewest=1 if has_lanes else 2)
    if len(lengths) == 2 and inner < width and outer * n > _CACHED:
        # After a short first step, both go through memory nearly in order.
        firsts = (
            x for x in range(width, 2 * _SHORT + 1) if n % x == 0 and n // x <= limits.longest
        )
        if first := min(firsts, key=lambda x: (x % width > 0, x), default=0):
            return [first, n // first]
    return lengths


def radices(n: int, limits: Limits) -> list[int]:
    return _balanced(n, limits.radix)


def convolution_length(least: int) -> int:
    """A length from `least` on whose transform is quick."""
    return min(x << max((-(-least // x) - 1).bit_length(), 3) for x in (1, 3, 5, 9, 15, 45))
