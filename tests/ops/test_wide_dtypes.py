"""Complex numbers and half precision."""

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import xp
from xpgrad.ops import complex_parts

HALVES = [xp.float16, xp.bfloat16]


def same_bits(got, wanted):
    got = xg.to_numpy(got)
    assert got.dtype == wanted.dtype
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(wanted)
        np.testing.assert_array_equal(np.isnan(got), is_nan)
    assert got[~is_nan].tobytes() == wanted[~is_nan].tobytes()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision_converts_exactly(dtype, compiled_device, maybe_jit):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        near = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), wide * 3])
        near = near[~(np.abs(near) < 2.0**-126)]  # CuPy flushes these to zero.
        narrow = near.astype(dtype)
    every = every[~(np.abs(wide) < 2.0**-126)]
    convert = maybe_jit(lambda a, b: (xp.astype(a, xp.float32), xp.astype(b, dtype)))
    got = convert(*xg.to_device((every, near), compiled_device))
    same_bits(got[0], wide[~(np.abs(wide) < 2.0**-126)])
    same_bits(got[1], narrow)


@pytest.mark.parametrize(("dtype", "total"), [(xp.float16, 5000), (xp.bfloat16, 4992)], ids=str)
def test_half_precision_adds_up_in_float32(dtype, total, compiled_device, maybe_jit):
    def f(x):
        x = xp.asarray(x)
        picked = xp.where(x[[0, 1, 1]] > 0, xp.concat([x[:1], x[:2]]) * 0.5, 3.0)
        return xp.sum(x, axis=0), x.T[None] @ x[None], picked, xg.grad(lambda x: x[[0, 0]].sum())(x)

    got = xg.to_numpy(maybe_jit(f)(xg.to_device(np.ones((5000, 2), dtype), compiled_device)))
    assert all(x.dtype == dtype for x in got)
    assert [set(x.ravel().tolist()) for x in got] == [{total}, {total}, {0.5}, {0, 2}]


def test_promotion():
    assert xp.result_type(xp.float16, xp.bfloat16) == xp.float32
    assert xp.result_type(xp.bfloat16, 1.0, xp.int64) == xp.bfloat16
    assert xp.result_type(xp.float32, 1j) == xp.result_type(xp.float16, xp.complex64) == "complex64"
    assert xp.result_type(xp.float64, xp.complex64) == xp.result_type(xp.int8, 1j) == "complex128"


def test_strict_has_no_half_precision():
    with pytest.raises(TypeError, match="float16"):
        xg.to_device(np.ones(2, np.float16), "strict")


def real(z):
    return xg.Array(complex_parts.real(z._read()))


def test_complex_gradients_point_uphill(device, maybe_jit):
    rng = np.random.default_rng(0)
    z, direction, a = (rng.normal(size=(2, 20, 20)).T @ [1, 1j] for _ in range(3))

    def f(z, a, s):
        w = xp.exp(z @ a / 9) * z[::-1] / (z + 5) + xp.prod(z[:3], axis=0) - s * z[[0] * 20] ** 2
        return real(xp.sum(w * (1 + 2j)))

    arguments = (*xg.to_device((z, a), device), np.complex128(2j))
    gradient = xg.to_numpy(maybe_jit(xg.grad(f))(*arguments))
    ahead, behind = (float(f(xp.asarray(z + h * direction), a, 2j)) for h in (1e-6, -1e-6))
    slope = (ahead - behind) / 2e-6
    np.testing.assert_allclose(np.vdot(gradient, direction).real, slope, rtol=1e-6)
    forward = maybe_jit(lambda z, a, s, t: xg.jvp(lambda z: f(z, a, s), (z,), (t,))[1])
    np.testing.assert_allclose(
        float(forward(*arguments, xg.to_device(direction, device))), slope, 1e-6
    )
