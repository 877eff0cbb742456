"""Among scalars, a jitted function gives what the plain call gives: type, value or error."""

import functools
import numbers
import operator

import numpy as np
import pytest
from jitting import listed, on

import xpgrad as xg
from xpgrad import nn, xp

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TRACED = [
    *(0.1, 2.0, 0.0, np.float64(0), np.float32(0.1), np.float16(300)),
    *(np.int8(-100), np.uint8(200), np.int64(2**62 + 1), np.True_),
]
CONSTANTS = [0.1, 0, 3, 300, True, np.float32(0.1)]
BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "lshift", "lt", "eq"]


def outcome(f, *args):
    try:
        result = f(*args)
    except (ArithmeticError, TypeError, ValueError) as error:
        return next(c for c in type(error).__mro__ if c.__module__ == "builtins")
    return type(result), repr(result)


def assert_as_plain(f, *args):
    assert outcome(xg.jit(f), *args) == outcome(f, *args), args


@pytest.fixture
def uncompiled(monkeypatch):
    """The host computes results that are scalars, so there is nothing to compile."""
    monkeypatch.setattr(xg.devices()[0].backend, "compile", lambda task: None)


@pytest.mark.parametrize("name", BINARY)
def test_operators_give_the_plain_type_and_value(name, uncompiled):
    op = getattr(operator, name)
    for a in TRACED:
        for b in TRACED:
            assert_as_plain(op, a, b)
        for constant in CONSTANTS:
            assert_as_plain(lambda s, c=constant: op(s, c), a)
            assert_as_plain(lambda s, c=constant: op(c, s), a)


@pytest.mark.parametrize("op", [operator.add, operator.mul, operator.truediv, operator.eq])
def test_complex_scalars(op, uncompiled):
    for s in [*TRACED, np.complex64(0.1)]:
        assert_as_plain(op, np.complex64(0.1), s)
        assert_as_plain(lambda s: op(s, 2j), s)


@pytest.mark.parametrize(
    "f",
    [
        *(operator.neg, operator.abs, operator.invert, np.square, np.isnan, np.mean),
        lambda s: s.real,
        lambda s: s.conjugate(),
        lambda s: np.divide(1, s),
        lambda s: ~(s == 0.1),
        lambda s: (s == s) + (s == s),
        lambda s: np.sum(s) == 0.1,
        lambda s: sum([s, s, s]),
    ],
)
@pytest.mark.filterwarnings("ignore:Bitwise inversion")  # Python's own, from 3.12, in both calls.
def test_functions_of_one_scalar(f, uncompiled):
    for s in [*TRACED, np.complex64(3 + 4j)]:
        assert_as_plain(f, s)


def test_numpy_functions_and_methods_keep_the_dtype(uncompiled):
    s = np.float32(0.1)
    assert_as_plain(lambda s: np.clip(s, 0, 1) == 0.1, s)
    assert_as_plain(lambda s: s.round(3) * 3, s)
    assert_as_plain(lambda s: s.astype(np.float16) + 1, s)
    assert_as_plain(lambda s: np.stack([s, s]), s)
    assert_as_plain(lambda s: np.where(s > 0, s, 0), s)
    assert_as_plain(lambda s: str(s.dtype), s)
    assert_as_plain(lambda n: n * 6364136223846793005 + 1, np.uint64(2))
    assert_as_plain(lambda s: s / 3, np.longdouble(1))


def test_a_narrow_scalar_is_rounded_before_it_meets_an_array(device, maybe_jit):
    f = maybe_jit(lambda x, s, n: (xp.where(s == 0.1, x, -x), xp.add(x, s * 3), xp.add(x, n + n)))
    s = np.float32(0.1)
    got = f(on(device, [1.0]), s, np.int8(100))
    assert [listed(x) for x in got] == [[1], [1 + float(s * 3)], [-55]]


def test_each_type_of_scalar_has_its_own_trace():
    f = xg.jit(lambda s: s == 0.1)
    tenth = np.float32(0.1)
    assert [f(s) for s in (float(tenth), tenth, np.float64(tenth))] == [False, True, False]


@pytest.mark.parametrize(
    ("formula", "good", "bad", "error"),
    [
        (lambda s: 1 / s, 2.0, 0.0, ZeroDivisionError),
        (lambda s: 1 / (1 - s), 0.5, 1.0, ZeroDivisionError),
        (lambda s: 3 % s, 2.0, -0.0, ZeroDivisionError),
        (lambda s: s**-1, 2.0, 0.0, ZeroDivisionError),
        (lambda s: 10**s, 2.0, 400.0, OverflowError),
        (lambda s: s**0.5, 4.0, -4.0, xg.TraceError),
    ],
)
def test_what_python_refuses_raises_and_changes_no_cell(device, formula, good, bad, error):
    total = nn.State(on(device, 0.0))

    @xg.jit
    def step(s):
        total.value += formula(s)

    step(good)
    with pytest.raises(error, match=r"test_jit_numbers\.py"):
        step(bad)
    assert listed(total.value) == formula(good)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, s: x * (1 / s),
        lambda x, s: xg.grad(lambda x, s: xp.sum(x * (1 / s)))(x, s),
        lambda x, s: xg.vmap(lambda x: x * (1 / s))(x),
        lambda x, s: xg.scan(lambda c, x: (c, x * (1 / (s + s) * 2)), 0.0, x)[1],
    ],
    ids=["plain", "grad", "vmap", "scan"],
)
def test_dividing_by_a_float_leaves_the_device_no_check(compiled_device, f):
    x, jitted = on(compiled_device, [1.0, 1.0]), xg.jit(f)
    assert "0 library calls, 0 checks" in jitted.explain(x, 2.0)
    assert listed(jitted(x, 2.0)) == [0.5, 0.5]
    for g in (f, jitted):
        with pytest.raises(ZeroDivisionError):
            g(x, 0.0)


def test_arrays_and_differentiated_floats_keep_ieee_arithmetic(device, maybe_jit):
    assert listed(maybe_jit(xp.divide)(on(device, [1.0]), 0.0)) == [np.inf]
    assert maybe_jit(xg.grad(lambda s: 1 / s))(0.0) == -np.inf
    assert maybe_jit(xg.grad(lambda s: xp.where(s > 0, s**0.5, 0.0)))(-1.0) == 0


@functools.singledispatch
def is_float(x):
    return False


is_float.register(float, lambda x: True)


@pytest.mark.parametrize("s", [0.5, np.float64(1), np.float32(1), np.int8(1), np.True_])
def test_a_traced_scalar_passes_for_its_type(s, uncompiled):
    def kinds(s):
        classes = float, int, bool, numbers.Real, numbers.Integral, np.generic, np.ndarray
        tested = s, s * 2, s > 0
        return [(np.isscalar(x), is_float(x), [isinstance(x, c) for c in classes]) for x in tested]

    assert xg.jit(kinds)(s) == kinds(s)
