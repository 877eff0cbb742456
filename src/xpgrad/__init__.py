"""Automatic differentiation for the array API standard.

The same answer, or the same error, on every device, with or without `jit`.
"""

import importlib
from typing import TYPE_CHECKING

from xpgrad import random, tree, xp
from xpgrad.core.array import Array
from xpgrad.core.devices import Device, devices
from xpgrad.core.errors import (
    DeviceError,
    DeviceMismatchError,
    LoadError,
    NonFiniteError,
    TraceError,
)
from xpgrad.core.public import publish
from xpgrad.debug.nonfinite import detect_nonfinite

# Not on first use: the package of this name would take the function's place when it was imported.
from xpgrad.jit import jit
from xpgrad.ops.precision import precision
from xpgrad.placement import astype, device_of, synchronize, to_device, to_numpy
from xpgrad.random import seed
from xpgrad.transforms.ad.base import stop_gradient
from xpgrad.transforms.ad.forward import jvp
from xpgrad.transforms.ad.jacobians import hessian, jacfwd, jacrev
from xpgrad.transforms.ad.reverse import grad, value_and_grad, vjp
from xpgrad.transforms.batching import vmap
from xpgrad.transforms.checkpoint import checkpoint
from xpgrad.transforms.control_flow.scan import scan
from xpgrad.transforms.custom.callback import callback
from xpgrad.transforms.custom.functions import custom_jvp, custom_vjp

# The upper layers load on first use. `random` must not: its stream would be made inside whichever
# transform asked for it first.
if TYPE_CHECKING:
    from xpgrad import distributed, nn, optim
    from xpgrad.debug.check import Report, check
    from xpgrad.training.data import DataLoader
    from xpgrad.training.fit import fit
    from xpgrad.training.saving import load, save
    from xpgrad.training.state import load_state_dict, state_dict

    __version__: str
else:

    def __getattr__(name):
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_HOMES[name]}")
        globals().setdefault(name, module if name == _HOMES[name] else getattr(module, name))
        publish(globals())
        return globals()[name]


_HOMES = {
    "distributed": "distributed",
    "nn": "nn",
    "optim": "optim",
    "Report": "debug.check",
    "check": "debug.check",
    "DataLoader": "training.data",
    "fit": "training.fit",
    "load": "training.saving",
    "save": "training.saving",
    "load_state_dict": "training.state",
    "state_dict": "training.state",
}

__all__ = [
    "Array",
    "DataLoader",
    "Device",
    "DeviceError",
    "DeviceMismatchError",
    "LoadError",
    "NonFiniteError",
    "Report",
    "TraceError",
    "astype",
    "callback",
    "check",
    "checkpoint",
    "custom_jvp",
    "custom_vjp",
    "detect_nonfinite",
    "device_of",
    "devices",
    "distributed",
    "fit",
    "grad",
    "hessian",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "load",
    "load_state_dict",
    "nn",
    "optim",
    "precision",
    "random",
    "save",
    "scan",
    "seed",
    "state_dict",
    "stop_gradient",
    "synchronize",
    "to_device",
    "to_numpy",
    "tree",
    "value_and_grad",
    "vjp",
    "vmap",
    "xp",
]

publish(globals())
