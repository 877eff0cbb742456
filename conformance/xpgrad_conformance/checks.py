"""What is asked of every case on every device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import xpgrad as xg
from xpgrad import xp
from xpgrad.core.boundary import entry
from xpgrad_conformance import probes
from xpgrad_conformance.inputs import Host, is_inexact, widened
from xpgrad_conformance.probes import Given
from xpgrad_conformance.problems import Checks, Problem, Wrong, require
from xpgrad_conformance.tolerances import difference, tolerance, typical
from xpgrad_conformance.trial import Trial, dot, listed

#: Second differences take long steps, and among many elements one would cross a kink.
_MOST_FOR_SECOND_ORDER = 64
#: Larger inputs are there for the sake of kernels, and teach nothing new of batching rules.
_MOST_MAPPED_ALONE = 1000


def _doubled_sum(x: Any, positions: Any) -> Any:
    return xp.sum(x[positions] * 2)


_doubled_sum_compiled = xg.jit(_doubled_sum)


class CaseChecks(Checks):
    """One trial on one device."""

    def problems(self) -> list[Problem]:
        with self._check("inputs"):
            self._host = probes.on_host(self.trial)
            self._native: Given = xg.to_device(self._host, self.device)
            self._boxed: Given = xg.tree.map(_boxed, self._native)
            if self.trial.case.error is None:
                self._answers()
            else:
                self._errors(self.trial.case.error)
            self._inputs_unchanged()
        return self._problems

    @property
    def _is_thorough(self) -> bool:
        """False on "strict", which is there for the generic code of each primitive.

        It is spared the checks that only mix the same primitives in another way.
        """
        return self.device != "strict"

    def _eagerly(self, probe: Callable[[Trial, Given], list[Any]]) -> list[Any]:
        return list(entry(partial(probe, self.trial))(self._boxed))

    def _compiled(self) -> dict[str, list[Any]]:
        is_first = self.trial.case is self.trial.record.cases[0]
        function = probes.compiled(probes.together(self.trial), is_first and self._is_thorough)
        return dict(function(self._native))

    def _answers(self) -> None:
        trial, eager, kept = self.trial, {}, []
        with self._check("value"):
            result = entry(partial(probes.result, trial))(self._boxed)
            self._value(listed(result))
            kept = listed(result)
            fields = getattr(trial.answer, "_fields", None)
            if fields is not None and getattr(result, "_fields", None) != fields:
                raise Wrong(f"the result is not a namedtuple of {', '.join(fields)}")
        with self._check("vmap"):
            self._vmap(xg.to_numpy(kept))
        if kept:  # `vmap` has since run other inputs of the same shapes.
            with self._check("value kept"):
                self._value(kept)
        if trial.is_differentiated:
            with self._check("reverse"):
                eager["reverse"] = self._reverse(self._eagerly(probes.reverse))
            with self._check("forward"):
                eager["forward"] = self._forward(self._eagerly(probes.forward))
            if len(eager) == 2:
                with self._check("forward against reverse"):
                    self._modes_agree(eager["reverse"], eager["forward"])
            is_small = max(t.size for t in trial.tangents) <= _MOST_FOR_SECOND_ORDER
            if trial.is_ordinary and is_small and not trial.case.is_light:
                with self._check("second order"):
                    self._second_order()
        with self._check("jit"):
            if not trial.case.is_traceable:
                self._must_raise(self._compiled, xg.TraceError)
                return
            compiled = self._compiled()
            with self._check("jit value"):
                self._value(compiled["value"])
            for mode, judge in [("reverse", self._reverse), ("forward", self._forward)]:
                if mode in compiled:
                    with self._check(f"jit {mode}"):
                        derivatives = judge(compiled[mode])
                        self._derivatives_match(derivatives, eager.get(mode, []), "eager")

    def _typical(self, want: Host) -> float:
        return typical(want, self.trial.case.is_large)

    def _value(self, results: Sequence[Any]) -> None:
        self._values_match(results, self.trial.expected, "the oracle")

    def _values_match(self, results: Sequence[Any], right: Sequence[Host], against: str) -> None:
        for got, want in zip(self._fetched(results, right), right):
            relative = tolerance(want.dtype).value if is_inexact(want) else 0.0
            # Chosen inputs get no allowance for cancelling: `expm1(1e-30)` must not be zero.
            floor = self._typical(want) if self.trial.is_ordinary and relative else 0.0
            require(difference(got, want, relative, floor), against)

    def _with_inputs(self, probe: Callable[[Trial, Given], Any], inputs: list[Any]) -> list[Any]:
        given = xg.to_device(Given(self._host.anchor, inputs, [], []), self.device)
        return list(entry(partial(probe, self.trial))(given))

    def _vmap(self, first_results: Sequence[Host] = ()) -> None:
        """A batch of two against a loop: with every array mapped, and with each of a few alone."""
        case, first = self.trial.case, self.trial.inputs
        arrays = [n for n, x in enumerate(first) if isinstance(x, np.ndarray)]
        if not arrays:
            return
        if case.error is not None or not case.is_traceable:
            twice = [np.stack([x, x]) if n in arrays else x for n, x in enumerate(first)]
            run = partial(self._with_inputs, partial(probes.mapped, arrays), twice)
            if case.is_traceable and case.error is not None:
                self._must_raise(run, case.error)
            elif len(arrays) == len(first):  # A scalar is not mapped, and may decide a shape.
                self._must_raise(run, xg.TraceError)
            return
        is_small = sum(first[n].size for n in arrays) <= _MOST_MAPPED_ALONE
        are_alone = self._is_thorough and 1 < len(arrays) <= 4 and is_small
        alone = [[n] for n in arrays] if are_alone else []
        ours = first_results or xg.to_numpy(self._eagerly(probes.value))
        for chosen in [arrays, *alone]:
            second = [self.trial.other_inputs[n] if n in chosen else x for n, x in enumerate(first)]
            others = xg.to_numpy(self._with_inputs(probes.value, second))
            both = [np.stack([x, second[n]]) if n in chosen else x for n, x in enumerate(first)]
            results = self._with_inputs(partial(probes.mapped, chosen), both)
            loop = [np.stack(pair) for pair in zip(ours, others)]
            self._values_match(results, loop, f"a loop over the inputs {chosen}")

    def _derivatives_match(self, got: Sequence[Host], want: Sequence[Host], against: str) -> None:
        relative = tolerance(self.trial.precision).derivative
        for ours, theirs in zip(got, want):
            require(difference(ours, theirs, relative, self._typical(theirs)), against)

    def _as_on_cpu(self, got: Sequence[Host], probe: Callable[[Trial, Given], list[Any]]) -> None:
        """At a kink or an infinity there is only the convention, which all devices must share."""
        if self.device != "cpu":
            self._derivatives_match(got, entry(partial(probe, self.trial))(self._host), "the CPU")

    def _reverse(self, results: Sequence[Any]) -> list[Host]:
        trial = self.trial
        gradient = self._fetched(results, trial.tangents)
        if trial.case.known_gradient is not None:
            known = [widened(np.asarray(np.multiply(g, 1.0))) for g in trial.case.known_gradient]
            self._derivatives_match(gradient, known, "the known gradient")
        elif trial.is_ordinary:
            sampled = [g.ravel()[positions] for g, (positions, _) in zip(gradient, trial.gradient)]
            self._derivatives_match(sampled, [g for _, g in trial.gradient], "finite differences")
        else:
            self._as_on_cpu(gradient, probes.reverse)
        return gradient

    def _forward(self, results: Sequence[Any]) -> list[Host]:
        slope = self._fetched(results, self.trial.cotangents)
        if self.trial.is_ordinary:
            self._derivatives_match(slope, self.trial.slope, "finite differences")
        else:
            self._as_on_cpu(slope, probes.forward)
        return slope

    def _modes_agree(self, gradient: Sequence[Host], slope: Sequence[Host]) -> None:
        """Both modes give the derivative of the same scalar along the same direction."""
        trial = self.trial
        with np.errstate(all="ignore"):
            back, forth = dot(gradient, trial.tangents), dot(slope, trial.cotangents)
            floor = 1 + sum(float(np.linalg.norm(widened(g).ravel())) for g in gradient)
        if np.isfinite(back) or np.isfinite(forth):  # Infinities add up differently in each order.
            relative = tolerance(trial.precision).derivative
            require(difference(np.array(forth), np.array(back), relative, floor), "reverse mode")

    def _second_order(self) -> None:
        trial = self.trial
        product = self._fetched(self._eagerly(probes.forward_over_reverse), trial.tangents)
        got = np.array(dot(product, trial.direction("across")))
        relative = tolerance(trial.precision).second_derivative
        require(difference(got, np.array(trial.curvature), relative, 1.0), "finite differences")
        if self._is_thorough:
            again = self._fetched(self._eagerly(probes.reverse_over_reverse), trial.tangents)
            self._derivatives_match(again, product, "forward over reverse")

    def _errors(self, kind: type[Exception]) -> None:
        case = self.trial.case
        with self._check("error"):
            self._must_raise(lambda: self._eagerly(probes.value), kind, case.message)
        with self._check("vmap error"):
            self._vmap()
        with self._check("jit error"):
            if case.is_traceable:
                self._must_raise(self._compiled, kind, case.message)
            else:
                self._must_raise(self._compiled, xg.TraceError)
        with self._check("after the error"):
            args = xg.to_device((np.arange(4.0), np.array([1, 3])), self.device)
            for function in (entry(_doubled_sum), _doubled_sum_compiled):
                total = np.asarray(xg.to_numpy(function(*args)))
                require(difference(total, np.array(8.0), 0.0), "a plain sum")

    def _inputs_unchanged(self) -> None:
        for given in (self._native, self._boxed):
            for now, before in zip(xg.tree.leaves(xg.to_numpy(given)), xg.tree.leaves(self._host)):
                require(difference(np.asarray(now), np.asarray(before), 0.0), "what was passed")


def _boxed(leaf: Any) -> Any:
    """An `xg.Array` shares its memory with the operations that read it. A native one is copied."""
    return leaf if isinstance(leaf, np.generic) else xp.asarray(leaf)
