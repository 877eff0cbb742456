"""What the user has done to a model or an optimiser, which resuming would undo."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from xpgrad.core.backend import Native
from xpgrad.core.tree.cells import Cell, Param
from xpgrad.core.tree.structure import Flat
from xpgrad.optim import Optimizer
from xpgrad.optim.formula import Rate
from xpgrad.training.state import saved_names
from xpgrad.transforms.arguments import exact_value


class Rates(NamedTuple):
    """For each of an optimiser's rates: its steps, and its value unless a schedule sets that."""

    steps: list[int]
    rates: list[float | None]


def rates_of(opt: Optimizer, saved: Mapping[str, Native] | None = None) -> Rates:
    """The rates of `opt`, or with `saved` those that a checkpoint has for it."""
    flat, rates = Flat({"opt": opt}), opt._parts(Rate)
    if saved is not None:
        names = {id(cell): name for name, cell in zip(flat.names, flat.leaves)}
        # If the file lacks one, loading raises later.
        rates = [Rate(*(saved.get(names[id(cell)], cell) for cell in rate)) for rate in rates]
    values = [None if rate.scheduled else float(rate.value) for rate in rates]
    return Rates([int(rate.step) for rate in rates], values)


def assign_rates(opt: Optimizer, values: list[float | None]) -> None:
    for rate, value in zip(opt._parts(Rate), values):
        if value is not None:
            rate.value.value, rate.scheduled.value = value, False


def _leaves(model: Any) -> Iterator[tuple[str, Any]]:
    """The leaves of `model`, under each of their names in a checkpoint."""
    flat = Flat({"model": model})
    return ((name, flat.leaves[position]) for name, position in saved_names(flat).items())


def _checksum(x: Native) -> int:
    return zlib.crc32(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data)


class Changes(NamedTuple):
    #: The names of the parameters that have changed.
    weights: list[str]
    #: The new values of the model's other cells and arrays, by name.
    settings: dict[str, Native]


@dataclass
class LastCall:
    """How `fit` last left the run of a checkpoint, in this process."""

    #: By each cell's token, or a bare array's name. After an error they are ahead of the file.
    checksums: dict[object, int] = field(default_factory=dict)
    #: Whether it asked for fewer epochs than were done, as when a script of stages is run again.
    was_behind: bool = False

    def note(self, model: Any) -> None:
        for name, leaf in _leaves(model):
            key = leaf._token if isinstance(leaf, Cell) else name
            self.checksums[key] = _checksum(exact_value(leaf).host("Saving"))

    def changes(self, model: Any, saved: Mapping[str, Native], is_trained: bool) -> Changes:
        """What is neither as it was saved nor as `fit` left it.

        A newly built model is not compared, unless its optimiser shows that it `is_trained`.
        """
        found, sums = Changes([], {}), self.checksums
        for name, leaf in _leaves(model):
            is_cell = isinstance(leaf, Cell)
            last = sums.get(leaf._token, sums.get(leaf._ancestor)) if is_cell else sums.get(name)
            if name not in saved or not (is_trained or (is_cell and last is not None)):
                continue
            host = exact_value(leaf).host("Loading")
            if _checksum(host) in (last, _checksum(saved[name])):
                continue
            if isinstance(leaf, Param):
                found.weights.append(name)
            else:
                found.settings[name] = np.array(host)
        return found


#: By the real path of the checkpoint.
last_calls: defaultdict[str, LastCall] = defaultdict(LastCall)
