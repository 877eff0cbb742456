"""What all checks share: they collect problems, and tell those from what a device may lack."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

import xpgrad as xg
from xpgrad_conformance.allowances import may_lack
from xpgrad_conformance.inputs import Host
from xpgrad_conformance.trial import Trial


class Problem(NamedTuple):
    check: str
    message: str


class Wrong(Exception):
    """A check has found a wrong answer."""


def require(wrong: str | None, against: str) -> None:
    if wrong is not None:
        raise Wrong(f"against {against}, {wrong}")


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def fetched(results: Sequence[Any], like: Sequence[Host], device: str) -> list[Host]:
    """The results on the host, once their device, shapes and dtypes have proved right."""
    if len(results) != len(like):
        raise Wrong(f"there are {len(results)} results, not {len(like)}")
    if results and (found := xg.device_of(results)) != device:
        raise Wrong(f"the result is on {found}")
    arrays = [np.asarray(y) for y in xg.to_numpy(results)]
    for got, want in zip(arrays, like):
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            raise Wrong(f"got {got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}")
    return arrays


class Checks:
    """Some checks of a trial on one device."""

    def __init__(self, trial: Trial, device: str) -> None:
        self.trial, self.device = trial, device
        self._problems: list[Problem] = []
        #: The checks that could not run, for want of something that the device may lack.
        self.unsupported: list[Problem] = []

    def problems(self) -> list[Problem]:
        """Runs every check that applies, and gives what they found."""
        raise NotImplementedError

    @contextmanager
    def _check(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            message = str(error) if isinstance(error, Wrong) else f"raised {describe(error)}"
            allowed = may_lack(error, self.trial, self.device)
            (self.unsupported if allowed else self._problems).append(Problem(name, message))

    def _fetched(self, results: Sequence[Any], like: Sequence[Host]) -> list[Host]:
        return fetched(results, like, self.device)

    def _must_raise(self, run: Callable[[], Any], kind: type[Exception], pattern: str = "") -> None:
        try:
            run()
        except Exception as error:
            if may_lack(error, self.trial, self.device):
                raise
            if not isinstance(error, kind):
                raise Wrong(f"expected {kind.__name__}, got {describe(error)}") from None
            if not re.search(pattern, str(error)):
                raise Wrong(f"the message does not say {pattern!r}: {describe(error)}") from None
        else:
            raise Wrong(f"expected {kind.__name__}, but nothing was raised")
