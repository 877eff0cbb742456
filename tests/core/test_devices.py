"""Naming devices, moving trees between them, and refusing to mix them."""

import pickle

import array_api_strict
import numpy as np
import pytest
from helpers import assert_close, assert_equal, assert_state, is_native, on, state

import xpgrad as xg
from xpgrad import nn, optim, xp


def named(name):
    return xg.device_of(on(name, 0.0))


def test_a_device_equals_its_name_in_any_case(device):
    found = named(device.upper())
    assert found == device
    assert found == str(found) != "auto"
    assert found is named(found) is pickle.loads(pickle.dumps(found))
    assert found is named(on(device, 0.0).device)
    assert str(found) in {found}


def test_devices_lists_the_cpu_first_and_auto_prefers_a_gpu():
    cpu, *gpus = xg.devices()
    assert cpu == "cpu"
    assert named("auto") == (gpus[0] if gpus else cpu)
    assert "strict" not in gpus


@pytest.mark.gpu
def test_the_names_of_the_gpu():
    assert {str(named(name)) for name in ["gpu", "gpu:0", "cuda", "CUDA:0"]} == {"gpu:0"}


@pytest.mark.parametrize("name", ["tpu", "gpu:99", "gpu:-1", "gpu:", "cpu:1", "", None, 0])
def test_a_device_that_does_not_exist_raises(name):
    with pytest.raises(xg.DeviceError):
        xg.to_device(np.ones(1), name)


def test_to_device_copies_arrays_and_leaves_the_rest(device):
    x, key = on(device, [1, 2], np.int8), xg.random.key(0)
    moved = xg.to_device({"x": x, "rest": (1.5, np.float32(2), "text", None), "key": key}, device)
    moved["x"][0] = 9
    assert_equal(x, [1, 2])
    assert xg.to_numpy(moved["x"]).dtype == np.int8
    assert moved["rest"] == (1.5, 2, "text", None)
    assert type(moved["rest"][1]) is np.float32
    assert_equal(xg.random.uniform(moved["key"]), xg.random.uniform(key))


@pytest.mark.parametrize(
    "host",
    [
        np.arange(6.0).reshape(2, 3).T[::-1],
        np.broadcast_to(np.float32(1), (2, 2)),
        np.arange(3, dtype=">i4"),
        np.zeros((0, 2)),
        np.array(True),
        np.array([2**64 - 1], np.uint64),
    ],
    ids=["strided", "broadcast", "big-endian", "empty", "0-d", "uint64"],
)
def test_a_round_trip_is_exact(device, host):
    back = xg.to_numpy(xg.to_device(host, device))
    assert type(back) is np.ndarray
    assert back.flags.writeable
    assert back.dtype == host.dtype.newbyteorder("=")
    assert_equal(back, host)


def test_to_device_is_differentiable(other_device):
    def f(model, x):
        return xp.sum(xg.to_device(model, other_device)(xg.to_device(x, other_device)))

    model, x = nn.Linear(2, 1), np.array([1.0, 2.0])
    by_model, by_x = xg.grad(f, argnums=(0, 1))(model, x)
    assert xg.device_of((by_model, by_x)) == "cpu"
    assert_equal(by_model.weight, [[1, 2]])
    assert_equal(by_x, model.weight[0])
    _, tangent = xg.jvp(lambda x: xg.to_device(x * x, other_device), (x,), (x,))
    assert is_native(tangent, other_device)
    assert_equal(tangent, [2, 8])


def test_a_python_float_can_meet_two_devices(other_device):
    def f(a):
        there = xp.sum(a * on(other_device, [1.0, 2.0]))
        return xg.to_device(there, "cpu") + xp.sum(a * np.ones(4)) + a * a

    assert_equal(xg.grad(f)(5.0), 17)
    assert_equal(xg.jvp(f, (5.0,), (1.0,))[1], 17)


def test_to_numpy_opens_bare_cells_and_keeps_a_model_working(device):
    model = xg.to_device(nn.Linear(1, 1), device)
    weight, array, host = xg.to_numpy((model.weight, xp.ones(1, device=device), model))
    assert type(weight) is type(array) is np.ndarray
    assert_close(host(array), model(on(device, [1.0])), 1e-6)


