"""`associative_scan`: all the prefixes of a sequence, in a logarithmic number of rounds."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from xpgrad.core.boundary import Call
from xpgrad.core.errors import located
from xpgrad.core.tree.structure import dotted
from xpgrad.core.values import Values
from xpgrad.ops.movement import concat, flip, part_of, reshape, with_size
from xpgrad.transforms.arguments import (
    as_result,
    describe,
    fitted,
    refuse_unsliceable,
    require_function,
)
from xpgrad.transforms.staging import Packed

Combine: TypeAlias = Callable[[Values, Values], Values]


def _axes(elems: Packed, axis: int) -> list[int]:
    """The axis of each leaf, once they are known to agree on its length."""
    for _, x in elems.flat.loose:
        refuse_unsliceable(x, "associative_scan")
    sizes = {}
    for path, x in zip(elems.flat.paths, elems.values):
        name = dotted(("elems", *path))
        if not -x.ndim <= axis < x.ndim:
            problem = f"associative_scan got axis {axis}, but {name} has the shape {x.shape}"
            raise ValueError(located(problem, "Stack the elements along that axis of each array."))
        sizes[name] = x.shape[axis]
    if len(set(sizes.values())) != 1:
        listed = ", ".join(f"{size} from {name}" for name, size in sizes.items()) or "none"
        raise ValueError(located(f"associative_scan needs one length, got {listed}"))
    return [axis % x.ndim for x in elems.values]


def _prefixes(combine: Combine, xs: Values, axes: list[int]) -> Values:
    """Those that end at odd positions are the prefixes of the pairs. Each other is one step on."""
    length = xs[0].shape[axes[0]]
    if length < 2:
        return xs

    def parts(values: Values, *bounds: int) -> Values:
        return [part_of(x, axis, range(*bounds)) for x, axis in zip(values, axes)]

    def joined(*groups: Values) -> Values:
        return [concat(each, axis) for axis, *each in zip(axes, *groups)]

    pairs, rest = length // 2, (length - 1) // 2
    odd = _prefixes(combine, combine(parts(xs, 0, length - 1, 2), parts(xs, 1, length, 2)), axes)
    even = parts(xs, 1)
    if rest:
        even = joined(even, combine(parts(odd, rest), parts(xs, 2, length, 2)))
    woven = []
    for axis, *halves in zip(axes, parts(even, pairs), odd):
        shape = halves[0].shape
        columns = [reshape(x, (*shape[: axis + 1], 1, *shape[axis + 1 :])) for x in halves]
        woven.append(reshape(concat(columns, axis + 1), with_size(shape, axis, 2 * pairs)))
    return joined(woven, parts(even, pairs, pairs + 1)) if length % 2 else woven


def associative_scan(
    fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0
) -> Any:
    """`[a, fn(a, b), fn(fn(a, b), c), ...]` for the elements `a, b, c, ...` along `axis`.

    `elems` is a tree of arrays, and `fn` must be associative. It gets two such trees, each with
    many elements along `axis`, and combines them pair by pair, keeping shapes and dtypes. For n
    elements it is called about 2 log2(n) times, on fewer than 2n pairs in all. `reverse` starts
    from the last element, so that the first argument of `fn` holds the later ones.

    >>> xg.associative_scan(xp.maximum, xp.asarray([1, 3, 2, 5])).tolist()
    [1, 3, 3, 5]
    """
    require_function(fn, "associative_scan")
    with Call((elems,), owner=fn) as call:
        tree = Packed(elems, "associative_scan", stay=lambda leaf: False)
        axes = _axes(tree, operator.index(axis))

        def argument(values: Values) -> Any:
            return tree.flat.as_arguments(tree.leaves(values, as_result))

        def combine(first: Values, second: Values) -> Values:
            leaves = tree.flat.align(fn(argument(first), argument(second)), "the result of fn")
            names = [describe("The result of fn", path) for path in tree.flat.paths]
            for name, leaf in zip(names, leaves):
                if leaf is None:
                    raise ValueError(located(f"{name} is None"))
            return list(map(fitted, leaves, first, names))

        def in_order(values: Values) -> Values:
            return [flip(x, (n,)) for x, n in zip(values, axes)] if reverse else values

        scanned = in_order(_prefixes(combine, in_order(tree.values), axes))
        return call.result(tree.unpack(scanned, as_result))
