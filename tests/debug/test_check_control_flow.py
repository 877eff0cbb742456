"""`xg.check` and `detect_nonfinite` through branches and loops."""

import inspect

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import xp
from xpgrad.core.devices import resolve
from xpgrad.core.values import PRIMITIVES
from xpgrad.ops import elementwise
from xpgrad.transforms.control_flow import switch_primitive, while_primitive


def step(x):
    return xp.tanh(x) + 0.5 * x


def line_of(function):
    return f"test_check_control_flow.py:{inspect.getsourcelines(function)[1] + 1}"


# Each calls `f` for every one of POINTS but the last. Its other paths would give NaN there.


def in_cond(f, a):
    return xg.cond(a < 2, lambda a: f(a) * xp.sqrt(2 - a), lambda a: xp.log(a - 2), a)


def in_switch(f, a):
    return xg.switch(xp.astype(a, xp.int32), [f, f, lambda a: xp.log(a - 2)], a)


def in_while(f, a):
    return xg.while_loop(lambda x: x < 2, lambda x: f(x) + a + 0.1 * xp.sqrt(2 - x), a)


def in_fori(f, a):
    return xg.fori_loop(xp.astype(a, xp.int32), 2, lambda i, x: f(x) * xp.sqrt(2 - a), a)


POINTS = np.float32([0.4, 1.7, 2.6])
FLOWS = pytest.mark.parametrize("flow", [in_cond, in_switch, in_while, in_fori])
WRAPPERS = {
    "plain": lambda f: lambda x: f(x[0]),
    "vmap": xg.vmap,
    "grad": lambda f: lambda x: xg.grad(f)(x[0]),
}
WRAPPED = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
#: `check` takes long on a loop's backward pass, so it gets only some of the pairs.
SOME = pytest.mark.parametrize(
    ("flow", "wrap"),
    [
        (in_cond, xg.vmap),
        (in_cond, WRAPPERS["grad"]),
        (in_switch, WRAPPERS["plain"]),
        (in_while, WRAPPERS["plain"]),
        (in_while, xg.vmap),
        (in_fori, WRAPPERS["grad"]),
    ],
)


def blamed(report):
    assert not report.ok
    return report.culprit.op, report.culprit.phase, report.culprit.location


def spoiled(device, name, spoil):
    lib, impl = resolve(device).backend, PRIMITIVES[name].impl
    return lib.override(name, lambda *xs, **params: spoil(impl(lib, *xs, **params)))


@SOME
def test_a_right_program_passes(flow, wrap, compiled_device):
    f = wrap(lambda a: flow(step, a))
    report = xg.check(f, POINTS, devices=[compiled_device])
    assert report.ok and not report.skipped
    with xg.detect_nonfinite():
        xg.grad(lambda x: xp.sum(f(x)))(xg.to_device(POINTS, compiled_device))


@SOME
def test_a_wrong_kernel_in_a_body_has_its_own_line(flow, wrap):
    with spoiled("strict", "tanh", lambda y: y * 1.01):
        report = xg.check(wrap(lambda a: flow(step, a)), POINTS, devices=["strict"])
    assert blamed(report)[::2] == ("tanh", line_of(step))


@SOME
def test_a_wrong_rule_in_a_body_has_its_own_line(flow, wrap, monkeypatch):
    monkeypatch.setattr(elementwise.tanh, "partials", (lambda x, y: 1 - y,))
    report = xg.check(wrap(lambda a: flow(step, a)), POINTS, devices=["strict"])
    assert blamed(report) == ("tanh", "backward", line_of(step))


@xg.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (doubled(x), None), lambda _, g: (3 * g,))


def doubling(x):
    return doubled(x)


@pytest.mark.parametrize("flow", [in_switch, in_fori])
def test_a_wrong_rule_that_only_an_inner_grad_uses(flow):
    def f(x):
        return x[0] * xg.grad(lambda a: flow(doubling, a))(xp.asarray(0.4))

    assert blamed(xg.check(f, POINTS, devices=["strict"]))[::2] == ("doubled", line_of(doubling))


@pytest.mark.parametrize("flow", [in_cond, in_while])
def test_a_wrong_batching_rule_in_a_body(flow, monkeypatch):
    def flipped(x):
        return xp.flip(xp.stack([x, 2 * x]))[0]

    flip = PRIMITIVES["flip"]
    monkeypatch.setattr(flip, "batch", lambda x, *, axes: x)
    report = xg.check(xg.vmap(lambda a: flow(flipped, a)), POINTS, devices=["strict"])
    assert blamed(report) == ("flip", "forward", line_of(flipped))


