"""The moving average of a model."""

import copy
import pickle

import numpy as np
import pytest
from helpers import assert_close, assert_equal, assert_state, is_native, on, state

import xpgrad as xg
from xpgrad import nn, optim, xp


class Net(nn.Module):
    def __init__(self):
        self.w = self.tied = nn.Param(np.ones(2))
        self.mask = nn.freeze(nn.Param(np.array([0.1, -np.inf])))
        self.seen, self.mean = nn.State(0), nn.State(0.0)
        self.table = np.arange(2.0)

    def forward(self, x):
        self.seen += 1
        self.mean.value = xp.mean(x)
        return xp.sum(self.w * x * self.table)


def test_parameters_are_averaged_and_other_cells_copied(device, maybe_jit):
    model = xg.to_device(Net(), device)
    opt, ema = optim.Optimizer(model, optim.sgd(1.0)), optim.EMA(model, 0.7)
    averaged = ema.model

    @maybe_jit
    def step(model, opt, ema, x):
        opt.update(model, xg.grad(lambda model: model(x))(model))
        ema.update(model)

    for _ in range(2):
        step(model, opt, ema, on(device, [3.0, 1.0]))
    assert ema.model is averaged
    assert averaged.w is averaged.tied
    assert_close(averaged.w, [1, 0.7 * 0.7 - 0.3])
    assert_equal(averaged.mask, [0.1, -np.inf])
    assert (int(averaged.seen), float(averaged.mean)) == (2, 2)
    assert_close(averaged(on(device, [0.0, 2.0])), 0.38)
    assert int(model.seen) == 2


def test_plain_arrays_are_averaged(device, maybe_jit):
    ema = optim.EMA({"w": on(device, [4.0]), "count": on(device, 1)}, 0.75)
    before = ema.model
    maybe_jit(ema.update)({"w": on(device, [8.0]), "count": on(device, 5)})
    assert is_native(ema.model["w"], device)
    assert_equal(ema.model["w"], [5])
    assert int(ema.model["count"]) == 5
    assert_equal(before["w"], [4])


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_an_average_of_its_own(device, copier):
    ema = optim.EMA([nn.Param(on(device, 0.0)), on(device, 0.0)], 0.5)
    other = copier(ema)
    other.update([on(device, 2.0), on(device, 4.0)])
    assert [float(x) for x in (*ema.model, *other.model)] == [0, 0, 1, 2]


def test_each_lane_has_its_own_average(device, maybe_jit):
    ema = xg.vmap(lambda w: optim.EMA(w, 0.5))(on(device, [0.0, 2.0]))
    maybe_jit(xg.vmap(optim.EMA.update))(ema, on(device, [2.0, 6.0]))
    assert_equal(ema.model, [1, 4])


def test_an_update_that_does_not_fit_changes_nothing(other_device, maybe_jit):
    good = on(other_device, [1.0, 1.0])
    ema = optim.EMA({"a": 0 * good, "b": 0 * good}, 0.5)
    before = state(ema)
    for other, error in [
        ({"a": good}, ValueError),
        ({"a": good, "b": good[:1]}, ValueError),
        ({"a": good, "b": on(other_device, [1j, 1j])}, TypeError),
        ({"a": good, "b": np.ones(2)}, xg.DeviceMismatchError),
    ]:
        with pytest.raises(error, match="b'"):
            maybe_jit(ema.update)(other)
    assert_state(ema, before)


def test_there_must_be_something_to_average():
    with pytest.raises(ValueError, match="no parameters"):
        optim.EMA(nn.ReLU())


def test_no_rule_moves_an_average_inside_the_trained_tree(maybe_jit):
    def step(pair, opt):
        opt.update(
            pair, xg.grad(lambda pair: xg.xp.sum(pair[0].weight * pair[1].model.weight))(pair)
        )

    student = nn.Linear(2, 2)
    pair, before = (student, optim.EMA(student)), student.weight.value
    maybe_jit(step)(pair, optim.Optimizer(pair, optim.sgd(0.25, weight_decay=1)))
    np.testing.assert_array_equal(pair[1].model.weight.value, before)
    np.testing.assert_allclose(student.weight.value, before / 2, rtol=1e-6)
