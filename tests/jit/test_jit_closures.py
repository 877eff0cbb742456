"""A jitted function follows the names and containers by which it reaches a model."""

from functools import partial

import pytest
from jitting import listed, on

import xpgrad as xg
from xpgrad import nn


def scaler(device, factor):
    model = nn.Module()
    model.factor = nn.Param(on(device, factor))
    return model


def test_a_closed_over_name_that_comes_to_mean_another_model(device):
    def helper(x):
        return x * model.factor

    f = xg.jit(xg.grad(lambda x: helper(x)))
    for factor in [2, 3, 4]:
        model = scaler(device, factor)
        assert listed(f(on(device, 1))) == listed(f(on(device, 1))) == factor


@pytest.mark.parametrize("passed", [True, False])
def test_a_name_in_a_forward_that_comes_to_mean_another_model(device, passed):
    class Student(nn.Module):
        def forward(self):
            return teacher.factor * 1

    jitted = partial(xg.jit(lambda student: student()), Student()) if passed else xg.jit(Student())
    for factor in [2, 3]:
        teacher = scaler(device, factor)
        assert listed(jitted()) == listed(jitted()) == factor


def test_a_global_name_that_comes_to_mean_another_model(other_device):
    scope = {"model": scaler("cpu", 2)}
    f = xg.jit(eval("lambda: model.factor * 1", scope))
    assert xg.device_of(f()) == xg.device_of(f()) == "cpu"
    scope["model"] = xg.to_device(scope["model"], other_device)
    assert xg.device_of(f()) == other_device


def test_a_closed_over_list_of_models_changed_in_place(device):
    models = {"all": [scaler(device, 1)]}
    total = xg.jit(lambda: sum(model.factor for model in models["all"]))
    assert listed(total()) == listed(total()) == 1
    models["all"].append(scaler(device, 10))
    assert listed(total()) == 11
    models["all"][0] = scaler(device, 100)
    assert listed(total()) == 110


def test_a_plain_object_that_jits_its_own_method(device):
    class Trainer:
        def __init__(self):
            self.model, self.calls, self.traces = scaler(device, 2), 0, 0
            self.read = xg.jit(self._read)

        def _read(self):
            self.traces += 1
            return self.model.factor * 1

    trainer = Trainer()
    for trainer.calls in range(3):
        assert listed(trainer.read()) == 2
    trainer.model = scaler(device, 3)
    assert listed(trainer.read()) == 3
    assert trainer.traces == 3
