"""What the conformance records leave out: high orders, far tails and refused derivatives."""

import math
import subprocess
import sys

import numpy as np
import pytest
import scipy.special
from helpers import assert_equal, on

import xpgrad as xg
from xpgrad import xp
from xpgrad.xp import special


def forward(f):
    return lambda x: xg.jvp(f, (x,), (xp.ones_like(x),))[1]


@pytest.fixture(params=[xg.grad, forward], ids=["reverse", "forward"])
def derivative(request):
    return request.param


def assert_near(actual, expected, relative=1e-10):
    np.testing.assert_allclose(xg.to_numpy(actual), expected, rtol=relative, atol=0)


ROOT_PI = math.sqrt(math.pi)
E = math.e
#: A function, a point, and its first few derivatives there.
DERIVATIVES = {
    "erf": (special.erf, 0, [2 / ROOT_PI, 0, -4 / ROOT_PI]),
    "erf at infinity": (special.erf, math.inf, [0, 0, 0]),
    "erfinv": (special.erfinv, 0, [ROOT_PI / 2, 0, ROOT_PI**3 / 4]),
    "erfcx far out": (special.erfcx, 1e8, np.array([-1e-16, 2e-24, -6e-32]) / ROOT_PI),
    "log_ndtr far out": (special.log_ndtr, -1e6, [1e6 + 1e-6, -1, 2e-18]),
    "gammaln": (special.gammaln, 1, [-np.euler_gamma, math.pi**2 / 6, -2.404113806319188]),
    "beta at a zero": (lambda a: special.beta(a, 0.5), -0.5, [-2 * math.pi]),
    "binom at a zero": (lambda n: special.binom(n, 3), 1, [-1 / 6]),
    "polygamma": (lambda x: special.polygamma(2, x), 1, [math.pi**4 / 15]),
    "gammainc at zero": (lambda x: special.gammainc(2, x), 0, [0, 1, -2, 3]),
    "gammaincinv": (lambda p: special.gammaincinv(1, p), 0.5, [2, 4, 16]),
    "betainc at zero": (lambda x: special.betainc(2, 2, x), 0, [0, 6, -12]),
    "betainc at one": (lambda x: special.betainc(2, 2, x), 1, [0, -6, -12]),
    "stdtr at zero": (lambda t: special.stdtr(1, t), 0, [1 / math.pi, 0, -2 / math.pi]),
    "stdtrit at the median": (lambda p: special.stdtrit(1, p), 0.5, [math.pi, 0, 2 * math.pi**3]),
    "fdtr at zero": (lambda x: special.fdtr(2, 2, x), 0, [1, -2, 6]),
    "i0 at zero": (special.i0, 0, [0, 1 / 2, 0, 3 / 8]),
    "i0 near zero": (special.i0, 1e-30, [0.5e-30]),
    "i1 at zero": (special.i1, 0, [1 / 2, 0, 3 / 8]),
    "expit far out": (special.expit, 50, [E**-50, -(E**-50)]),
    "entr at zero": (special.entr, 0, [math.inf, -math.inf]),
    "xlogy at zero": (lambda x: special.xlogy(x, E + x), 0, [1, 2 / E, -3 / E**2]),
    "rel_entr at a match": (lambda x: special.rel_entr(x, 2), 2, [1, 1 / 2, -1 / 4]),
    "logsumexp at a tie": (lambda x: special.logsumexp([x, -x]), 0, [0, 1, 0, -2]),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_known_derivatives(name, derivative, device):
    f, point, known = DERIVATIVES[name]
    for expected in known:
        f = derivative(f)
        assert_near(f(on(device, float(point))), expected)


#: A function, its arguments, and its first two derivatives by the first, in 40 digits by mpmath.
BY_SHAPE = [
    ("gammainc", (0.01, 0.3), [-0.9087458022685, -0.2899223483261]),
    ("gammainc", (3.0, 1e-30), [-1.172227840971e-89, 8.244235628624e-88]),
    ("gammainc", (1000.0, 1000.5), [-0.01261198479534, -6.303890689255e-06]),
    ("gammaincc", (0.5, 200.0), [4.00200186951e-88, 2.636400418114e-87]),
    ("betainc", (200.0, 300.0, 0.41), [-0.01947705468553, -0.0004420225571478]),
    ("betainc", (0.5, 0.01, 0.9), [-0.04579117867698, 0.1555003526801]),
    ("stdtr", (4.0, -30.0), [-8.535938572227e-06, 2.036203409153e-05]),
    ("stdtr", (0.5, 1e-06), [1.539302418029e-07, -3.608414338454e-07]),
]


@pytest.mark.parametrize(("name", "args", "known"), BY_SHAPE)
def test_derivatives_by_a_shape(name, args, known, device):
    shape, *others = (on(device, x) for x in args)
    first = xg.grad(lambda a: getattr(special, name)(a, *others))
    assert_near(xg.jvp(first, (shape,), (on(device, 1.0),)), known, 1e-9)


def test_the_ends_of_a_distribution_do_not_move_with_its_shape(device):
    ends = on(device, [0, math.inf, -1, math.nan])
    assert_equal(xg.jacfwd(special.gammainc)(on(device, 0.5), ends), [0, 0, math.nan, math.nan])
    assert_equal(xg.jacfwd(special.betainc)(on(device, 0.5), 0.5, on(device, [0.0, 1])), [0, 0])


def test_the_mixed_derivative_of_stdtr_at_the_median():
    mixed = (0.5 - math.log(2)) / -math.pi  # That of the density at zero, by df at 1.
    assert_near(xg.hessian(lambda v: special.stdtr(*v))(np.array([1.0, 0]))[[0, 1], [1, 0]], mixed)


def test_a_large_array_has_the_derivative_of_a_small_one():
    mean = xg.grad(lambda a: special.gammainc(a, np.full(5000, 2.0)).mean())
    assert_near(mean(2.0), xg.grad(special.gammainc)(2.0, 2.0))


def test_a_derivative_by_the_order_is_refused(derivative, maybe_jit):
    with pytest.raises(xg.TraceError, match=r"(?s)no derivative by.*stop_gradient"):
        maybe_jit(derivative(lambda n: special.polygamma(n, 0.5)))(np.array(3.0))


def test_the_order_can_be_held_fixed(derivative):
    slope = derivative(lambda x: special.polygamma(xg.stop_gradient(x), x))(np.array(1.0))
    assert_near(slope, -2.404113806319188)


def test_reverse_mode_refuses_only_what_the_result_depends_on():
    assert xg.grad(lambda n: (special.polygamma(n, 1.0), 2 * n)[1])(3.0) == 2


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("erfc", (26.0,)),
        ("ndtri", (1e-300,)),
        ("gammaln", (1 + 2.0**-20,)),
        ("gammainc", (900.0, 880.0)),
        ("gammaincc", (3.0, 600.0)),
        ("gammaincinv", (0.05, 1e-9)),
        ("gammainccinv", (4.0, 1e-200)),
        ("betainc", (700.0, 900.0, 0.43)),
        ("betaincc", (0.01, 3.0, 1e-30)),
        ("betaincc", (2.0, 40.0, 0.9)),
        ("stdtr", (1e4, -6.0)),
        ("stdtrit", (3.0, 1e-30)),
        ("fdtr", (0.1, 0.1, 1e30)),
        ("i0e", (1e12,)),
    ],
)
def test_far_tails_and_large_parameters(name, args, device):
    value = getattr(special, name)(*(on(device, x) for x in args))
    assert_near(value, getattr(scipy.special, name)(*args), 1e-9)


