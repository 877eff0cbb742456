"""What the user has done to a model or an optimiser, which resuming would undo."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from xpgrad.core.backend import Native
from xpgrad.core.cells import Param
from xpgrad.core.structure import Flat
from xpgrad.optim import Optimizer
from xpgrad.optim.formula import Rate

#: For each checkpoint, the checksum of each parameter as `fit` last left it, by the cell's token.
_left: dict[str, dict[object, int]] = {}


class Pace(NamedTuple):
    """For each of an optimiser's rates: its steps, and its value unless a schedule sets that."""

    steps: list[int]
    rates: list[float | None]


def pace(opt: Optimizer, saved: Mapping[str, Native] | None = None) -> Pace:
    """That of `opt`, or else that of its state in a checkpoint."""
    flat, rates = Flat({"opt": opt}), opt._parts(Rate)
    if saved is not None:
        names = {id(cell): name for name, cell in zip(flat.names, flat.leaves)}
        # What the file lacks is for loading to refuse.
        rates = [Rate(*(saved.get(names[id(cell)], cell) for cell in rate)) for rate in rates]
    values = [None if rate.scheduled else float(rate.value) for rate in rates]
    return Pace([int(rate.step) for rate in rates], values)


def assign_rates(opt: Optimizer, values: list[float | None]) -> None:
    for rate, value in zip(opt._parts(Rate), values):
        if value is not None:
            rate.value.value, rate.scheduled.value = value, False


def _parameters(model: Any) -> Iterator[tuple[str, Param]]:
    flat = Flat({"model": model})
    return ((name, leaf) for name, leaf in zip(flat.names, flat.leaves) if isinstance(leaf, Param))


def _checksum(x: Native) -> int:
    return zlib.crc32(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data)


def remember(file: str, model: Any) -> None:
    """Notes the weights that `fit` leaves, which after an error are ahead of those in `file`."""
    sums = {x._token: _checksum(x._read().host("Saving")) for _, x in _parameters(model)}
    _left.setdefault(os.path.realpath(file), {}).update(sums)


def changed(file: str, model: Any, saved: Mapping[str, Native], is_trained: bool) -> list[str]:
    """The parameters that are neither as they were saved nor as `fit` left them.

    Those of a new model may be anything, unless its optimiser shows that it `is_trained`.
    """
    left, found = _left.get(os.path.realpath(file), {}), []
    for name, cell in _parameters(model):
        last = left.get(cell._token, left.get(cell._ancestor))
        if name not in saved or (last is None and not is_trained):
            continue
        if _checksum(cell._read().host("Loading")) not in (last, _checksum(saved[name])):
            found.append(name.removeprefix("model."))
    return found
