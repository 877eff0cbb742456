"""The status that this process is about to exit with, which Python does not tell `atexit`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NoReturn


def watch_exit(notify: Callable[[int], None]) -> None:
    """Has `notify` get the status of a `sys.exit` that nothing catches."""

    class Exit(SystemExit):
        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            # Only the interpreter reads it with no frame left, and does so in order to exit.
            if name == "code" and sys._getframe().f_back is None:
                notify(value % 256 if isinstance(value, int) else int(value is not None))
            return value

    def exit(status: Any = None, /) -> NoReturn:
        raise Exit(status)

    sys.exit = exit


def has_crashed() -> bool:
    """Whether an exception has ended the program. Python notes others too, that were only shown."""
    trace = getattr(sys, "last_traceback", None)
    if trace is None or trace.tb_frame.f_back is not None:
        return False
    return trace.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
