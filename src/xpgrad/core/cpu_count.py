"""How many threads or processes are worth starting."""

from __future__ import annotations

import os


def usable_cores() -> int:
    """The cores that this process may use, given its affinity and its container's CPU quota."""
    try:
        from loky import cpu_count  # It brings multiprocessing, which `import xpgrad` does without.
    except (ImportError, RuntimeError):  # As in a thread that has outlived the main one.
        return os.cpu_count() or 1
    return int(cpu_count())
