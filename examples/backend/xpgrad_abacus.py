"""A backend for the device "abacus". After `pip install examples/backend`:

    xpgrad conformance --devices abacus

The second device of array-api-strict stands in for an array library of your own.
"""

import sys
from collections import Counter

from xpgrad.core.backend import Backend


class AbacusBackend(Backend):
    """Whatever is not replaced here runs through the standard's functions."""

    def __init__(self):
        import array_api_strict as xp

        super().__init__(xp, xp.Device("device2"))
        #: How often each kernel has run, to show that they do.
        self.calls = Counter()
        # A kernel that is merely faster. A backend that compiles may fuse the operation instead.
        self.implementations["relu"] = self._relu
        # A kernel that must always run, as one that mends a fault of the library must.
        self.overrides["sigmoid"] = self._sigmoid

    def _relu(self, x):
        self.calls["relu"] += 1
        return self.xp.maximum(x, 0.0)

    def _sigmoid(self, x):
        self.calls["sigmoid"] += 1
        is_negative = self.xp.real(x) < 0
        small = self.xp.exp(self.xp.where(is_negative, x, -x))  # It never overflows.
        return self.xp.where(is_negative, small, 1.0) / (1 + small)


def _is_ours(native_device):
    library = sys.modules.get("array_api_strict")
    return (
        library is not None
        and isinstance(native_device, library.Device)
        and native_device == library.Device("device2")
    )


class AbacusPlugin:
    """Every program that uses xpgrad loads this, so it imports its library only in `open`."""

    numbered = False

    def count(self):
        return 1

    def open(self, index):
        return AbacusBackend()

    def locator(self, kind):
        if not kind.__module__.startswith("array_api_strict") or not hasattr(kind, "device"):
            return None
        return lambda array: self.index_of(array.device)

    def index_of(self, native_device):
        return 0 if _is_ours(native_device) else None


plugin = AbacusPlugin()
