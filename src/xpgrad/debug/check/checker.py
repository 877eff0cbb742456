"""`check` itself: which devices, which orders, and the report."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any

from xpgrad.core import devices as known
from xpgrad.core.context import context
from xpgrad.core.errors import DeviceError, TraceError, located
from xpgrad.debug.check.cross_check import CrossCheck
from xpgrad.debug.check.culprit import find_culprit, why_none
from xpgrad.debug.check.function import CheckedFunction
from xpgrad.debug.check.host_constants import PlacementProblem, placement_problem
from xpgrad.debug.check.report import PLACEMENT, Comparison, Report
from xpgrad.debug.check.rounding import Tolerance
from xpgrad.transforms.ad.reverse import chosen_arguments


def _default_devices() -> tuple[list[known.Device], dict[str, str]]:
    """The usable devices, and why the GPU is not among them."""
    try:
        known.resolve("gpu")
    except DeviceError as error:
        devices = known.devices()
        with contextlib.suppress(DeviceError):
            devices.append(known.resolve("strict"))
        return devices, {"gpu": str(error).splitlines()[0]}
    return known.devices(), {}


def _bound(name: str, given: object) -> float | None:
    if given is None:
        return None
    if not isinstance(given, Real) or isinstance(given, bool):
        raise TypeError(located(f"{name} must be a number or None, got {type(given).__name__}"))
    if not float(given) >= 0:
        raise ValueError(located(f"{name} must be zero or more, got {given}"))
    return float(given)


def _blocked(
    runs: CrossCheck, skipped: dict[str, str], is_named: bool
) -> dict[known.Device, PlacementProblem]:
    """The devices on which a user's own run would raise, and why.

    For a default device, the user is assumed to move what the function closes over.
    """
    found = {}
    for device in runs.placeable:
        if (why := placement_problem(runs.checked, device, moves_closure=False)) is None:
            continue
        if is_named or (why := placement_problem(runs.checked, device, moves_closure=True)):
            found[device] = why
        else:
            problem = "what the function closes over was moved for it, as it must be to run there"
            skipped[f"{device} {PLACEMENT}"] = problem
    return found


def check(
    f: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    devices: Sequence[Any] | None = None,
    order: int = 1,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Runs `f(*args)` and its gradient on each device, eagerly and under `jit`, and compares them.

    Every run is compared with one in float64, and that with finite differences: devices that
    merely agree might share a wrong rule. Nothing is left changed. An array that would stay behind
    when the arguments move fails the check, though with the default `devices` those that `f`
    closes over are moved for it. `order=2` also checks the gradient of the gradient. `rtol` and
    `atol` bound each result's largest difference, `rtol` in proportion to its largest element.
    """
    if not callable(f):
        problem = f"check takes a function, got {type(f).__name__}"
        raise TypeError(located(problem, "Write check(f, x), not check(f(x))."))
    if context.transaction is not None:
        raise TraceError(located("check cannot run inside a transform or a layer"))
    if not isinstance(order, Integral) or isinstance(order, bool) or order < 1:
        raise ValueError(located(f"order must be a positive integer, got {order!r}"))
    tolerance = Tolerance(_bound("rtol", rtol), _bound("atol", atol))
    if devices is None:
        chosen, skipped = _default_devices()
    else:
        is_several = isinstance(devices, Iterable) and not isinstance(devices, str)
        named = devices if is_several else [devices]
        chosen, skipped = list(dict.fromkeys(map(known.resolve, named))), {}
    if not chosen:
        raise ValueError(located("check needs at least one device"))

    checked = CheckedFunction(f, args, tuple(chosen_arguments(argnums, len(args))), has_aux)
    optional = [] if devices is not None else [x for x in chosen if x not in known.devices()]
    comparisons: list[Comparison] = []
    for level in range(1, order + 1):
        runs = CrossCheck(checked, chosen, tolerance, optional)
        if runs.reference and runs.reference.is_partly_infinite:
            checked = dataclasses.replace(checked, skips_infinities=True)
            runs = CrossCheck(checked, chosen, tolerance, optional)
        if level == 1 and runs.reference and not runs.reference.values:
            repair = "Return a floating array, or a tree that has one."
            raise TypeError(located("The function returned nothing to differentiate", repair))
        chosen, label = runs.devices, f", order {level}" if level > 1 else ""
        comparisons += [
            dataclasses.replace(c, quantity=c.quantity + label) for c in runs.comparisons
        ]
        for what, why in runs.skipped.items():
            skipped.setdefault(what if what == "jit" else what + label, why)
        blocked = _blocked(runs, skipped, is_named=devices is not None)
        comparisons += [
            Comparison(str(device), "eager", PLACEMENT + label, False, note=why.problem)
            for device, why in blocked.items()
        ]
        is_wrong = bool(runs.failed or runs.has_wrong_rule)
        if is_wrong or blocked:
            culprit = find_culprit(runs) if is_wrong else None
            culprit = culprit or next(filter(None, (x.culprit for x in blocked.values())), None)
            if culprit is None and is_wrong:
                skipped["the culprit"] = why_none(runs)
            return Report(chosen, comparisons, skipped, culprit)
        checked = checked.derivative()
    return Report(chosen, comparisons, skipped)
