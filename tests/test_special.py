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


BY_SHAPE = {
    "polygamma": lambda n: special.polygamma(n, 0.5),
    **{
        name: lambda a, name=name: getattr(special, name)(a, 0.5)
        for name in [
            *("gammainc", "gammaincc", "gammaincinv", "gammainccinv"),
            *("chdtr", "chdtrc", "chdtri", "stdtr", "stdtrit"),
        ]
    },
    **{
        f"{name} {side}": lambda a, name=name, side=side: getattr(special, name)(
            *[a, 2.0][::side], 0.5
        )
        for name in ["betainc", "betaincc", "betaincinv", "fdtr", "fdtrc"]
        for side in (1, -1)
    },
}


@pytest.mark.parametrize("name", BY_SHAPE)
def test_a_derivative_by_a_shape_is_refused(name, derivative, maybe_jit):
    with pytest.raises(xg.TraceError, match=r"(?s)no derivative by.*stop_gradient"):
        maybe_jit(derivative(BY_SHAPE[name]))(np.array(3.0))


def test_a_shape_can_be_held_fixed(derivative):
    slope = derivative(lambda x: special.gammainc(xg.stop_gradient(x), x))(np.array(1.0))
    assert_near(slope, 1 / E)


def test_reverse_mode_refuses_only_what_the_result_depends_on():
    assert xg.grad(lambda a: (special.gammainc(a, 1.0), 2 * a)[1])(3.0) == 2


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
        special.gammainc(on("strict", 1e6), 1e6)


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
