"""The functions that the suite has xpgrad run for a trial."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import xpgrad as xg
from xpgrad.reads import unobserved
from xpgrad_conformance.cases import Function
from xpgrad_conformance.trial import Trial


class Given(NamedTuple):
    """The argument of every probe."""

    #: New arrays go where the first argument is, so a function with no inputs still needs one.
    anchor: Any
    inputs: list[Any]
    tangents: list[Any]
    cotangents: list[Any]


def on_host(trial: Trial) -> Given:
    steps = (trial.tangents, trial.cotangents) if trial.is_differentiated else ([], [])
    return Given(np.zeros(1, np.float32), trial.inputs, *steps)


def value(trial: Trial, given: Given) -> list[Any]:
    return trial.call(trial.record.function, given.inputs)


def result(trial: Trial, given: Given) -> Any:
    """The value in the form that the function gives it."""
    return trial.apply(trial.record.function, given.inputs)


def mapped(positions: Collection[int], trial: Trial, given: Given) -> list[Any]:
    """The values under `vmap`. The inputs at `positions` are mapped, and the rest are shared."""

    def function(anchor: Any, *inputs: Any) -> list[Any]:
        return trial.call(trial.record.function, inputs)

    axes = [0 if n in positions else None for n in range(len(given.inputs))]
    return list(xg.vmap(function, (None, *axes))(given.anchor, *given.inputs))


def _of_variables(trial: Trial, given: Given) -> Callable[..., list[Any]]:
    """The floating results as a function of the floating inputs."""

    def function(*variables: Any) -> list[Any]:
        replaced = dict(zip(trial.variables, variables))
        inputs = [replaced.get(n, x) for n, x in enumerate(given.inputs)]
        results = trial.call(trial.record.function, inputs)
        return [results[n] for n in trial.outputs]

    return function


def _variables(trial: Trial, given: Given) -> list[Any]:
    return [given.inputs[n] for n in trial.variables]


def _gradient(trial: Trial, given: Given, *variables: Any) -> list[Any]:
    _, pullback = xg.vjp(_of_variables(trial, given), *variables)
    return list(pullback(given.cotangents))


def reverse(trial: Trial, given: Given) -> list[Any]:
    return _gradient(trial, given, *_variables(trial, given))


def forward(trial: Trial, given: Given) -> list[Any]:
    return list(xg.jvp(_of_variables(trial, given), _variables(trial, given), given.tangents)[1])


def forward_over_reverse(trial: Trial, given: Given) -> list[Any]:
    """The Hessian times the tangents."""
    gradient = partial(_gradient, trial, given)
    return list(xg.jvp(gradient, _variables(trial, given), given.tangents)[1])


def reverse_over_reverse(trial: Trial, given: Given) -> list[Any]:
    """The same product, since a Hessian is symmetric."""
    _, pullback = xg.vjp(partial(_gradient, trial, given), *_variables(trial, given))
    return list(pullback(given.tangents))


def together(trial: Trial) -> Callable[[Given], dict[str, list[Any]]]:
    """The value and the first derivatives in one function, which is compiled once."""
    is_whole = trial.is_differentiated and not trial.case.is_light
    derivatives = [reverse] if trial.case.is_large else [reverse, forward]
    probes = [value, *derivatives] if is_whole else [value]

    def function(given: Given) -> dict[str, list[Any]]:
        return {probe.__name__: probe(trial, given) for probe in probes}

    function.__name__ = trial.name
    return function


class _Unguarded:
    """A function in which `jit` finds nothing to guard."""

    __slots__ = ("_function",)

    def __init__(self, function: Function) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return unobserved(lambda: self._function(*args))


def compiled(function: Function, is_guarded: bool = False) -> Function:
    """`function` under `jit`.

    Finding the Python state that a function reads takes longer than tracing it, and gives the
    same for all cases of a record. Probes read none that changes, so most can do without.
    """
    return xg.jit(function if is_guarded else _Unguarded(function))
