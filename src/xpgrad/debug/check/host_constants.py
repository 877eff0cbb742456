"""Finding the arrays that would be left behind when the arguments move to another device.

The runs that `check` compares have every array moved for them. A user's run has only what
`to_device` gives, so the function is also run like that.
"""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from xpgrad.core.backend import Native
from xpgrad.core.boundary import home_of
from xpgrad.core.context import scoped
from xpgrad.core.devices import CPU, NOWHERE, Device
from xpgrad.core.errors import DeviceMismatchError, is_ours, user_line
from xpgrad.core.transactions.transaction import Transaction
from xpgrad.core.tree.cells import Cell
from xpgrad.core.tree.contents import contents, is_a, is_array_or_cell, search
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.structure import Flat
from xpgrad.core.values import Value
from xpgrad.debug.check.function import CheckedFunction, host_randomness_kept, one_line
from xpgrad.debug.check.provenance import callers, origin_in
from xpgrad.debug.check.report import Culprit
from xpgrad.ops.movement import transfer
from xpgrad.placement import to_device
from xpgrad.transforms.ad.tape import Tape


class PlacementProblem(NamedTuple):
    """Why a function cannot run on a device."""

    problem: str
    #: The operation that raised, unless the arguments could not even be moved.
    culprit: Culprit | None = None


class _Read(NamedTuple):
    """An array or a cell that was read from another device."""

    source: Any
    value: Value
    line: str


class _Placed(Transaction):
    """Moves to a device only what `moves` picks, and notes the rest. It is never committed."""

    def __init__(self, device: Device, moves: Callable[[Any], bool] | None) -> None:
        super().__init__()
        self._device, self._moves = device, moves
        self.left_behind: list[_Read] = []

    def place(self, device: Device) -> Device:
        return device if device is NOWHERE or self._moves is None else self._device

    def _arriving(self, source: Any, value: Value) -> Value:
        if value.device in (self._device, NOWHERE):
            return value
        if self._moves is not None and self._moves(source):
            return transfer(value, self._device)
        self.left_behind.append(_Read(source, value, user_line()))
        return value

    def fetch(self, cell: Cell) -> Value:
        return self._arriving(cell, super().fetch(cell))

    def snapshot(self, array: Native, device: Device) -> Value:
        return self._arriving(array, super().snapshot(array, device))

    def close_over(self, array: object, value: Value) -> Value:
        return self._arriving(array, value)


def _moved_arguments(args: Sequence[Any], device: Device) -> list[Any]:
    """Moves the arguments that have arrays elsewhere, in one call so that ties are kept."""
    away = {
        n: x
        for n, x in enumerate(args)
        if any(home_of(leaf) not in (None, device) for leaf in Flat(x).leaves)
    }
    moved = to_device({f"argument {n}": x for n, x in away.items()}, device)
    return [moved.get(f"argument {n}", x) for n, x in enumerate(args)]


def _owner(array: Any) -> Any:
    """The array of which a native one is a view, or else itself."""
    base = None if isinstance(array, Cell) else getattr(array, "base", None)
    return base if is_array_or_cell(base) else array


def _held_by(checked: CheckedFunction) -> Callable[[Any], bool]:
    """A test for what the function closes over, which its author can move by hand.

    Of a model, only the leaves count, since `to_device` moves nothing else.
    """

    def inside(x: Any) -> Iterable[Any]:
        return Flat(x).leaves if is_a(x, TreeObject) else contents(x)

    held = {
        id(_owner(x)): x for x in search([checked.f, *checked.args], inside) if is_array_or_cell(x)
    }
    return lambda x: isinstance(x, Cell) or id(_owner(x)) in held


def _frames(error: Exception) -> list[FrameType]:
    """The frames of the error and its callers, innermost first."""
    return [*reversed([frame for frame, _ in traceback.walk_tb(error.__traceback__)]), *callers()]


def _variables(frames: Iterable[FrameType]) -> Iterator[tuple[str, Any]]:
    for frame in frames:
        if not is_ours(frame):
            yield from frame.f_locals.items()
            yield from ((x, frame.f_globals.get(x)) for x in frame.f_code.co_names)


def _constant(read: _Read, frames: Sequence[FrameType]) -> str:
    """As in ``the host constant w, float32[3] (train.py:7)``."""
    value = read.value
    home = "host" if value.device is CPU else value.device
    kind = type(read.source).__name__ if isinstance(read.source, Cell) else "constant"
    name = next((f"{name}, " for name, x in _variables(frames) if x is read.source), "")
    return f"the {home} {kind} {name}{value.dtype}{list(value.shape)} ({read.line})"


def _diagnosis(error: Exception, device: Device, reads: Sequence[_Read]) -> PlacementProblem:
    frames = _frames(error)
    # An operator's message starts with its name. Else the call that the user made is to blame.
    word, called = str(error).partition(" ")[0], [*itertools.takewhile(is_ours, frames)]
    origin = origin_in(frames, word if word.islower() or not called else called[-1].f_code.co_name)
    # Prefer reads on the failing line: an array read elsewhere may have been moved since.
    suspects = [x for x in reads if x.line == origin] or reads
    is_backward = any(frame.f_code is Tape.pull_back.__code__ for frame in frames)
    phase, constant = "backward" if is_backward else "forward", ""
    if isinstance(error, DeviceMismatchError):
        constant = _constant(suspects[-1], frames) if suspects else "an array on another device"
    culprit = Culprit(
        origin.function, device, phase, str(origin), origin.function, origin.layer, (), constant
    )
    cause = f"{constant} stays behind, and " if constant else ""
    return PlacementProblem(f"{cause}it raised {one_line(error)}", culprit)


def placement_problem(
    checked: CheckedFunction, device: Device, moves_closure: bool
) -> PlacementProblem | None:
    """What keeps the gradient from running on `device` once the arguments have been moved."""
    try:
        args = _moved_arguments(checked.args, device)
    except TypeError as error:
        return PlacementProblem(f"moving the arguments raised {one_line(error)}")
    transaction = _Placed(device, _held_by(checked) if moves_closure else None)
    default = device if moves_closure else None
    try:
        with scoped(device=default, hook=None), host_randomness_kept(), transaction.active():
            checked.derivative().f(*args)
    except Exception as error:
        return _diagnosis(error, device, transaction.left_behind)
    return None