def test_device_of_names_a_path_on_each_device(other_device):
    tree = {"model": xg.to_device(nn.Linear(1, 1), other_device), "batch": [1.0, np.ones(1)]}
    pattern = rf"'model\.weight' on {other_device}.* and 'batch\.1' on cpu"
    with pytest.raises(xg.DeviceMismatchError, match=pattern):
        xg.device_of(tree)


def test_astype_casts_only_floating_leaves(device):
    tree = xg.to_device([nn.Param(np.ones(1)), np.ones(1), np.ones(1, int)], device)
    dtypes = [x.dtype for x in xg.to_numpy(xg.astype(tree, xp.float32))]
    assert dtypes == [np.float32, np.float32, np.int64]
    assert tree[0].dtype == xp.float64
    with pytest.raises(TypeError, match="floating"):
        xg.astype(tree, xp.int32)


def test_new_arrays_follow_the_first_argument_that_has_a_device(other_device, maybe_jit):
    def f(a, key, x):
        assert xg.grad(lambda b: b * b)(a).device == other_device
        return a * xp.sum(xp.ones(1) * x + xg.random.uniform(key))

    gradient = maybe_jit(xg.grad(f))(1.0, xg.random.key(0), on(other_device, [1.0]))
    assert is_native(gradient, other_device)
    assert xp.ones(1).device == "cpu"


def test_the_default_device_is_restored_after_an_error(other_device):
    with pytest.raises(ZeroDivisionError):
        xg.grad(lambda x: 1 / 0)(on(other_device, 1.0))
    assert xp.ones(1).device == "cpu"


def test_mixing_devices_names_both_the_line_and_the_repair(other_device, maybe_jit):
    with pytest.raises(xg.DeviceMismatchError) as caught:
        maybe_jit(lambda a, b: xp.add(a, b))(on(other_device, 1.0), np.array(1.0))
    for word in [other_device, "cpu", "test_devices.py:", "to_device"]:
        assert word in str(caught.value)


def test_an_array_on_another_device_of_the_same_library_is_refused():
    with pytest.raises(xg.DeviceMismatchError):
        xp.add(array_api_strict.ones(1), on("strict", [1.0]))


def test_synchronize_takes_the_names_of_devices(device):
    xg.synchronize(device)
    xg.synchronize()
    with pytest.raises(xg.DeviceError):
        xg.synchronize("tpu")


def training(device, maybe_jit):
    """A model and an optimiser that have taken one step, and the step."""

    @maybe_jit
    def step(model, opt, x, y):
        value, grads = xg.value_and_grad(lambda m: nn.cross_entropy(m(x), y))(model)
        opt.update(model, grads)
        return value

    xg.seed(0)
    model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 3))
    trained = xg.to_device((model, optim.Optimizer(model, optim.adam(0.1))), device)
    step(*trained, *xg.to_device((X, Y), device))
    return trained, step


def assert_unharmed(trained, step, before, device):
    assert_state(trained, before)
    step(*trained, *xg.to_device((X, Y), device))
    reference, reference_step = training("cpu", lambda f: f)
    reference_step(*reference, X, Y)
    assert_state(trained, state(reference), 1e-5)


X, Y = np.array([[1.0, 2.0], [-1.0, 0.5]], np.float32), np.array([0, 2])


def test_a_host_array_given_to_a_model_raises_and_harms_nothing(other_device, maybe_jit):
    trained, step = training(other_device, maybe_jit)
    before = state(trained)
    for labels in [Y, on(other_device, Y)]:
        with pytest.raises(xg.DeviceMismatchError) as caught:
            step(*trained, X, labels)
        for word in [other_device, "cpu", "'0.weight'", "to_device", "test_devices.py:"]:
            assert word in str(caught.value)
    assert_unharmed(trained, step, before, other_device)


@pytest.mark.parametrize("label", [3, -1, 2**40])
def test_a_label_out_of_range_raises_and_harms_nothing(device, maybe_jit, label):
    trained, step = training(device, maybe_jit)
    before = state(trained)
    with pytest.raises(IndexError, match=rf"{label} .* axis 1 .* size 3 \(test_devices\.py"):
        step(*trained, on(device, X), on(device, [0, label]))
    assert_unharmed(trained, step, before, device)
