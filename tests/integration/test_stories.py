"""Whole programs of kinds that have failed on the GPU in other frameworks."""

import functools
import itertools

import numpy as np
import pytest
from helpers import assert_close, assert_state, on, random, state
from scipy import special

import xpgrad as xg
from xpgrad import nn, optim, xp


def mean_square(model, x, y):
    return xp.mean((model(x) - y) ** 2)


def losses(model, rule, data, steps, device, maybe_jit):
    """The loss before each step of training a copy of `model`."""

    @maybe_jit
    def step(model, opt, *data):
        value, grads = xg.value_and_grad(mean_square)(model, *data)
        opt.update(model, grads)
        return value

    arguments = xg.to_device((model, optim.Optimizer(model, rule), *data), device)
    return np.array([float(step(*arguments)) for _ in range(steps)])


def test_a_mean_over_many_points(device, maybe_jit):
    model = nn.Sequential(
        nn.Linear(1, 10), nn.Tanh(), nn.Linear(10, 10), nn.Tanh(), nn.Linear(10, 1)
    )
    x = np.linspace(-2, 2, 1000, dtype=np.float32)[:, None]
    run = functools.partial(losses, model, optim.sgd(0.1, 0.9), (x, np.sin(x)), 40)
    curve = run(device, maybe_jit)
    assert curve[-1] < curve[0] / 10
    assert_close(curve, run("cpu", lambda f: f), 1e-4)


def by_hand(model, x, y, steps):
    """The losses of two sigmoid layers under Adam, in NumPy alone."""
    params = [p.astype(np.float64) for p in state(model).values()]
    means, squares = ([np.zeros_like(p) for p in params] for _ in range(2))
    for t in range(1, steps + 1):
        w1, b1, w2, b2 = params
        hidden = special.expit(x @ w1.T + b1)
        out = special.expit(hidden @ w2.T + b2)
        yield np.mean((out - y) ** 2)
        g2 = 2 * (out - y) / y.size * out * (1 - out)
        g1 = g2 @ w2 * hidden * (1 - hidden)
        for p, g, m, v in zip(
            params, [g1.T @ x, g1.sum(0), g2.T @ hidden, g2.sum(0)], means, squares
        ):
            m += 0.1 * (g - m)
            v += 0.001 * (g * g - v)
            p -= 0.01 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)


def test_a_small_network_learns_noise_alike_everywhere(device, maybe_jit):
    model = nn.Sequential(nn.Linear(10, 25), nn.Sigmoid(), nn.Linear(25, 5), nn.Sigmoid())
    data = [xg.random.uniform(xg.random.next_key(), (50, size)) for size in (10, 5)]
    curve = losses(model, optim.adam(0.01), data, 1000, device, maybe_jit)
    assert 0.07 < curve[0] < 0.13
    assert curve[-1] < 0.02
    assert_close(curve, list(by_hand(model, *data, 1000)), 1e-3)


def masked_residual(a, i, target):
    mask = i != 0
    picked = a[:, mask].T[xp.arange(int(xp.sum(mask))), i[mask]]
    return xp.sum((picked - target[mask]) ** 2)


@pytest.mark.parametrize("i", [[2, 0, 1, 0, 2], [0] * 5], ids=["some", "none"])
def test_a_bad_index_is_one_error_and_the_next_call_works(device, i):
    a, i, target = random(3, 5), np.array(i), random(5, seed=1)
    f = xg.value_and_grad(masked_residual)
    with pytest.raises(IndexError, match=r"3 .* axis 1 .* size 3 \(test_stories\.py"):
        f(*xg.to_device((a, np.array([2, 0, 3, 0, 2]), target), device))
    with pytest.raises(xg.TraceError, match=r"test_stories\.py"):
        xg.jit(f)(*xg.to_device((a, i, target), device))

    value, gradient = f(*xg.to_device((a, i, target), device))
    residual = (a[i, range(5)] - target) * (i != 0)
    assert_close(value, np.sum(residual**2))
    assert_close(gradient, 2 * residual * (np.arange(3)[:, None] == i))


