"""What a device may lack. Such a case is unsupported there, which is not the same as passed."""

from __future__ import annotations

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.backend import MissingDType
from xpgrad.core.devices import resolve
from xpgrad_conformance.trial import Trial

#: The erf and gamma families and the elementary functions, which every library must have.
_ESSENTIAL = frozenset(
    """erf erfc erfinv erfcinv ndtr log_ndtr ndtri gamma gammaln digamma psi beta betaln
    expit logit log_expit logsumexp softmax log_softmax xlogy xlog1py entr rel_entr""".split()  # noqa: SIM905
)


def _asks_for(trial: Trial, dtype: dtypes.DType) -> bool:
    """Whether the case itself has `dtype`, as opposed to some step of xpgrad's own."""
    case = trial.case
    results = trial.expected if case.error is None else []
    parts = [*trial.inputs, *results, *case.args, *case.options.values()]
    names = {str(x) for x in parts if isinstance(x, (str, np.dtype))}
    return dtype.name in names | {x.dtype.name for x in parts if isinstance(x, np.ndarray)}


def _lacks_nothing(device: str) -> bool:
    return resolve(device).name.partition(":")[0] in ("cpu", "gpu")


def may_lack_half(error: MissingDType, device: str) -> bool:
    """Whether `error` says that the device lacks half precision, and it may."""
    return dtypes.is_half(error.dtype) and not _lacks_nothing(device)


def may_lack(error: Exception, trial: Trial, device: str) -> bool:
    """Whether `error` says that the device lacks something that it need not have."""
    if _lacks_nothing(device):
        return False
    if isinstance(error, MissingDType):
        is_wide_unsigned = error.dtype.kind == "u" and error.dtype.itemsize > 1
        return may_lack_half(error, device) or (is_wide_unsigned and _asks_for(trial, error.dtype))
    package, _, name = trial.record.name.rpartition(".")
    is_optional = package == "xp.special" and name not in _ESSENTIAL
    return is_optional and isinstance(error, NotImplementedError)
