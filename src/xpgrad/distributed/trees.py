"""`all_mean` and `broadcast`: the leaves of a tree, packed into buckets and exchanged."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from xpgrad import xp
from xpgrad.core import dtypes
from xpgrad.core.array import Array, Key, place_of
from xpgrad.core.boundary import Call, home_of, reboxed
from xpgrad.core.context import context
from xpgrad.core.devices import Device
from xpgrad.core.dtypes import DType
from xpgrad.core.errors import TraceError, located
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.completeness import whole
from xpgrad.core.tree.structure import NUMBERS, Flat, dotted
from xpgrad.core.values import Value, from_host
from xpgrad.distributed.collective import exchange, refuse_batched, refuse_derivative
from xpgrad.distributed.launch import joined
from xpgrad.distributed.requests import Request
from xpgrad.leaf_writers import leaf_writers
from xpgrad.ops.indexing import Bounds, check
from xpgrad.ops.movement import transfer
from xpgrad.placement import device_of
from xpgrad.transforms.arguments import describe, exact_value

#: Large enough that a message's latency is nothing beside its transfer.
_BUCKET_BYTES = 2**25
_SOUND_WEIGHT = Bounds(1, 1, ValueError, "The weight of all_mean must be finite and not negative")


def _operand(leaf: Any, device: Device) -> Array:
    """A leaf on `device`. What several ranks would refuse, a process on its own refuses too."""
    value = exact_value(leaf)
    if value.carries_derivative:
        refuse_derivative()
    if value.batched_at:
        refuse_batched()
    return Array(transfer(value, device))


def _opened(tree: Any, name: str, device: Device) -> tuple[Flat, dict[int, Array], Request]:
    """Flattens `tree`. Returns it, its leaves in an order that all ranks share, and a request."""
    if getattr(context.staging, "name", None) == "checkpoint":
        problem = f"Under checkpoint, {name} would communicate again in the backward pass"
        raise TraceError(located(problem, "Call it outside the checkpointed function."))
    flat = whole(tree, name)
    order = sorted(range(len(flat.leaves)), key=lambda n: dotted(flat.paths[n]))
    arrays = {n: _operand(flat.leaves[n], device) for n in order}
    terms = (describe(f"the {x.dtype}{list(x.shape)}", flat.paths[n]) for n, x in arrays.items())
    return flat, arrays, Request(f"is in {name}", tuple(terms))


class _Buckets:
    """Arrays laid end to end, in a few vectors of one dtype each."""

    def __init__(self, arrays: dict[int, Array]) -> None:
        self._arrays = arrays
        self._members: list[list[int]] = []
        filling: dict[DType, tuple[list[int], int]] = {}
        for n, x in arrays.items():
            members, room = filling.get(x.dtype, ([], 0))
            size = x.size * x.dtype.itemsize
            if not members or size > room:
                members, room = [], _BUCKET_BYTES
                self._members.append(members)
            members.append(n)
            filling[x.dtype] = members, room - size

    def packed(self) -> list[Array]:
        rows = {n: xp.reshape(x, (x.size,)) for n, x in self._arrays.items()}
        return [xp.concat([rows[n] for n in members]) for members in self._members]

    def unpacked(self, vectors: Sequence[Array]) -> Iterator[tuple[int, Array]]:
        for members, vector in zip(self._members, vectors, strict=True):
            start = 0
            for n in members:
                like = self._arrays[n]
                yield n, xp.reshape(vector[start : start + like.size], like.shape)
                start += like.size


def _weight(weight: Any, device: Device) -> Array:
    """As a float64, which is NaN in place of a negative one."""
    if not isinstance(weight, NUMBERS) and place_of(weight) is None:
        raise TypeError(located(f"The weight of all_mean must be a number, got {weight!r}"))
    x = Array(exact_value(weight))
    if x.shape or dtypes.kind(x.dtype) == "c":
        problem = f"The weight of all_mean must be one real number, got {x.dtype}{list(x.shape)}"
        raise (ValueError if x.shape else TypeError)(located(problem))
    x = xp.astype(x, dtypes.float64)
    return _operand(xp.where(x < 0, math.nan, x), device)


def _require_sound(total: Array) -> None:
    """Checks the sum of the weights, so that one rank's bad weight raises on every rank."""
    check(xp.astype(xp.isfinite(total), dtypes.int64)._read(), _SOUND_WEIGHT)


