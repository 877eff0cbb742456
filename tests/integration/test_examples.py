"""The examples find the right answers on every device, and work as scripts."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, is_native, on
from scipy.integrate import solve_ivp
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import xpgrad as xg

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def test_the_gaussian_process_finds_the_optimum_of_scikit_learn(example, device):
    process = example("gaussian_process")
    x, y = process.observations()
    data = xg.to_device((x, y), device)
    params = process.fit(*data)

    kernel = kernels.ConstantKernel() * kernels.RBF() + kernels.WhiteKernel(0.1)
    theirs = GaussianProcessRegressor(kernel).fit(x[:, None], y)
    assert_close(list(xg.to_numpy(params).values()), theirs.kernel_.theta * [0.5, 1, 0.5], 1e-3)
    new = np.linspace(-3, 3, 7)
    predicted = process.predict(params, *data, on(device, new))
    assert_close(predicted, theirs.predict(new[:, None]), 1e-3)


def test_the_fit_through_scipy_finds_the_orientation(example, device):
    camera = example("through_scipy")
    found = camera.fit(*xg.to_device(camera.photograph(), device))
    assert_close(found, camera.ORIENTATION, 5e-3)


def test_the_adaptive_solver_and_its_gradient_agree_with_scipy(example, compiled_device):
    ode = example("fit_ode")

    def populations(rates):
        def change(t, y):
            return y * [rates[0] - rates[1] * y[1], rates[3] * y[0] - rates[2]]

        return solve_ivp(change, (0, 3), [1, 1], "DOP853", ode.TIMES, rtol=1e-12, atol=1e-12).y.T

    def misfit(log_rates):
        return np.mean(np.log(populations(np.exp(log_rates)) / counts) ** 2)

    counts, point = populations(ode.RATES), np.array([0.1, 0.2, 0.9, -0.3])
    slopes = [(misfit(point + step) - misfit(point - step)) / 2e-5 for step in 1e-5 * np.eye(4)]
    args = xg.to_device((point, counts), compiled_device)
    value, gradient = ode.misfit_and_gradient(*args)
    assert_close(value, misfit(point), 1e-5)
    assert_close(gradient, slopes, 1e-5)
    assert "host call" not in str(ode.misfit_and_gradient.explain(*args))
    assert_close(ode.fit(args[1]), ode.RATES, 1e-3)
    assert np.isnan(xg.to_numpy(ode.misfit_and_gradient(args[0] * np.nan, args[1])[0]))


def test_nuts_draws_from_the_posterior_in_one_kernel(example, compiled_device):
    nuts = example("nuts")
    args = xg.random.key(0), on(compiled_device, np.zeros((4000, 2))), 100
    draws = xg.to_numpy(nuts.sample(*args))[:, 20:].reshape(-1, 2)
    assert_close(draws.mean(axis=0), nuts.MEAN, 0.005)
    assert_close(np.cov(draws.T) / nuts.COVARIANCE, np.ones((2, 2)), 0.01)
    plan = str(nuts.sample.explain(*args))
    assert "host call" not in plan
    assert plan.count("4000 lanes") == 1
    assert "\nwhile" not in plan


@pytest.mark.parametrize(
    "library", ["cpu", "strict", "torch", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_a_library_of_its_own_is_differentiated_on_any_arrays(example, library):
    if library == "torch":
        pytest.importorskip("torch")
    springs, tuning = example("springs"), example("tune_springs")
    assert "xpgrad" not in (EXAMPLES / "springs.py").read_text(encoding="utf-8")

    # The squares of the frequencies add up to the trace, in which inner springs count twice.
    gradient = xg.grad(lambda k: (springs.frequencies(k) ** 2).sum())(on(library, [1.0, 2, 3, 4]))
    assert_close(gradient, [1, 2, 2, 1])
    tuned = tuning.tune(on(library, tuning.UNTUNED))
    assert is_native(tuned, library)
    assert_close(springs.frequencies(tuned), tuning.CHORD, 1e-3)


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("gaussian_process.py", "noise: 0.09"),
        ("through_scipy.py", "Found [ 0.2"),
        ("tune_springs.py", "cpu: [1. 2. 3.] from a numpy.ndarray"),
    ],
)
def test_as_a_script(script, printed):
    environment = {name: x for name, x in os.environ.items() if name != "SCIPY_ARRAY_API"}
    command = [sys.executable, EXAMPLES / script]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr
    assert printed in done.stdout
