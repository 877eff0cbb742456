"""Modules and the first layers."""

import dataclasses
import functools
import inspect

import numpy as np
import pytest
from helpers import assert_close, assert_equal, is_native, on, random

import xpgrad as xg
from xpgrad import nn, xp


class Net(nn.Module):
    def __init__(self):
        self.blocks = [nn.Linear(2, 2), nn.Linear(2, 2, bias=False)]
        self.heads = {"out": nn.Linear(2, 1)}
        self.mask = np.array([1.0, 0.0], np.float32)
        self.seen = nn.State(0)
        self.gain, self.activation = 2.0, nn.tanh

    def forward(self, x):
        self.seen += x.shape[0] if self.training else 0
        for block in self.blocks:
            x = self.activation(block(x))
        return self.heads["out"](x * self.mask) * self.gain


def total(model, x):
    return xp.sum(model(x))


def test_parameters_are_found_in_lists_and_dicts():
    names = ["blocks.0.weight", "blocks.0.bias", "blocks.1.weight"]
    assert list(nn.parameters(Net())) == [*names, "heads.out.weight", "heads.out.bias"]


def test_the_gradient_of_a_model_has_its_type_and_none_for_the_untrained(device, maybe_jit):
    model, x = xg.to_device((Net(), random(3, 2)), device)
    nn.freeze(model.blocks[0])
    grads = maybe_jit(xg.grad(total))(model, x)
    assert (type(grads), grads.gain) == (Net, 2.0)
    assert grads.mask is grads.seen is grads.blocks[0].weight is None
    assert_equal(grads.heads["out"].bias, [6])
    assert is_native(model.mask, device)
    assert int(model.seen) == 3


def test_modes_and_freezing_work_in_place_and_take_effect_at_once(device, maybe_jit):
    model, x = xg.to_device((Net(), random(3, 2)), device)
    gradient = maybe_jit(xg.grad(total))
    assert model.training
    assert model.eval() is nn.freeze(model) is model
    assert not model.heads["out"].training
    assert (xg.tree.leaves(gradient(model, x)), int(model.seen)) == ([], 0)
    assert model.train() is nn.unfreeze(model) is model
    assert (len(xg.tree.leaves(gradient(model, x))), int(model.seen)) == (5, 3)


def test_a_frozen_layer_passes_gradients_on(device):
    model, x = xg.to_device((nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1)), np.ones(1)), device)
    nn.freeze(model[1])
    assert_equal(xg.grad(total)(model, x)[0].bias, model[1].weight[0])


@pytest.mark.parametrize("new", [np.ones((1, 1), np.float32), None, xp.ones((1, 1))], ids=type)
def test_replacing_a_cell_with_a_non_cell_raises(new):
    layer = nn.Linear(1, 1)
    with pytest.raises(TypeError, match=r"\.weight\.value"):
        layer.weight = new


