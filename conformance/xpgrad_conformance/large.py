"""What is asked of the cases that are there for their size.

Code takes another path beyond some size, and goes wrong there in a few elements at an edge. So
every element is compared, and the checks that would only repeat those of small cases are left out.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

import xpgrad as xg
from xpgrad.core.boundary import entry
from xpgrad_conformance import probes
from xpgrad_conformance.checks import CaseChecks
from xpgrad_conformance.inputs import Host, widened
from xpgrad_conformance.problems import require
from xpgrad_conformance.tolerances import difference, tolerance
from xpgrad_conformance.trial import Trial, dot


class LargeTrial(Trial):
    """To nudge each of so many elements would take too long."""

    @cached_property
    def _slopes(self) -> list[list[Host]]:
        return [self.slope_by(n) for n in range(len(self.variables))]

    @cached_property
    def slope(self) -> list[Host]:
        return [np.asarray(sum(parts)) for parts in zip(*self._slopes)]

    @cached_property
    def wide_gradient(self) -> list[Host]:
        """The CPU's eager gradient in float64, once the oracle has borne it out.

        Along a random direction an error in one element does not cancel, and float64 has the
        digits to show it among millions.
        """
        given = xg.tree.map(widened, probes.on_host(self))
        gradient = [np.asarray(g) for g in entry(partial(probes.reverse, self))(given)]
        relative = tolerance(np.float64).derivative
        for n, (g, tangent, slope) in enumerate(zip(gradient, self.tangents, self._slopes)):
            back, forth = np.array(dot([g], [tangent])), np.array(dot(slope, self.cotangents))
            wrong = difference(back, forth, relative, np.linalg.norm(g.ravel()))
            require(wrong, f"finite differences along variable {n}, in float64 on the CPU")
        return gradient


class LargeChecks(CaseChecks):
    trial: LargeTrial

    def _answers(self) -> None:
        # First, lest an element that it leaves unwritten hold the right number from an eager run.
        with self._check("jit"):
            function = probes.compiled(probes.together(self.trial))
            # A GPU launches the steps of the first call one by one, and then makes a graph of them.
            for _ in range(2 if self.device.startswith("gpu") else 1):
                self._compiled_answers(function(self._native))
        with self._check("value"):
            self._value(self._eagerly(probes.value))
        if self.trial.is_differentiated:
            with self._check("reverse"):
                self._reverse(self._eagerly(probes.reverse))
            with self._check("forward"):
                self._forward(self._eagerly(probes.forward))

    def _compiled_answers(self, compiled: dict[str, list[Any]]) -> None:
        with self._check("jit value"):
            self._value(compiled["value"])
        if "reverse" in compiled:
            with self._check("jit reverse"):
                self._reverse(compiled["reverse"])

    def _reverse(self, results: Sequence[Any]) -> list[Host]:
        gradient = self._fetched(results, self.trial.tangents)
        self._derivatives_match(gradient, self.trial.wide_gradient, "the gradient in float64")
        return gradient


class ScriptChecks(CaseChecks):
    """Only outside all transforms does compiled code write its cells in place."""

    def _answers(self) -> None:
        function = self.trial.record.function
        for check, jit in [("jit value", xg.jit), ("value", lambda f: f)]:
            with self._check(check):
                self._value(self.trial.call(partial(function, jit), self._boxed.inputs))
