"""An argument means what it does in NumPy or PyTorch, or it raises."""

import inspect

import numpy as np
import pytest
from jitting import listed, on
from numpy.testing import assert_array_equal

import xpgrad as xg
from xpgrad import nn, optim, xp


@pytest.mark.parametrize(("name", "ufunc"), [("scatter_add", np.add), ("scatter_max", np.maximum)])
@pytest.mark.parametrize(
    ("indices", "axis"),
    [
        (([0, 0], [1, 1]), 0),
        (([[0], [-1]], [2, 0, 2]), 0),
        (([0, 2, 2], 3), 1),
        (([1, 1], [0, 0], [3, 3]), 0),
        (([1, 1],), 2),
        (([], []), 0),
    ],
)
def test_a_tuple_has_an_index_for_each_axis(device, maybe_jit, name, ufunc, indices, axis):
    rng = np.random.default_rng(0)
    x, key = rng.integers(9, size=(2, 3, 4)), (*[slice(None)] * axis, *indices)
    values, wanted = rng.integers(9, size=x[key].shape), x.copy()
    ufunc.at(wanted, key, values)
    arguments = xg.to_device((x, tuple(np.array(i, int) for i in indices), values), device)
    got = maybe_jit(getattr(xp, name))(*arguments, axis=axis)
    assert_array_equal(xg.to_numpy(got), wanted)


def test_the_gradient_of_a_scatter_over_two_axes(device, maybe_jit):
    def f(values, weights):
        return xp.sum(xp.scatter_add(xp.zeros((2, 2)), ([0, 1], [1, 0]), values) * weights)

    assert listed(maybe_jit(xg.grad(f))(on(device, [0, 0]), on(device, [[1, 2], [3, 4]]))) == [2, 3]


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ((0, 1), TypeError, "one element or several rows"),
        (([0], [2]), IndexError, "axis 1"),
        (([0], [0], [0]), IndexError, "3 index arrays"),
        (([0, 1], [0, 1, 1]), IndexError, "broadcast"),
    ],
)
def test_a_tuple_of_indices_that_does_not_fit(device, maybe_jit, indices, error, message):
    with pytest.raises(error, match=message):
        maybe_jit(lambda x: xp.scatter_add(x, indices, 1.0))(on(device, np.zeros((2, 2))))


def test_integers_in_a_tuple_are_positions_in_a_vector():
    assert xp.scatter_add(np.zeros(2), (0, 0, 1), 1.0).tolist() == [2, 1]


def takes_inplace(f):
    return "inplace" in inspect.signature(f.__init__ if isinstance(f, type) else f).parameters


PUBLIC = {name: f for name in nn.__all__ if callable(f := getattr(nn, name))}


def applied(name, x, inplace):
    f, options = PUBLIC[name], (0.5, 9.0) if name.lower() == "threshold" else ()
    xg.seed(1)
    return (
        f(*options, inplace=inplace)(x) if isinstance(f, type) else f(x, *options, inplace=inplace)
    )


@pytest.mark.parametrize("name", [name for name, f in PUBLIC.items() if takes_inplace(f)])
@pytest.mark.parametrize("box", [xp.asarray, lambda x: x], ids=["xg", "native"])
def test_inplace_overwrites_the_input(device, name, box):
    numbers = np.linspace(-4, 8, 8).reshape(8, *[1] * (3 if "3d" in name else 2))
    x = box(on(device, numbers))
    wanted = listed(applied(name, x, False))
    assert listed(x) == numbers.tolist() != wanted
    assert applied(name, x, True) is x
    assert listed(x) == wanted


@pytest.mark.parametrize("relu", [nn.ReLU(True), lambda x: nn.relu(x, True)])
def test_inplace_reaches_the_base_of_a_view_and_its_gradient(device, maybe_jit, relu):
    def f(x):
        y = 3 * x
        relu(y[:2])
        return xp.sum(y)

    value, gradient = maybe_jit(xg.value_and_grad(f))(on(device, [-1, 2, -3]))
    assert (listed(value), listed(gradient)) == (-3, [0, 3, 3])


def test_a_model_whose_layers_work_in_place_leaves_its_input(device, maybe_jit):
    x = on(device, [-1, 2])
    assert listed(maybe_jit(nn.Sequential(nn.ReLU(inplace=True)))(x)) == [0, 2]
    assert listed(x) == [-1, 2]


def test_inplace_raises_where_it_cannot_write(device, maybe_jit):
    with pytest.raises(TypeError, match="cannot turn int64 into float64"):
        maybe_jit(nn.elu)(on(device, [-1], np.int64), inplace=True)
    with pytest.raises(ValueError, match="broadcast"):
        maybe_jit(lambda x: nn.relu(xp.broadcast_to(x, (2, 1)), True))(on(device, [-1]))


def test_inplace_on_a_closed_over_array_says_what_it_cannot_do(device):
    native = on(device, [-1, 2])
    with pytest.raises(xg.TraceError, match="Overwriting a native array in leaky_relu"):
        xg.grad(lambda slope: xp.sum(nn.leaky_relu(native, slope, inplace=True)))(0.5)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: nn.dropout(x, True),
        lambda x: nn.Dropout(True)(x),
        lambda x: nn.LeakyReLU(True)(x),
        lambda x: nn.ELU(True)(x),
        lambda x: nn.CELU(True)(x),
        lambda x: nn.Hardtanh(True)(x),
        lambda x: nn.layer_norm(x, 2, None, None, True),
        lambda x: optim.sgd(0.1, 0.9, True),
    ],
)
def test_a_flag_is_not_read_as_a_number(device, maybe_jit, f):
    with pytest.raises(TypeError, match="must be a number, got True"):
        maybe_jit(f)(on(device, [-1, 2]))


def test_an_option_that_does_not_apply_raises(device, maybe_jit):
    x = on(device, [[0.5, 0.5]])
    with pytest.raises(ValueError, match="constant_values"):
        maybe_jit(xp.pad)(x, 1, "edge", constant_values=3)
    with pytest.raises(ValueError, match="ignore_index"):
        maybe_jit(nn.cross_entropy)(x, x, ignore_index=0)