def test_parameters_too_large_for_the_generic_path_raise(monkeypatch):
    monkeypatch.setattr("xpgrad.ops.special.numerics._MOST_TERMS", 100)
    with pytest.raises(NotImplementedError, match="too large"):
        special.betainc(on("strict", 1e6), 1e6, 0.5)


@pytest.mark.parametrize("device", ["cpu", "strict"])
def test_the_lower_tail_of_a_large_shape(device, maybe_jit):
    chance = maybe_jit(special.gammainc)(on(device, 1e7), 9.98e6)
    assert_near(chance, 1.2364070637223816e-10, 1e-12)  # By mpmath.


@pytest.mark.parametrize(
    ("name", "args", "root"),
    [
        ("gammaincinv", (1e7, 1e-9), 9981044.925235773),
        ("betaincinv", (1e3, 1e12, 0.5), 9.99666685427965e-10),
        ("betaincinv", (1e3, 1e7, 1 - 2.0**-40), 0.00012392073361528605),
    ],
)
def test_quantiles_of_large_shapes_on_the_cpu(name, args, root, maybe_jit):
    assert_near(maybe_jit(getattr(special, name))(*map(np.array, args)), root, 1e-12)


def test_the_far_tail_of_betaincinv_on_the_cpu():
    assert_near(special.betainc(3.5, 30, special.betaincinv(3.5, 30, 1e-300)), 1e-300)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_rounded_once(dtype, compiled_device, maybe_jit):
    x = xg.astype(on(compiled_device, [0.5, 1.0, 3.0]), getattr(xp, dtype))
    for f in (special.gammaln, special.expit, special.softmax):
        value = maybe_jit(lambda x, f=f: f(x))(x)
        assert value.dtype == x.dtype
        assert_equal(value, xg.astype(f(xg.astype(x, xp.float32)), x.dtype))


def test_a_python_number_is_not_rounded_to_float32_first():
    assert_near(special.gammaincc(np.float32([1.0]), 80.1), np.float32([E**-80.1]), 1e-7)


def test_scipy_loads_on_first_use():
    code = (
        "import sys; from xpgrad import xp; xp.special.expit(1.0); print('scipy' in sys.modules);"
        "xp.special.erf(1.0); print('scipy' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["False", "True"], done.stderr