def test_a_wrong_kernel_that_only_the_condition_uses():
    def is_small(x):
        return xp.exp(x) < 4

    with spoiled("strict", "exp", lambda y: y * 2):
        report = xg.check(lambda a: xg.while_loop(is_small, step, a), 0.4, devices=["strict"])
    assert blamed(report) == ("exp", "forward", line_of(is_small))


def test_a_wrong_rule_of_the_loop_itself(monkeypatch):
    monkeypatch.setattr(while_primitive, "added", lambda total, term: term)
    report = xg.check(lambda x: in_while(step, x[0]), POINTS, devices=["strict"])
    assert blamed(report) == ("while_loop", "backward", line_of(in_while))


def test_a_wrong_rule_of_the_branch_itself(monkeypatch):
    monkeypatch.setattr(switch_primitive, "_sources", lambda x, _: [False] * len(x.inputs))
    report = xg.check(lambda x: in_cond(step, x[0]), POINTS, devices=["strict"])
    assert blamed(report) == ("cond", "backward", line_of(in_cond))


def on_the_edge(a):
    return xg.cond(xp.exp(a) > float(np.exp(POINTS[0])), xp.sin, xp.cos, a)


def just_another_step(a):
    return xg.while_loop(lambda x: x <= float(np.exp(POINTS[0])), lambda x: 2 * x, xp.exp(a))


@pytest.mark.parametrize("f", [on_the_edge, just_another_step])
@pytest.mark.parametrize("wrap", [WRAPPERS["plain"], xg.vmap], ids=["plain", "vmap"])
def test_a_path_that_rounding_decides_is_no_fault(f, wrap):
    with spoiled("strict", "exp", lambda y: y * (1 + 2**-22)):
        report = xg.check(wrap(f), POINTS, devices=["cpu", "strict"])
    assert report.ok
    assert any("close comparison" in what for what in report.skipped)


def test_a_loop_that_rounding_errors_would_keep_going():
    def root(a):
        def newton(state):
            x, _, count = state
            return (x + a / x) / 2, x, count + 1

        x, _, count = xg.while_loop(lambda s: xp.abs(s[0] - s[1]) > 2e-7, newton, (a, 0 * a, 0))
        return x, count

    with spoiled("strict", "divide", lambda y: y * 1.01):
        report = xg.check(root, np.array(POINTS[1]), has_aux=True, devices=["strict"])
    assert blamed(report)[:2] == ("divide", "forward")


def test_a_callback_sees_only_real_runs():
    seen = []

    def f(a):
        return xg.fori_loop(0, 2, lambda i, x: xg.debug.callback(seen.append, x) or 2 * x, a)

    assert xg.check(f, np.array(3, np.float32), devices=["cpu"])
    assert {(x.dtype.name, x.item()) for x in seen} == {("float32", 3), ("float32", 6)}


def pole(x):
    return xp.log(x - x)


def cusp(x):
    return x + xp.sqrt(x - xg.stop_gradient(x))


@FLOWS
@WRAPPED
def test_detect_nonfinite_names_the_operation_in_a_body(flow, wrap, other_device):
    with pytest.raises(xg.NonFiniteError) as caught, xg.detect_nonfinite():
        wrap(lambda a: flow(pole, a))(xg.to_device(POINTS, other_device))
    assert str(caught.value) == f"log made an infinity ({line_of(pole)})."


@FLOWS
@pytest.mark.parametrize("wrap", [WRAPPERS["plain"], xg.vmap], ids=["plain", "vmap"])
def test_detect_nonfinite_in_the_backward_pass(flow, wrap, compiled_device):
    gradient = xg.grad(lambda x: xp.sum(wrap(lambda a: flow(cusp, a))(x)))
    with pytest.raises(xg.NonFiniteError) as caught, xg.detect_nonfinite():
        gradient(xg.to_device(POINTS, compiled_device))
    assert str(caught.value).endswith(f"in the backward pass ({line_of(flow)}).")


@WRAPPED
def test_detect_nonfinite_lets_a_branch_write_out_an_infinity(wrap, device):
    def log_density(a):
        masked = xp.where(xp.arange(2, device=a.device) == 0, a, -xp.inf)
        return xg.cond(a > 1, lambda: xp.special.logsumexp(masked), lambda: -xp.inf)

    def bare(a):
        return xg.cond(a > 1, xp.log, lambda a: xp.full_like(a, -xp.inf), a)

    with xg.detect_nonfinite():
        wrap(log_density)(xg.to_device(POINTS, device))
        wrap(bare)(xg.to_device(POINTS, device))
