"""xg.check names a rule whose fault one gradient at one point would hide."""

import inspect

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.core.devices import resolve
from xpgrad.core.values import PRIMITIVES

X = np.array([0.3, -1.2, 2.0])


def check(f, *args, **options):
    return xg.check(f, *args, devices=["strict"], **options)


def named(report):
    assert not report.ok
    return report.culprit.op, report.culprit.phase


def with_rule(f, backward):
    @xg.custom_vjp
    def custom(x):
        return f(x)

    custom.defvjp(lambda x: (custom(x), x), lambda x, g: (backward(x, g),))
    return custom


@pytest.mark.parametrize("weight", [1, 3])
def test_a_rule_that_ignores_its_cotangent(weight):
    custom = with_rule(lambda x: xp.sum(x * x), lambda x, g: 2 * x)
    assert named(check(lambda x: weight * custom(x), X)) == ("custom", "backward")


@pytest.mark.parametrize(
    ("backward", "idle", "active"),
    [
        (lambda x, g: xp.clip(g, -5, 5), 1, 100),
        (lambda x, g: xp.where(xp.abs(g) < 1e-4, 0, g), 1, 1e-5),
    ],
)
def test_a_rule_that_is_wrong_for_cotangents_of_some_sizes(backward, idle, active):
    custom = with_rule(lambda x: x, backward)
    assert check(lambda x: idle * xp.sum(custom(x)), X)
    assert named(check(lambda x: active * xp.sum(custom(x)), X)) == ("custom", "backward")


@pytest.mark.parametrize(
    ("f", "backward", "x"),
    [
        (xp.abs, lambda x, g: g * x / xp.abs(x), np.array([1.0, 0.0])),
        (xp.square, lambda x, g: 2 * g * x * x / x, np.zeros(2)),
        (nn.softplus, lambda x, g: g * xp.exp(x) / (1 + xp.exp(x)), np.float32([1, 100])),
    ],
)
def test_a_rule_that_gives_nan_where_the_slope_is_finite(f, backward, x):
    assert named(check(with_rule(f, backward), x)) == ("custom", "backward")


def test_a_slope_that_is_truly_infinite_passes_and_is_reported():
    report = check(lambda x: xp.special.xlogy(x, x), np.array([0.0, 0.5]))
    assert report.ok and any("not finite" in why for why in report.skipped.values())


def test_a_wrong_rule_behind_a_layer_of_zeros():
    custom = with_rule(xp.sin, lambda x, g: 2 * g * xp.cos(x))
    report = check(lambda x, w: custom(x) @ w, X, np.zeros(3), argnums=(0, 1))
    assert named(report) == ("custom", "backward")


def test_a_hundredth_of_one_element_among_many():
    x = np.random.default_rng(0).uniform(0.5, 1, (300, 300))
    factors = np.ones_like(x)
    factors[7, 7] = 1.01
    custom = with_rule(xp.sin, lambda x, g: g * xp.cos(x) * factors)
    assert named(check(lambda x: xp.mean(custom(x) ** 2), x)) == ("custom", "backward")


def test_a_rule_that_holds_only_where_the_function_uses_it():
    on_a_sphere = with_rule(lambda x: xp.sum(x**3) / xp.sum(x * x), lambda x, g: 3 * g * x * x)
    assert check(lambda x: on_a_sphere(x / xp.linalg.vector_norm(x)), X)


def test_a_wrong_batching_rule(monkeypatch):
    def f(x):
        return xp.sum(x * x)

    monkeypatch.setattr(PRIMITIVES["sum"], "batch", PRIMITIVES["sum"])
    report = check(xg.vmap(f), np.outer(X, X + 1))
    assert named(report) == ("sum", "forward") and "vmap" in repr(report)
    assert report.culprit.location == f"test_check_rules.py:{inspect.getsourcelines(f)[1] + 1}"


def test_a_wrong_rule_of_forward_mode(monkeypatch):
    right = PRIMITIVES["sin"].jvp
    monkeypatch.setitem(vars(PRIMITIVES["sin"]), "jvp", lambda *args: right(*args) * 1.001)
    report = check(xg.jacfwd(xp.sin), X)
    assert named(report) == ("sin", "backward") and "forward mode" in repr(report)


def test_a_wrong_rule_under_the_functions_own_grad():
    custom = with_rule(xp.sin, lambda x, g: 2 * g * xp.cos(x))
    assert named(check(xg.grad(lambda x: xp.sum(custom(x))), X)) == ("custom", "backward")


def test_what_is_written_to_a_state_is_compared():
    norm, lib = nn.BatchNorm1d(3), resolve("strict").backend
    quantities = {c.quantity for c in check(lambda m, x: m(x), norm, np.outer(X, X)).comparisons}
    assert "state running_var" in quantities
    memory = nn.State(X)

    def f(x):
        memory.value = xp.exp(x)
        return x * x

    with lib.override("exp", lambda x: x):
        assert named(check(f, X)) == ("exp", "forward")


def test_a_write_that_changes_nothing():
    def f(x, memory):
        memory.value = memory.value
        return x * memory

    assert check(f, X, nn.State(X))
