"""Fits the rates of a predator and prey model, by gradients through an adaptive ODE solver."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import minimize

import xpgrad as xg
from xpgrad import xp

RATES = np.array([1.5, 1.0, 3.0, 0.8])
TIMES = np.linspace(0, 3, 16)

Field = Callable[[Any], xg.Array]


def runge_kutta(f: Field, y: Any, dt: Any) -> tuple[xg.Array, xg.Array]:
    """One step of Bogacki and Shampine's method of order three, and an estimate of its error."""
    k1 = f(y)
    k2 = f(y + dt / 2 * k1)
    k3 = f(y + dt * 3 / 4 * k2)
    new = y + dt * (2 * k1 + 3 * k2 + 4 * k3) / 9
    return new, dt * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * f(new)) / 72


def odeint(f: Field, start: Any, times: Any, tolerance: float = 1e-7) -> xg.Array:
    """The solution of `y' = f(y)` at each of `times`, from `start` at time zero."""

    def advance(state: Any, end: Any) -> tuple[Any, xg.Array]:
        def attempt(state: Any) -> Any:
            t, y, dt = state
            dt = xp.minimum(dt, end - t)
            new, error = runge_kutta(f, y, dt)
            # The step size is a choice of the solver's, and no part of the answer.
            excess = xg.stop_gradient(xp.max(xp.abs(error) / (1 + xp.abs(y))) / tolerance)
            t, y = xg.cond(excess > 1, lambda: (t, y), lambda: (t + dt, new))
            return t, y, dt * xp.clip(0.9 * excess ** (-1 / 3), 0.2, 5)

        state = xg.while_loop(lambda state: state[0] < end, attempt, state)
        return state, state[1]

    return xg.scan(advance, (0.0, start, 0.1), times)[1]  # type: ignore[no-any-return]


def populations(rates: Any) -> xg.Array:
    """Lotka and Volterra's prey and predators, at each of `TIMES`."""
    birth, predation, death, growth = rates

    def change(y: Any) -> xg.Array:
        prey, predators = y
        return y * xp.stack([birth - predation * predators, growth * prey - death])

    return odeint(change, xp.ones(2), xp.asarray(TIMES, device=rates.device))


@xg.jit
@xg.value_and_grad
def misfit_and_gradient(log_rates: Any, counts: Any) -> xg.Array:
    return xp.mean((xp.log(populations(xp.exp(log_rates))) - xp.log(counts)) ** 2)


def fit(counts: Any) -> Any:
    """The best rates. Each value and gradient is one compiled call, however many steps it takes."""
    device = xg.device_of(counts)

    def objective(log_rates: Any) -> Any:
        return xg.to_numpy(misfit_and_gradient(xg.to_device(log_rates, device), counts))

    best = minimize(objective, np.zeros(4), jac=True, method="L-BFGS-B", bounds=[(-2, 2)] * 4)
    return np.exp(best.x)


def census() -> Any:
    """The true populations, counted with errors of about one percent."""
    exact = xg.jit(populations)(RATES)
    return exact * np.random.default_rng(0).lognormal(0, 0.01, exact.shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    found = fit(xg.to_device(census(), parser.parse_args().device))
    print(f"Found {found.round(2)} for {RATES}")


if __name__ == "__main__":
    main()
