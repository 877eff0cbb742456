"""A run that is saved in the middle of an epoch goes on as if it had never stopped.

As a script, this is the new process: it resumes from one file, and saves to another.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_state, random, state

import xpgrad as xg
from xpgrad import nn, optim

FORMAT_1 = Path(__file__).parents[1] / "format_1.safetensors"
STEPS, PAUSE = 8, 4  # An epoch has three.


def start(device, seed):
    xg.seed(seed)
    first, last = nn.Linear(4, 4, bias=False), nn.Linear(4, 4)
    last.weight = first.weight
    model = nn.Sequential(first, nn.BatchNorm1d(4), nn.Dropout(0.25), nn.Tanh(), last)
    rule = optim.adamw(optim.warmup_lr(optim.cosine_annealing_lr(0.05, STEPS), 2))
    loader = xg.DataLoader((random(18, 4), np.arange(18) % 4), 6, shuffle=True)
    run = {"model": model, "opt": optim.Optimizer(model, rule), "loader": loader}
    return xg.to_device(run, device) | {"step": 0, "random": xg.random.get_state()}


@xg.jit
def step(model, opt, x, y):
    opt.update(model, xg.grad(lambda model: nn.cross_entropy(model(x), y))(model))


def train(run, until):
    xg.random.set_state(run["random"])
    while True:
        for batch in run["loader"]:
            step(run["model"], run["opt"], *batch)
            run["step"] += 1
            if run["step"] == until:
                return run | {"random": xg.random.get_state()}


@pytest.fixture(scope="module")
def unbroken():
    return state(train(start("cpu", 0), STEPS))


def test_a_new_process_resumes_to_the_same_bits(unbroken, tmp_path):
    paused, finished = tmp_path / "paused", tmp_path / "finished"
    xg.save(paused, train(start("cpu", 0), PAUSE))
    assert xg.load(paused)["loader.position"] == 6
    subprocess.run([sys.executable, __file__, paused, finished], check=True, timeout=300)
    assert_state(xg.load(finished), unbroken)


@pytest.mark.parametrize("leaves_host", [True, False])
def test_another_device_resumes(unbroken, other_device, leaves_host, tmp_path):
    before, after = ("cpu", other_device) if leaves_host else (other_device, "cpu")
    xg.save(tmp_path / "paused", train(start(before, 0), PAUSE))
    run = xg.load(tmp_path / "paused", like=start(after, 1))
    assert xg.device_of(run) == after
    assert_state(train(run, STEPS), unbroken, 1e-4)


def test_a_file_of_format_1_still_loads_and_resumes():
    """The file is never to be written anew: it stands for those that users have.

    It was saved after one batch, and one step of Adam at 0.125 from [1, 2] with gradients of 1.
    """
    model = {"first": nn.Param([0.0, 0.0])}
    model["second"] = model["first"]
    loader = xg.DataLoader(np.arange(6.0), 2, shuffle=True, seed=0)
    like = {"model": model, "opt": optim.Optimizer(model, optim.adam(0.5)), "loader": loader}
    run = xg.load(FORMAT_1, like=like | {"phase": 0j, "half": np.zeros(1, xg.xp.bfloat16)})
    model, opt, loader, phase, half = run.values()
    assert (phase, float(half[0])) == (1 - 2j, 1.5)
    assert model["first"] is model["second"]
    np.testing.assert_allclose(model["first"].value, [0.875, 1.875])
    assert [batch.tolist() for batch in loader] == [[0.0, 2.0], [1.0, 4.0]]
    # With the saved moments, a gradient of zero still moves the weights.
    opt.update(model, xg.grad(lambda model: 0 * model["first"].sum())(model))
    drift = 0.125 * (0.09 / 0.19) / np.sqrt(0.000999 / 0.001999)
    np.testing.assert_allclose(model["first"].value, np.array([0.875, 1.875]) - drift)


if __name__ == "__main__":
    xg.save(sys.argv[2], train(xg.load(sys.argv[1], like=start("cpu", 1)), STEPS))
