"""xg.check names a fault that is only in a tail, or in small elements beside large ones."""

import numpy as np
import pytest
from test_check_rules import with_rule

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.compiler.kernel.scalars import Math
from xpgrad.core.devices import resolve
from xpgrad.ops import elementwise, softmax
from xpgrad.ops.elementwise import select

X = np.float32([0.3, -1.2, -30, 2, 11])


def named(f, *args, device="strict"):
    report = xg.check(f, *args, devices=[device])
    assert not report.ok
    return report.culprit.op, report.culprit.phase


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("exp", lambda x, y: select(x < -25, 0, y)),
        ("exp", lambda x, y: y + 1e-12),
        ("tanh", lambda x, y: (1 - y * y) * (1 + select(x > 10, x * 0.01, 0))),
    ],
)
def test_a_rule_that_is_wrong_in_a_tail(monkeypatch, name, wrong):
    monkeypatch.setattr(getattr(elementwise, name), "partials", (wrong,))
    assert named(getattr(xp, name), np.fmin(X, 2) if name == "exp" else X) == (name, "backward")


def test_one_element_of_a_late_use_among_many(monkeypatch):
    def f(x):
        return sum(xp.exp(x * scale) for scale in (0.1, 0.2, 0.3, 0.4, 0.5, 1))

    x = np.random.default_rng(0).normal(size=20_000)
    x[12_345] = -30
    monkeypatch.setattr(elementwise.exp, "partials", (lambda x, y: select(x < -25, 2 * y, y),))
    assert named(f, x) == ("exp", "backward")


def test_a_custom_rule_that_cuts_off_its_tail():
    custom = with_rule(nn.softplus, lambda x, g: g * nn.sigmoid(xp.maximum(x, -20)))
    assert named(custom, X) == ("custom", "backward")


def test_a_softmax_that_drops_its_unlikely_classes(monkeypatch):
    right = softmax.softmax_p.vjp_rule

    def pullback(cotangents, outs, *args, **params):
        return [select(outs[0] < 1e-9, 0, *right(cotangents, outs, *args, **params))]

    monkeypatch.setattr(softmax.softmax_p, "vjp_rule", pullback)
    assert named(lambda x: nn.softmax(x, dim=0), X[:4]) == ("softmax", "backward")


def test_small_elements_of_the_gradient_of_a_scalar():
    custom = with_rule(lambda x: xp.sum(xp.exp(x)), lambda x, g: g * xp.exp(x) * (x > -15))
    assert named(custom, np.array([0.5, -17, 1])) == ("custom", "backward")


def test_a_kernel_that_is_wrong_in_a_tail():
    def f(x):
        return sum(xp.exp(x * scale) for scale in (0.1, 0.11, 0.12, 0.13, 0.14, 1))

    strict = resolve("strict").backend
    with strict.override("exp", lambda x: strict.xp.exp(strict.xp.clip(x, -20.0, 20.0))):
        assert named(f, X) == ("exp", "forward")


def test_compiled_code_that_is_wrong_in_a_tail(monkeypatch):
    apply = Math.apply

    def faulty(m, op, *operands):
        return apply(m, op, *operands) + 1e-9 if op == "exp" else apply(m, op, *operands)

    monkeypatch.setattr(Math, "apply", faulty)
    assert named(xp.exp, X, device="cpu") == ("exp", "compiled")


@pytest.mark.parametrize(
    ("f", "backward"),
    [
        (xp.tanh, lambda x, g: g * (1 - xp.tanh(x) ** 2)),
        (lambda x: nn.softplus(-x), lambda x, g: g * (1 / (1 + xp.exp(-x)) - 1)),
        (lambda x: xp.log(1 + xp.exp(-x)), lambda x, g: -g * nn.sigmoid(-x)),
    ],
)
@pytest.mark.parametrize("x", [[1, 9, 17, 33, 60], [14, 15], [60, 70]])
def test_a_right_rule_may_cancel_in_its_tail(f, backward, x):
    xg.check(with_rule(f, backward), np.float32(x), devices=["strict"]).raise_if_failed()
