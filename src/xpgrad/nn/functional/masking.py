"""Keeps a NaN or infinity in attention from reaching the queries that it is masked from.

A masked key has the weight zero, but in a matmul zero times NaN is NaN. So such numbers are
replaced by zeros, and the results that do depend on one are then multiplied by NaN. Derivatives of
every mode and order follow from that.
"""

from __future__ import annotations

import math
import operator
from functools import reduce

from xpgrad import xp
from xpgrad.core.array import Array
from xpgrad.core.values import Value
from xpgrad.ops.attention import finite_part, is_hidden, is_known_moderate
from xpgrad.xp.operands import read


def _any_nonfinite(x: Array) -> Array:
    return ~xp.all(xp.isfinite(x), axis=3, keepdims=True)


class NonFiniteFilter:
    """Zeroes the non-finite elements of one attention's operands, and tracks what they reach.

    All arrays have the four axes of the primitive.
    """

    def __init__(self, q: Value, k: Value, bias: Value | None, causal: bool) -> None:
        has_scores = all(q.shape[:3]) and k.shape[2] > 0
        self._causal = causal and has_scores
        self._lengths = q.shape[2], k.shape[2]
        #: Whether each query sees each key. None if the causal rule alone decides.
        self._pairs: Array | None = None
        #: Whether any query sees each key, with the keys along axis 2.
        self._seen: Array | None = None
        #: Bools that broadcast to the result, and are True where it depends on what was removed.
        self._tainted: list[Array] = []
        if bias is not None and has_scores:
            allowed = ~Array(is_hidden(bias, q.dtype))
            if bias.shape[2] > 1:
                queries, keys = self._positions(allowed)
                self._pairs = allowed = allowed & (keys.mT <= queries) if causal else allowed
            self._seen = xp.any(allowed, axis=2)[..., None]

    def queries(self, q: Value) -> Value:
        if (self._seen is None and not self._causal) or is_known_moderate(q):
            return q
        tainted = _any_nonfinite(Array(q))
        # A query that sees no key gives zeros, whatever it holds.
        self._tainted.append(tainted if self._seen is None else tainted & self._sees(self._seen))
        return finite_part.results(q)[0]

    def keys(self, k: Value) -> Value:
        return self._cleaned(Array(k), by_column=False)

    def values(self, v: Value) -> Value:
        return self._cleaned(Array(v), by_column=True)

    def with_nans(self, result: Value) -> Value:
        """Multiplies tainted results by NaN, which reaches the derivatives of those in use."""
        if not self._tainted:
            return result
        one = xp.ones((), dtype=result.dtype, device=result.device)
        # Compiled code is faster with floats here than with bools that it has to combine.
        factors = [xp.where(tainted, math.nan, one) for tainted in self._tainted]
        return read(Array(result) * reduce(operator.mul, factors))

    def _cleaned(self, x: Array, *, by_column: bool) -> Value:
        all_see_the_rest = self._pairs is None and not self._causal
        if (self._seen is None and all_see_the_rest) or is_known_moderate(read(x)):
            return read(x)
        if self._seen is not None:
            x = xp.where(self._seen, x, 0)
        if all_see_the_rest:
            return read(x)
        self._tainted.append(self._sees(~xp.isfinite(x) if by_column else _any_nonfinite(x)))
        return finite_part.results(read(x))[0]

    def _sees(self, marks: Array) -> Array:
        """For each query and column of `marks`, whether the query sees a key marked there."""
        if self._pairs is None and self._causal:
            queries, keys = self._positions(marks)
            first = xp.min(xp.where(marks, keys, len(queries)), axis=2, keepdims=True)
            return first <= queries
        columns = xp.any(marks, axis=2, keepdims=True)
        if self._pairs is None:
            return columns
        # A query that sees one mark gets them all: telling them apart would take another matmul.
        marked = xp.any(marks, axis=3)[:, :, None]
        return xp.any(self._pairs & marked, axis=3, keepdims=True) & columns

    def _positions(self, like: Array) -> list[Array]:
        """The positions of the queries and of the keys, as column vectors."""
        return [xp.arange(n, dtype=xp.int32, device=like.device)[:, None] for n in self._lengths]
