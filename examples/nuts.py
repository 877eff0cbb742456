"""The No-U-Turn sampler of Hoffman and Gelman, written for one chain and mapped over many.

A trajectory doubles until it turns back on itself, so its length differs from chain to chain.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import xpgrad as xg
from xpgrad import random, xp

MAX_DEPTH = 8
#: A trajectory whose energy rises by this much has diverged.
MAX_ERROR = 1000


class Point(NamedTuple):
    position: Any
    momentum: Any
    log_density: Any
    slope: Any

    @property
    def log_weight(self) -> Any:
        return self.log_density - xp.sum(self.momentum**2) / 2


class Tree(NamedTuple):
    """A stretch of a trajectory."""

    #: The end at which it grows.
    end: Point
    #: One of its positions, drawn in proportion to their weights.
    sample: Any
    log_weight: Any
    size: Any
    goes_on: Any


def grown(state: Any, step: Callable[[Any], Any], size: Any) -> Tree:
    """The tree that is first in `state`, once `step` has stopped it or brought it to `size`."""
    tree: Tree = xg.while_loop(lambda s: s[0].goes_on & (s[0].size < size), step, state)[0]
    return tree


def chance(key: Any, log_probability: Any) -> Any:
    return xp.log(random.uniform(key)) < log_probability


def moves_apart(position: Any, momentum: Any, end: Point, dt: Any) -> Any:
    """Whether the trajectory from a position to `end` has not turned back yet."""
    span = dt * (end.position - position)
    return (xp.vecdot(span, momentum) > 0) & (xp.vecdot(span, end.momentum) > 0)


class Nuts(NamedTuple):
    log_density: Callable[[Any], Any]
    step_size: float

    def leapfrog(self, point: Point, dt: Any) -> Point:
        momentum = point.momentum + dt / 2 * point.slope
        position = point.position + dt * momentum
        log_density, slope = xg.value_and_grad(self.log_density)(position)
        return Point(position, momentum + dt / 2 * slope, log_density, slope)

    def subtree(self, key: Any, end: Point, dt: Any, size: Any, lowest: Any) -> Tree:
        """`size` steps beyond `end`. It stops if any half, quarter or smaller part turns back."""
        spans = 1 << xp.arange(1, MAX_DEPTH)

        def step(state: Any) -> Any:
            tree, positions, momenta = state
            end = self.leapfrog(tree.end, dt)
            total = xp.logaddexp(tree.log_weight, end.log_weight)
            is_drawn = chance(random.fold_in(key, tree.size), end.log_weight - total)
            # In place of recursion, keep the first point of the present part of each length.
            opens, closes = tree.size % spans == 0, (tree.size + 1) % spans == 0
            positions = xp.where(opens[:, None], end.position, positions)
            momenta = xp.where(opens[:, None], end.momentum, momenta)
            has_turned = xp.any(closes & ~moves_apart(positions, momenta, end, dt))
            goes_on = ~has_turned & (end.log_weight > lowest)
            sample = xp.where(is_drawn, end.position, tree.sample)
            return Tree(end, sample, total, tree.size + 1, goes_on), positions, momenta

        rows = xp.zeros((len(spans), len(end.position)))
        state = Tree(end, end.position, -xp.inf, 0, True), rows, rows
        return grown(state, step, size)

    def transition(self, position: Any, key: Any) -> Any:
        """The next position of a chain."""
        momentum = random.normal(key, position.shape, position.dtype)
        start = Point(position, momentum, *xg.value_and_grad(self.log_density)(position))

        def double(state: Any) -> Any:
            tree, other, dt = state  # `other` is the opposite end.
            turning, growing, drawing = random.split(random.fold_in(key, tree.size), 3)
            end, other, dt = xg.cond(
                random.bernoulli(turning),
                lambda: (other, tree.end, -dt),
                lambda: (tree.end, other, dt),
            )
            new = self.subtree(growing, end, dt, tree.size, start.log_weight - MAX_ERROR)
            is_drawn = new.goes_on & chance(drawing, new.log_weight - tree.log_weight)
            sample = xp.where(is_drawn, new.sample, tree.sample)
            goes_on = new.goes_on & moves_apart(other.position, other.momentum, new.end, dt)
            total = xp.logaddexp(tree.log_weight, new.log_weight)
            return Tree(new.end, sample, total, 2 * tree.size, goes_on), other, dt

        state = Tree(start, position, start.log_weight, 1, True), start, self.step_size
        return grown(state, double, 2**MAX_DEPTH).sample

    def chain(self, key: Any, position: Any, draws: int) -> Any:
        def draw(position: Any, key: Any) -> Any:
            position = self.transition(position, key)
            return position, position

        return xg.scan(draw, position, random.split(key, draws))[1]


# A straight line through noisy points. With a normal prior, its posterior is known exactly.
X = np.stack([np.ones(12), np.linspace(0, 2, 12)], axis=1)
Y = X @ [1.0, -2.0] + np.random.default_rng(0).normal(size=12)
COVARIANCE = np.linalg.inv(X.T @ X + np.eye(2))
MEAN = COVARIANCE @ X.T @ Y


def log_posterior(line: Any) -> Any:
    x, y = (xp.asarray(data, device=line.device) for data in (X, Y))
    return -(xp.sum((x @ line - y) ** 2) + xp.sum(line**2)) / 2


@xg.jit
def sample(key: Any, starts: Any, draws: int) -> Any:
    """`draws` positions of each chain, as one compiled call."""
    chain = Nuts(log_posterior, step_size=0.25).chain
    return xg.vmap(chain, (0, 0, None))(random.split(key, len(starts)), starts, draws)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    starts = xg.to_device(np.zeros((1000, 2)), parser.parse_args().device)
    draws = xg.to_numpy(sample(random.key(0), starts, 120))[:, 20:].reshape(-1, 2)
    print(f"Mean {draws.mean(0).round(2)} for {MEAN.round(2)}")
    print(f"Deviation {draws.std(0).round(2)} for {np.sqrt(COVARIANCE.diagonal()).round(2)}")


if __name__ == "__main__":
    main()
