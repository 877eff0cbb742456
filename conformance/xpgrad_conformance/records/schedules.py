"""Schedules, each at its first six steps."""

from __future__ import annotations

from typing import Any

from xpgrad import optim
from xpgrad_conformance.cases import Case, Record, case, fact
from xpgrad_conformance.inputs import exact


def _rates(label: str, *args: Any, **options: Any) -> Case:
    return case(label, exact(range(6)), *args, **options).gives_dtype("float64")


def _schedule(name: str, *cases: Case) -> Record:
    def rates(steps: Any, *args: Any, **options: Any) -> Any:
        return getattr(optim, name)(*args, **options)(steps)

    return fact(f"optim.{name}", rates, *cases)


HALVING = optim.exponential_lr(8.0, 0.5)

RECORDS = [
    _schedule(
        "step_lr",
        _rates("pairs", 4.0, 2, 0.5).gives([4.0, 4, 2, 2, 1, 1]),
        _rates("no-length", 4.0, 0).raises(ValueError),
    ),
    _schedule(
        "multi_step_lr",
        _rates("repeated", 8.0, (4, 1, 4), 0.5).gives([8.0, 4, 4, 4, 1, 1]),
        _rates("fraction", 8.0, (1.5,)).raises(TypeError),
    ),
    _schedule("exponential_lr", _rates("halving", 32.0, 0.5).gives([32.0, 16, 8, 4, 2, 1])),
    _schedule(
        "linear_lr",
        _rates("to-zero", 4.0, 1.0, 0.0, 4).gives([4.0, 3, 2, 1, 0, 0]),
        _rates("rising", 4.0, 0.25, 0.75, 2).gives([1.0, 2, 3, 3, 3, 3]),
        _rates("defaults", 15.0).gives([5.0, 7, 9, 11, 13, 15]),
    ),
    _schedule("cosine_annealing_lr", _rates("and-back", 5.0, 3, 1.0).gives([5.0, 4, 2, 1, 2, 4])),
    _schedule(
        "one_cycle_lr",
        _rates("and-beyond", 9.0, 5, pct_start=0.4, div_factor=3, final_div_factor=3).gives(
            [3.0, 9, 7, 3, 1, 1]
        ),
        _rates(
            "three-phase",
            9.0,
            6,
            pct_start=0.5,
            div_factor=3,
            final_div_factor=3,
            anneal_strategy="linear",
            three_phase=True,
        ).gives([3.0, 6, 9, 6, 3, 1]),
        _rates("unknown", 9.0, 5, anneal_strategy="sin").raises(ValueError),
    ),
    _schedule(
        "warmup_lr",
        _rates("to-a-rate", 4.0, 3, 0.25).gives([1.0, 2, 3, 4, 4, 4]),
        _rates("to-a-schedule", HALVING, 2).gives([0.0, 4, 8, 4, 2, 1]),
    ),
    _schedule(
        "sequential_lr",
        _rates("three", (HALVING, 3.0, HALVING), (2, 4)).gives([8.0, 4, 3, 3, 8, 4]),
        _rates("unordered", (1.0, 2.0, 3.0), (4, 2)).raises(ValueError),
    ),
]
