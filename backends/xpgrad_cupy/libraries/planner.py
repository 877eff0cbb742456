"""cuBLASLt and cuDNN on one device: which calls they take, and the plan for each."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import cupy

from xpgrad.compiler.cache import cached
from xpgrad.compiler.program.ir import Routine
from xpgrad.compiler.target import Layouts, Target
from xpgrad.core.forks import cached_property
from xpgrad.core.values import Params
from xpgrad_cupy.device.cards import cards
from xpgrad_cupy.device.features import cudnn_knows, cudnn_problem
from xpgrad_cupy.device.memory import is_shortage, make_room, with_room
from xpgrad_cupy.libraries.layouts import ATTENTIONS, Shaped, cudnn_layouts
from xpgrad_cupy.libraries.plans import Declined, Plan, Planner, multiplications
from xpgrad_cupy.libraries.tuning import Stopwatch

#: How many of a library's suggestions are timed. Each costs the loading of its kernels.
MATMUL_CANDIDATES = 8
CONVOLUTION_CANDIDATES = 4
#: In multiplications. With fewer there is nothing to gain, and with more, timing takes too long.
TUNED_WORK = range(10**6, 10**11)
#: Once one program's tuning has taken this long, its smaller routines get the first suggestion.
TUNING_SECONDS = 2.5

_REMEMBERED = 2048


class _Disturbed(Exception):
    """Some plans could not be timed, for a reason that may pass."""


def _call(name: str, args: Sequence[Shaped], params: Params) -> Hashable:
    return name, tuple((x.shape, x.dtype) for x in args), tuple(sorted(params.items()))


def _call_of(routine: Routine) -> Hashable:
    return _call(routine.name, routine.operands, dict(routine.params))


def _remember(table: OrderedDict[Any, Any], key: Hashable, value: object) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > _REMEMBERED:
        table.popitem(last=False)


def _candidates(routine: Routine) -> int:
    if multiplications(routine) not in TUNED_WORK:
        return 1
    return MATMUL_CANDIDATES if routine.name == "matmul" else CONVOLUTION_CANDIDATES


def without(declined: Sequence[Routine], target: Target) -> Target:
    """`target`, changed so that lowering no longer gives these routines to a library."""
    calls = set(map(_call_of, declined))
    has_bias = any(x.name == "matmul" and len(x.operands) == 3 for x in declined)
    return dataclasses.replace(
        target,
        avoids_library=lambda *call: _call(*call) in calls or target.avoids_library(*call),
        epilogues=target.epilogues and not has_bias,
    )


class Libraries:
    """Each library is loaded when it is first needed. Any thread may call any method.

    Plans are made on the card that is current.
    """

    def __init__(self, device_index: int) -> None:
        self._index, self._suits_cudnn = device_index, cudnn_knows(cards()[device_index])
        self._lock = threading.RLock()
        self._plans: OrderedDict[tuple[Routine, bool], Plan] = OrderedDict()
        #: Why each routine was declined, and each call of cuDNN, however its arrays lie.
        self._declined: OrderedDict[Hashable, str] = OrderedDict()

    def layouts(self, name: str, args: Sequence[Shaped], params: Params) -> Layouts | None:
        """How cuDNN takes a convolution or attention, or None if it does not."""
        layouts = cudnn_layouts(name, args, params)
        if layouts is None or not self._suits_cudnn or cudnn_problem():
            return None
        return None if _call(name, args, params) in self._declined else layouts

    def prepare(self, routines: Sequence[Routine]) -> list[Plan]:
        """The fastest plan that is found for each routine.

        Raises `Declined` if there is none for some, which `without` then leaves out.
        """
        plans, refusals = {}, {}
        with self._lock:
            stopwatch, deadline = with_room(Stopwatch), time.monotonic() + TUNING_SECONDS
            for routine in sorted(dict.fromkeys(routines), key=multiplications, reverse=True):
                try:
                    plans[routine] = self._plan(routine, stopwatch, deadline)
                except Declined as refusal:
                    refusals[routine] = str(refusal)
        if refusals:
            declined = Declined("\n".join(refusals.values()))
            declined.routines = list(refusals)
            raise declined
        return [plans[routine] for routine in routines]

    def untuned(self, routine: Routine) -> Plan:
        """The library's first suggestion. Raises `Declined`."""
        with self._lock:
            return self._plan(routine, None, 0)

    @cached_property
    def _cublas(self) -> Planner:
        try:
            from xpgrad_cupy.libraries.cublas import Cublas
        except ImportError as error:
            raise Declined(f"cuBLASLt is out of reach: {error}") from error
        return Cublas(self._properties["major"])

    @cached_property
    def _cudnn(self) -> Planner:
        from xpgrad_cupy.libraries.cudnn import Cudnn

        try:
            return Cudnn(self._properties["major"])
        except RuntimeError as error:  # It may not know this card.
            raise Declined(f"cuDNN does not start: {error}") from error

    @cached_property
    def _properties(self) -> Any:
        return cupy.cuda.runtime.getDeviceProperties(self._index)

    def _plan(self, routine: Routine, stopwatch: Stopwatch | None, deadline: float) -> Plan:
        if routine in self._declined:
            raise Declined(self._declined[routine])
        count = _candidates(routine) if stopwatch else 1
        plan = self._plans.get((routine, count > 1))
        if plan is None:
            # On a full card a library passes over what it cannot load, and gives no reason. So
            # its choice is not kept on disk, and its refusal is not remembered.
            has_room = make_room()
            try:
                if has_room and (count > 1 or routine.name in ATTENTIONS):
                    plan, count = with_room(self._best, routine, count, stopwatch, deadline)
                else:
                    plan, count = with_room(self._first, routine), 1
            except Exception as error:
                if is_shortage(error):
                    raise Declined(f"There is no room to plan {routine}: {error}") from error
                if has_room and isinstance(error, Declined):
                    for key in (routine, _call_of(routine)):
                        _remember(self._declined, key, str(error))
                raise
        _remember(self._plans, (routine, count > 1), plan)
        return plan

    def _planner(self, routine: Routine) -> Planner:
        return self._cublas if routine.name == "matmul" else self._cudnn

    def _first(self, routine: Routine) -> Plan:
        return self._planner(routine).candidates(routine, 1)[0]

    def _best(
        self, routine: Routine, count: int, stopwatch: Stopwatch | None, deadline: float
    ) -> tuple[Plan, int]:
        """The fastest of `count` plans, and how many were compared: one, if timing failed.

        A choice is kept on disk, so that later runs start sooner and round in the same way.
        """
        planner = self._planner(routine)
        card = [self._properties[x] for x in ("name", "major", "minor", "multiProcessorCount")]
        plans: list[Plan] = []

        def choose() -> bytes:
            plans[:] = planner.candidates(routine, count if time.monotonic() < deadline else 1)
            if stopwatch and len(plans) > 1:
                plans[:] = [stopwatch.fastest(routine, plans)]
                if stopwatch.is_disturbed:
                    raise _Disturbed
            return plans[0].save()

        try:
            saved = cached(f"plan of {count} {card} {planner.version} {routine}", choose)
        except (MemoryError, _Disturbed):
            saved, count = b"", 1
        if saved and not plans:
            with contextlib.suppress(Declined):
                return planner.restore(routine, saved), count
        return plans[0] if plans else self._first(routine), count
