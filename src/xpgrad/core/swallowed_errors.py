"""A `TraceError` that the traced function catches, and so takes a path that no plain call would."""

from __future__ import annotations

from collections.abc import Iterator

from xpgrad.core.context import context
from xpgrad.core.errors import TraceError, is_ours, line_of
from xpgrad.core.interrupts import block


def _is_swallowed(error: TraceError) -> bool:
    if error.__traceback__ is None:
        return False
    catcher = error.__traceback__.tb_frame
    if is_ours(catcher):  # If it has left a method such as `__float__`, C code has caught it.
        return catcher.f_code.co_name.startswith("__")
    # This is how libraries ask whether an array has numbers, and they give the same either way.
    return catcher.f_code.co_name != "is_lazy_array"


@block
def no_swallowing() -> Iterator[None]:
    """Raises, when the block ends, the first `TraceError` that the user's code has caught in it."""
    outer = context.trace_errors
    raised = context.trace_errors = [] if outer is None else outer
    start = len(raised)
    try:
        yield
    finally:
        context.trace_errors = outer
    for error in filter(_is_swallowed, raised[start:]):
        assert error.__traceback__ is not None
        place = line_of(error.__traceback__.tb_frame).rpartition(":")[0]
        error.add_note(f"Code in {place} caught this error, which a plain call would not raise.")
        raise error
