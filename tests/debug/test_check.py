"""xg.check: quiet when all is well, and precise when it is not."""

import inspect
import json

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.ops import elementwise
from xpgrad.ops.complex_parts import conj
from xpgrad_numpy.codegen.approximations import EXPANSIONS

X = np.array([0.3, -1.2, 2.0])


def backend(device):
    return xg.device_of(xg.to_device(X, device)).backend


def line_of(function):
    return f"test_check.py:{inspect.getsourcelines(function)[1] + 1}"


def classifier(seed=0, batch=32):
    xg.seed(seed)
    rng = np.random.default_rng(seed)
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 4))
    return model, rng.normal(size=(batch, 8)), rng.integers(0, 4, batch)


def loss(model, x, y):
    return nn.cross_entropy(model(x), y)


def squares(x):
    return xp.sum(xp.tanh(x) ** 2)


def test_a_model_passes_from_any_device(device):
    report = xg.check(loss, *xg.to_device(classifier(), device))
    assert report.ok and report.culprit is None
    assert len(report.devices) >= 2 and report.devices[0] == "cpu"
    runs = {(c.device, c.mode) for c in report.comparisons if c.quantity == "gradient of 2.bias"}
    assert len(runs) == 2 * len(report.devices) + 1
    report.raise_if_failed()


def test_a_missing_gpu_is_skipped_by_default_and_raises_if_named():
    report = xg.check(squares, X)
    assert ("gpu" in report.devices) != ("gpu" in report.skipped)
    with pytest.raises(xg.DeviceError):
        xg.check(squares, X, devices=["cpu", "gpu:99"])


def test_a_wrong_override_is_named_with_its_device_and_line(other_device):
    with backend(other_device).override("pow", lambda x, exponent: x):
        report = xg.check(squares, X, devices=["cpu", other_device])
    assert not report
    culprit = report.culprit
    assert (culprit.op, culprit.device, culprit.phase) == ("pow", other_device, "forward")
    assert culprit.location == line_of(squares)
    with pytest.raises(AssertionError, match="first wrong operation is pow"):
        report.raise_if_failed()


def test_a_wrong_override_on_the_cpu_is_not_blamed_on_the_others(other_device):
    with backend("cpu").override("pow", lambda x, exponent: x):
        culprit = xg.check(squares, X, devices=["cpu", other_device]).culprit
    assert (culprit.op, culprit.device, culprit.phase) == ("pow", "cpu", "forward")


@pytest.mark.parametrize("wrong", [lambda x, y: 1 + y * y, lambda x, y: 1.001 * (1 - y * y)])
def test_a_rule_that_is_wrong_on_every_device_is_caught(monkeypatch, wrong):
    monkeypatch.setattr(elementwise.tanh, "partials", (wrong,))
    report = xg.check(squares, X.astype(np.float32))
    assert {c.mode for c in report.comparisons if not c.ok} == {"finite differences"}
    assert (report.culprit.op, report.culprit.phase) == ("tanh", "backward")


def test_a_fault_at_second_order_needs_order_2(monkeypatch):
    monkeypatch.setattr(elementwise.sigmoid, "partials", (lambda x, y: y,))

    def f(x):  # Only its gradient has a sigmoid in it.
        return xp.logaddexp(x, 1.0)

    assert xg.check(f, X)
    assert not xg.check(f, X, order=2)
    monkeypatch.undo()
    assert xg.check(f, X, order=3)


def test_a_fault_in_compiled_code_alone(monkeypatch):
    monkeypatch.setitem(EXPANSIONS, ("tanh", xp.float32), lambda m, x: x)
    culprit = xg.check(squares, X.astype(np.float32), devices=["cpu"]).culprit
    assert (culprit.op, culprit.device, culprit.phase) == ("tanh", "cpu", "compiled")


def test_an_error_on_one_device_is_a_failure(other_device):
    report = xg.check(lambda x: x + xp.ones(3, device="cpu"), X, devices=["cpu", other_device])
    assert not report.ok
    assert "DeviceMismatchError" in repr(report)


def test_an_error_on_every_device_is_raised():
    with pytest.raises(IndexError):
        xg.check(lambda x: x[7], X)


def test_closures_move_and_nothing_is_left_changed(device):
    model, x, y = xg.to_device(classifier(), device)
    calls, table = xg.to_device(nn.State(0.0), device), xp.ones(4, device=device)

    def noisy(scale):
        calls.value = calls + 1
        keep = xg.random.bernoulli(xg.random.next_key(), 0.8, (32, 4))
        return nn.cross_entropy(model(x) * keep * scale * table * calls, y)

    before = xg.random.get_state()
    assert xg.check(noisy, 1.5)
    assert float(calls) == 0 and xg.device_of(model) == device
    assert bool(xg.random.get_state() == before)


def test_what_is_stopped_is_held_fixed():
    memory = nn.State(np.zeros(3))

    def f(x):
        memory.value = xg.stop_gradient(xp.sin(x))
        return x * xg.stop_gradient(x) * memory

    assert xg.check(f, X)


def test_a_mask_skips_jit_and_says_so():
    report = xg.check(lambda x: xp.sum(x[x > 0] ** 2), X)
    assert report.ok and "mask" in report.skipped["jit"]


def test_a_kink_is_no_alarm_and_is_reported():
    report = xg.check(lambda x: xp.sum(nn.relu(x)), np.array([-1.0, 0.0, 2.0]))
    assert report.ok
    assert any("kink" in why for why in report.skipped.values())


def test_rounding_across_a_kink_is_no_alarm():
    # In float32 the sum is zero and the unit is off. In float64 it is on.
    x = np.array([1.0, 1e-9], np.float32)
    assert xg.check(lambda x: nn.relu(xp.sum(x) - 1) + x[0], x)


