"""The suite's random programs, by a seed alone."""

import numpy as np

from xpgrad_conformance.programs.control_flow import CONTROL_FLOW
from xpgrad_conformance.programs.program import SHAPES, Program
from xpgrad_conformance.programs.steps import STEPS


def seeded(seed, dtype="float64"):
    rng = np.random.default_rng(seed)
    shapes = tuple(SHAPES[n] for n in rng.integers(len(SHAPES), size=2))
    names = rng.choice(list(STEPS), rng.integers(3, 10)).tolist()
    return Program(dtype, shapes, tuple((n, *rng.integers([2, 10, 1000]).tolist()) for n in names))


def with_control_flow(seed, dtype="float64"):
    """One step, which nests loops and branches."""
    name = list(CONTROL_FLOW)[seed % len(CONTROL_FLOW)]
    return seeded(seed, dtype)._replace(steps=((name, 0, 1, seed),))


def random_program(seed, dtype="float64"):
    """A function that gives a few arrays and a gradient, and its arguments."""
    program = seeded(seed, dtype)
    return lambda a, b: program(a, b), program.arguments()
