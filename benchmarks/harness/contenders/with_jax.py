"""JAX as a contender: one `jax.jit` round the whole step, which donates its state."""

from __future__ import annotations

import os
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp

from harness import programs
from harness.contenders import Caller, Trainer, jax_models
from harness.workloads import LEARNING_RATE, Problem

LIBRARY = programs.Library(
    jnp, jax.jit, jax.value_and_grad, jax.vmap, lax.scan, lax.while_loop, logsumexp
)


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
    if jax.default_backend() != device:  # Else it would fall back to the CPU.
        raise RuntimeError(f"JAX finds no {device}")
    return {"JAX": jax.__version__}


def jitted(problem: Problem, device: str) -> Trainer:
    params, running = jax_models.parameters(problem), jax_models.statistics(problem)
    mean, square = (jax.tree.map(jnp.zeros_like, params) for _ in range(2))
    state = State(params, mean, square, jnp.zeros((), jnp.float32))
    batch = jax_models.batch(problem)

    def loss(params: Any, running: Any, *batch: Array) -> tuple[Array, Any]:
        forward = jax_models.Pass(problem, params, running)
        return getattr(forward, problem.name)(*batch), forward.running

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(state: State, running: Any, *batch: Array) -> tuple[State, Any, Array]:
        # "highest" turns TF32 off. In bfloat16 it could only keep XLA from its fastest kernels.
        with jax.default_matmul_precision("default" if problem.mixed else "highest"):
            differentiated = jax.value_and_grad(loss, has_aux=True)
            (value, running), grads = differentiated(state.params, running, *batch)
        return adam(state, grads), running, value

    def step() -> Array:
        nonlocal state, running
        state, running, value = update(state, running, *batch)
        return value

    return Trainer(step, lambda: jax.block_until_ready(state))


def program(problem: Problem, device: str) -> Caller:
    jax.config.update("jax_default_matmul_precision", "highest")
    f, data = programs.compiled(problem, LIBRARY), jax.tree.map(jnp.asarray, problem.batch)
    latest = data

    def step() -> Any:
        nonlocal latest
        latest = f(*data)
        return latest

    return Caller(
        step,
        lambda: jax.block_until_ready(latest),
        lambda results: [np.asarray(x) for x in jax.tree.leaves(results)],
    )
