"""xpgrad as a contender. Its models are in `harness.models`."""

from __future__ import annotations

import sys
from functools import partial
from importlib.metadata import version

import numpy as np

import xpgrad as xg
from harness import models
from harness.contenders import Trainer
from harness.workloads import Problem


def start(device: str) -> dict[str, str]:
    xg.synchronize(device)
    versions = {"xpgrad": version("xpgrad"), "NumPy": np.__version__}
    if cupy := sys.modules.get("cupy"):
        versions["CuPy"] = cupy.__version__
    return versions


def jitted(problem: Problem, device: str) -> Trainer:
    step, arguments = models.training(*models.for_problem(problem), device)
    return Trainer(partial(step, *arguments), partial(xg.synchronize, device))
