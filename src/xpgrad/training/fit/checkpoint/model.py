"""The facts of a run's model and rule, which let an error say what differs."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from xpgrad import nn, xp
from xpgrad.core.boundary import first_device
from xpgrad.core.devices import Device
from xpgrad.core.tree.cells import Cell, Param
from xpgrad.core.tree.structure import Flat, dotted
from xpgrad.optim import Optimizer
from xpgrad.optim.combining import ParamGroup
from xpgrad.optim.formula import Formula
from xpgrad.optim.rule import Foreign, NamedRule
from xpgrad.optim.schedules import ClosedForm, rate_at
from xpgrad.training.fit.checkpoint.facts import Facts

#: The steps at which a schedule that is a Python function is asked for its rate.
_STEPS = sorted({0, *(int(1.5**n) for n in range(30))})


def model_facts(model: Any) -> Facts:
    """The layers and cells. A user's own attributes are skipped: one may be the time of day."""
    flat, facts = Flat(model), {}
    for layer, _, path, _ in flat.containers:
        if isinstance(layer, nn.Module):
            name, cls = f"the layer {dotted(path)!r}" if path else "the model", type(layer)
            facts[name] = cls.__name__ + ("" if layer.training else " in eval mode")
            options = inspect.signature(cls).parameters if cls.__module__ == nn.__name__ else ()
            for option in filter(vars(layer).__contains__, options):
                facts |= _plain(f"{option} of {name}", vars(layer)[option])
    for name, leaf in zip(flat.names, flat.leaves):
        if isinstance(leaf, Cell):
            is_frozen = isinstance(leaf, Param) and not leaf._is_trained()
            facts[f"the model's {name!r}"] = (
                f"{'frozen ' * is_frozen}{leaf.dtype}{list(leaf.shape)}"
            )
    return facts


def rule_facts(opt: Optimizer) -> Facts:
    """The rule and its options, but not constant rates, which are state."""
    parts = _rule_parts(opt.rule, (), first_device(Flat(opt).leaves))
    facts: Facts = {}
    for path, x in parts:
        facts |= _plain(f"the rule's {dotted(path)}" if path else "the rule", x)
    return facts


def _rule_parts(x: Any, path: tuple[Any, ...], device: Device | None) -> Iterator[tuple[Any, Any]]:
    inside: dict[Any, Any] = {}
    if isinstance(x, Foreign):
        yield path, type(x.rule).__name__
    elif isinstance(x, (NamedRule, ClosedForm)):
        yield path, type(x).__name__
        inside = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
        if isinstance(x, Formula) and not callable(x.lr):
            inside["lr"] = "a constant"
    elif isinstance(x, ParamGroup):
        inside = {"rule": x.rule, "parameters": len(x.paths)}
    elif isinstance(x, tuple):
        yield path, f"{len(x)} items"
        inside = {
            item.label if isinstance(item, ParamGroup) else n: item for n, item in enumerate(x)
        }
    elif callable(x):
        yield path, "a function"
        for step in _STEPS:
            with suppress(Exception):  # It need not be defined beyond the end of the run.
                rate = float(rate_at(x, xp.asarray(step, device=device)))
                yield (*path[:-1], f"{path[-1]} at step {step}"), rate
    else:
        yield path, x
    for key, part in inside.items():
        yield from _rule_parts(part, (*path, key), device)


def _plain(name: str, x: Any) -> Facts:
    """The fact, unless its text could differ from one process to the next."""
    if isinstance(x, (bool, np.bool_, str)) or x is None:
        return {name: str(x)}
    if isinstance(x, (int, np.integer)):
        return {name: int(x)}
    if isinstance(x, (float, np.floating)):
        return {name: float(x)}
    is_sizes = isinstance(x, (tuple, list)) and all(type(item) is int for item in x)
    return {name: str(list(x))} if is_sizes else {}
