"""Every elementwise function that takes complex numbers has the slopes of its own values."""

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad_conformance.accuracy.families import SWEEPS

Z = np.array([[0.6 + 0.3j, -1.3 + 0.8j, 2.1 - 0.4j], [0.4 - 0.9j, 1.7 + 0.2j, -0.8 - 0.5j]])
DIRECTION = np.array([[0.3 - 0.7j], [-0.5 + 0.4j]])


def applied(sweep):
    return lambda z: sweep.function(*(z[n] for n in range(len(sweep.domains))))


def takes_complex(f):
    try:
        f(xp.asarray(Z))
    except (TypeError, IndexError):
        return False
    return True


FUNCTIONS = {sweep.name: applied(sweep) for sweep in SWEEPS if takes_complex(applied(sweep))}
FUNCTIONS |= {
    f.__name__: f
    for f in [xp.std, xp.var, xp.prod, xp.linalg.vector_norm, nn.normalize, nn.softmax]
    if takes_complex(f)
}


def test_the_functions_are_found():
    assert {"xp.tanh", "xp.pow", "nn.sigmoid", "vector_norm"} < set(FUNCTIONS)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives(name):
    def loss(z):
        return xp.sum(xp.real(FUNCTIONS[name](z) * (1 + 2j)))

    def slope(z):
        return xp.sum(xp.real(xp.conj(xg.grad(loss)(z)) * DIRECTION))

    def difference(f):
        return (
            float(f(xp.asarray(Z + 1e-6 * DIRECTION)) - f(xp.asarray(Z - 1e-6 * DIRECTION))) / 2e-6
        )

    tangent = np.broadcast_to(DIRECTION, Z.shape)
    found = slope(xp.asarray(Z)), *(xg.jvp(f, (Z,), (tangent,))[1] for f in (loss, slope))
    expected = difference(loss), difference(loss), difference(slope)
    assert list(map(float, found)) == pytest.approx(expected, rel=1e-6, abs=1e-8)
