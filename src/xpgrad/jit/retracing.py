"""The warning that a function is traced too often, which names the cause."""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

from xpgrad.core.errors import printable
from xpgrad.core.tree.structure import Flat, Leaf, Path, dotted, tips
from xpgrad.jit.keys import leaf_key, static_key

_WARN_AT_TRACE = 10
_MAKE_IT_TRACED = (
    "Shapes, ints, bools, strings and a module's plain attributes are static. Pass a number that "
    "varies as a float or a NumPy scalar, or keep it in an nn.State."
)
_PASS_IT = "Pass what varies as an argument, or keep it in an nn.State."


class TraceCounter:
    def __init__(self, f: Callable[..., Any]) -> None:
        self._f, self._traces = f, 0
        self._last: dict[Path, Hashable] = {}

    def count(self, arguments: Flat, reason: str | None) -> None:
        """Counts a trace. `reason` says why it was made, unless that is a new key."""
        self._traces += 1
        if self._traces == _WARN_AT_TRACE - 1:
            self._last = _keys(arguments)
        elif self._traces == _WARN_AT_TRACE:
            before, now, self._last = self._last, _keys(arguments), {}
            changed = [path for path in now | before if now.get(path) != before.get(path)]
            if reason is not None:
                self._warn(reason, _PASS_IT)
            elif changed:
                self._warn(f"the argument {self._spelled(changed[0])!r} changed", _MAKE_IT_TRACED)
            else:
                self._warn("the structure, device or precision of the call changed", "")

    def _warn(self, reason: str, advice: str) -> None:
        name = getattr(self._f, "__name__", "a function")
        message = f"jit has traced {name} {self._traces} times, last because {reason}. {advice}"
        warnings.warn(printable(message.rstrip()), stacklevel=_user_level())

    def _spelled(self, path: Path) -> str:
        """A path into (args, kwargs), starting with the name of the parameter."""
        _, first, *rest = path
        try:
            parameters = list(inspect.signature(self._f).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        names = {n: p.name for n, p in enumerate(parameters) if p.kind < p.VAR_POSITIONAL}
        return dotted((names.get(first, first) if isinstance(first, int) else first, *rest))


def _keys(flat: Flat) -> dict[Path, Hashable]:
    return {
        path: leaf_key(flat.leaves[x.position]) if isinstance(x, Leaf) else static_key(x.value)
        for path, x in tips(flat.structure)
    }


def _user_level() -> int:
    """The `stacklevel`, for the caller, of the innermost line that is not xpgrad's."""
    level = 1
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("xpgrad."):
        level, frame = level + 1, frame.f_back
    return level
