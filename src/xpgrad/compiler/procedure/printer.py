"""A procedure as text.

    procedure row_sums(a0: float32[4, 30], a1: result float32[4]) for lane < 4:
      v2, v3, v4 = while v5 = True, v6 = 0, v7 = 0.0:
        v8: float32 = a0[30*lane + v6]
        ...
        yield v9 v10 v11
      a1[lane] = v4

Constants and affine indices are shown where they are used.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from xpgrad.compiler.kernel.ir import Store
from xpgrad.compiler.kernel.printer import format_affine, format_constant
from xpgrad.compiler.procedure.ir import If, Place, Procedure, Region, While
from xpgrad.graph.printer import format_type

_PLACES = {place: f"{place.name.lower()} " for place in Place} | {Place.OPERAND: ""}


def format_procedure(procedure: Procedure) -> str:
    arrays = ", ".join(
        f"a{n}: {_PLACES[place]}{format_type(shape, dtype)}"
        for n, (place, shape, dtype) in enumerate(procedure.arrays)
    )
    header = f"procedure {procedure.name}({arrays}) for lane < {procedure.lanes}:"
    return "\n".join([header, *_Printer(procedure).lines(procedure.body)])


class _Printer:
    def __init__(self, procedure: Procedure) -> None:
        self._values, self._counter = procedure.values, itertools.count()
        self._names: dict[int, str] = {}

    def _name(self, n: int) -> str:
        op, dtype, operands, detail = self._values[n]
        if op == "constant":
            return format_constant(detail, dtype)
        if op == "affine":
            if not any(detail.steps):
                return str(detail.offset)
            return format_affine(detail, list(map(self._name, operands)))
        if op != "lane" and n not in self._names:
            self._names[n] = f"v{next(self._counter)}"
        return self._names.get(n, op)

    def _assigned(self, results: Iterable[int]) -> str:
        names = ", ".join(map(self._name, results))
        return names and f"{names} = "

    def lines(self, region: Region) -> Iterator[str]:
        return (f"  {line}" for line in self._unindented(region))

    def _unindented(self, region: Region) -> Iterator[str]:
        name = self._name
        for x in region.statements:
            if isinstance(x, Store):
                yield f"a{x.buffer}[{name(x.position)}] = {name(x.value)}"
            elif isinstance(x, If):
                yield f"{self._assigned(x.results)}if {name(x.condition)}:"
                yield from self.lines(x.then)
                if any(x.otherwise):
                    yield from ["else:", *self.lines(x.otherwise)]
            elif isinstance(x, While):
                starts = (f"{name(a)} = {name(b)}" for a, b in zip(x.parameters, x.initial))
                yield f"{self._assigned(x.results)}while {', '.join(starts)}:"
                yield from self.lines(x.body)
            elif (value := self._values[x]).op != "affine":
                words = [value.op, *map(name, value.operands)]
                text = f"a{value.detail}[{words[1]}]" if value.op == "load" else " ".join(words)
                yield f"{name(x)}: {value.dtype} = {text}"
        if region.yields:
            yield " ".join(["yield", *map(name, region.yields)])
