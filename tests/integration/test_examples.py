"""The examples find the right answers on every device, and work as scripts."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, is_native, on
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
