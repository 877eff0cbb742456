"""Errors from tracing code that may never run.

A branch is often there to guard an index or a division. If those are plain Python or NumPy, they
fail while the branch is traced. That error is raised only if the branch is taken.
"""

from __future__ import annotations

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.values import Concrete, Value
from xpgrad.ops.indexing import Bounds, check
from xpgrad.ops.movement import cast

#: These depend on values. Any other is a mistake in the code, and is raised at once.
_DEFERRED = (IndexError, ZeroDivisionError, OverflowError, np.linalg.LinAlgError)


def is_deferred(error: Exception) -> bool:
    return type(error) in _DEFERRED


def raise_if(runs: Value, error: Exception) -> None:
    """Raises the error if its code `runs`: at once if that is known, and else as a check."""
    if isinstance(runs, Concrete) and runs.host("Choosing a branch"):
        raise error
    message = str(error).rstrip(".").replace("{", "{{").replace("}", "}}")
    check(cast(runs, dtypes.int64), Bounds(0, 0, type(error), message))
