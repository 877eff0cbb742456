"""What the tests of jit share: arrays in float64, and a small model with its training step."""

import types

import numpy as np
from numpy.testing import assert_allclose

import xpgrad as xg
from xpgrad import nn, optim, xp


def on(device, values, dtype=np.float64):
    return xg.to_device(np.array(values, dtype), device)


def listed(x):
    return xg.to_numpy(x).tolist()


class Net(nn.Module):
    """Has something of every kind that a module can hold."""

    def __init__(self, options):
        self.layers = [nn.Linear(3, 3, dtype=xp.float64)]
        self.heads = {"main": nn.Linear(3, 2, dtype=xp.float64)}
        self.mean = nn.State(np.zeros(3))
        self.mask = np.ones(3)
        self.gain = 1.0
        self.options = options

    def forward(self, x):
        if self.training:
            self.mean.value = 0.5 * self.mean + 0.5 * x.mean(axis=0)
        x = (x - self.mean) * (self.mask * 2) + self.options.shift
        for layer in self.layers:
            x = xp.tanh(layer(x))
        return self.gain * sum(head(x) for head in self.heads.values())


def batch(device, seed=0):
    rng = np.random.default_rng(seed)
    return on(device, rng.normal(size=(4, 3))), on(device, rng.normal(size=(4, 2)))


def loss(model, x, y):
    return nn.mse_loss(model(x), y)


def step(model, opt, x, y):
    value, grads = xg.value_and_grad(loss)(model, x, y)
    opt.update(model, grads)
    return value


def make(device, seed=0, options=None):
    xg.seed(seed)
    model = xg.to_device(Net(options or types.SimpleNamespace(shift=0.0)), device)
    return model, optim.Optimizer(model, optim.sgd(0.1, momentum=0.5))


def assert_close(got, wanted):
    got, wanted = (xg.to_numpy(xg.state_dict(tree)) for tree in (got, wanted))
    assert got.keys() == wanted.keys()
    for name in wanted:
        assert_allclose(got[name], wanted[name], rtol=1e-11, atol=1e-13, err_msg=name, strict=True)
