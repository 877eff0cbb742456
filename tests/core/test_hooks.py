"""What a debugging hook sees of a run."""

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.core.context import scoped
from xpgrad.core.hooks import Hook


class Log(Hook):
    """Lists the operations by name."""

    def __init__(self):
        self.names = []

    def run_function(self, name, pointwise, function, /, *args, **kwargs):
        self.names.append(name)
        self.is_busy = True
        try:
            return function(*args, **kwargs)
        finally:
            self.is_busy = False

    def run_primitive(self, op, args, params):
        return self.run_function(op.name, op.pointwise, op, *args, **params)


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (xp.sin, "sin"),
        (xp.square, "square"),
        (xp.var, "var"),
        (lambda x: x.std(), "std"),
        (np.mean, "mean"),
        (lambda x: x.dot(x), "dot"),
        (lambda x: np.vdot(x, x), "vdot"),
        (lambda x: np.vecdot(x, x, axis=0), "vecdot"),
        (lambda x: np.allclose(x, x), "allclose"),
        (xp.linalg.inv, "inv"),
        (xp.fft.fftn, "fftn"),
        (xp.special.psi, "digamma"),
        (lambda x: nn.softmax(x, 0), "softmax"),
    ],
)
def test_a_public_function_is_one_operation(f, name):
    x, log = xp.asarray([[1.0, 2], [3, 5]]), Log()
    with scoped(hook=log):
        f(x)
    assert log.names == [name]


def test_a_function_with_two_names_stays_one_object():
    assert xp.linalg.tensordot is xp.tensordot
    assert xp.special.psi is xp.special.digamma


def test_a_compiled_function_runs_op_by_op_under_a_hook():
    f, x, log = xg.jit(lambda x: xp.exp(xp.sin(x))), np.ones(2), Log()
    f(x)
    with scoped(hook=log):
        f(x)
    assert log.names == ["sin", "exp"]
