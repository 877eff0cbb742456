"""The exceptions that xpgrad raises, and the place in the user's code that they name."""

from __future__ import annotations

import functools
import os
import sys
from types import FrameType

from xpgrad.core.context import context

OWN_PACKAGES = frozenset({"xpgrad", "xpgrad_numpy", "xpgrad_cupy", "contextlib", "functools"})


class _OwnModules(dict[object, bool]):
    def __missing__(self, name: object) -> bool:
        return self.setdefault(name, str(name).partition(".")[0] in OWN_PACKAGES)


#: By the name of a module. Each traced operation asks this of a dozen frames.
_is_own = _OwnModules()
_basename = functools.lru_cache(maxsize=256)(os.path.basename)


def is_ours(frame: FrameType) -> bool:
    """Whether a frame runs xpgrad's own code, and not the user's."""
    return _is_own[frame.f_globals.get("__name__")]


def line_of(frame: FrameType) -> str:
    return f"{_basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def user_line() -> str:
    """The innermost line on the stack that is not xpgrad's own, as in ``train.py:31``."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        scope = frame.f_globals
        if "__name__" not in scope or not _is_own[scope["__name__"]]:  # `is_ours`, without a call.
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

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if context.trace_errors is not None:
            context.trace_errors.append(self)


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
