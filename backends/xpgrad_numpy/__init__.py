"""The CPU backend: NumPy eagerly, and under `jit` loops generated through LLVM."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xpgrad.core.backend import Backend
from xpgrad.core.checkup import Checkup
from xpgrad_numpy.backend import NumPyBackend

__all__ = ["NumPyBackend", "plugin"]


class NumPyPlugin:
    numbered = False

    def count(self) -> int:
        return 1

    def open(self, index: int) -> Backend:
        return NumPyBackend()

    def locator(self, kind: type) -> Callable[[Any], int] | None:
        return None  # The core knows NumPy's arrays, and lets other backends claim subclasses.

    def index_of(self, native_device: object) -> int | None:
        return None  # NumPy's one device is the name "cpu".

    def checkup(self) -> Checkup:
        from xpgrad_numpy.checkup import CHECKUP

        return CHECKUP


plugin = NumPyPlugin()
