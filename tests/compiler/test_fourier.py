"""Fourier transforms as generated kernels, at a size for each kind of plan."""

import math

import numpy as np
import pytest
from lowering import lowered

import xpgrad as xg
from xpgrad import xp
from xpgrad.compiler.kernel.butterflies import prime_factors, roots_of_unity
from xpgrad.compiler.lowerings.fourier import plans
from xpgrad.compiler.program.ir import HostCall, leaves

#: The function, the shape of the signals, whose second axis is transformed, and the precision.
CASES = {
    "one point": ("fft", (3, 1, 1), np.float32),
    "one butterfly": ("ifft", (1, 13, 1), np.float64),
    "lanes along the last axis": ("fft", (2, 64, 11), np.float32),
    "lanes along the first axis": ("ifft", (9, 30, 1), np.float32),
    "lanes within a signal": ("fft", (1, 1540, 1), np.float64),
    "narrow lanes": ("fft", (1, 18, 3), np.float32),
    "looped butterflies": ("fft", (5, 17 * 19, 1), np.float64),
    "convolution": ("ifft", (2, 131, 1), np.float32),
    "real by halves": ("rfft", (9, 24, 1), np.float32),
    "real by odd halves": ("rfft", (1, 70, 5), np.float64),
    "real of odd length": ("rfft", (2, 15, 1), np.float32),
    "to real by halves": ("irfft", (1, 96, 3), np.float32),
    "to real of odd length": ("irfft", (5, 9, 1), np.float64),
    "to real of two points": ("irfft", (3, 2, 1), np.float32),
}


def signals(name, shape, dtype):
    outer, n, inner = shape
    size = outer, n // 2 + 1 if name == "irfft" else n, inner
    x, y = np.random.default_rng(n).standard_normal((2, *size)).astype(dtype)
    return x if name == "rfft" else x + 1j * y


def compiled(f, *args, device):
    f, args = xg.jit(f), xg.to_device(args, device)
    assert "host call:" not in f.explain(*args)
    return xg.tree.map(np.asarray, xg.to_device(f(*args), "cpu"))


@pytest.mark.parametrize("case", CASES)
def test_each_plan_is_accurate(case, generating_device):
    name, shape, dtype = CASES[case]
    x, options = signals(name, shape, dtype), {"n": shape[1], "axis": 1}
    got = compiled(lambda x: getattr(xp.fft, name)(x, **options), x, device=generating_device)
    want = getattr(np.fft, name)(x.astype(np.result_type(x, np.float64)), **options)
    assert got.shape == want.shape and got.real.dtype == dtype
    assert np.linalg.norm((got - want).ravel()) <= 4 * np.finfo(dtype).eps * np.linalg.norm(
        want.ravel()
    )


@pytest.mark.parametrize("n", [12, 131])
def test_a_frequency_that_is_its_own_negative_is_real(n):
    x, half = signals("rfft", (1, n, 1), np.float32), signals("irfft", (1, n, 1), np.float32)
    ends, spoiled = [0] if n % 2 else [0, -1], half.copy()
    spoiled[:, ends] += 1e30j

    def f(x, halves):
        return xp.fft.rfft(x, axis=1), xp.fft.irfft(halves, n=n, axis=1)

    spectrum, (plain, same) = compiled(f, x, np.concatenate([half, spoiled]), device="cpu")
    assert not spectrum[:, ends].imag.any()
    np.testing.assert_array_equal(plain, same)


def _diffused(u):
    def step(u, _):
        return xp.fft.irfft(xp.fft.rfft(u - u**3 / 9) * 0.9, n=u.shape[-1]), None

    return xp.sum(xg.scan(step, u, None, 3)[0] ** 2)


@pytest.mark.parametrize(("n", "is_unrolled"), [(6, True), (40, False)])
def test_in_a_mapped_loop_and_its_gradient(n, is_unrolled, compiled_device):
    u, f = np.random.default_rng(0).standard_normal((8, n)), xg.vmap(xg.value_and_grad(_diffused))
    assert ("kernel fft_" not in xg.jit(f).explain(xg.to_device(u, compiled_device))) == is_unrolled
    for got, want in zip(compiled(f, u, device=compiled_device), f(u)):
        np.testing.assert_allclose(got, want, rtol=1e-12, atol=1e-13)


def test_a_transform_of_a_carry_does_not_overwrite_it():
    z = signals("fft", (1, 34, 9), np.float64)[0]

    def f(z):
        # Backwards, nothing looks for infinities, so one kernel makes each carry from the last.
        last = xg.scan(lambda z, _: (xp.fft.fft(z, axis=0), None), z, None, 3)[0]
        return xp.sum(xp.abs(last))

    np.testing.assert_allclose(compiled(xg.grad(f), z, device="cpu"), xg.grad(f)(z), rtol=1e-11)


def test_equal_transforms_share_their_tables():
    def constants(f):
        return len(lowered(f, np.ones(64, np.complex64)).program.constants)

    assert constants(lambda x: xp.fft.fft(xp.fft.fft(x))) == constants(xp.fft.fft) > 0


@pytest.mark.parametrize(("rows", "count"), [(2**10, 0), (2**10 + 1, 1)])
def test_a_gpu_leaves_a_large_transform_to_its_library(rows, count, gpu_program):
    program = gpu_program(xp.fft.fft, np.zeros((rows, 2**10), np.complex64))
    assert sum(isinstance(x, HostCall) for x in leaves(program.steps)) == count


def test_plans_cover_the_length_within_their_limits():
    limits = plans.Limits(vector_bytes=32, longest=64, radix=8, largest_prime=31)
    for n in filter(limits.splits, range(2000)):
        for outer in 1, 1000:
            lengths = plans.kernel_lengths(outer, n, 1, 8, limits)
            assert math.prod(lengths) == n and 1 < min(lengths) <= max(lengths) <= 64
        assert all(x <= 8 or prime_factors(x) == [x] for x in plans.radices(n, limits))
        assert n <= plans.convolution_length(n) <= 1.35 * n + 8


def test_roots_on_the_axes_are_exact():
    assert roots_of_unity([0, 3, 6, 9, 15], 12, -1).tolist() == [1, -1j, -1, 1j, -1j]
