"""Removing from a procedure all that reaches no result, loops and their carried values included."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from xpgrad.compiler.kernel.ir import Store
from xpgrad.compiler.procedure.ir import If, Place, Procedure, Region, Statement, While

#: What can be live: a value by its number, an array, or a statement that is no value.
_Item = Hashable


def _item(statement: Statement) -> _Item:
    return statement if isinstance(statement, int) else ("statement", id(statement))


def _note_needs(region: Region, owner: _Item, needs: dict[_Item, list[_Item]]) -> None:
    """Notes what each item of a region keeps alive. `owner` is the statement that holds it."""
    for x in region.statements:
        needs[item := _item(x)].append(owner)
        if isinstance(x, Store):
            needs["array", x.buffer].append(item)
            needs[item] += [x.position, x.value]
        elif isinstance(x, If):
            needs[item].append(x.condition)
            for result, *yields in zip(x.results, x.then.yields, x.otherwise.yields, strict=True):
                needs[result] += [item, *yields]
            _note_needs(x.then, item, needs)
            _note_needs(x.otherwise, item, needs)
        elif isinstance(x, While):
            needs[item].append(x.parameters[0])
            carried = zip(x.parameters, x.results, x.initial, x.body.yields, strict=True)
            for parameter, result, *sources in carried:
                needs[result].append(parameter)
                needs[parameter] += [item, result, *sources]
            _note_needs(x.body, item, needs)


def _live(procedure: Procedure) -> set[_Item]:
    needs: dict[_Item, list[_Item]] = defaultdict(list)
    for n, x in enumerate(procedure.values):
        needs[n] += [*x.operands, ("array", x.detail)] if x.op == "load" else x.operands
    _note_needs(procedure.body, None, needs)
    pending: list[_Item] = [
        ("array", n) for n, x in enumerate(procedure.arrays) if x.place is Place.RESULT
    ]
    live = set(pending)
    for item in pending:
        new = set(needs[item]) - live
        live |= new
        pending += new
    return live


def without_dead_code(procedure: Procedure) -> Procedure:
    live = _live(procedure)
    numbers = {n: new for new, n in enumerate(n for n in range(len(procedure.values)) if n in live)}

    def kept(values: Iterable[int], by: Sequence[int]) -> tuple[int, ...]:
        return tuple(numbers[x] for x, result in zip(values, by) if result in live)

    def statements(region: Region) -> Iterator[Statement]:
        for x in (x for x in region.statements if _item(x) in live):
            if isinstance(x, int):
                yield numbers[x]
            elif isinstance(x, Store):
                yield Store(x.buffer, numbers[x.position], numbers[x.value])
            elif isinstance(x, If):
                regions = trimmed(x.then, x.results), trimmed(x.otherwise, x.results)
                yield If(numbers[x.condition], *regions, kept(x.results, x.results))
            else:
                initial, parameters, results = (
                    kept(each, x.results) for each in (x.initial, x.parameters, x.results)
                )
                yield While(initial, parameters, trimmed(x.body, x.results), results, x.trips)

    def trimmed(region: Region, results: Sequence[int] = ()) -> Region:
        return Region(tuple(statements(region)), kept(region.yields, results))

    old = (procedure.values[n] for n in numbers)
    values = tuple(x._replace(operands=tuple(numbers[n] for n in x.operands)) for x in old)
    arrays = tuple(
        x._replace(shape=(0,)) if x.is_private and ("array", n) not in live else x
        for n, x in enumerate(procedure.arrays)
    )
    return replace(procedure, arrays=arrays, values=values, body=trimmed(procedure.body))
