"""Automatic differentiation for the array API standard.

The same answer, or the same error, on every device, with or without `jit`.
"""

import importlib
from typing import TYPE_CHECKING

from xpgrad import debug as debug, random as random, tree as tree, xp as xp
from xpgrad.core.array import Array as Array
from xpgrad.core.devices import Device as Device, devices as devices
from xpgrad.core.errors import (
    DeviceError as DeviceError,
    DeviceMismatchError as DeviceMismatchError,
    LoadError as LoadError,
    NonFiniteError as NonFiniteError,
    TraceError as TraceError,
)
from xpgrad.core.public import publish
from xpgrad.debug.nonfinite import detect_nonfinite as detect_nonfinite

# Not on first use: the package of this name would take the function's place when it was imported.
from xpgrad.jit import jit as jit
from xpgrad.ops.precision import precision as precision
from xpgrad.placement import (
    astype as astype,
    device_of as device_of,
    synchronize as synchronize,
    to_device as to_device,
    to_numpy as to_numpy,
)
from xpgrad.random import seed as seed
from xpgrad.transforms.ad.base import stop_gradient as stop_gradient
from xpgrad.transforms.ad.forward import jvp as jvp
from xpgrad.transforms.ad.jacobians import hessian as hessian, jacfwd as jacfwd, jacrev as jacrev
from xpgrad.transforms.ad.reverse import grad as grad, value_and_grad as value_and_grad, vjp as vjp
from xpgrad.transforms.batching import vmap as vmap
from xpgrad.transforms.checkpoint import checkpoint as checkpoint
from xpgrad.transforms.control_flow.associative import associative_scan as associative_scan
from xpgrad.transforms.control_flow.branches import cond as cond, switch as switch
from xpgrad.transforms.control_flow.loops import fori_loop as fori_loop, while_loop as while_loop
from xpgrad.transforms.control_flow.scan import scan as scan
from xpgrad.transforms.custom.callback import callback as callback
from xpgrad.transforms.custom.functions import custom_jvp as custom_jvp, custom_vjp as custom_vjp
from xpgrad.transforms.implicit.functions import (
    custom_linear_solve as custom_linear_solve,
    custom_root as custom_root,
)

# The upper layers load on first use. `random` must not: its stream would be made inside whichever
# transform asked for it first.
if TYPE_CHECKING:
    from xpgrad import distributed as distributed, nn as nn, optim as optim
    from xpgrad.debug.check import Report as Report, check as check
    from xpgrad.training.data import DataLoader as DataLoader
    from xpgrad.training.fit import fit as fit
    from xpgrad.training.saving import load as load, save as save
    from xpgrad.training.state import load_state_dict as load_state_dict, state_dict as state_dict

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


publish(globals(), "debug", "random", "tree", "xp", *_HOMES)
