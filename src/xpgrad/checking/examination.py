"""Running one subject everywhere, and comparing each run with the reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xpgrad.checking.differences import judge
from xpgrad.checking.reference import Reference
from xpgrad.checking.report import FINITE_DIFFERENCES, Comparison
from xpgrad.checking.subject import Outcome, Subject
from xpgrad.core.backend import Native
from xpgrad.core.devices import CPU, Device
from xpgrad.core.errors import TraceError

#: Relative to a result's largest element. Wide enough for rounding in long sums and deep models,
#: and for float32 still below the 3e-4 that TF32 would cost.
_RTOL = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 5e-5, "float64": 1e-10}


class Tolerance(NamedTuple):
    """The user's own, which replaces all of ours if either part is given."""

    rtol: float | None = None
    atol: float | None = None


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


class Examination:
    def __init__(
        self,
        subject: Subject,
        devices: Sequence[Device],
        tolerance: Tolerance,
        compiled: bool = True,
    ) -> None:
        self.comparisons: list[Comparison] = []
        self.skipped: dict[str, str] = {}
        self._tolerance = tolerance
        runs: dict[tuple[Device, str], Outcome | Exception] = {}
        for device in devices:
            for mode in ("eager", "jit") if compiled else ("eager",):
                try:
                    runs[device, mode] = subject.run(device, compiled=mode == "jit")
                except Exception as error:
                    runs[device, mode] = error

        self.reference: Reference | None = None
        try:
            self.reference = Reference(subject)
        except Exception as error:
            if all(isinstance(run, (type(error), TraceError)) for run in runs.values()):
                raise  # The same error everywhere is the function's own.
            self.skipped[FINITE_DIFFERENCES] = f"on the CPU it raised {_described(error)}"

        for (device, mode), run in runs.items():
            if isinstance(run, TraceError) and mode == "jit":
                self.skipped["jit"] = _described(run)
            elif isinstance(run, Exception):
                note = f"raised {_described(run)}"
                self.comparisons.append(Comparison(str(device), mode, "the call", False, note=note))
            elif self.reference is not None:
                for name in self.reference.exact | run:
                    verdict = self._compared(self.reference, name, run.get(name))
                    self.comparisons.append(Comparison(str(device), mode, name, *verdict))
        if self.reference is not None:
            self._against_differences(self.reference)

    def _compared(self, reference: Reference, name: str, got: Native) -> tuple[bool, float, str]:
        exact = reference.exact.get(name)
        if got is None or exact is None or got.shape != exact.shape:
            shapes = ["missing" if x is None else str(x.shape) for x in (got, exact)]
            return False, np.inf, "its shape is {}, and the reference's {}".format(*shapes)
        got, exact = (
            x.astype("complex128" if x.dtype.kind == "c" else float) for x in (got, exact)
        )
        finite = np.isfinite(got) & np.isfinite(exact)
        if not np.array_equal(got[~finite], exact[~finite], equal_nan=True):
            return False, np.inf, "its infinities or NaNs are not those of the float64 reference"
        off = float(np.abs(got[finite] - exact[finite]).max(initial=0))
        scale = float(np.abs(exact[finite]).max(initial=0))
        rtol, atol = self._tolerance
        allowed = (atol or 0) + scale * (_RTOL[reference.narrowest.name] if rtol is None else rtol)
        ok = off <= allowed or (
            rtol is None and atol is None and off <= 2 * reference.rounding[name]
        )
        return bool(ok), off / (scale or 1), ""

    def _against_differences(self, reference: Reference) -> None:
        for index, name in enumerate(reference.names):
            if not reference.point[index].size:
                continue
            (ok, error, _), unjudged = judge(reference, index)
            if ok is not None:
                self.comparisons.append(Comparison(str(CPU), FINITE_DIFFERENCES, name, ok, error))
            if unjudged:
                self.skipped[f"{FINITE_DIFFERENCES} for the {name}"] = unjudged

    @property
    def failures(self) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if not comparison.ok]
