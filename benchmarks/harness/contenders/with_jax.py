"""The workloads in JAX: one `jax.jit` round the whole step, which donates its state."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from harness.contenders import Trainer
from harness.workloads import LEARNING_RATE, Problem

Layers = list[tuple[Array, Array]]
Loss = Callable[..., Array]


def _layers(weights: dict[str, Any]) -> Layers:
    """Weights as JAX's libraries hold them, inputs by outputs, so that no step transposes them."""
    arrays = list(weights.values())
    return [(jnp.array(w.T.copy()), jnp.array(b)) for w, b in zip(arrays[::2], arrays[1::2])]


def _perceptron(layers: Layers, x: Array, activation: Callable[[Array], Array]) -> Array:
    for weight, bias in layers[:-1]:
        x = activation(x @ weight + bias)
    weight, bias = layers[-1]
    return x @ weight + bias


def tiny(problem: Problem) -> tuple[Layers, Loss]:
    def loss(layers: Layers, x: Array, y: Array) -> Array:
        return jnp.mean((_perceptron(layers, x, jnp.tanh) - y) ** 2)

    return _layers(problem.weights), loss


def mlp(problem: Problem) -> tuple[Layers, Loss]:
    def loss(layers: Layers, x: Array, labels: Array) -> Array:
        log_probabilities = jax.nn.log_softmax(_perceptron(layers, x, jax.nn.relu))
        return -jnp.mean(jnp.take_along_axis(log_probabilities, labels[:, None], axis=1))

    return _layers(problem.weights), loss


MODELS = {"tiny": tiny, "mlp": mlp}


class State(NamedTuple):
    params: Any
    mean: Any
    square: Any
    steps: Array


def adam(state: State, grads: Any, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> State:
    steps = state.steps + 1
    mean = jax.tree.map(lambda m, g: b1 * m + (1 - b1) * g, state.mean, grads)
    square = jax.tree.map(lambda v, g: b2 * v + (1 - b2) * g * g, state.square, grads)
    rate, correction = LEARNING_RATE / (1 - b1**steps), 1 / (1 - b2**steps)
    params = jax.tree.map(
        lambda p, m, v: p - rate * m / (jnp.sqrt(v * correction) + eps), state.params, mean, square
    )
    return State(params, mean, square, steps)


def start(device: str) -> dict[str, str]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax.config.update("jax_platforms", "cuda,cpu" if device == "gpu" else "cpu")
    jax.config.update("jax_default_matmul_precision", "highest")
    if jax.default_backend() != device:  # Else it would fall back to the CPU.
        raise RuntimeError(f"JAX finds no {device}")
    return {"JAX": jax.__version__}


def jitted(problem: Problem, device: str) -> Trainer:
    params, loss = MODELS[problem.name](problem)
    mean, square = (jax.tree.map(jnp.zeros_like, params) for _ in range(2))
    state = State(params, mean, square, jnp.zeros((), jnp.float32))
    batch = [jnp.array(array) for array in problem.batch]

    @partial(jax.jit, donate_argnums=0)
    def update(state: State, *batch: Array) -> tuple[State, Array]:
        value, grads = jax.value_and_grad(loss)(state.params, *batch)
        return adam(state, grads), value

    def step() -> Array:
        nonlocal state
        state, value = update(state, *batch)
        return value

    return Trainer(step, lambda: jax.block_until_ready(state))
