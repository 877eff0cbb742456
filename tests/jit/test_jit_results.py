"""Models and cells that a jitted function returns."""

import numpy as np
from jitting import Net, assert_close, batch, listed, loss, make, on
from numpy.testing import assert_allclose

import xpgrad as xg
from xpgrad import nn, optim, xp


def test_given_models_and_cells_come_back_as_themselves(device):
    kept, cell = make(device, 5)[0], nn.State(on(device, 0))

    @xg.jit
    def f(model, x):
        x += 1
        return model, model.layers[0], model.mean, kept, cell, x

    for seed in [0, 1]:
        model = make(device, seed)[0]
        wanted = model, model.layers[0], model.mean, kept, cell
        assert list(map(id, f(model, on(device, 0))[:-1])) == list(map(id, wanted))


def test_a_new_model_is_returned_with_cells_of_its_own(device):
    def descend(model, x, y):
        grads = xg.grad(loss)(model, x, y)
        return xg.tree.map(lambda p, g: p - 0.1 * g, model, grads), grads

    model = make(device)[0].eval()
    model.heads["tied"] = model.heads["main"]
    nn.freeze(model.layers[0].bias)
    jitted, ours, eager = xg.jit(descend), [(model,)], [(model,)]
    for number in range(3):
        ours.append(jitted(ours[-1][0], *batch(device, number)))
        eager.append(descend(eager[-1][0], *batch(device, number)))
    assert_close(ours, eager)
    last, grads = ours[-1]
    assert type(last) is type(grads) is Net
    assert grads.mean is grads.layers[0].bias is None
    assert last.heads["tied"].weight is last.heads["main"].weight
    assert nn.parameters(last).keys() == nn.parameters(model).keys()


def test_a_returned_model_has_no_part_of_an_earlier_one():
    negated = xg.jit(lambda model: xg.tree.map(xp.negative, model))
    first, second = nn.Linear(1, 1), nn.Linear(1, 1)
    first.tags, second.tags = {"a"}, {"a"}
    negated(first)
    first.tags.add("b")
    assert negated(second).tags == {"a"}


def test_a_model_built_under_jit_is_new_in_each_call():
    build = xg.jit(lambda: nn.Linear(2, 2))
    ours = [build(), build()]
    xg.seed(0)
    assert_allclose(*xg.to_numpy([ours[0].weight, nn.Linear(2, 2).weight]), atol=2e-7)
    assert_allclose(*xg.to_numpy([ours[1].weight, nn.Linear(2, 2).weight]), atol=2e-7)
    ours[0].eval()
    assert ours[1].training


def test_plain_arrays_train_too(device):
    def descend(params, opt):
        return opt.update(params, xg.grad(lambda p: (p["w"] ** 2).sum())(params))

    def run(descend):
        params = {"w": on(device, [1, -2])}
        opt = optim.Optimizer(params, optim.adam(0.1))
        return [params := descend(params, opt) for _ in range(3)], opt

    assert_close(run(xg.jit(descend)), run(descend))


def test_a_cell_of_no_device_can_be_returned():
    loader = xg.DataLoader(np.arange(4), batch_size=2)
    read = xg.jit(lambda x: (loader.position.value, x + 1))
    for count, x in enumerate(loader, 1):
        position, result = read(x)
        assert (position, listed(result)) == (2 * count, listed(x + 1))
