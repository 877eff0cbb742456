"""The kinds of input that every record is tried on, made from one of its cases.

A record lists the cases that its author thought of. These are the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy import inf, nan

from xpgrad.core.boundary import entry
from xpgrad_conformance import probes
from xpgrad_conformance.cases import Function, Record
from xpgrad_conformance.inputs import COMPLEXES, FLOATS, HALVES, Host, is_inexact, widened
from xpgrad_conformance.trial import Trial

#: The most threads that a block of a generated kernel has.
BLOCK = 256
#: Of the cases that could be varied, a larger one is taken only if there is no other.
_SMALL = 200


def _arrays(args: Sequence[Any]) -> list[Host]:
    return [x for x in args if isinstance(x, np.ndarray)]


def _each(change: Callable[[Host], Host], args: Sequence[Any]) -> list[Any]:
    return [change(x) if is_inexact(x) else x for x in args]


def _tied(x: Host) -> Host:
    """Rounded to halves, so that elements meet each other, zero and other kinks."""
    return np.asarray(np.round(x * 2) / 2, x.dtype)


def _has_ties(x: Host) -> bool:
    some = widened(x.flat[:_SMALL])
    return is_inexact(x) and np.unique(some).size < some.size


def _with_ends(first: float, last: float, position: int, args: Sequence[Any]) -> list[Any]:
    changed = args[position].copy()
    if changed.size:
        changed.flat[[-1, 0]] = last, first
    return [changed if n == position else x for n, x in enumerate(args)]


def _resized(length: int, args: Sequence[Any]) -> list[Any]:
    """The first axis of the first array gets this length, in every array that starts with it."""
    leading = next(x.shape[:1] for x in _arrays(args) if x.ndim)
    return [
        np.resize(x, (length, *x.shape[1:]))
        if isinstance(x, np.ndarray) and x.shape[:1] == leading
        else x
        for x in args
    ]


def _as(dtype: str, x: Host) -> Host:
    turned = x + 0.25j * np.cos(np.arange(x.size)).reshape(x.shape)
    with np.errstate(over="ignore"):
        return np.asarray(turned if dtype in COMPLEXES else x.real).astype(dtype)


class Variant(Trial):
    """A case with other inputs. What the CPU makes of them eagerly, all others must."""

    def __init__(self, base: Trial, kind: str, args: Sequence[Any]) -> None:
        unknown: dict[str, Any] = {"known_value": None, "known_gradient": None}
        super().__init__(base.record, replace(base.case, args=tuple(args), **unknown))
        self.kind = kind

    @cached_property
    def outcome(self) -> list[Host] | Exception:
        given = probes.Given(np.zeros(1, np.float32), self.inputs, [], [])
        try:
            return [np.asarray(y) for y in entry(partial(probes.value, self))(given)]
        except Exception as error:
            return error

    @cached_property
    def expected(self) -> list[Host]:
        return [] if isinstance(self.outcome, Exception) else self.outcome

    @cached_property
    def gradient_on_cpu(self) -> list[Host]:
        return list(entry(partial(probes.reverse, self))(probes.on_host(self)))


class _Strided(Variant):
    """Each array lies backwards, with gaps, and with its axes in the opposite order."""

    def __init__(self, base: Trial) -> None:
        stored = [
            np.repeat(x.T, 2, -1)[..., ::-1].copy() if isinstance(x, np.ndarray) and x.ndim else x
            for x in base.args
        ]
        super().__init__(base, "strided", stored)

    def apply(self, function: Function, inputs: Sequence[Any]) -> Any:
        views = [
            x[..., ::-2].transpose(*range(x.ndim)[::-1]) if getattr(x, "ndim", 0) else x
            for x in inputs
        ]
        return super().apply(function, views)


class Variants:
    """The variants of one record: the kinds of input that none of its cases has."""

    def __init__(self, record: Record) -> None:
        self.record = record

    @cached_property
    def _trials(self) -> list[Trial]:
        return [Trial(self.record, case) for case in self.record.cases]

    @cached_property
    def base(self) -> Trial | None:
        """The case to vary: for choice a small one, of random real numbers, with derivatives."""

        def flaws(trial: Trial) -> tuple[bool, ...]:
            return (
                not trial.variables,
                not trial.is_ordinary,
                not trial.case.is_differentiated,
                not 1 < max(x.size for x in _arrays(trial.args)) <= _SMALL,
                any(trial.inputs[n].dtype.name not in FLOATS for n in trial.variables),
            )

        sound = [t for t in self._trials if t.case.error is None and _arrays(t.args)]
        sound = [t for t in sound if not t.case.is_script]
        return min(sound, key=flaws, default=None)

    def _lacks(self, has: Callable[[Host], bool]) -> bool:
        return not any(has(x) for trial in self._trials for x in _arrays(trial.args))

    def of_values(self) -> Iterator[Variant]:
        """They have the shapes and dtypes of the base, and so share one compilation."""
        assert self.base is not None
        base, args = self.base, self.base.args
        floating = [n for n, x in enumerate(args) if is_inexact(x)]
        if not floating:
            return
        if self._lacks(_has_ties):
            yield Variant(base, "tied", _each(_tied, args))
        if self._lacks(lambda x: is_inexact(x) and bool((abs(x[np.isfinite(x)]) >= 100).any())):
            yield Variant(base, "extreme", _with_ends(100.0, -1e-20, floating[0], args))
        if self._lacks(lambda x: is_inexact(x) and bool(np.isnan(x).any())):
            yield Variant(base, "NaN", _with_ends(nan, nan, floating[-1], args))
        if self._lacks(lambda x: is_inexact(x) and bool(np.isinf(x).any())):
            yield Variant(base, "infinite", _with_ends(inf, -inf, floating[0], args))

    def of_shapes(self) -> Iterator[Variant]:
        assert self.base is not None
        base, args = self.base, self.base.args
        shaped = [n for n, x in enumerate(args) if isinstance(x, np.ndarray) and x.ndim]
        if not shaped:
            return
        if not any(case.is_strided for case in self.record.cases):
            yield _Strided(base)
        if self._lacks(lambda x: not x.size):
            yield Variant(base, "empty", _resized(0, args))
        if self._lacks(lambda x: not x.ndim) and all(args[n].size for n in shaped):
            points = [np.asarray(x.flat[0]) if n in shaped else x for n, x in enumerate(args)]
            yield Variant(base, "0-d", points)
        if self._lacks(lambda x: x.size > BLOCK):
            row = max(1, args[shaped[0]][:1].size)
            yield Variant(base, "large", _resized(BLOCK // row + 3, args))
        if len(shaped) > 1:
            one_row = [x[:1] if n == shaped[-1] else x for n, x in enumerate(args)]
            yield Variant(base, "broadcast", one_row)

    def of_dtypes(self, dtypes: Sequence[str]) -> Iterator[Variant]:
        assert self.base is not None
        held = {x.dtype.name for trial in self._trials for x in _arrays(trial.args)}
        for dtype in dtypes:
            if self.base.variables and dtype not in held:
                yield Variant(self.base, dtype, _each(partial(_as, dtype), self.base.args))

    def groups(self) -> dict[str, list[Variant]]:
        """By the label of each group. Half precision stands apart, since a device may lack it."""
        # A record that is not of a public name is there for its own few inputs.
        if "." not in self.record.name or self.base is None:
            return {}
        groups = {
            "varied": [*self.of_values(), *self.of_shapes(), *self.of_dtypes(FLOATS + COMPLEXES)],
            "varied-half": [*self.of_dtypes(HALVES)],
        }
        return {label: variants for label, variants in groups.items() if variants}
