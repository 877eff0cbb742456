"""`checkpoint`: reverse mode keeps a function's operands, and computes the rest again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from xpgrad.core.boundary import Call, boxed
from xpgrad.core.devices import NOWHERE
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.structure import NUMBERS
from xpgrad.core.tuples import MultiPullback
from xpgrad.core.values import Derivatives, Flags, Params, Values
from xpgrad.ops.barrier import optimization_barrier
from xpgrad.transforms.ad.tape import vjp_flat
from xpgrad.transforms.arguments import require_function
from xpgrad.transforms.higher_order import (
    HigherOrderPrimitive,
    chosen,
    jvp_flat,
    present,
    run,
    run_again,
    vmap_flat,
    with_gaps,
)
from xpgrad.transforms.staging import Packed, StagingTrace, assign


class _Checkpoint(HigherOrderPrimitive):
    def batching_rule(self, size: int, args: Values, mapped: Flags, params: Params) -> Values:
        f, mapped_out = functools.partial(run, params["graph"]), self.reach(mapped, params)
        return run_checkpointed(lambda _: vmap_flat(f, size, args, mapped, mapped_out))

    def jvp_results(
        self, primals: Values, tangents: Derivatives, params: Params
    ) -> tuple[Values, Derivatives]:
        moving: list[bool] = []

        def both(_: StagingTrace) -> Values:
            outs, found = jvp_flat(functools.partial(run, params["graph"]), primals, tangents)
            moving.extend(present(found))
            return [*outs, *chosen(found, moving)]

        results = run_checkpointed(both)
        return results[: len(moving)], with_gaps(results[len(moving) :], moving)

    def vjp_results(
        self, primals: Values, wanted: Flags, params: Params
    ) -> tuple[Values, MultiPullback]:
        def pullback(cotangents: Derivatives) -> Derivatives:
            # Without a barrier, `jit` would merge the second computation with the first.
            awaited = [g for g in cotangents if g and g.size and g.device is not NOWHERE]
            last = max(awaited, key=lambda g: g.size, default=None)
            again = [optimization_barrier(x, after=last) for x in primals] if last else primals
            return vjp_flat(
                functools.partial(run_again, params["graph"]), again, wanted, cotangents
            )

        return self.results(*primals, **params), pullback


_checkpoint = _Checkpoint("checkpoint")


def run_checkpointed(f: Callable[[StagingTrace], Values]) -> Values:
    """The results of a function that closes over all its operands."""
    staging = StagingTrace("checkpoint")
    with staging.run():
        outs = f(staging)
        changes = staging.cells.changes()
        graph, operands = staging.close([], [*outs, *changes.values()])
    results = _checkpoint.results(*operands, graph=graph)
    assign(list(changes), results[len(outs) :])
    return results[: len(outs)]


class Checkpointed(TreeObject):
    """A checkpointed module. Unlike a function it is a tree, so it is trained, moved and saved."""

    def __init__(self, module: Callable[..., Any]) -> None:
        self.module = module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self.module, args, kwargs)

    def __repr__(self) -> str:
        return f"checkpoint({self.module!r})"


def _call(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    returned: list[Packed] = []

    def staged(staging: StagingTrace) -> Values:
        def stays(leaf: Any) -> bool:
            is_outside_cell = isinstance(leaf, Cell) and leaf._level < staging.level
            return is_outside_cell or isinstance(leaf, NUMBERS)

        flat = call.arguments
        positional, keywords = flat.as_arguments([boxed(leaf) for leaf in flat.leaves])
        returned.append(Packed(f(*positional, **keywords), "checkpoint", stays))
        return returned[0].values

    with Call(args, kwargs, owner=f) as call:
        results = run_checkpointed(staged)
        return call.result(returned[0].unpack(results))


def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, but reverse mode keeps only its inputs, and computes the rest again when it needs it.

    The Python function runs once. So do its writes to cells, and its random draws are reused.
    """
    require_function(f, "checkpoint")
    if isinstance(f, TreeObject):
        return Checkpointed(f)

    @functools.wraps(f, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        return _call(f, args, kwargs)

    return checkpointed
