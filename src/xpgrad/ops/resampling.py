"""Linear maps along one axis in which each result mixes a few elements, known beforehand.

The transpose of such a map is another, so the backward pass gathers too and needs no scatter.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from xpgrad.core import dtypes
from xpgrad.core.composite import Composite
from xpgrad.core.forks import cached_property
from xpgrad.core.values import Derivatives, Value, Values, from_host
from xpgrad.ops.elementwise import mul_no_nan
from xpgrad.ops.indexing import gather
from xpgrad.ops.linear import full
from xpgrad.ops.movement import cast, permute, repeat_each, reshape, to_front, transfer, with_size
from xpgrad.ops.reduction import sum_p
from xpgrad.ops.windows import table


class Stencil:
    """Result `i` is the sum over `j` of `weights[j, i] * x[sources[j, i]]`.

    `x` has `size` elements. A weight of zero stands for no term at all.
    """

    def __init__(self, size: int, sources: ArrayLike, weights: ArrayLike = 1.0) -> None:
        self.size = size
        self.sources, self.weights = np.broadcast_arrays(np.atleast_2d(sources), weights)
        self.width, self.count = self.sources.shape
        #: Whether each result is a copy of one element.
        self.copies = self.width == 1 and bool((self.weights == 1).all())
        #: Whether, moreover, the elements come in order and equally often.
        self.repeats = self.copies and np.array_equal(
            self.sources[0], np.repeat(np.arange(size), self.count // size)
        )

    def __repr__(self) -> str:
        return f"Stencil({self.size} to {self.count})"

    @cached_property
    def transposed(self) -> Stencil:
        terms, results = np.nonzero(self.weights)
        order = np.argsort(self.sources[terms, results], kind="stable")
        terms, results = terms[order], results[order]
        readers = self.sources[terms, results]
        turns = np.arange(readers.size) - np.searchsorted(readers, readers)
        shape = (turns.max() + 1, self.size)
        sources, weights = np.zeros(shape, np.int64), np.zeros(shape)
        sources[turns, readers], weights[turns, readers] = results, self.weights[terms, results]
        return Stencil(self.count, sources, weights)


def _resample(x: Value, *, axis: int, stencil: Stencil) -> Values:
    order = to_front(axis, x.ndim)
    sources = transfer(from_host(stencil.sources.ravel(), dtypes.int64), x.device)
    rows = gather(permute(x, order), sources)
    terms = reshape(rows, (stencil.width, stencil.count, *rows.shape[1:]))
    terms = permute(terms, [0, *range(2, axis + 2), 1, *range(axis + 2, terms.ndim)])
    if stencil.copies:
        return [reshape(terms, terms.shape[1:])]
    terms = cast(terms, dtypes.promote(x.dtype, dtypes.float32))
    weights = np.expand_dims(stencil.weights, [other + 1 for other in order[1:]])
    return [cast(sum_p(mul_no_nan(terms, table(weights, terms.dtype, terms)), axes=(0,)), x.dtype)]


def _resample_vjp(cotangents: Derivatives, *_: object, axis: int, stencil: Stencil) -> Derivatives:
    return [g and resample(g, axis, stencil.transposed) for g in cotangents]


#: (x; axis, stencil) -> (result,)
resample_p: Composite = Composite(
    "resample",
    lambda x, *, axis, stencil: [(with_size(x.shape, axis, stencil.count), x.dtype)],
    _resample,
    _resample_vjp,
    lambda x, *, axis, stencil: resample_p(x, axis=axis + 1, stencil=stencil),
)


def resample(x: Value, axis: int, stencil: Stencil) -> Value:
    """`stencil` applied along one axis. `x` is inexact, unless the stencil only copies."""
    shape = with_size(x.shape, axis, stencil.count)
    if not x.size:
        return full(shape, 0, x.dtype, x.device)
    if not stencil.repeats:
        return resample_p.results(x, axis=axis, stencil=stencil)[0]
    return x if shape == x.shape else repeat_each(x, axis, stencil.count // stencil.size)
