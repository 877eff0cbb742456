"""Hypothesis draws programs, and shrinks one that fails to the few steps that matter."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable

import hypothesis
from hypothesis import strategies as st

from xpgrad.core.backend import MissingDType
from xpgrad_conformance.problems import Problem, Wrong, describe
from xpgrad_conformance.programs.control_flow import CONTROL_FLOW
from xpgrad_conformance.programs.program import SHAPES, Program, verify
from xpgrad_conformance.programs.steps import STEPS

#: Each attempt to shrink compiles a program, so there are only so many.
_MOST_SHRINKS = 150


def _step(names: Iterable[str]) -> st.SearchStrategy[tuple[str, int, int, int]]:
    distances = st.integers(0, 1), st.integers(0, 9)
    return st.tuples(st.sampled_from(list(names)), *distances, st.integers(0, 999))


def programs(dtype: str, has_control_flow: bool) -> st.SearchStrategy[Program]:
    """Control flow takes long to try, so a program has one such step, with few others."""
    shape, few = st.sampled_from(SHAPES), st.lists(_step(STEPS), max_size=1)
    steps = st.lists(_step(STEPS), min_size=1, max_size=10).map(tuple)
    if has_control_flow:
        steps = st.builds(lambda a, b, c: (*a, b, *c), few, _step(CONTROL_FLOW), few)
    return st.builds(Program, st.just(dtype), st.tuples(shape, shape), steps)


def search(
    name: str,
    dtype: str,
    count: int,
    device: str,
    judge: Callable[[Program, str], None] = verify,
    has_control_flow: bool = False,
) -> Problem | None:
    """The least program that fails, if any of `count` does. `name` seeds them."""
    failures: dict[Program, Exception] = {}
    attempts = 0

    @hypothesis.seed(zlib.crc32(name.encode()))
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(programs(dtype, has_control_flow))
    def agrees(program: Program) -> None:
        nonlocal attempts
        attempts += bool(failures)
        if program not in failures and attempts <= _MOST_SHRINKS:
            try:
                judge(program, device)
            except Exception as error:
                failures[program] = error
        if program in failures:
            raise Wrong(program)

    try:
        agrees()
    except Wrong as least:
        (program,) = least.args
        error = failures[program]
        if isinstance(error, MissingDType):
            raise error from None
        message = str(error) if isinstance(error, Wrong) else f"raised {describe(error)}"
        return Problem("random program", f"{message}, in {program}")
    return None
