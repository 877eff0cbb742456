"""What is asked of the variants of a record: the same answer, or the same error, everywhere."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import xpgrad as xg
from xpgrad.core.boundary import entry
from xpgrad_conformance import probes
from xpgrad_conformance.inputs import FLOATS, HALVES, Host, is_inexact
from xpgrad_conformance.probes import Given
from xpgrad_conformance.problems import Checks, Problem, Wrong, describe, fetched, require
from xpgrad_conformance.tolerances import difference, largest, tolerance
from xpgrad_conformance.trial import Trial, listed
from xpgrad_conformance.variants import Variant

#: The errors by which xpgrad refuses an input. Any other is an accident.
_REFUSALS = (ValueError, TypeError, IndexError, OverflowError, np.linalg.LinAlgError)
#: Where an infinity turns to NaN depends on the order of the sums, so the two count as one.
_NON_FINITE = ("NaN", "infinite")
#: These keep the numbers of a case that the oracle was written for.
_WITHIN_THE_ORACLE = ("strided", "large", "broadcast", *FLOATS, *HALVES)


def _match(variant: Variant, got: Sequence[Host], want: Sequence[Host], against: str) -> None:
    for ours, theirs in zip(got, want, strict=True):
        if not is_inexact(ours):
            require(difference(ours, theirs, 0.0), against)
            continue
        if variant.kind in _NON_FINITE:
            ours, theirs = (np.where(np.isfinite(x), x, np.nan) for x in (ours, theirs))
        # A record's function may be a whole layer, whose chain of roundings is a derivative's.
        relative = tolerance(variant.precision).derivative
        require(difference(ours, theirs, relative, largest(theirs)), against)


class VariantChecks(Checks):
    """The variants of one trial on one device."""

    def __init__(self, base: Trial, variants: Sequence[Variant], device: str) -> None:
        super().__init__(base, device)
        self._variants = variants
        #: A wrapper leaves gradients and `jit` to the record of what it wraps.
        self._is_thorough = not base.case.is_light

    def problems(self) -> list[Problem]:
        sound: list[tuple[Variant, Given]] = []
        for variant in self._variants:
            with self._check(f"{variant.kind} inputs"):
                given = xg.to_device(probes.on_host(variant), self.device)
                if isinstance(variant.outcome, Exception):
                    self._refused(variant, given, variant.outcome)
                else:
                    self._eager(variant, given)
                    sound.append((variant, given))
        if self._is_thorough and self.trial.case.is_traceable and sound:
            with self._check("jit"):
                self._compiled(sound)
        return self._problems

    def _refused(self, variant: Variant, given: Given, error: Exception) -> None:
        if not isinstance(error, _REFUSALS) or variant.kind == "strided":
            raise Wrong(f"the CPU raised {describe(error)}")
        if variant.kind in FLOATS + HALVES and not isinstance(error, TypeError):
            raise Wrong(f"the dtype alone made the CPU raise {describe(error)}")
        function = partial(probes.value, variant)
        self._must_raise(lambda: entry(function)(given), type(error))
        if self._is_thorough and variant.case.is_traceable:
            self._must_raise(lambda: probes.compiled(function)(given), type(error))

    def _eager(self, variant: Variant, given: Given) -> None:
        if self.device == "cpu":
            self._against_oracle(variant)
        else:
            self._value(variant, entry(partial(probes.value, variant))(given))
        if variant.is_differentiated and variant.kind not in _NON_FINITE and self._is_thorough:
            right = fetched(variant.gradient_on_cpu, variant.tangents, "cpu")
            if self.device != "cpu":
                got = self._fetched(entry(partial(probes.reverse, variant))(given), right)
                _match(variant, got, right, "the CPU's gradient")

    def _against_oracle(self, variant: Variant) -> None:
        if variant.kind in _WITHIN_THE_ORACLE and self.trial.case.known_value is None:
            try:
                right = [np.asarray(y) for y in listed(variant.answer)]
            except (ValueError, TypeError, IndexError):  # It was not written for such shapes.
                return
            _match(variant, variant.expected, right, "the oracle")

    def _value(self, variant: Variant, results: Sequence[Any]) -> None:
        _match(variant, self._fetched(results, variant.expected), variant.expected, "the CPU")

    def _compiled(self, sound: Sequence[tuple[Variant, Given]]) -> None:
        """One compilation serves all shapes and dtypes. Each set of values takes a call."""

        def signature(variant: Variant) -> object:
            return type(variant), *((x.shape, x.dtype) for x in variant.inputs)

        queues: dict[object, list[tuple[Variant, Given]]] = {}
        for variant, given in sound:
            queues.setdefault(signature(variant), []).append((variant, given))
        functions = [partial(probes.value, queue[0][0]) for queue in queues.values()]
        compiled = probes.compiled(lambda givens: [f(given) for f, given in zip(functions, givens)])
        for turn in range(max(map(len, queues.values()))):
            chosen = [queue[turn % len(queue)] for queue in queues.values()]
            results = compiled([given for _, given in chosen])
            for (variant, _), result, queue in zip(chosen, results, queues.values()):
                if turn < len(queue):
                    with self._check(f"jit, {variant.kind} inputs"):
                        self._value(variant, result)
