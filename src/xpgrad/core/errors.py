"""The exceptions that xpgrad raises, and the place in the user's code that they name."""

from __future__ import annotations

import os
import sys
from types import FrameType

_OWN_PACKAGES = frozenset({"xpgrad", "xpgrad_numpy", "xpgrad_cupy", "contextlib", "functools"})


def is_ours(frame: FrameType) -> bool:
    """Whether a frame runs xpgrad's own code, and not the user's."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _OWN_PACKAGES


def line_of(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def user_line() -> str:
    """The innermost line on the stack that is not xpgrad's own, as in ``train.py:31``."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not is_ours(frame):
            return line_of(frame)
        frame = frame.f_back
    return "unknown line"


def located(problem: str, repair: str = "") -> str:
    """A message with what went wrong, where, and what to do about it."""
    return f"{problem} ({user_line()}).\n{repair}".rstrip()


def printable(text: str) -> str:
    """Names and messages are the user's, and must not move a terminal's cursor."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class DeviceError(RuntimeError):
    """A device does not exist or cannot be used."""


class DeviceMismatchError(RuntimeError):
    """Arrays on two devices met in one operation."""

    #: The cell that took part, if any. Each enclosing call looks it up in its own arguments,
    #: so its path ends up as the outermost one spells it.
    _cell: object = None
    _whereabouts: str | None = None

    def __str__(self) -> str:
        problem, _, repair = super().__str__().partition("\n")
        return "\n".join(filter(None, [problem, self._whereabouts, repair]))


class TraceError(RuntimeError):
    """Something cannot be traced or differentiated."""


class LoadError(ValueError):
    """A file is damaged or too new, or saved state does not fit its tree."""


class NonFiniteError(FloatingPointError):
    """A NaN or an infinity arose where it was being watched for."""


def mismatch(problem: str, cell: object = None) -> DeviceMismatchError:
    """The error for `problem`, a sentence that names two devices."""
    repair = "Move them together, as in: model, x = xg.to_device((model, x), device)"
    error = DeviceMismatchError(located(problem, repair))
    error._cell = cell
    return error
