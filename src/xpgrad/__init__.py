"""Automatic differentiation for the array API standard.

The same answer, or the same error, on every device, with or without `jit`.
"""

from xpgrad import distributed, nn, optim, random, tree, xp
from xpgrad.checking import Report, check
from xpgrad.compiler.jit import jit
from xpgrad.core.array import Array
from xpgrad.core.devices import Device, devices
from xpgrad.core.errors import (
    DeviceError,
    DeviceMismatchError,
    LoadError,
    NonFiniteError,
    TraceError,
)
from xpgrad.data import DataLoader
from xpgrad.fitting import fit
from xpgrad.nonfinite import detect_nonfinite
from xpgrad.ops.precision import precision
from xpgrad.placement import astype, device_of, synchronize, to_device, to_numpy
from xpgrad.random import seed
from xpgrad.saving import load, save
from xpgrad.state import load_state_dict, state_dict
from xpgrad.transforms.batching import vmap
from xpgrad.transforms.callback import callback
from xpgrad.transforms.checkpoint import checkpoint
from xpgrad.transforms.custom import custom_jvp, custom_vjp
from xpgrad.transforms.differential import stop_gradient
from xpgrad.transforms.forward import jvp
from xpgrad.transforms.jacobians import hessian, jacfwd, jacrev
from xpgrad.transforms.reverse import grad, value_and_grad, vjp
from xpgrad.transforms.scan import scan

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
