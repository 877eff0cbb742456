"""`state_dict` and `load_state_dict`."""

import numpy as np
import pytest
from helpers import assert_close, assert_equal, assert_state, is_native, on, random, state

import xpgrad as xg
from xpgrad import nn, optim, xp


class Tied(nn.Module):
    def __init__(self):
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
        self.second.weight = self.first.weight
        self.calls, self.offset = nn.State(0), nn.init.normal(2)

    def forward(self, x):
        self.calls += 1
        return self.second(self.first(x)) + self.offset


def test_a_state_dict_is_a_snapshot_under_every_path(device):
    model = xg.to_device(Tied(), device)
    saved, before = xg.state_dict(model), state(model)
    assert list(saved) == ["first.weight", "first.bias", "second.weight", "calls", "offset"]
    assert all(is_native(array, device) for array in saved.values())
    saved["first.weight"][...] = saved["offset"][...] = 0.0
    assert_state(model, before)
    model.calls += 1
    assert_equal(saved["calls"], 0)
    assert_equal(saved["second.weight"], before["second.weight"])


def test_loading_moves_casts_and_takes_effect_at_once(device, maybe_jit):
    source, model, x = xg.astype(Tied(), xp.float64), xg.to_device(Tied(), device), random(2)
    run, weight = maybe_jit(lambda x: model(x)), model.first.weight
    run(on(device, x))
    saved = xg.state_dict(source)
    assert xg.load_state_dict(model, saved) == ([], [])
    saved["first.bias"][...] = saved["offset"][...] = 0
    assert model.first.weight is model.second.weight is weight
    assert (xg.device_of(model), weight.dtype, int(model.calls)) == (device, xp.float32, 0)
    assert_close(run(on(device, x)), source(x), 1e-6)


def test_one_path_satisfies_a_tie_and_two_must_agree(device):
    model, saved = xg.to_device(Tied(), device), state(Tied())
    first = saved.pop("first.weight")
    assert xg.load_state_dict(model, saved) == ([], [])
    assert_equal(model.first.weight, first)
    with pytest.raises(xg.LoadError, match="tied"):
        xg.load_state_dict(model, {**saved, "first.weight": first + 1})


def test_every_mismatch_is_listed_and_nothing_changes(device):
    model, saved = xg.to_device(Tied(), device), state(Tied())
    before = state(model)
    del saved["first.bias"]
    saved |= {"second.weight": np.ones((2, 3)), "calls": np.array(0.5), "extra": np.ones(1)}
    with pytest.raises(xg.LoadError) as caught:
        xg.load_state_dict(model, saved)
    for words in ["'first.bias' is missing", "(2, 3), not (2, 2)", "'calls'", "'extra' is unexp"]:
        assert words in str(caught.value)
    assert_state(model, before)


def test_without_strict_something_must_still_match():
    layer = nn.Linear(1, 1)
    partial = {"bias": np.array([5.0]), "extra": np.ones(1)}
    assert xg.load_state_dict(layer, partial, strict=False) == (["weight"], ["extra"])
    assert_equal(layer.bias, [5])
    for wrong in [{}, {"model.bias": np.ones(1)}, {"bias": np.ones(2)}]:
        with pytest.raises(xg.LoadError):
            xg.load_state_dict(layer, wrong, strict=False)


def test_an_integer_is_cast_only_if_it_fits(device):
    tree = {"n": nn.State(on(device, [0], np.uint8))}
    xg.load_state_dict(tree, {"n": np.array([200])})
    with pytest.raises(xg.LoadError, match="do not fit uint8"):
        xg.load_state_dict(tree, {"n": np.array([300])})
    assert_equal(tree["n"], [200])


def test_a_read_only_array_is_refused_before_anything_is_filled():
    tree = {"a": np.zeros(2), "b": np.broadcast_to(0.0, 2)}
    with pytest.raises(xg.LoadError, match="'b' is read-only"):
        xg.load_state_dict(tree, {"a": np.ones(2), "b": np.ones(2)})
    assert_equal(tree["a"], [0, 0])


