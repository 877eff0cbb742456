"""Detecting a `TraceError` that the traced function catches.

The function then takes a path that no plain call would, so its trace must not be used.
"""

from __future__ import annotations

from xpgrad.core.context import context, scoped
from xpgrad.core.errors import is_ours, line_of


def _is_swallowed(error: Exception) -> bool:
    if error.__traceback__ is None:
        return False
    catcher = error.__traceback__.tb_frame
    if is_ours(catcher):  # If it has left a method such as `__float__`, C code has caught it.
        return catcher.f_code.co_name.startswith("__")
    # This is how libraries ask whether an array has numbers, and they give the same either way.
    return catcher.f_code.co_name != "is_lazy_array"


class no_swallowing(scoped):
    """Raises, when the block ends, the first `TraceError` that the user's code has caught in it."""

    def __init__(self) -> None:
        self._raised = [] if context.trace_errors is None else context.trace_errors
        self._start = len(self._raised)
        super().__init__(trace_errors=self._raised)

    def _leave(self, error: BaseException | None) -> None:
        self._restore()
        if error is not None:
            return
        for caught in filter(_is_swallowed, self._raised[self._start :]):
            assert caught.__traceback__ is not None
            place = line_of(caught.__traceback__.tb_frame).rpartition(":")[0]
            note = f"Code in {place} caught this error, which a plain call would not raise."
            caught.add_note(note)
            raise caught
