"""Einstein summation, as a series of batched matrix products."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import combinations
from typing import NamedTuple

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.errors import located
from xpgrad.core.values import Value
from xpgrad.ops.movement import cast, part_of, permute, reshape, widened
from xpgrad.ops.reduction import full_reduced, sum_p
from xpgrad.xp._linalg import matmul_values
from xpgrad.xp.operands import Operand, promoted, result

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class _Term(NamedTuple):
    """An operand with a label for each axis. The axes of an ellipsis are numbered from its end."""

    value: Value
    labels: list[str]

    def sizes(self, labels: Sequence[str]) -> tuple[int, ...]:
        return tuple(self.value.shape[self.labels.index(label)] for label in labels)

    def grouped(self, *groups: Sequence[str]) -> Value:
        """The value with one axis for each group of labels."""
        moved = permute(self.value, [self.labels.index(x) for group in groups for x in group])
        return reshape(moved, tuple(math.prod(self.sizes(group)) for group in groups))

    def only(self, kept: Collection[str]) -> _Term:
        """Summed over the labels that are not `kept`."""
        labels = [label for label in self.labels if label in kept]
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        if not self.value.size:
            return _Term(full_reduced(self.value, axes, 0), labels)
        return _Term(sum_p(self.value, axes=axes), labels) if axes else self


def _labels(term: str, spare: int) -> list[str]:
    before, ellipsis, after = term.partition("...")
    return [*before, *(str(n) for n in range(-spare, 0) if ellipsis), *after]


def _parsed(subscripts: str, values: Sequence[Value]) -> tuple[list[_Term], list[str]]:
    """The terms, and the labels of the result."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    inputs = left.split(",")
    if not all(map(_TERM.fullmatch, [*inputs, right])):
        raise ValueError(located(f"einsum cannot read the subscripts {subscripts!r}"))
    if len(inputs) != len(values):
        raise ValueError(located(f"{subscripts!r} has {len(inputs)} operands, got {len(values)}"))
    spares = [x.ndim - len(term.replace("...", "")) for term, x in zip(inputs, values)]
    terms = [_Term(x, _labels(term, spare)) for term, x, spare in zip(inputs, values, spares)]
    for text, term in zip(inputs, terms):
        if len(term.labels) != term.value.ndim:
            raise ValueError(located(f"{text!r} does not fit the shape {term.value.shape}"))
    counts = Counter(label for term in terms for label in term.labels if label.isalpha())
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1))
    if Counter(right.replace("...", "")) - Counter(list(counts)):
        problem = f"Each label in the result of {subscripts!r} must occur once, and in an operand"
        raise ValueError(located(problem))
    if max(spares) and "..." not in right:
        raise ValueError(located(f"The result of {subscripts!r} lacks the ellipsis"))
    return terms, _labels(right, max(spares))


def _diagonals(term: _Term) -> _Term:
    """The term with each repeated label taken along its diagonal."""
    value, labels = term
    for label in [label for label, count in Counter(labels).items() if count > 1]:
        axes = [axis for axis, other in enumerate(labels) if other == label]
        rest = [axis for axis, other in enumerate(labels) if other != label]
        size, *others = sizes = [value.shape[axis] for axis in axes]
        if any(other != size for other in others):
            raise ValueError(located(f"The diagonal {label!r} runs over unequal sizes: {sizes}"))
        flat = reshape(
            permute(value, rest + axes), (*(value.shape[n] for n in rest), math.prod(sizes))
        )
        step = sum(size**n for n in range(len(axes)))
        value = part_of(flat, len(rest), range(0, flat.shape[-1], step))
        labels = [*(labels[axis] for axis in rest), label]
    return _Term(value, labels)


def _common_sizes(terms: Sequence[_Term]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for value, labels in terms:
        for label, size in zip(labels, value.shape):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                name = repr(label) if label.isalpha() else "an axis of the ellipsis"
                raise ValueError(
                    located(f"einsum got the sizes {sizes[label]} and {size} for {name}")
                )
    return sizes


def _contracted(a: _Term, b: _Term, needed: Collection[str]) -> _Term:
    a, b = a.only({*needed, *b.labels}), b.only({*needed, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [x for x in shared if x in needed], [x for x in shared if x not in needed]
    rows, columns = ([x for x in term.labels if x not in shared] for term in (a, b))
    value = matmul_values(a.grouped(batch, rows, inner), b.grouped(batch, inner, columns))
    return _Term(reshape(value, a.sizes(batch + rows) + b.sizes(columns)), batch + rows + columns)


def _summed(terms: list[_Term], output: list[str]) -> Value:
    sizes = _common_sizes(terms)
    # A broadcast axis of length one can be dropped.
    terms = [t.only([x for x, n in zip(t.labels, t.value.shape) if n == sizes[x]]) for t in terms]

    def needed(pair: tuple[int, int]) -> set[str]:
        return set(output).union(*(t.labels for n, t in enumerate(terms) if n not in pair))

    def growth(pair: tuple[int, int]) -> int:
        a, b = (terms[n] for n in pair)
        size = math.prod(sizes[x] for x in needed(pair) & {*a.labels, *b.labels})
        return size - a.value.size - b.value.size

    while len(terms) > 1:
        pair = min(combinations(range(len(terms)), 2), key=growth)
        joined = _contracted(terms[pair[0]], terms[pair[1]], needed(pair))
        terms = [*(term for n, term in enumerate(terms) if n not in pair), joined]
    return terms[0].only(output).grouped(*([label] for label in output))


def einsum(subscripts: str, /, *operands: Operand) -> Array:
    """Sums of products in Einstein's notation, as `numpy.einsum` reads it.

    It greedily contracts the pair of operands whose product frees the most memory.
    """
    if not isinstance(subscripts, str):
        raise TypeError(located(f"einsum needs a string first, got {type(subscripts).__name__}"))
    values = promoted("einsum", operands)
    dtype = values[0].dtype if values else dtypes.float64
    wide = [cast(x, dtypes.int64) if dtype is dtypes.bool_ else widened(x) for x in values]
    terms, output = _parsed(subscripts, wide)
    return result(cast(_summed([_diagonals(term) for term in terms], output), dtype))
