"""xg.check raises no false alarm, and says what it could not judge."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg

import xpgrad as xg
from xpgrad import nn, xp


def random(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def call(model, x):
    return model(x)


def convolutional():
    stem = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.3)
    return nn.Sequential(*stem, nn.Flatten(), nn.Linear(36, 3))


def logistic_map(steps):
    return lambda a: xg.scan(lambda x, _: (a * x * (1 - x), None), a / 10, length=steps)[0]


def hilbert(size):
    return 1 / (np.arange(size)[:, None] + np.arange(size) + 1)


@xg.custom_vjp
def expm(a):
    return xg.callback(scipy.linalg.expm, a, a)


def expm_back(a, g):
    return (
        xg.callback(lambda a, g: scipy.linalg.expm_frechet(a.T, g)[1].astype(a.dtype), a, a, g),
    )


expm.defvjp(lambda a: (expm(a), a), expm_back)

CASES = {
    "convolutional": lambda: (call, convolutional(), random(3, 2, 8, 8)),
    "all on kinks": lambda: (call, convolutional(), 0 * random(3, 2, 8, 8)),
    "checkpointed": lambda: (call, xg.checkpoint(convolutional()), random(3, 2, 8, 8)),
    "transformer": lambda: (call, nn.TransformerEncoderLayer(4, 2, 4), 30 * random(2, 3, 4)),
    "recurrent": lambda: (call, nn.GRU(2, 3), random(2, 4, 2)),
    "far from zero": lambda: (call, nn.BatchNorm1d(4), random(8, 4) + 1000),
    "ill-conditioned": lambda: (xp.linalg.inv, hilbert(5).astype(np.float32)),
    "worse in float64": lambda: (xp.linalg.inv, hilbert(7)),
    "equal eigenvalues": lambda: (xp.linalg.eigvalsh, np.eye(3, dtype=np.float32)),
    "singular vectors": lambda: (xp.linalg.svd, random(3, 3)),
    "sensitive": lambda: (logistic_map(20), np.float32([3.9])),
    "opaque in float32": lambda: (expm, random(3, 3)),
    "overflowing": lambda: (lambda x: xp.log(xp.exp(x)), np.float32([1, 100])),
    "underflowing": lambda: (lambda x: xp.exp(x) * 1e30 * 1e20, np.float32([-110, -115])),
    "masked": lambda: (lambda x: nn.log_softmax(x - 1e9 * (xp.arange(4) > 2), dim=0), random(4)),
    "minus infinity": lambda: (lambda x: xp.where(xp.arange(4) > 2, -np.inf, x * x), random(4)),
    "of low rank": lambda: (xp.linalg.svdvals, random(4, 2) @ random(2, 4)),
    "cut off": lambda: (xp.linalg.pinv, hilbert(6).astype(np.float32)),
    "a staircase": lambda: (lambda x: xp.sqrt(1 - xp.cos(x) ** 2), np.array([1e-5, 2e-5])),
    "of all sizes": lambda: (lambda x: xp.sum(xp.log(x)), np.array([1e-12, 1e-3, 1, 1e9])),
    "straight through": lambda: (lambda x: (x + xg.stop_gradient(xp.round(x) - x)) ** 2, random(4)),
}


@pytest.mark.parametrize("name", CASES)
def test_no_false_alarm(name, other_device):
    xg.check(*CASES[name](), devices=[other_device]).raise_if_failed()


@pytest.mark.parametrize("mode", ["tf32", "bfloat16", "float16"])
def test_mixed_precision(mode):
    def f(model, x):
        with xg.precision(mode):
            return model(x)

    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
    xg.check(f, model, random(16, 8)).raise_if_failed()


def test_a_dtype_that_strict_lacks_is_a_failure_only_if_strict_was_asked_for():
    x = random(3).astype(np.float16)
    report = xg.check(xp.tanh, x)
    assert report.ok and "strict" not in report.devices
    assert "gpu" in report.devices or report.skipped["strict"] == "it has no float16"
    assert not xg.check(xp.tanh, x, devices=["cpu", "strict"])


def test_chaos_is_not_judged_and_nothing_is_blamed():
    report = xg.check(logistic_map(100), np.array([3.9]), devices=["strict"])
    assert not report.ok and report.culprit is None
    assert all(comparison.ok for comparison in report.comparisons)
    assert any("too rough" in why for why in report.skipped.values())


def test_paths_that_are_spelled_alike_are_told_apart():
    def f(p):
        return {"a.b": p["a.b"] ** 2, "a": {"b": p["a"]["b"] * p[1] * xp.sin(p["1"])}}

    p = {"a.b": random(3), "a": {"b": random(2)}, 1: random(2) + 1, "1": random(2) + 2}
    report = xg.check(f, p, devices=["strict"])
    assert report.ok
    assert len({c.quantity for c in report.comparisons if c.quantity.startswith("gradient")}) == 4


def test_numpys_global_generator_is_restored_for_each_run():
    np.random.seed(0)
    assert xg.check(lambda x: x * np.random.normal(), random(3), devices=["strict"])
    assert np.random.normal() == np.random.RandomState(0).normal()


def test_the_survey_of_the_workloads_runs():
    script = Path(__file__).parents[2] / "benchmarks" / "checks.py"
    options = ["--models", "tiny", "--seeds", "2", "--size", "small", "--devices", "strict"]
    done = subprocess.run([sys.executable, script, *options], capture_output=True, text=True)
    assert done.returncode == 0 and "| strict | 2 of 2 |" in done.stdout, done.stderr
