"""How the primitives run that are neither elementwise, reductions nor matmuls, by family.

A target's table has these entries, after its own for native libraries. It is loaded only once a
graph needs it.
"""

from __future__ import annotations

from xpgrad.compiler.lowerings import cumulative, fourier, linalg, sorting, special
from xpgrad.compiler.target import Lowering, Lowerings


def table(*own: Lowerings) -> Lowerings:
    """The entries for every target, each after those in `own`."""
    merged: dict[str, list[Lowering]] = {}
    for family in (
        *own,
        cumulative.LOWERINGS,
        fourier.LOWERINGS,
        linalg.LOWERINGS,
        sorting.LOWERINGS,
        special.LOWERINGS,
    ):
        for name, entries in family.items():
            merged.setdefault(name, []).extend(entries)
    return merged
