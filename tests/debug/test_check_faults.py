"""xg.check names the fault: the function, its layer, the device, the pass and the line."""

import dataclasses
import inspect
import json

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.core.values import PRIMITIVES
from xpgrad.debug.check import finite_differences
from xpgrad.debug.check.report import Culprit
from xpgrad.graph.graph import apply
from xpgrad.graph.rewrite import rewrite
from xpgrad.ops import elementwise
from xpgrad.transforms.control_flow import scan_primitive


def random(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def backend(device):
    return xg.device_of(xg.to_device(random(1), device)).backend


def line_of(function, offset=1):
    return f"test_check_faults.py:{inspect.getsourcelines(function)[1] + offset}"


def named(report):
    assert not report.ok
    return report.culprit.op, report.culprit.primitive, report.culprit.phase


def perceptron():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Sequential(nn.Linear(8, 3)))


def loss(model, x):
    return nn.cross_entropy(model(x), xp.arange(x.shape[0]) % 3)


def spoiled(device, name, spoil):
    """An override that passes the right result through `spoil`."""
    lib = backend(device)
    standard = PRIMITIVES[name].impl
    return lib.override(name, lambda *xs, **params: spoil(standard(lib, *xs, **params)))


def in_tf32(device):
    lib = backend(device)

    def rounded(x):
        bits = lib.download(x).view(np.uint32)
        return lib.upload(((bits + 0x1000) & 0xFFFFE000).view(np.float32))

    return lib.override("matmul", lambda a, b, **_: lib.xp.matmul(rounded(a), rounded(b)))


def miscompile(monkeypatch, device, is_hit):
    """Has the compiler put a result off by a tenth wherever `is_hit` finds its pattern."""
    lib = backend(device)
    compile_rightly = lib.compile

    def compile_wrongly(task):
        graph = rewrite(task.graph, lambda node, args: apply(node, args) * 1.1, is_hit)
        return compile_rightly(dataclasses.replace(task, graph=graph))

    monkeypatch.setattr(lib, "compile", compile_wrongly)


def test_tf32_that_nobody_asked_for(device):
    def allowed(model, x):
        with xg.precision("tf32"):
            return loss(model, x)

    with in_tf32(device):
        report = xg.check(loss, perceptron(), random(6, 4), devices=[device])
        assert xg.check(allowed, perceptron(), random(6, 4), devices=[device])
    assert named(report) == ("linear", "matmul", "forward")
    culprit = report.culprit
    assert (culprit.device, culprit.layer, culprit.location) == (
        device,
        "0 (Linear)",
        line_of(loss),
    )


def test_a_fault_that_the_rest_of_the_function_would_drown():
    def f(x):
        return xp.sum((xp.sin(x) + 1e4) - 1e4)

    with spoiled("strict", "sin", lambda y: y * 1.0002):
        assert named(xg.check(f, random(5), devices=["strict"])) == ("sin", "sin", "forward")


def test_a_fault_in_a_primitive_that_only_the_backward_pass_runs(other_device):
    def f(x):
        return xp.sum(xp.sin(x))

    with spoiled(other_device, "cos", lambda y: -y):
        report = xg.check(f, random(5), devices=[other_device])
    assert named(report) == ("sin", "cos", "backward")
    assert report.culprit.location == line_of(f)


def test_a_lost_repeated_index(other_device):
    def assign(x, positions, rows):
        lib = backend(other_device)
        result = lib.download(x)
        result[lib.download(positions)] = lib.download(rows)
        return lib.upload(result)

    with backend(other_device).override("scatter_add", assign):
        table, tokens = nn.Embedding(4, 2), np.array([1, 1, 2])
        report = xg.check(lambda m, i: m(i), table, tokens, devices=[other_device])
    assert named(report) == ("embedding", "scatter_add", "backward")


def test_a_fault_behind_stop_gradient():
    with spoiled("strict", "exp", lambda y: y + 1):
        report = xg.check(lambda x: x * xg.stop_gradient(xp.exp(x)), random(3), devices=["strict"])
    assert named(report) == ("exp", "exp", "forward")


