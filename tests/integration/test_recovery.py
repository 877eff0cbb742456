"""After a failure in the middle of a training step, nothing has changed and the next is right."""

import numpy as np
import pytest
from helpers import assert_close, assert_state, random, state

import xpgrad as xg
from xpgrad import nn, optim, xp

X, LABELS, MATRIX = random(6, 4, dtype="f"), np.arange(6) % 3, np.eye(3, dtype="f") + 1
ERRORS = {
    "bad index": IndexError,
    "device mismatch": xg.DeviceMismatchError,
    "singular matrix": np.linalg.LinAlgError,
    "out of memory": MemoryError,
}


def loss(model, x, labels, matrix, side):
    # Running statistics are written and a mask is drawn before anything can fail.
    logits = xp.linalg.solve(matrix, model(x).T).T
    value = nn.cross_entropy(logits, labels)
    return value, value + xp.broadcast_to(x[0, 0], (side, side))


def step(model, opt, *batch):
    (value, square), grads = xg.value_and_grad(loss, has_aux=True)(model, *batch)
    opt.update(model, grads)
    return value, square


def training(device):
    xg.seed(0)
    layers = nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.Dropout(0.25), nn.Linear(5, 3)
    model = nn.Sequential(*layers)
    return xg.to_device((model, optim.Optimizer(model, optim.sgd(0.1, 0.9))), device)


def batch(device, failure=None):
    labels = LABELS + 1 if failure == "bad index" else LABELS
    matrix = np.ones_like(MATRIX) if failure == "singular matrix" else MATRIX
    x, matrix = xg.to_device((X, matrix), device)
    labels = xg.to_device(labels, "cpu" if failure == "device mismatch" else device)
    # A petabyte, which no machine can even promise.
    return x, labels, matrix, 2**24 if failure == "out of memory" else 1


@pytest.mark.parametrize("failure", ERRORS)
def test_a_failed_step_changes_nothing(failure, device, maybe_jit):
    if (failure, device) == ("device mismatch", "cpu"):
        pytest.skip("there is nowhere else for the labels to be")
    reference = training("cpu")
    wanted = [step(*reference, *batch("cpu"))[0] for _ in range(4)]

    trained, run = training(device), maybe_jit(step)
    for right in wanted:  # A GPU's first calls differ from its later ones.
        before, stream = state(trained), xg.to_numpy(xg.random.get_state())
        with pytest.raises(ERRORS[failure]):
            run(*trained, *batch(device, failure))
        assert_state(trained, before)
        np.testing.assert_equal(xg.to_numpy(xg.random.get_state()), stream)
        assert_close(run(*trained, *batch(device))[0], right, 1e-4)
    assert_state(trained, state(reference), 1e-4)
