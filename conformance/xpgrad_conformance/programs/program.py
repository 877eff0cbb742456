"""A random program as data, and what is asked of it."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

import xpgrad as xg
from xpgrad import xp
from xpgrad_conformance import probes
from xpgrad_conformance.cases import Function
from xpgrad_conformance.flows import IN_PYTHON, TRACED, Flow
from xpgrad_conformance.inputs import Host, widened
from xpgrad_conformance.problems import fetched, require
from xpgrad_conformance.programs.control_flow import CONTROL_FLOW
from xpgrad_conformance.programs.steps import STEPS, Dice
from xpgrad_conformance.tolerances import difference, largest, tolerance

#: The shapes of arguments: plain and awkward, within a GPU block and beyond one.
SHAPES = (
    *((3,), (8,), (301,), (1024,)),
    *((2, 3), (4, 8), (1, 17), (40, 1), (5, 17), (16, 64), (33, 40), (70, 68), (3, 520)),
    *((2, 3, 4), (3, 1, 5), (4, 8, 16), (2, 17, 5), (3, 32, 24)),
)


class Program(NamedTuple):
    """`program(*program.arguments())` gives `(loss, arrays), gradients`."""

    dtype: str
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    #: For each step its name, how far back each of its operands was made, and a seed.
    steps: tuple[tuple[str, int, int, int], ...]

    def arguments(self) -> list[Host]:
        rng = np.random.RandomState(0)
        return [rng.normal(size=shape).astype(self.dtype) for shape in self.shapes]

    def _forward(self, a: Any, b: Any, flow: Flow) -> tuple[Any, list[Any]]:
        values = [b, a]
        for name, *distances, seed in self.steps:
            x, y = (values[-1 - distance % len(values)] for distance in distances)
            step = STEPS.get(name) or CONTROL_FLOW[name]
            values.append(step(Dice(seed, self.dtype, flow), x, y))
        sums = [xp.sum(xp.sin(x + n), dtype=xp.float64) for n, x in enumerate(values[-3:])]
        return sum(sums), values[-2:]

    def __call__(self, a: Any, b: Any, flow: Flow = TRACED) -> Any:
        return xg.value_and_grad(self._forward, argnums=(0, 1), has_aux=True)(a, b, flow=flow)


def verify(program: Program, device: str) -> None:
    """Raises unless `device` gives the CPU's eager results, eagerly and under `jit`.

    For those, Python's own loops and branches stand in for xpgrad's.
    """
    host = program.arguments()
    arguments = xg.to_device(host, device)
    in_python = partial(program.__call__, flow=IN_PYTHON)
    right = xg.tree.leaves(in_python(*host))
    # Half precision drifts along a program. By how much, a run in float64 shows.
    is_wide = program.dtype == "float64"
    exact = right if is_wide else xg.tree.leaves(in_python(*map(widened, host)))
    relative = tolerance(program.dtype).derivative
    compiled = probes.compiled(program.__call__)
    # A GPU launches the kernels of the first call one by one, and replays later calls as a graph.
    calls = ["under jit", "in a second call", "in a third call"]
    runs: dict[str, Function] = dict.fromkeys(calls, compiled)
    if device != "cpu" or any(name in CONTROL_FLOW for name, *_ in program.steps):
        runs = {"eagerly": program.__call__, **runs}
    for how, run in runs.items():
        results = fetched(xg.tree.leaves(run(*arguments)), right, device)
        for number, (got, want, truth) in enumerate(zip(results, right, exact)):
            drift = float(np.max(np.abs(widened(want) - truth)))
            wrong = difference(got, want, relative, largest(want) + 4 * drift / relative)
            require(wrong, f"the CPU's eager result {number}, {how}")
    for now, before in zip(xg.to_numpy(arguments), program.arguments()):
        require(difference(now, before, 0.0), "what was passed")
