"""Which values of a procedure may differ between the lanes of one vector."""

from __future__ import annotations

from xpgrad.compiler.procedure.ir import If, Procedure, While, walk


def varying_values(procedure: Procedure) -> set[int]:
    """All others are uniform: the same in the lanes that are active where they are defined."""
    values, statements = procedure.values, list(walk(procedure.body))
    found = {n for n, x in enumerate(values) if x.op == "lane"}

    def follow(value: int, *sources: int) -> None:
        if not found.isdisjoint(sources):
            found.add(value)

    count = -1
    while count < (count := len(found)):
        for x in statements:
            if isinstance(x, If):
                for result, *yields in zip(x.results, x.then.yields, x.otherwise.yields):
                    follow(result, x.condition, *yields)
            elif isinstance(x, While):
                carried = zip(x.parameters, x.results, x.initial, x.body.yields)
                for parameter, result, *sources in carried:
                    follow(parameter, *sources)
                    # Lanes that leave at different times keep different values.
                    follow(result, parameter, x.parameters[0])
            elif isinstance(x, int):
                op, _, operands, detail = values[x]
                if op == "load" and procedure.arrays[detail].is_private:
                    found.add(x)
                elif op not in ("upper_bound", "group"):
                    follow(x, *operands)
    return found