def shared_layer_setup():
    xg.seed(0)
    shared = nn.Linear(2, 3)
    models = (
        nn.Sequential(shared, nn.Tanh(), nn.Linear(3, 2)),
        nn.Sequential(shared, nn.Linear(3, 1)),
    )
    models[1][1].weight = nn.Param(random(1, 3))
    x = np.array([[0, 1], [1, 0], [1, 1], [2, 0]])
    data = [(x, np.array([0, 1, 0, 1])), (x[:3], np.array([[1], [2], [3]]))]
    loaders = [xg.DataLoader(pair, batch_size=100, shuffle=True) for pair in data]
    return models, optim.Optimizer(models, optim.adam(0.05)), loaders


def shared_layer_step(models, opt, loaders):
    def total(models):
        parts = zip(models, loaders, [nn.cross_entropy, nn.mse_loss])
        return sum(loss(model(x), y) for model, loader, loss in parts for x, y in loader)

    value, grads = xg.value_and_grad(total)(models)
    opt.update(models, grads)
    return float(value)


def test_two_models_train_one_shared_layer(other_device):
    models, opt, loaders = xg.to_device(shared_layer_setup(), other_device)
    forgetful = [[(on(other_device, [[0, 1]]), np.array([0]))], loaders[1]]
    before = state((models, opt))
    with pytest.raises(xg.DeviceMismatchError, match=r"target on cpu(.|\n)*to_device"):
        shared_layer_step(models, opt, forgetful)
    assert_state((models, opt), before)

    host = shared_layer_setup()
    curve = [shared_layer_step(models, opt, loaders) for _ in range(30)]
    assert curve[-1] < curve[0] / 4
    assert_close(curve, [shared_layer_step(*host) for _ in range(30)], 1e-4)
    assert models[0][0] is models[1][0]
    assert models[1][1].weight.dtype == xp.float64
    assert_state((models, opt), state(host[:2]), 1e-4)


def test_a_convolution_on_large_images_from_a_loader(device, maybe_jit):
    # "strict" is slow, and is here only to refuse host arrays as a GPU does.
    count, side = (4, 16) if device == "strict" else (16, 128)
    images = xg.random.uniform(xg.random.key(0), (count, 3, side, side))
    targets = np.abs(images[:, np.arange(128) % 3] - 0.5)

    def curve(device, wrap, steps):
        @wrap
        def step(model, opt, x, y):
            value, grads = xg.value_and_grad(lambda model: nn.l1_loss(model(x), y))(model)
            opt.update(model, grads)
            return value

        xg.seed(0)
        model = nn.Sequential(nn.Conv2d(3, 128, 3, padding="same"), nn.ReLU())
        loader = xg.DataLoader((images, targets), batch_size=1, shuffle=True)
        setup = model, optim.Optimizer(model, optim.adam(0.01)), loader
        model, opt, loader = xg.to_device(setup, device)
        return [float(step(model, opt, *batch)) for batch in itertools.islice(loader, steps)]

    found = curve(device, maybe_jit, count)
    assert len(found) == count and found[-1] < 0.95 * found[0]
    assert_close(found[:3], curve("cpu", lambda f: f, 3), 1e-4)


def test_an_override_that_makes_a_square_its_base_is_named(other_device):
    model = nn.Sequential(nn.Linear(10, 25), nn.Sigmoid(), nn.Linear(25, 5), nn.Sigmoid())
    data = [xg.random.uniform(xg.random.next_key(), (50, size)) for size in (10, 5)]
    with xg.device_of(on(other_device, 0.0)).backend.override("pow", lambda x, exponent: x):
        report = xg.check(mean_square, model, *data, devices=["cpu", other_device])
    line = mean_square.__code__.co_firstlineno + 1
    assert not report
    assert (report.culprit.op, report.culprit.device) == ("pow", other_device)
    assert report.culprit.location.endswith(f"test_stories.py:{line}")
