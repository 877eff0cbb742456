"""xg.check names a kernel whose fault does not show in one run's largest elements."""

import inspect
import itertools

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.compiler.kernel.scalars import Math
from xpgrad.core.devices import resolve
from xpgrad_numpy.runtime.executable import CpuExecutable

X = np.float32([0.3, -1.2, 2.0, 0.7])
STRICT = resolve("strict").backend


def named(report):
    assert not report.ok
    return report.culprit.op, str(report.culprit.device), report.culprit.phase


def on_strict(name, kernel, f, *args):
    with STRICT.override(name, kernel):
        return xg.check(f, *args, devices=["strict"])


def two_exponentials(x):
    return xp.exp(x) * xp.exp(x * x)


def test_a_kernel_that_overwrites_its_operand():
    def in_place(x):
        return np.exp(x, out=x if np.ndim(x) and x.flags.writeable else None)

    x = X.copy()
    with resolve("cpu").backend.override("exp", in_place):
        report = xg.check(two_exponentials, x, devices=["cpu"])
    assert named(report) == ("exp", "cpu", "forward") and "overwrote" in repr(report)
    assert np.array_equal(x, X)


def test_a_kernel_that_returns_its_workspace():
    workspace = STRICT.upload(X)

    def kernel(x):
        workspace[...] = STRICT.xp.exp(x)
        return workspace

    assert named(on_strict("exp", kernel, two_exponentials, X)) == ("exp", "strict", "forward")


@pytest.mark.parametrize("has_state", [False, True])
def test_compiled_code_that_is_right_only_the_first_time(has_state, monkeypatch):
    bind = CpuExecutable.bind

    def wearing_out(self, cells):
        run, calls = bind(self, cells), itertools.count()
        return lambda arguments: [x * 2 for x in run(arguments)] if next(calls) else run(arguments)

    layers = [nn.Linear(2, 2), *([nn.BatchNorm1d(2), nn.Dropout(0.1)] if has_state else [])]
    monkeypatch.setattr(CpuExecutable, "bind", wearing_out)
    model, x = nn.Sequential(*layers), X.reshape(2, 2)
    report = xg.check(lambda model, x: model(x), model, x, devices=["cpu"])
    assert named(report)[1:] == ("cpu", "compiled")


def test_a_kernel_that_returns_another_dtype():
    lib = STRICT.xp
    report = on_strict("exp", lambda x: lib.exp(lib.astype(x, lib.float64)), xp.exp, X)
    assert named(report) == ("exp", "strict", "forward") and "not float32" in repr(report)


def test_small_elements_that_a_later_operation_magnifies():
    lib = STRICT.xp

    def kernel(x):
        return lib.where(x < -12, 2 * lib.exp(x), lib.exp(x))

    report = on_strict("exp", kernel, lambda x: xp.log(xp.exp(x)), np.float32([-15, 2]))
    assert named(report) == ("exp", "strict", "forward")


@pytest.mark.parametrize("turn", range(3))
def test_a_kernel_that_is_wrong_now_and_then_is_not_the_compilers_fault(turn):
    calls = itertools.count()

    def kernel(x):
        return x if next(calls) % 3 == turn else STRICT.xp.tanh(x)

    assert named(on_strict("tanh", kernel, xp.tanh, X)) == ("tanh", "strict", "forward")


def test_a_fault_that_does_not_recur_is_called_so():
    calls = itertools.count()
    report = on_strict("tanh", lambda x: STRICT.xp.tanh(x) if next(calls) else x, xp.tanh, X)
    assert not report.ok and "another run (strict, eager)" in report.skipped["the culprit"]


@pytest.mark.parametrize("f", [lambda x: xp.sum(x[x < 0]), lambda x: x * x if x[0] < 1 else x])
def test_a_comparison_that_decides_a_mask_or_a_branch(f):
    report = on_strict("less", lambda a, b: a >= b, f, X)
    assert named(report) == ("less", "strict", "forward")


def test_a_device_that_fails_to_raise():
    def f(x):
        return xp.take(x, xp.asarray([0, 4]))

    report = on_strict("check", lambda x, bounds: STRICT.xp.clip(x, 0, 3), f, X)
    assert named(report) == ("take", "strict", "forward")
    assert report.culprit.location == f"test_check_kernels.py:{inspect.getsourcelines(f)[1] + 1}"


def test_singular_vectors_whose_signs_do_not_fit():
    def kernel(a, **options):
        u, s, vh = STRICT.xp.linalg.svd(a, full_matrices=False)
        return -u, s, vh

    def polar(a):
        u, _, vh = xp.linalg.svd(a, full_matrices=False)
        return u @ vh

    assert named(on_strict("svd", kernel, polar, X.reshape(2, 2))) == ("svd", "strict", "forward")


@pytest.mark.parametrize("raises", [False, True])
def test_a_compiled_function_that_is_diluted_or_refused(monkeypatch, raises):
    apply = Math.apply

    def faulty(m, op, *operands):
        if op == "log" and raises:
            raise xg.TraceError("no such function")
        return apply(m, op, *operands) * 1.01 if op == "log" else apply(m, op, *operands)

    monkeypatch.setattr(Math, "apply", faulty)
    report = xg.check(lambda x: xp.sum(x + 1e-6 * xp.log(x * x)), X, devices=["cpu", "strict"])
    assert named(report) == ("log", "cpu", "compiled") and "jit" not in report.skipped
