"""Following the path that rounding errors would take through a function's branches and loops.

The reference holds one path. A device that rounds otherwise may rightly take another.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.context import scoped
from xpgrad.core.values import Concrete, Value
from xpgrad.debug.check.recording import Recording
from xpgrad.debug.check.rounding import Perturbation
from xpgrad.graph import Graph, Node, replay
from xpgrad.graph.graph import ancestry, apply


def changes_path(decisions: Graph, inputs: Sequence[Value], perturbation: Perturbation) -> bool:
    """Whether the perturbation changes any condition or index that is an output of `decisions`."""
    discrete = tuple(x for x in decisions.outputs if not dtypes.is_inexact(x.dtype))
    perturbed = [perturbation(x, x.dtype) for x in inputs]
    found = replay(Graph(decisions.inputs, discrete), perturbed, perturbation.rule(wide=False))
    return not all(
        np.array_equal(x.host("Checking"), node.host("Checking"))
        for x, node in zip(found, discrete)
    )


class PerturbedRecording(Recording):
    """A recording whose decisions are made on numbers with rounding errors."""

    def __init__(self, perturbation: Perturbation, usual_decisions: int) -> None:
        super().__init__(at_once=False)
        self._perturbation, self._patience = perturbation, 2 * usual_decisions + 8
        self._values: dict[Node, Value] = {}

    def variable(self, value: Value) -> Node:
        node = super().variable(value)
        self._values[node] = self._perturbation(value, value.dtype)
        return node

    def evaluate(self, node: Node, purpose: str) -> Concrete:
        # The errors may keep a loop from meeting its tolerance, so after a while they stop.
        if len(self.decisions) > 2 * self._patience:
            raise ValueError("With rounding errors, a loop does not end")
        is_patient = len(self.decisions) <= self._patience
        rule, values = self._perturbation.rule(wide=False) if is_patient else apply, self._values
        with scoped(staging=None, hook=None):
            for each in ancestry([node], stop=values.__contains__):
                if each not in values:
                    values[each] = rule(each, [values[x] for x in each.args])
        return values[node].concrete(purpose)
