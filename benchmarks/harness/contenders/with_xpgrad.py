"""xpgrad as a contender. Its models are in `harness.models`."""

from __future__ import annotations

import sys
from functools import partial
from importlib.metadata import version

import numpy as np

import xpgrad as xg
from harness import models, programs
from harness.contenders import Caller, Trainer
from harness.workloads import Problem
from xpgrad import xp

LIBRARY = programs.Library(
    xp, xg.jit, xg.value_and_grad, xg.vmap, xg.scan, xg.while_loop, xp.special.logsumexp
)


def start(device: str) -> dict[str, str]:
    xg.synchronize(device)
    versions = {"xpgrad": version("xpgrad"), "NumPy": np.__version__}
    if cupy := sys.modules.get("cupy"):
        versions["CuPy"] = cupy.__version__
    return versions


def jitted(problem: Problem, device: str) -> Trainer:
    step, arguments = models.training(*models.for_problem(problem), device)
    return Trainer(partial(step, *arguments), partial(xg.synchronize, device))


def program(problem: Problem, device: str) -> Caller:
    return Caller(
        partial(programs.compiled(problem, LIBRARY), *xg.to_device(problem.batch, device)),
        partial(xg.synchronize, device),
        lambda results: [np.asarray(x) for x in xg.tree.leaves(xg.to_device(results, "cpu"))],
    )
