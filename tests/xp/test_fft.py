"""Fourier transforms where the conformance records stop."""

import numpy as np
import pytest
from helpers import assert_close, on, random

import xpgrad as xg
from xpgrad import xp

LINES = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
@pytest.mark.parametrize("name", LINES)
def test_every_length_has_numpys_value_and_the_adjoint_as_its_pullback(device, name, norm):
    x = random(4) if name in ("rfft", "ihfft") else random(4) + 1j * random(4, seed=1)
    for n in range(1, 10):
        expected = getattr(np.fft, name)(x, n=n, norm=norm)
        y, pullback = xg.vjp(lambda x, n=n: getattr(xp.fft, name)(x, n=n, norm=norm), on(device, x))
        assert_close(y, expected)
        g = np.exp(expected)
        (back,) = xg.to_numpy(pullback(on(device, g)))
        assert_close(np.vdot(back, x).real, np.vdot(g, expected).real)


def test_the_hessian_of_the_energy_is_constant(device, maybe_jit):
    def energy(x):
        return xp.sum(xp.abs(xp.fft.fftn(x, norm="ortho")) ** 2)

    hessian = maybe_jit(xg.hessian(energy))(on(device, random(2, 3)))
    assert_close(hessian, 2 * np.eye(6).reshape(2, 3, 2, 3))


@pytest.mark.parametrize("name", LINES)
def test_an_infinity_spoils_its_own_signal_alone(device, maybe_jit, name):
    x = np.array([[1.0, 2.0, 3.0, 4.0], [np.inf, 0.0, 0.0, 0.0]])
    y = xg.to_numpy(maybe_jit(getattr(xp.fft, name))(on(device, x)))
    assert_close(y[0], getattr(np.fft, name)(x[0]))
    assert np.isnan(y[1]).all()


def test_half_precision_is_transformed_in_float32():
    assert xp.fft.rfft(xp.ones(4, dtype=xp.bfloat16)).dtype == xp.complex64


def test_the_spacing_of_frequencies_can_be_traced(device, maybe_jit):
    slope = xg.grad(lambda d: xp.sum(xp.fft.rfftfreq(4, d=d)))
    assert_close(maybe_jit(slope)(on(device, 0.5)), -3.0)
