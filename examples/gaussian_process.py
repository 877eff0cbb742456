"""Fits a Gaussian process. SciPy's optimiser gets its gradient from xpgrad."""

from __future__ import annotations

import argparse
import math
from typing import Any

import numpy as np
from scipy.optimize import minimize

import xpgrad as xg
from xpgrad import xp

Parameters = dict[str, Any]


def observations(count: int = 60) -> tuple[Any, Any]:
    """A sine with noise of standard deviation 0.1."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-4, 4, count)
    return x, np.sin(2 * x) + rng.normal(0, 0.1, count)


def kernel(params: Parameters, a: Any, b: Any) -> xg.Array:
    distances = (xp.asarray(a)[:, None] - b) / xp.exp(params["log_length"])
    return xp.exp(2 * params["log_amplitude"]) * xp.exp(-(distances**2) / 2)


def covariance(params: Parameters, x: Any) -> xg.Array:
    identity = xp.eye(x.shape[0], device=xg.device_of(x))
    return kernel(params, x, x) + xp.exp(2 * params["log_noise"]) * identity


def surprise(params: Parameters, x: Any, y: Any) -> xg.Array:
    """The negative logarithm of the marginal likelihood."""
    factor = xp.linalg.cholesky(covariance(params, x))
    white = xp.linalg.solve(factor, y)
    log_volume = xp.sum(xp.log(xp.linalg.diagonal(factor)))
    return xp.sum(white**2) / 2 + log_volume + x.shape[0] * math.log(2 * math.pi) / 2


def fit(x: Any, y: Any) -> Parameters:
    """The likeliest parameters. The optimiser runs on the host, and the model where the data is."""
    device = xg.device_of(x)
    start, unravel = xg.tree.ravel({"log_amplitude": 0.0, "log_length": 0.0, "log_noise": -1.0})
    value_and_grad = xg.jit(xg.value_and_grad(lambda v, x, y: surprise(unravel(v), x, y)))

    def objective(vector: Any) -> Any:
        return xg.to_numpy(value_and_grad(xg.to_device(vector, device), x, y))

    # The bounds keep the covariance far from singular.
    best = minimize(objective, start, jac=True, method="L-BFGS-B", bounds=[(-5, 3)] * len(start))
    return unravel(xg.to_device(best.x, device))


def predict(params: Parameters, x: Any, y: Any, new: Any) -> xg.Array:
    return kernel(params, new, x) @ xp.linalg.solve(covariance(params, x), y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    params = fit(*xg.to_device(observations(), parser.parse_args().device))
    for name, value in xg.to_numpy(params).items():
        print(f"{name.removeprefix('log_')}: {np.exp(value):.3f}")


if __name__ == "__main__":
    main()
