"""The workloads in xpgrad, as a user would write them: the public API, and one `xg.jit`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.metadata import version
from itertools import pairwise
from typing import Any

import numpy as np

import xpgrad as xg
from harness.contenders import Trainer
from harness.workloads import LEARNING_RATE, Problem
from xpgrad import nn, optim

Loss = Callable[..., Any]


def _perceptron(widths: list[int], activation: type[nn.Module]) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def tiny(widths: list[int]) -> tuple[nn.Module, Loss]:
    return _perceptron(widths, nn.Tanh), lambda model, x, y: nn.mse_loss(model(x), y)


def mlp(widths: list[int]) -> tuple[nn.Module, Loss]:
    return _perceptron(widths, nn.ReLU), lambda model, x, y: nn.cross_entropy(model(x), y)


MODELS = {"tiny": tiny, "mlp": mlp}


def start(device: str) -> dict[str, str]:
    xg.synchronize(device)
    versions = {"xpgrad": version("xpgrad"), "NumPy": np.__version__}
    if cupy := sys.modules.get("cupy"):
        versions["CuPy"] = cupy.__version__
    return versions


def jitted(problem: Problem, device: str) -> Trainer:
    model, loss = MODELS[problem.name](**problem.sizes)
    xg.load_state_dict(model, problem.weights)
    opt = optim.Optimizer(model, optim.adam(LEARNING_RATE))
    model, opt, batch = xg.to_device((model, opt, problem.batch), device)

    @xg.jit
    def step(model: nn.Module, opt: optim.Optimizer, *batch: Any) -> Any:
        value, grads = xg.value_and_grad(loss)(model, *batch)
        opt.update(model, grads)
        return value

    return Trainer(lambda: step(model, opt, *batch), lambda: xg.synchronize(device))