CHANGES = {
    "set": lambda model: setattr(model, "gain", 3.0),
    "add": lambda model: setattr(model.blocks[0], "cache", 1),
    "delete": lambda model: delattr(model, "gain"),
    "eval": lambda model: model.eval(),
    "freeze": nn.freeze,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changing_an_existing_module_inside_a_transform_raises(change):
    model = Net()
    before = xg.tree.flatten(model)[1]
    for call in [
        lambda: xg.grad(change)(model),
        lambda: xg.grad(lambda x, model: change(model))(1.0, model),
        lambda: xg.grad(lambda x: change(model))(1.0),
        lambda: xg.jit(change)(model),
    ]:
        with pytest.raises(xg.TraceError, match="inside a transform"):
            call()
    assert xg.tree.flatten(model)[1] == before


def test_a_module_can_be_built_inside_a_transform(device, maybe_jit):
    def f(weight):
        layer = nn.Linear(2, 1).eval()
        layer.weight = nn.Param(weight)
        return total(layer, [3.0, 4.0])

    assert_equal(maybe_jit(xg.grad(f))(on(device, [[1.0, 1.0]])), [[3, 4]])


@pytest.mark.parametrize(
    ("name", "spelling"),
    [("to", "xg.to_device"), ("cuda", "xg.to_device"), ("parameters", "nn.parameters")],
)
def test_pytorchs_methods_raise_with_the_right_spelling(name, spelling):
    with pytest.raises(AttributeError, match=spelling):
        getattr(Net(), name)()


def test_forward_gets_arrays_by_value_and_makes_new_ones_on_its_device(device):
    class Shift(nn.Module):
        def __init__(self):
            self.by = nn.Param(1.0)

        def forward(self, xs=()):
            for x in xs:
                x += self.by
            return {"xs": xs, "new": xp.ones(1)}

    shift, x = xg.to_device((Shift(), np.zeros(1)), device)
    (shifted,) = shift(xs=[x])["xs"]
    assert is_native(shifted, device)
    assert is_native(shift()["new"], device)
    assert_equal(shifted, [1])
    assert_equal(x, [0])


def test_a_bare_array_is_an_array_inside_forward(device, maybe_jit):
    class Lookup(nn.Module):
        def __init__(self):
            self.table = np.array([1, 2, 3])

        def forward(self, x, i):
            return self.table[i] * x

    model, x = xg.to_device((Lookup(), np.ones(2, np.float32)), device)
    for call in [maybe_jit(model), functools.partial(maybe_jit(Lookup.__call__), model)]:
        result = xg.to_numpy(call(x, on(device, [2, 0])))
        assert (result.dtype, result.tolist()) == (np.float32, [3, 1])
        with pytest.raises(IndexError):
            call(x, on(device, [3, 0]))
    assert is_native(model.table, device)


def test_a_forward_cannot_write_to_a_bare_array():
    class Tally(nn.Module):
        def __init__(self):
            self.count = np.zeros(1)

        def forward(self):
            self.count[0] += 1

    with pytest.raises(ValueError, match="State"):
        Tally()()


@pytest.mark.parametrize("body", [{"w": nn.Param(1.0)}, {"f": nn.ReLU()}, {"__slots__": ["w"]}])
def test_an_attribute_that_the_walk_would_miss_is_refused(body):
    with pytest.raises(TypeError, match="never be trained"):
        type("Model", (nn.Module,), body)


def test_a_module_may_be_a_dataclass(maybe_jit):
    @dataclasses.dataclass
    class Scale(nn.Module):
        by: nn.Param
        power: int = 2

        def forward(self, x):
            return x * self.by**self.power

    assert_equal(maybe_jit(xg.grad(total))(Scale(nn.Param(3.0)), np.ones(1)).by, 6)


STORED = {
    "method": lambda self: self.square,
    "lambda": lambda self: lambda x: self.square(x),
    "jitted": lambda self: xg.jit(self.square),
    "partial": lambda self: functools.partial(xp.multiply, self.w),
}


@pytest.mark.parametrize("store", STORED.values(), ids=STORED)
def test_a_module_that_keeps_a_function_of_itself_trains_but_is_not_copied(maybe_jit, store):
    class Choice(nn.Module):
        def __init__(self):
            self.w = nn.Param(0.5)
            self.chosen = store(self)

        def square(self, x):
            return x * self.w**2

        def forward(self, x):
            return self.chosen(x)

    model = Choice()
    assert_equal(xg.to_numpy(maybe_jit(xg.grad(total))(model, np.ones(1))).w, 1)
    for copier in [xg.stop_gradient, xg.tree.ravel, lambda model: xg.to_device(model, "cpu")]:
        with pytest.raises(TypeError, match="'chosen' would use the original"):
            copier(model)


def test_an_error_says_which_layer_raised_it(maybe_jit):
    model = nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.ReLU(), nn.Linear(4, 1)))
    with pytest.raises(ValueError, match=r"4 features .* \(5, 3\) \(test_modules\.py") as caught:
        maybe_jit(model)(np.ones((5, 2)))
    assert caught.value.__notes__ == ["In the layer '1.1', a Linear."]


def test_a_mismatch_names_the_parameter_of_a_custom_layer(other_device, maybe_jit):
    class Gain(nn.Module):
        def __init__(self):
            self.gain = nn.Param(np.ones(2))

        def forward(self, x):
            return x * xp.exp(self.gain)

    model = xg.to_device(nn.Sequential(nn.ReLU(), Gain()), other_device)
    with pytest.raises(xg.DeviceMismatchError, match=r"'1\.gain'"):
        maybe_jit(model)(np.ones(2))


