"""The parameter that makes a graph the body of a scan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from xpgrad.core.tuples import ShapeDtype
from xpgrad.graph.graph import Graph

T = TypeVar("T")


@dataclass(frozen=True)
class ScanSpec:
    """How a scan repeats its body.

    The body's inputs are `num_carry` carries, one slice of each of `num_xs` arrays, and constants.
    Its outputs are the next carries, and one slice of each stacked result.
    """

    num_carry: int
    num_xs: int
    length: int
    reverse: bool

    @property
    def order(self) -> range:
        return range(self.length)[:: -1 if self.reverse else 1]

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The carries, the sliced arrays and the constants."""
        first, second = self.num_carry, self.num_carry + self.num_xs
        return list(operands[:first]), list(operands[first:second]), list(operands[second:])

    def result_types(self, body: Graph) -> list[ShapeDtype]:
        return [
            ShapeDtype(x.shape if n < self.num_carry else (self.length, *x.shape), x.dtype)
            for n, x in enumerate(body.outputs)
        ]