def test_a_resumed_run_equals_an_unbroken_one(device, maybe_jit):
    def fresh():
        model = Tied()
        loader = xg.DataLoader(random(10, 2), 2, shuffle=True)
        return xg.to_device((model, optim.Optimizer(model, optim.adam(0.1)), loader), device)

    @maybe_jit
    def step(model, opt, x):
        opt.update(model, xg.grad(lambda m: nn.mse_loss(m(x), x))(model))

    unbroken, resumed = fresh(), fresh()
    for number, x in enumerate(unbroken[2]):
        step(*unbroken[:2], x)
        if number == 1:
            unbroken[1].lr = 0.03
            xg.load_state_dict(resumed, state(unbroken))
    for x in resumed[2]:
        step(*resumed[:2], x)
    assert_state(resumed, state(unbroken))


def test_numbers_are_filled_where_their_container_can_change():
    tree = {"epoch": 0, "rest": [0.0, False, np.float32(0)]}
    xg.load_state_dict(tree, xg.state_dict({"epoch": 3, "rest": (0.1, True, np.float32(2))}))
    assert tree == {"epoch": 3, "rest": [0.1, True, 2]}
    assert list(map(type, xg.tree.leaves(tree))) == [int, float, bool, np.float32]
    pair = (np.zeros(1), 0)
    with pytest.raises(xg.LoadError, match="'1' cannot be changed in place"):
        xg.load_state_dict(pair, {"0": np.ones(1), "1": 1})
    assert_equal(pair[0], [0])
    xg.load_state_dict(pair, {"0": np.ones(1), "1": 0})
    assert_equal(pair[0], [1])


@pytest.mark.parametrize(
    ("given", "dtype"), [(np.array([1e6]), np.float16), (np.array([-1]), np.uint64)]
)
def test_a_cast_may_round_but_not_overflow(given, dtype):
    with pytest.raises(xg.LoadError, match="do not fit"):
        xg.load_state_dict([np.zeros(1, dtype)], {"0": given})


def test_a_write_that_fails_takes_back_the_earlier_ones():
    tree = [nn.State(0.0), np.zeros(2), xp.zeros(2), 0, xp.broadcast_to(xp.zeros(()), (2,))]
    before = state(tree)
    with pytest.raises(ValueError, match="broadcast"):
        xg.load_state_dict(tree, {name: x + 1 for name, x in before.items()})
    assert_state(tree, before)


def test_jax_arrays_are_replaced_or_else_nothing_is():
    with pytest.importorskip("jax").enable_x64(True):
        ones = {"0": np.ones(2), "1": np.ones(2)}
        tree = (np.zeros(2), on("jax", [0.0, 0]))
        with pytest.raises(xg.LoadError, match="'1' cannot be changed in place"):
            xg.load_state_dict(tree, ones)
        assert_equal(tree[0], [0, 0])
        xg.load_state_dict(tree := list(tree), ones)
        assert is_native(tree[1], "jax")
        assert_state(tree, ones)


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        *((given, np.float32) for given in (np.int8, np.uint8, np.int32, np.int64, np.bool_)),
        (np.int8, np.complex64),
        (np.bool_, np.int32),
        (np.uint8, np.bool_),
    ],
)
def test_a_cast_keeps_the_kind_of_number(device, given, dtype):
    tree = {"w": nn.State(on(device, [0, 0], dtype))}
    with pytest.raises(xg.LoadError, match=f"'w' has the dtype {np.dtype(given)}, not"):
        xg.load_state_dict(tree, {"w": np.ones(2, given)})
    assert_equal(tree["w"], [0, 0])


def test_python_numbers_go_by_their_values(device):
    tree = {"best": 0.5, "w": nn.Param(on(device, [0.0, 0.0]))}
    xg.load_state_dict(tree, xg.state_dict({"best": 3}) | {"w": [1, 2]})
    assert (tree["best"], type(tree["best"])) == (3, float)
    assert_equal(tree["w"], [1, 2])


def test_one_array_at_two_paths_does_not_take_the_last_of_two_values(device):
    zeros = on(device, [0.0])
    with pytest.raises(xg.LoadError, match="'m' and 'v' differ"):
        xg.load_state_dict({"m": zeros, "v": zeros}, {"m": np.ones(1), "v": np.full(1, 2.0)})
    assert_equal(zeros, [0])
    xg.load_state_dict({"m": zeros, "v": zeros}, {"m": np.ones(1), "v": np.ones(1)})
    assert_equal(zeros, [1])
