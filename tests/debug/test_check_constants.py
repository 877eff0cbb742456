"""xg.check fails a function that would raise on a device once its arguments were moved there."""

import inspect
from types import SimpleNamespace

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, xp

X = np.array([0.3, -1.2, 2.0])
W = np.array([1.0, 2.0, 3.0])
BOXED = xp.asarray(W)
LAYER = nn.Linear(3, 2)


class Scaled(nn.Module):
    def __init__(self, keep, use):
        self.weight, self.kept, self.use = nn.Param(X), keep(W), use

    def forward(self, x):
        return self.use(self, x * self.weight)


@xg.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (g * np.full(3, 2.0),))


def call(model, x):
    return model(x)


def raises_there(f, args, device):
    try:
        xg.grad(lambda *args: xp.sum(f(*args)))(*xg.to_device(args, device))
    except (xg.DeviceMismatchError, TypeError):
        return True
    return False


def test_a_host_constant_is_named_with_its_line(other_device):
    def f(x):
        return x @ np.ones(3)

    report = xg.check(f, X, devices=["cpu", other_device])
    line = f"test_check_constants.py:{inspect.getsourcelines(f)[1] + 1}"
    culprit = report.culprit
    assert not report.ok and {c.device for c in report.comparisons if not c.ok} == {culprit.device}
    assert (culprit.op, culprit.device, culprit.phase) == ("matmul", other_device, "forward")
    assert (culprit.location, culprit.constant) == (line, f"the host constant float64[3] ({line})")
    assert culprit.constant in repr(report)
    assert xg.check(f, X, devices=["cpu"])


UNMOVABLE = {
    "lifted": lambda: (lambda x: x * xp.asarray(np.ones(3)), X),
    "asked for": lambda: (lambda x: x + xp.ones(3, device="cpu"), X),
    "brought back": lambda: (lambda x: x * np.exp(xg.to_numpy(xg.stop_gradient(x * 0))), X),
    "in a scan": lambda: (lambda x: xg.scan(lambda c, _: (c * np.ones(3), c), x, length=2)[0], X),
    "in a rule": lambda: (doubled, X),
    "in an object": lambda: (
        call,
        Scaled(lambda w: SimpleNamespace(w=w), lambda self, y: y * self.kept.w),
        X,
    ),
    "a layer's global": lambda: (call, Scaled(len, lambda self, y: y * W), X),
}
CLOSED_OVER = {
    "array": (lambda x: x * W, "the host constant W, float64[3]"),
    "view": (lambda x: x * W[::-1], "the host constant float64[3]"),
    "xg.Array": (lambda x: x * BOXED, "the host constant BOXED, float64[3]"),
    "model": (lambda x: LAYER(x), "the host Param float32["),
}
PORTABLE = {
    "moved": lambda: (lambda x: x * xp.asarray(W, device=x.device), X),
    "computed first": lambda: (lambda x: x * xg.to_device(xp.sin(W), x.device), X),
    "placeless": lambda: (lambda x: x[[0, 2]] * W[0] * xp.asarray([1.0, 2.0]) * W.sum(), X),
    "an attribute": lambda: (call, Scaled(np.copy, lambda self, y: y * self.kept), X),
    "all on the host": lambda: (lambda scale: scale * W, 1.5),
}


@pytest.mark.parametrize("name", UNMOVABLE)
def test_what_nothing_would_move_fails_by_default(name):
    f, *args = UNMOVABLE[name]()
    report = xg.check(f, *args)
    assert not report.ok and raises_there(f, args, report.culprit.device)
    assert report.culprit.phase == ("backward" if name == "in a rule" else "forward")
    assert report.culprit.location.startswith("test_check_constants.py")


@pytest.mark.parametrize("name", CLOSED_OVER)
def test_a_closure_is_moved_only_to_a_device_that_was_not_named(name):
    f, constant = CLOSED_OVER[name]
    assert raises_there(f, (X,), "strict")
    assert xg.check(f, X, devices=["strict"]).culprit.constant.startswith(constant)
    report = xg.check(f, X)
    assert report.ok and any("closes over" in why for why in report.skipped.values())


@pytest.mark.parametrize("name", PORTABLE)
def test_what_runs_there_passes(name):
    f, *args = PORTABLE[name]()
    assert not raises_there(f, args, "strict")
    report = xg.check(f, *args, devices=["strict"])
    assert report.ok and not report.skipped


def test_a_model_that_cannot_be_moved():
    model = Scaled(len, None)
    model.use = lambda _, y: y * model.weight
    assert raises_there(call, (model, X), "strict")
    report = xg.check(call, model, X, devices=["strict"])
    assert not report.ok and "would use the original model" in repr(report)


def test_a_host_tangent_is_laid_at_the_transform(other_device):
    report = xg.check(lambda x: xg.jvp(xp.sin, (x,), (np.ones(3),))[1], X, devices=[other_device])
    assert report.culprit.op == "jvp"
