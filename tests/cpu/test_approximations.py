"""Elementary functions in compiled loops: their error in ulp, their edges, and their vectors."""

import re

import mpmath
import numpy as np
import pytest
import scipy.special
from llvmlite import binding

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad_numpy.codegen.approximations import EXPANSIONS

COMMON = {
    **{name: getattr(xp, name) for name in ["exp", "expm1", "tanh", "log", "log1p", "log2"]},
    "sin": xp.sin,
    "cos": xp.cos,
    "erf": xp.special.erf,
    "erfc": xp.special.erfc,
    "expit": nn.sigmoid,
}
RARER = ["tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "log10"]
FUNCTIONS = COMMON | {name: getattr(xp, name) for name in RARER}
OF_TWO = ["pow", "atan2", "hypot"]
PRECISE = {"expit": lambda x: 1 / (1 + mpmath.exp(-x)), "log2": lambda x: mpmath.log(x, 2)}


def double(name):
    return getattr(np, name, None) or getattr(scipy.special, name)


def edges(dtype):
    """Where results overflow, turn subnormal or vanish, where formulas change, and either side."""
    info = np.finfo(dtype)
    ends = np.float64([info.max, info.tiny, info.smallest_subnormal, info.eps])
    logs = np.abs(np.log(ends))
    simple = [0, 0.5, 0.5**0.5, 1, 2**0.5, 2, 6, np.log(2) / 2, np.pi / 2, np.pi, np.inf, np.nan]
    x = np.concatenate([simple, ends, logs, logs + np.log(2), np.sqrt(logs)]).astype(dtype)
    with np.errstate(over="ignore"):
        x = np.concatenate([x, np.nextafter(x, dtype(0)), np.nextafter(x, dtype(np.inf))])
    return np.concatenate([x, -x])


def float32_points():
    # Every 8,191st bit pattern: all signs, exponents, subnormals and NaNs.
    spread = np.arange(0, 2**32, 8_191, dtype=np.uint64).astype(np.uint32).view(np.float32)
    nearest_to_a_quarter_turn = np.float32([16367173 * 2.0**72, 16367173 * 2.0**73, 252.898209])
    even = np.linspace(-12, 12, 200_001, dtype=np.float32)
    return np.concatenate([spread, edges(np.float32), nearest_to_a_quarter_turn, even])


def float64_points(count=200):
    rng = np.random.default_rng(0)
    spread = rng.integers(0, 2**64, count, dtype=np.uint64).view(np.float64)
    even = [rng.uniform(-end, end, count) for end in (0.5, 1.5, 6, 28, 750)]
    return np.concatenate([spread, edges(np.float64), *even])


def compiled(f, device, *operands):
    return xg.to_numpy(xg.jit(f)(*xg.to_device(operands, device)))


@np.errstate(all="ignore")
def ulps(got, exact, rest=0):
    """The largest error, given `exact + rest`. What is not finite, and every sign, must match."""
    rounded = exact.astype(got.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(got[finite]), np.signbit(rounded[finite]))
    spacing = np.spacing(np.minimum(np.abs(rounded), np.finfo(got.dtype).max * 0.75))
    return np.abs((got - exact) / spacing - rest)[finite].max()


@np.errstate(all="ignore")
def error(name, x, got):
    exact = double(name)(x.astype(np.float64))
    if x.dtype == np.float32:
        return ulps(got, exact)
    rest, precise = np.zeros_like(x), PRECISE.get(name) or getattr(mpmath, name)
    has_digits = np.isfinite(exact) & np.isfinite(x) & (x != 0)
    with mpmath.workprec(80):
        for n in np.flatnonzero(has_digits & ((np.abs(x) < 800) | (np.abs(exact) > 2))):
            value = precise(mpmath.mpf(x[n]))
            exact[n] = value
            rest[n] = (value - exact[n]) / np.spacing(abs(exact[n]))
    return ulps(got, exact, rest)


def errors(device, x, names=FUNCTIONS):
    results = compiled(lambda x: {name: FUNCTIONS[name](x) for name in names}, device, x)
    return {name: error(name, x, got) for name, got in results.items()}


@np.errstate(all="ignore")
def power_error(device, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    count, odd = 50_000 if dtype is np.float32 else 2_000, 2**info.nmant + 1
    special = np.concatenate([edges(dtype), dtype([3, -3, odd, 2 * odd])])
    lowest, highest = np.log(np.float64([info.smallest_subnormal, info.max]))
    sizes = [rng.uniform(lowest, highest, count), rng.uniform(-0.7, 0.7, count)]
    bases = np.exp(np.concatenate([*sizes, sizes[1] ** 9])).astype(dtype)
    # Exponents that spread the results over the whole range.
    exponents = (rng.uniform(lowest - 1, highest + 1, bases.size) / np.log(bases)).astype(dtype)
    a = np.concatenate([np.repeat(special, special.size), bases, -bases])
    b = np.concatenate([np.tile(special, special.size), exponents, np.round(exponents)])
    # In float64, NumPy's own may be one ulp off.
    return ulps(compiled(xp.pow, device, a, b), np.float64(a) ** np.float64(b)) + (
        dtype is np.float64
    )


@pytest.mark.parametrize("points", [float32_points, float64_points])
def test_functions_are_within_4_ulp(points, compiled_device):
    # CUDA's own erfc is documented to 5.
    bounds = {"erfc": 5} if compiled_device == "gpu" else {}
    found = errors(compiled_device, points(), FUNCTIONS if compiled_device == "cpu" else COMMON)
    assert not {name: x for name, x in found.items() if not x <= bounds.get(name, 4)}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers_are_within_4_ulp(dtype, compiled_device):
    assert power_error(compiled_device, dtype) <= 4


@pytest.mark.parametrize("exponent", [0.5, -0.5])
@pytest.mark.parametrize("points", [float32_points, float64_points])
@np.errstate(all="ignore")
def test_a_power_of_a_half_is_a_square_root_with_the_edges_of_a_power(points, exponent):
    x, f = points(), xg.jit(lambda x: x**exponent)
    assert "sqrt" in f.explain(x)
    assert ulps(f(x), np.float64(x) ** np.full(x.shape, exponent)) <= 2


@pytest.mark.parametrize("name", ["atan2", "hypot"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_polar_coordinates_are_within_4_ulp(name, dtype):
    rng, special = np.random.default_rng(0), edges(dtype)
    spread = np.frombuffer(rng.bytes(160_000), dtype)
    a = np.concatenate([np.repeat(special, special.size), spread, spread])
    alike = spread * rng.uniform(-3, 3, spread.size).astype(dtype)
    b = np.concatenate([np.tile(special, special.size), spread[::-1], alike])
    exact = double(name)(np.float64(a), np.float64(b))
    # In float64, NumPy's own may be one ulp off.
    assert ulps(compiled(getattr(xp, name), "cpu", a, b), exact) + (dtype is np.float64) <= 4


@pytest.mark.parametrize("points", [float32_points, float64_points])
def test_a_processor_need_not_fuse_multiplication_and_addition(points, monkeypatch):
    x = points()
    monkeypatch.setitem(EXPANSIONS, ("multiply_add", x.dtype), lambda m, a, b, c: a * b + c)
    assert not {name: x for name, x in errors("cpu", x).items() if not x <= 4}
    assert power_error("cpu", x.dtype.type) <= 4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_that_everyone_knows_are_exact(dtype):
    zero, n = np.zeros(1, dtype), np.arange(-20, 21, dtype=dtype)
    at_zero = compiled(lambda x: [f(x) for f in FUNCTIONS.values()], "cpu", zero)
    with np.errstate(divide="ignore", invalid="ignore"):
        np.testing.assert_array_equal(at_zero, [double(name)(zero) for name in FUNCTIONS])
    np.testing.assert_array_equal(compiled(lambda n: xp.log2(2**n), "cpu", n), n)
    tens = np.array([f"1e{k}" for k in range(-37, 39)]).astype(dtype)
    np.testing.assert_array_equal(compiled(xp.log10, "cpu", tens), np.arange(-37, 39))
    np.testing.assert_array_equal(compiled(xp.hypot, "cpu", 3 * n, 4 * n), 5 * abs(n))
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    powers = [(a, b, a**b) for a in range(-2_000, 2_000) for b in range(1, 34) if abs(a**b) < limit]
    a, b, expected = dtype(powers).T
    np.testing.assert_array_equal(compiled(xp.pow, "cpu", a, b), expected)


def test_waves_stay_between_their_crests():
    x = (np.pi / 2 * np.arange(4)[:, None] + np.linspace(-1e-3, 1e-3, 20_001)).astype(np.float32)
    assert np.abs(compiled(lambda x: [xp.sin(x), xp.cos(x)], "cpu", x)).max() == 1


@pytest.mark.parametrize(("name", "dtype"), EXPANSIONS, ids=str)
def test_llvm_vectorises(name, dtype, monkeypatch, tmp_path):
    monkeypatch.setenv("XPGRAD_CACHE_DIR", str(tmp_path))
    modules, emit = [], binding.TargetMachine.emit_object
    monkeypatch.setattr(
        binding.TargetMachine, "emit_object", lambda *x: modules.append(str(x[1])) or emit(*x)
    )
    of_one = FUNCTIONS | {"exp_in_range": nn.silu, "sech_squared": xg.vmap(xg.grad(xp.tanh))}
    f = (lambda x: getattr(xp, name)(x, x + 1)) if name in OF_TWO else of_one[name]
    compiled(f, "cpu", np.ones(1_024, dtype))
    assert re.search(r"call <\d+ x \w+> @llvm\.fmuladd", modules[0])
    assert not re.search(rf"@{name}f?\(", modules[0])


def normal_curves(x):
    special = xp.special
    return special.erf(x) + special.erfc(2 * x) * special.ndtr(x) + special.expit(x) + nn.gelu(x)


def check_normal_curves(device, dtype):
    x = np.linspace(-6, 6, 101, dtype=dtype)
    f, on_device = xg.jit(lambda x: xg.jvp(normal_curves, (x,), (x,))), xg.to_device(x, device)
    expected = xg.jvp(normal_curves, (x,), (x,))
    tolerance = 16 * np.finfo(dtype).eps
    np.testing.assert_allclose(xg.to_numpy(f(on_device)), expected, tolerance, tolerance)
    assert re.search(r" 1 kernels?, 0 library calls", f.explain(on_device))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_error_function_fuses(dtype, compiled_device):
    check_normal_curves(compiled_device, dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_error_function_fuses_in_cuda(dtype, emulated_gpu):
    check_normal_curves("cpu", dtype)


def check_random_bits(device):
    def draw(key):
        return xg.random.integers(key, (1_001,), 0, 2**32 - 5, device=device), xg.random.split(key)

    jitted = xg.jit(lambda key: draw(draw(key)[1][1])[0])
    for key in map(xg.random.key, [0, -1, 2**31, 2**63 + 12_345]):
        expected = xg.random.integers(xg.random.split(key)[1], (1_001,), 0, 2**32 - 5)
        np.testing.assert_array_equal(xg.to_numpy(jitted(key)), xg.to_numpy(expected))


def test_compiled_random_bits_are_the_eager_ones(compiled_device):
    check_random_bits(compiled_device)


def test_random_bits_in_cuda_are_the_eager_ones(emulated_gpu):
    check_random_bits("cpu")