def _widened(x: Array) -> Array:
    """In the dtype that it is summed in."""
    if not dtypes.is_inexact(x.dtype):
        return xp.astype(x, dtypes.float64)
    return xp.astype(x, dtypes.float32) if dtypes.is_half(x.dtype) else x


def _as_mean_of(leaf: Any, old: Array, mean: Array) -> Any:
    if dtypes.is_inexact(old.dtype):
        mean = xp.astype(mean, old.dtype)
    elif isinstance(leaf, Cell):
        mean = xp.astype(xp.round(mean), old.dtype)
    return leaf._like(mean._read()) if isinstance(leaf, Cell) else Array(mean._read())


def all_mean(tree: Any, weight: Any = 1) -> Any:
    """A new tree with the weighted mean over the ranks of each leaf. Every rank has to call it.

    With the size of a rank's batch as its `weight`, a mean over that batch becomes the mean over
    all. A rank of weight zero adds nothing, even if its values are NaN. It works under `jit`.
    """
    with Call((tree, weight)) as call:
        device_of((tree, weight))
        flat, arrays, request = _opened(tree, "all_mean", call.device)
        for leaf, path in zip(flat.leaves, flat.paths):
            if isinstance(leaf, Key):
                raise TypeError(located(f"all_mean cannot average {describe('the key', path)}"))
        weight = _weight(weight, call.device)
        means = {n: _widened(x) for n, x in arrays.items()}
        if (group := joined()) is None:
            _require_sound(weight)
            means = {n: xp.where(weight > 0, x, math.nan) for n, x in means.items()}
        else:
            buckets = _Buckets(means)
            parts = [
                xp.where(weight > 0, x * xp.astype(weight, x.dtype), 0) for x in buckets.packed()
            ]
            total, *sums = exchange(group, request, call.device, [weight[None], *parts], [])
            _require_sound(total)
            means = dict(buckets.unpacked([x / xp.astype(total, x.dtype) for x in sums]))
        leaves = [_as_mean_of(leaf, arrays[n], means[n]) for n, leaf in enumerate(flat.leaves)]
        return call.result(flat.rebuild(leaves))


def _returned(leaf: Any, value: Value) -> Value:
    """Keys, and the cells of a loader, go back to belonging to no device."""
    if isinstance(leaf, (Key, Cell)) and home_of(leaf) is None and value.trace is None:
        return from_host(value.host("Broadcasting"), value.dtype)
    return value


def broadcast(tree: Any) -> Any:
    """Gives every rank the numbers of rank 0, bit for bit. Every rank has to call it.

    Cells, and so models and optimisers, are overwritten in place. It returns the tree, with new
    arrays for the other leaves.
    """
    is_outermost = context.transaction is None
    with Call((tree,)) as call:
        device_of(tree)
        flat, arrays, request = _opened(tree, "broadcast", call.device)
        if (group := joined()) is not None:
            buckets = _Buckets(arrays)
            arrays = dict(
                buckets.unpacked(exchange(group, request, call.device, [], buckets.packed()))
            )
        leaves, writers = list(flat.leaves), leaf_writers(flat)[0] if is_outermost else {}
        for n, leaf in enumerate(flat.leaves):
            value = _returned(leaf, arrays[n]._read())
            if isinstance(leaf, Cell):
                leaf._write(value)
            elif flat.owned[n] and n in writers:
                writers[n](value)
            else:
                leaves[n] = reboxed(leaf, value)
        return call.result(flat.update(leaves))