def test_a_consistent_fault_on_the_cpu_is_not_blamed_on_the_device_that_differs():
    with spoiled("cpu", "matmul", lambda y: y * 1.01):
        report = xg.check(loss, perceptron(), random(6, 4), devices=["strict", "cpu"])
    assert report.culprit.device == "cpu"
    assert {c.device for c in report.comparisons if not c.ok} == {"cpu"}


def test_an_operation_that_raises_on_one_device(other_device):
    def broken(x):
        raise RuntimeError("no kernel image")

    with backend(other_device).override("tanh", broken):
        report = xg.check(loss, perceptron(), random(6, 4), devices=[other_device])
    assert named(report) == ("tanh", "tanh", "forward")
    assert "no kernel image" in repr(report)


def test_a_factorisation_may_choose_its_signs_but_not_its_numbers():
    def f(a):
        return xp.sin(xp.linalg.eigh(a + a.mT)[1])

    with spoiled("strict", "eigh", lambda found: (found[0], -found[1])):
        assert xg.check(f, random(3, 3), devices=["strict"])
        with spoiled("strict", "sin", lambda y: y * 2):
            assert xg.check(f, random(3, 3), devices=["strict"]).culprit.op == "sin"
    with spoiled("strict", "eigh", lambda found: (found[0], found[1] * 1.01)):
        assert xg.check(f, random(3, 3), devices=["strict"]).culprit.op == "eigh"


def recurrence(x):
    def step(carry, row):
        return xp.var(row) + carry * xp.tanh(carry), None

    return xg.scan(step, x[0, 0], x)[0]


@pytest.mark.parametrize("wrap", [lambda f: f, xg.checkpoint, xg.jit])
def test_a_wrong_rule_in_a_scan_has_its_own_line(monkeypatch, wrap):
    monkeypatch.setattr(elementwise.tanh, "partials", (lambda x, y: 1 - y,))
    report = xg.check(wrap(recurrence), random(3, 2), devices=["strict"])
    assert named(report) == ("tanh", "tanh", "backward")
    assert report.culprit.location == line_of(recurrence, 2)


def test_only_the_parameters_affected_are_listed(monkeypatch):
    monkeypatch.setattr(elementwise.tanh, "partials", (lambda x, y: 1 - y,))
    # Each alone, and all together as in a large model.
    for work in (finite_differences._ONE_BY_ONE, 0):
        monkeypatch.setattr(finite_differences, "_ONE_BY_ONE", work)
        report = xg.check(loss, perceptron(), random(6, 4), devices=["strict"])
        wrong = {c.quantity for c in report.comparisons if not c.ok}
        assert wrong == {"gradient of 0.weight", "gradient of 0.bias"}
        assert report.culprit.layer == "1 (Tanh)"


def test_a_wrong_rule_whose_gradient_vanishes_in_the_whole(monkeypatch):
    monkeypatch.setattr(elementwise.tanh, "partials", (lambda x, y: 1 - y,))

    def f(a, b):
        return xp.sum(a * a + 1e-12 * xp.tanh(b))

    report = xg.check(f, random(3), random(3), argnums=(0, 1), devices=["strict"])
    assert named(report) == ("tanh", "tanh", "backward")


def test_a_second_order_fault_is_traced_to_the_line_of_the_forward_pass(monkeypatch):
    monkeypatch.setattr(elementwise.cos, "partials", (lambda x, y: elementwise.sin(x),))

    def f(x):
        return xp.sin(x)

    report = xg.check(f, random(3), order=2, devices=["strict"])
    assert named(report) == ("sin", "cos", "backward")
    assert report.culprit.location == line_of(f)


@pytest.mark.parametrize("stops", ["forward", "backward"])
def test_a_custom_rule_that_drops_its_own_derivative(stops):
    def kept(x, rule):
        return xg.stop_gradient(x) if rule == stops else x

    @xg.custom_vjp
    def wave(x):
        return xp.sin(x)

    wave.defvjp(
        lambda x: (wave(x), kept(x, "forward")), lambda x, g: (g * xp.cos(kept(x, "backward")),)
    )
    assert xg.check(wave, random(3), devices=["strict"])
    report = xg.check(wave, random(3), order=2, devices=["strict"])
    assert named(report) == ("wave", "stop_gradient", "backward")