def test_cancellation_is_no_alarm_unless_a_tolerance_is_given():
    x = np.linspace(0.1, 0.2, 5, dtype=np.float32)
    assert xg.check(lambda x: ((x + 1000) - 1000) ** 2, x)
    assert not xg.check(lambda x: ((x + 1000) - 1000) ** 2, x, rtol=1e-6)


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (xp.tanh, [5, 6, 7]),
        (nn.sigmoid, [10, 11, 12]),
        (xp.exp, [-120, -130]),
        (lambda x: xp.sin(x * 1234.567), [3.1, -12.7, 20.3]),
        (lambda x: x * xp.floor(x * 10), [0.15, 0.7, 0.9]),
        (lambda x: ((x + 1000) - 1000) ** 2, 0.1),
    ],
)
def test_float32_rounding_is_no_alarm(f, x):
    xg.check(f, np.array(x, np.float32)).raise_if_failed()


def test_rounding_does_not_excuse_a_fault_in_float32_alone():
    def tanh(x):
        return np.tanh(x) * x.dtype.type(1.001 if x.dtype == np.float32 else 1)

    with backend("cpu").override("tanh", tanh):
        assert xg.check(squares, X.astype(np.float32), devices=["cpu"]).culprit.op == "tanh"


@pytest.mark.parametrize("factor", [0, 1, 1.1])
@pytest.mark.parametrize("size", [1e-9, 1e-12, 1e-30])
def test_a_tiny_variable_is_really_judged(monkeypatch, size, factor):
    monkeypatch.setattr(elementwise.tanh, "partials", (lambda x, y: factor * (1 - y * y),))
    report = xg.check(lambda a, b: xp.sum(a * a + xp.tanh(b)), X, X * size, argnums=(0, 1))
    assert report.ok == (factor == 1)


def test_a_gradient_drowned_by_the_value_is_not_judged():
    report = xg.check(lambda x: xp.sum(xp.tanh(x)) + 1e12, X)
    assert not report.ok and "No gradient could be judged" in repr(report)


def test_a_gradient_that_is_truly_zero_passes():
    assert xg.check(lambda x, b: nn.softmax(x + b), X, np.array(0.5), argnums=(0, 1))


def test_a_gradient_lost_at_one_point_is_caught():
    assert not xg.check(lambda x: xp.where(x == 2, 2.0, x), X)


@pytest.mark.parametrize("x", [np.array([np.nan]), np.zeros(0)])
def test_nothing_judged_is_not_ok(x):
    report = xg.check(xp.sum, x)
    assert not report.ok and "No gradient could be judged" in repr(report)


def test_aux_and_trees_and_json():
    def f(label, params):
        return {"y": params["w"] * params["b"]}, (xp.argmax(params["w"]), label)

    report = xg.check(f, "name", {"w": X, "b": 2.0}, argnums=1, has_aux=True)
    found = json.loads(report.to_json())
    assert found["ok"] is True and found["culprit"] is None
    quantities = {c["quantity"] for c in found["comparisons"]}
    assert quantities - {"single operations"} == {
        "value y",
        "aux 0",
        "gradient of w",
        "gradient of b",
    }


@pytest.mark.parametrize(
    ("options", "error"),
    [({"order": 0}, ValueError), ({"devices": []}, ValueError), ({"argnums": 1}, TypeError)],
)
def test_bad_options(options, error):
    with pytest.raises(error):
        xg.check(squares, X, **options)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_functions(dtype, monkeypatch):
    z = (X + 1j * X[::-1] / 2).astype(dtype)
    assert xg.check(lambda z: xp.tanh(z) * z[::-1], z, order=2)
    monkeypatch.setattr(elementwise.tanh, "partials", (lambda x, y: conj(1 - y * y),))
    assert xg.check(lambda z: xp.tanh(z) * z[::-1], z).culprit.op == "tanh"


@pytest.mark.parametrize("dtype", [xp.float16, xp.bfloat16], ids=str)
def test_half_precision(dtype, monkeypatch):
    assert xg.check(squares, X.astype(dtype), devices=xg.devices())
    monkeypatch.setattr(elementwise.tanh, "partials", (lambda x, y: 1 - y,))
    assert not xg.check(squares, X.astype(dtype), devices=xg.devices())


def test_a_mapped_function():
    assert xg.check(xg.vmap(xg.grad(squares)), np.stack([X, X / 2]).astype(np.float32))


@pytest.mark.parametrize("bound", ["1e-3", True, np.ones(2)])
def test_a_tolerance_must_be_a_number(bound):
    with pytest.raises(TypeError, match="rtol must be a number"):
        xg.check(squares, X, rtol=bound)


def test_options_from_numpy_and_from_iterators():
    devices = iter(["strict"])
    assert xg.check(squares, X, order=np.int64(1), atol=np.float32(1e-3), devices=devices)


def test_a_result_in_place_of_the_function():
    with pytest.raises(TypeError, match=r"Write check\(f, x\)"):
        xg.check(squares(X), X)


@pytest.mark.parametrize("f", [lambda x: None, lambda x: object(), xp.argmax])
def test_a_function_with_no_floating_result_does_not_pass(f):
    with pytest.raises(TypeError, match="nothing to differentiate"):
        xg.check(f, X, devices=["strict"])


def test_a_long_error_is_cut_short():
    def broken(x):
        raise RuntimeError("\n" + "log " * 10_000)

    with backend("strict").override("tanh", broken):
        text = repr(xg.check(squares, X, devices=["strict"]))
    assert "log log" in text and len(text) < 3000
