"""Complex arithmetic stays in compiled code, and gives what NumPy does."""

import itertools

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.compiler.program.ir import ProcedureCall, leaves

DTYPES = [np.complex64, np.complex128]
FUNCTIONS = [
    *("sqrt", "exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("asin", "acos", "atan", "asinh", "acosh", "atanh"),
]


def plane(*shape, dtype=np.complex128):
    parts = np.random.default_rng(shape).standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1]).astype(dtype)


def grid(sizes, dtype):
    """Each pair of these sizes as the parts, with each pair of signs."""
    parts = [*sizes, *(-x for x in sizes), np.nan]
    return np.array([complex(*pair) for pair in itertools.product(parts, parts)], dtype)


def edges(dtype):
    info = np.finfo(dtype)
    top, eps, tiny = float(info.max), float(info.eps), float(info.smallest_normal)
    overflow = np.log(top)
    near_one = [0.3, 0.6, 1 - eps, 1.0, 1 + eps, np.pi / 2, 2.0, 7.0, 19.0, 21.0]
    large = [overflow - 1, overflow + 0.2, overflow + 0.9, 1.9 * overflow, 1 / eps, 9 / eps]
    extreme = [tiny * eps * 3, tiny, tiny**0.6, eps / 2, top**0.6, top, np.inf]
    return grid([0.0, 1e-3, *near_one, *large, *extreme], dtype)


def compiled(f, *args, device="cpu"):
    f, args = xg.jit(f), xg.to_device(args, device)
    assert "host call:" not in f.explain(*args)
    return xg.tree.map(np.asarray, xg.to_device(f(*args), "cpu"))


def assert_close(got, want, given, ulps, by_part=True):
    """NaN and infinities are in the same places. `by_part` holds a small part to its digits."""
    info = np.finfo(want.dtype)
    with np.errstate(all="ignore"):
        for ours, theirs in [(got.real, want.real), (got.imag, want.imag)]:
            size = abs(theirs if by_part else np.where(np.isfinite(want), want / 2, theirs))
            is_near = abs(ours - theirs) <= ulps * info.eps * (size + info.smallest_normal)
            is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
            is_right = is_same | (is_near & np.isfinite(theirs))
            assert is_right.all(), np.stack([*given, got, want], axis=1)[~is_right][:8]


@pytest.mark.parametrize("dtype", DTYPES)
def test_functions_at_special_values_branch_cuts_and_extreme_scales(dtype, generating_device):
    z = edges(dtype)

    def f(z):
        return [getattr(xp, name)(z) for name in FUNCTIONS]

    for got, want in zip(compiled(f, z, device=generating_device), f(z)):
        want = np.asarray(want)
        # Where a part is NaN, the sign of the other is unspecified.
        got, want = (
            np.where(np.isnan(want) | np.isnan(z), abs(x.view(z.real.dtype)).view(dtype), x)
            for x in (got, want)
        )
        assert_close(got, want, [z], ulps=16)


@pytest.mark.parametrize("dtype", DTYPES)
def test_quotients_at_special_values_and_extreme_scales(dtype, generating_device):
    info = np.finfo(dtype)
    numbers = grid([0.0, info.smallest_normal, 0.7, 3.0, info.max / 4, np.inf], dtype)
    z, w = (x.ravel() for x in np.meshgrid(numbers, numbers))
    got = compiled(xp.divide, z, w, device=generating_device)
    assert_close(got, np.asarray(xp.divide(z, w)), [z, w], ulps=4, by_part=False)


@pytest.mark.parametrize("dtype", DTYPES)
def test_powers_with_known_and_computed_exponents(dtype, generating_device):
    bases = grid([0.0, 0.7, 1.0, 1.5, np.inf], dtype)
    known = [0, 1, 2, 3, -1, -2, 7, 0.5, -1.5, 2j, 1 - 1j]
    z, w = (x.ravel() for x in np.meshgrid(bases, np.array([*known, 99, -64, np.nan], dtype)))

    def f(bases, z, w):
        return xp.concat([xp.pow(bases, n) for n in known]), xp.pow(z, w)

    for got, want in zip(compiled(f, bases, z, w, device=generating_device), f(bases, z, w)):
        # Whether a product with an infinity is infinite or NaN depends on its order.
        got, want = (np.where(np.isfinite(x), x, np.inf) for x in (got, np.asarray(want)))
        assert_close(got, want, [z[: got.size], w[: got.size]], ulps=128, by_part=False)


def _scattered(z):
    return xp.scatter_add(z[:3], xp.arange(z.shape[0], device=z.device) % 3, z)


def _chained(z):
    return xg.scan(lambda u, a: (a @ u / 3, None), z[0], z)[0]


PROGRAMS = {
    "functions": (lambda z: xp.tanh(z) / xp.sqrt(z) + xp.asin(z) ** z + xp.sign(z), plane(19)),
    "means": (lambda z: xp.mean(z, axis=0) + xp.var(z), plane(37, 5)),
    "short product": (lambda z: xp.prod(z, axis=1), plane(3, 7)),
    "long product": (lambda z: xp.prod(1 + z / 9, axis=1), plane(2, 1100)),
    "scatters": (lambda z: _scattered(z) + _scattered(z[:9]), plane(200, 2, dtype=np.complex64)),
    "small matmuls": (lambda z: z @ z.mT @ z[0, :, :1], plane(5, 3, 4)),
    "tiled matmul": (lambda z: z @ xp.conj(z.mT), plane(67, 31)),
    "convolution": (lambda z: nn.conv1d(z, z[:, :, :3]), plane(9, 8, 12)),
    "scan": (_chained, plane(5, 4, 4)),
    "mapped scan": (xg.vmap(_chained), plane(11, 5, 2, 2)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_and_their_gradients_need_no_host_call(name, generating_device):
    f, z = PROGRAMS[name]

    def both(z):
        return f(z), xg.grad(lambda z: xp.sum(xp.abs(f(z) + 1j)))(z)

    for got, want in zip(compiled(both, z, device=generating_device), both(z)):
        tolerance = 1000 * np.finfo(z.dtype).eps * abs(np.asarray(want)).max()
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("size", "has_lane"), [(2, True), (4, False)])
def test_a_loop_of_wide_products_keeps_its_vectors_on_the_cpu(size, has_lane):
    product = xg.jit(lambda z: xg.scan(lambda u, a: (a @ u, None), z[0], z)[0])
    assert ("lanes_scan" in product.explain(plane(50, size, size))) == has_lane


@pytest.mark.parametrize(("size", "has_lane"), [(1, True), (32, False)])
def test_a_lane_takes_only_as_many_functions_as_compile_quickly(size, has_lane, gpu_program):
    orbits = xg.vmap(lambda z: xg.scan(lambda z, _: (xp.asin(z), None), z, None, 9)[0])
    steps = leaves(gpu_program(orbits, plane(8, size)).steps)
    assert any(isinstance(x, ProcedureCall) for x in steps) == has_lane