def test_a_custom_rule_whose_value_is_not_the_functions():
    @xg.custom_vjp
    def shifted(x):
        return xp.sin(x)

    shifted.defvjp(lambda x: (xp.sin(x) + 1, x), lambda x, g: (g * xp.cos(x),))
    report = xg.check(lambda x: xp.sum(shifted(x)), random(3), devices=["strict"])
    assert named(report) == ("shifted", "custom_vjp", "backward")


def test_a_custom_rule_that_is_wrong_in_float32_alone():
    @xg.custom_jvp
    def wave(x):
        return xp.sin(x)

    @wave.defjvp
    def _(primals, tangents):
        (x,), (t,) = primals, tangents
        return wave(x), t * xp.cos(x) * (1.01 if x.dtype == xp.float32 else 1)

    report = xg.check(lambda x: wave(x * x), random(3), devices=["strict"])
    assert named(report) == ("wave", "custom_jvp", "backward")


def test_a_wrong_rule_of_scan_itself(monkeypatch):
    monkeypatch.setattr(scan_primitive, "added", lambda total, term: term)

    def f(a):
        return xg.scan(lambda x, _: (xp.sin(a * x), None), xp.ones_like(a), length=3)[0]

    assert named(xg.check(f, random(2), devices=["strict"])) == ("scan", "scan", "backward")


def test_a_miscompiled_fusion_is_narrowed_to_its_operations(monkeypatch, compiled_device):
    def f(x):
        y = xp.sin(xp.tanh(x) * x)
        y = xp.exp(y)
        return xp.sum(y * xp.exp(x))

    miscompile(monkeypatch, compiled_device, lambda x: x.name == "exp" and x.args[0].name == "sin")
    report = xg.check(f, random(5), devices=[compiled_device])
    assert named(report) == ("exp", "exp", "compiled")
    assert report.culprit.location == line_of(f, 2)
    assert report.culprit.fused == (f"sin ({line_of(f)})",)


def test_labels_that_are_compared_excuse_no_fault(monkeypatch, compiled_device):
    def f(x, labels):
        return xp.sum(xp.where(labels == 1, xp.exp(xp.sin(x)), 0.0))

    miscompile(monkeypatch, compiled_device, lambda x: x.name == "exp")
    report = xg.check(f, random(3), np.float32([1, 0, 1]), devices=[compiled_device])
    assert named(report) == ("exp", "exp", "compiled")


def test_another_convention_at_a_tie_is_a_fault():
    lib = backend("strict")
    with lib.override("round", lambda x: lib.xp.floor(x + 0.5)):
        report = xg.check(lambda x: x * xp.round(x), np.float32([0.5, 1.2]), devices=["strict"])
    assert named(report) == ("round", "round", "forward")


def test_a_miscompiled_backward_pass(monkeypatch, compiled_device):
    def is_hit(x):
        return x.name == "negative" and x.args[0].name == "sin"

    miscompile(monkeypatch, compiled_device, is_hit)
    report = xg.check(lambda x: xp.cos(xp.exp(x)), random(5), devices=[compiled_device])
    assert named(report) == ("cos", "negative", "compiled")


def test_a_function_that_is_not_repeatable_is_called_so():
    rng = np.random.default_rng(0)
    report = xg.check(lambda x: x * rng.normal(), random(3), devices=["strict"])
    assert not report.ok and report.culprit is None
    assert "other numbers each time" in report.skipped["the culprit"]


def test_the_users_text_stays_text(monkeypatch):
    monkeypatch.setattr(elementwise.tanh, "partials", (lambda x, y: y,))
    key = "<script>$x$\x1b[2J\n"
    report = xg.check(lambda p: xp.tanh(p[key]), {key: random(2)}, devices=["strict"])
    page = report._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page and "$x$" not in page
    assert "\x1b" not in repr(report) and "\\x1b[2J\\n" in repr(report)
    assert json.loads(report.to_json())["comparisons"][-1]["quantity"] == f"gradient of {key}"


def test_a_culprit_prints_as_text():
    culprit = Culprit("f\x1b[2J", xg.devices()[0], "forward", "a.py:1")
    assert str(culprit).startswith("f\\x1b[2J on cpu")