@pytest.mark.parametrize("shape", [(3,), (5, 3), (2, 4, 3), (0, 3)])
def test_linear_and_its_gradient(device, maybe_jit, shape):
    layer, x = nn.Linear(3, 2, dtype=xp.float64), random(*shape)
    g = random(*shape[:-1], 2, seed=1)

    @maybe_jit
    def run(layer, x, g):
        y, pullback = xg.vjp(lambda layer, x: layer(x), layer, x)
        return y, *pullback(g)

    y, by_layer, by_x = run(*xg.to_device((layer, x, g), device))
    assert_close(y, x @ layer.weight.value.T + layer.bias.value)
    assert_close(by_x, g @ layer.weight.value)
    assert_close(by_layer.weight, g.reshape(-1, 2).T @ x.reshape(-1, 3))
    assert_close(by_layer.bias, g.reshape(-1, 2).sum(0))


@pytest.mark.parametrize("dtype", [np.float64, np.int64, bool])
def test_a_layer_casts_its_input_to_float32(device, dtype):
    layer, x = xg.to_device((nn.Linear(2, 1), np.ones(2, dtype)), device)
    assert xg.to_numpy(layer(x)).dtype == np.float32


def test_linear_starts_as_in_pytorch():
    layer = nn.Linear(100, 400)
    assert (layer.weight.shape, layer.bias.shape) == ((400, 100), (400,))
    for values in [layer.weight.value, layer.bias.value]:
        assert -0.1 <= values.min() < -0.095 and 0.095 < values.max() <= 0.1
    assert abs(np.corrcoef(layer.weight.value.flat[:400], layer.bias.value)[0, 1]) < 0.2


@pytest.mark.parametrize(
    ("layer", "values", "slopes"),
    [
        (nn.ReLU, [0, 0, 2, 800], [0, 0, 1, 1]),
        (nn.Tanh, [-1, 0, np.tanh(2), 1], [0, 1, np.cosh(2) ** -2, 0]),
        (nn.Sigmoid, [0, 0.5, 1 / (1 + np.exp(-2)), 1], [0, 0.25, np.cosh(1) ** -2 / 4, 0]),
    ],
)
def test_activations(device, maybe_jit, layer, values, slopes):
    x = on(device, [-800.0, 0.0, 2.0, 800.0])
    assert_close(maybe_jit(layer())(x), values)
    assert_close(maybe_jit(xg.grad(total, argnums=1))(layer(), x), slopes)


def test_sequential_is_a_sequence_that_shares_its_layers():
    layers = [nn.Linear(1, 1) for _ in range(11)]
    model = nn.Sequential(*layers).append(lambda x: -x)
    model[0] = layers[0] = nn.ReLU()
    assert (len(model), model[-2], list(model[:11])) == (12, layers[10], layers)
    assert_equal(model(np.ones(1)), -model[:-1](np.ones(1)))
    with pytest.raises(IndexError, match="12 layers"):
        model[12]
    for wrong in [nn.ReLU, layers]:
        with pytest.raises(TypeError, match="instances"):
            nn.Sequential(wrong)


def test_a_model_prints_its_structure():
    assert repr(nn.Sequential(nn.Linear(2, 3, bias=False), nn.ReLU())) == (
        "Sequential(\n"
        "  0=Linear(in_features=2, out_features=3, weight=Param(float32[3, 2]), bias=None),\n"
        "  1=ReLU(),\n"
        ")"
    )


def test_a_cached_property_cannot_swallow_later_gradients():
    class Cached(nn.Module):
        def __init__(self):
            self.w = nn.Param(np.ones(2))

        @functools.cached_property
        def doubled(self):
            return 2 * self.w

    model = Cached()
    for _ in range(2):
        with pytest.raises(xg.TraceError, match="plain property"):
            xg.grad(lambda model: model.doubled.sum())(model)


def test_a_layer_without_options_refuses_arguments():
    with pytest.raises(TypeError, match=r"Sigmoid\(\) takes no arguments"):
        nn.Sigmoid(np.ones(2))
    with pytest.raises(TypeError, match="takes no arguments"):
        nn.Tanh(dim=1)


def test_a_loss_layer_shows_its_options():
    assert list(inspect.signature(nn.CosineSimilarity).parameters) == ["dim", "eps"]
