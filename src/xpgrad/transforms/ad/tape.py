"""The trace of reverse mode: a tape of pullbacks, walked backwards without recursion."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.composite import Composite
from xpgrad.core.context import context
from xpgrad.core.hooks import Edge
from xpgrad.core.primitive import Primitive
from xpgrad.core.tuples import MultiPrimitive, TupleValue
from xpgrad.core.values import Derivatives, Flags, Params, Value, Values
from xpgrad.ops.linear import zeros_like
from xpgrad.transforms.ad.accumulation import Accumulator
from xpgrad.transforms.ad.base import ADTrace, ADValue, primal_of
from xpgrad.transforms.ad.half import carried, rounded, vjp_in_float16
from xpgrad.transforms.ad.provenance import TRACKED, rule_of, track_results, tracked


class Taped(ADValue):
    __slots__ = ("entry",)
    trace: Tape

    def __init__(self, trace: Tape, primal: Value, entry: int) -> None:
        # Each operation makes one, so this saves the time of calling `super().__init__`.
        self.trace, self.primal, self.entry, self.producer = trace, primal, entry, None
        self.shape, self.dtype, self.device = primal.shape, primal.dtype, primal.device

    def over(self, primal: Value) -> Taped:
        return Taped(self.trace, primal, self.entry)


class Tape(ADTrace):
    """For each computed value, an edge to each of its operands that has a derivative."""

    def __init__(self) -> None:
        super().__init__()
        self._entries: dict[int, Sequence[Edge]] = {}
        # A counter, not the length: the function may share its work between threads.
        self._next_entry = itertools.count().__next__

    def record(self, primal: Value, edges: Sequence[Edge] = ()) -> Taped:
        entry = self._next_entry()
        if context.hook is not None:
            edges = context.hook.wrap_edges(self.level, entry, edges)
        self._entries[entry] = edges
        return Taped(self, primal, entry)

    def decomposes(self, op: Composite, args: tuple[Value, ...], params: Params) -> bool:
        return op.vjp_rule is None

    def apply(self, op: Primitive, args: tuple[Any, ...], params: Params) -> Value:
        primals = [arg.primal if arg.trace is self else arg for arg in args]
        if op.multiple_results and self.running:
            assert isinstance(op, MultiPrimitive)
            results = self._results(op, args, primals, params)
            track_results(results, op, args, params)
            return self.with_drops(op, args, results, params)
        out = op(*primals, **params)
        if not self.running or not dtypes.is_inexact(out.dtype):
            return out
        edges, is_tracked = [], op in TRACKED
        rule = rule_of(op, args, self) if is_tracked else op
        for index, arg in enumerate(args):
            if arg.trace is not self:
                continue
            if out.dtype is dtypes.float16 or arg.dtype is dtypes.float16:
                pullback = vjp_in_float16(rule, index, out, primals, params)
            else:
                pullback = rule.vjp(index, out, primals, params)
            if pullback is not None:
                edges.append((arg.entry, pullback))
                is_tracked = is_tracked or arg.producer is not None
        if not edges:
            return out
        result = self.record(out, edges)
        return tracked(result, op, args, params) if is_tracked else result

    def _results(
        self, op: MultiPrimitive, args: tuple[Any, ...], primals: Values, params: Params
    ) -> Values:
        wanted = [arg.trace is self for arg in args]
        own = op.vjp_results(primals, wanted, params)
        # A custom rule may close over values of this very trace.
        outs = [primal_of(x, self) for x in own[0]] if own else op.results(*primals, **params)
        jvp_rule = op.jvp_rule
        if own is None and jvp_rule is None:
            return outs

        def pullback(known: dict[int, Value]) -> Derivatives:
            cotangents = [rounded(known.get(index), out) for index, out in enumerate(outs)]
            if own:
                return own[1](cotangents)
            assert jvp_rule is not None
            likes = [x if is_wanted else None for x, is_wanted in zip(primals, wanted)]
            return transpose(lambda ts: jvp_rule(ts, outs, *primals, **params), likes, cotangents)

        # Going backwards, one entry gathers the results' cotangents and calls the pullback.
        # The next one splits what that gives among the operands.
        edges = [(arg.entry, itemgetter(n)) for n, arg in enumerate(args) if wanted[n]]
        splitting = self.record(TupleValue(()), edges)
        gathering = self.record(TupleValue(()), [(splitting.entry, pullback)]).entry
        return [
            self.record(out, [(gathering, partial(dict.fromkeys, [n]))])
            if dtypes.is_inexact(out.dtype)
            else out
            for n, out in enumerate(outs)
        ]

    def pull_back(
        self, seeds: Iterable[tuple[Value, Value]], inputs: Sequence[Taped], keep: bool
    ) -> list[Value | None]:
        """The cotangents of `inputs`, given (result, cotangent) pairs. None where none arrives.

        Unless `keep` is set, the tape frees what it holds as it goes.
        """
        cotangents: dict[int, Any] = {}
        for result, cotangent in seeds:
            self.require_whole(result)
            if isinstance(result, Taped) and result.trace is self:
                cotangents[result.entry] = _joined(cotangents.get(result.entry), carried(cotangent))
        for entry in range(len(self._entries) - 1, -1, -1):
            edges = self._entries[entry] if keep else self._entries.pop(entry)
            if edges and (cotangent := cotangents.pop(entry, None)) is not None:
                cotangent = _finished(cotangent)
                for source, pullback in edges:
                    term, known = pullback(cotangent), cotangents.get(source)
                    if known is None:
                        cotangents[source] = term
                    elif context.hook is None:
                        cotangents[source] = _joined(known, term)
                    else:
                        with context.hook.accumulating(pullback):
                            cotangents[source] = _joined(known, term)
        return [rounded(_finished(cotangents.get(x.entry)), x) for x in inputs]


def _joined(total: Any, term: Any) -> Any:
    """Adds a cotangent to those that an entry has accumulated. None is zero."""
    if total is None or term is None:
        return total or term
    if type(total) is dict:
        total.update(term)
        return total
    total = total if type(total) is Accumulator else Accumulator(total)
    total.add(term)
    return total


def _finished(total: Any) -> Any:
    return total.rounded() if type(total) is Accumulator else total


def vjp_flat(
    f: Callable[[Any], Derivatives], primals: Derivatives, wanted: Flags, cotangents: Derivatives
) -> Derivatives:
    """Runs `f` on a new tape, and returns the cotangents of the operands that are `wanted`."""
    tape = Tape()
    inputs = {n: tape.record(x) for n, x in enumerate(primals) if x and wanted[n]}
    with tape.run():
        outs = f([inputs.get(n, x) for n, x in enumerate(primals)])
    seeds = [(out, g) for out, g in zip(outs, cotangents, strict=True) if out and g]
    found = dict(zip(inputs, tape.pull_back(seeds, list(inputs.values()), keep=False)))
    return [found.get(n) for n in range(len(primals))]


def transpose(
    linear: Callable[[Derivatives], Derivatives], likes: Derivatives, cotangents: Derivatives
) -> Derivatives:
    """The conjugate transpose of a linear function, applied to `cotangents`.

    Its operands are shaped as `likes`. Where that has None, so do its operands and the result.
    """
    return vjp_flat(linear, [x and zeros_like(x) for x in likes], [True] * len(likes), cotangents)
