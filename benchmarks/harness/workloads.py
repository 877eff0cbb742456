"""The weights and data that every contender starts from.

A step is the loss, its gradient and an Adam update, in float32. To add a workload, declare it
here, and give each library in `contenders/` a model under the same name.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

LEARNING_RATE = 1e-4


@dataclass(frozen=True)
class Problem:
    """A workload at the size for one device. Weights have PyTorch's names and shapes."""

    name: str
    sizes: dict[str, Any]
    weights: dict[str, NDArray[Any]]
    batch: tuple[NDArray[Any], ...]


@dataclass(frozen=True)
class Workload:
    problem: Callable[[str], Problem]
    #: Fixed for each device, so that all contenders are timed over the same stretch of training.
    steps_a_loop: dict[str, int]
    #: How far two contenders' losses may differ, as a share of how far the loss moves.
    tolerance: float


def _perceptron(rng: np.random.Generator, widths: list[int]) -> dict[str, NDArray[Any]]:
    """The weights of a `Sequential` in which linear layers and activations alternate."""
    weights = {}
    for layer, (fan_in, fan_out) in enumerate(pairwise(widths)):
        bound = fan_in**-0.5
        for name, shape in (("weight", (fan_out, fan_in)), ("bias", (fan_out,))):
            weights[f"{2 * layer}.{name}"] = rng.uniform(-bound, bound, shape).astype(np.float32)
    return weights


def tiny(device: str) -> Problem:
    """A regression so small that overhead is all there is to measure."""
    rng, widths = np.random.default_rng(0), [1, 10, 10, 1]
    x, y = rng.random((2, 1000, 1), dtype=np.float32)
    return Problem("tiny", {"widths": widths}, _perceptron(rng, widths), (x, y))


def mlp(device: str) -> Problem:
    """A classifier whose time goes to matrix products and the update."""
    rng, widths = np.random.default_rng(0), [784, 1024, 1024, 10]
    x, labels = rng.random((256, 784), dtype=np.float32), rng.integers(0, 10, 256)
    return Problem("mlp", {"widths": widths}, _perceptron(rng, widths), (x, labels))


WORKLOADS = {
    "tiny": Workload(tiny, steps_a_loop={"cpu": 200, "gpu": 500}, tolerance=2e-4),
    # Rounding can put a unit on the other side of ReLU's kink: float64 differs by 6e-4.
    "mlp": Workload(mlp, steps_a_loop={"cpu": 10, "gpu": 200}, tolerance=5e-3),
}
