"""NumPy's own functions, called on an `xg.Array`."""

import re
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from helpers import assert_close, on, random

import xpgrad as xg
from xpgrad import xp
from xpgrad.xp._dispatch import FUNCTIONS

MATRIX = random(3, 3) @ random(3, 3).T + np.eye(3) + np.tril(random(3, 3, seed=1)) / 4

#: What follows the matrix in a call of each function, by position.
ARGUMENTS = {
    **dict.fromkeys(["sum", "mean", "max", "amin", "argmax", "std", "cumsum", "sort"], (0,)),
    **dict.fromkeys(["flip", "count_nonzero", "expand_dims", "tril", "diagonal", "trace"], (1,)),
    **dict.fromkeys(["repeat", "roll"], (2, 1)),
    **dict.fromkeys(["moveaxis", "swapaxes", "clip"], (0, 1)),
    **dict.fromkeys(["round", "around", "tile", "pad", "full_like", "linalg.matrix_power"], (2,)),
    **dict.fromkeys(["fft.fft", "fft.irfft"], (4, 0, "ortho")),
    "astype": (np.float32,),
    "broadcast_to": ((2, 3, 3),),
    "can_cast": (np.float32,),
    "diff": (2, 0),
    "isin": ([MATRIX[0, 1]],),
    "linalg.norm": (1, (1, 0), True),
    "reshape": ((1, 9),),
    "split": (3, 1),
    "take": ([2, 0], 1),
    "zeros_like": (np.int8,),
}
OF_TWO = [
    *("allclose", "append", "array_equal", "broadcast_arrays", "dot", "inner", "isclose", "outer"),
    *("tensordot", "vdot", "linalg.cross", "linalg.matmul", "linalg.solve", "linalg.tensordot"),
    "linalg.vecdot",
]
CALLS = {
    **{name: lambda f, x: f(x, x.T + 1) for name in OF_TWO},
    **{name: lambda f, x: f([x, 2 * x], 1) for name in ["concatenate", "stack"]},
    **{name: lambda f, x: f([x[0], [1, 2, 3]]) for name in ["hstack", "vstack", "column_stack"]},
    **{name: lambda f, x: f(x[0], x[1]) for name in ["meshgrid", "linalg.outer"]},
    **{name: lambda f, x: f(x[0]) for name in ["cumulative_sum", "cumulative_prod", "atleast_2d"]},
    # Signs and order are each library's own choice.
    **{f"linalg.{name}": lambda f, x: np.abs(f(x)[1]) for name in ["eigh", "qr", "svd"]},
    "linalg.eig": lambda f, x: np.sort(np.abs(f(x)[0])),
    "linalg.eigvals": lambda f, x: np.sort(np.abs(f(x))),
    "diag": lambda f, x: (f(x, -1), f(x[0], 2), f(x[0], -1)),
    "empty_like": lambda f, x: f(x, np.int8) * 0,
    "einsum": lambda f, x: f("ij,kj", x, x, optimize=True),
    "linspace": lambda f, x: f(x[0, 0], 2.0),
    "searchsorted": lambda f, x: f(np.sort(x[0]), x, "right"),
    "take_along_axis": lambda f, x: f(x, np.argsort(x), 1),
    "unique_values": lambda f, x: np.sort(f(x)),
    "where": lambda f, x: (f(x > 1, x, 0), *f(x > 1)),
}


@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_a_function_gives_what_numpy_does(name, compiled_device):
    call = CALLS.get(name, lambda f, x: f(x, *ARGUMENTS.get(name, ())))
    function = attrgetter(name)(np)
    want, got = call(function, MATRIX), call(function, xp.asarray(MATRIX, device=compiled_device))
    several = isinstance(want, (tuple, list))
    for actual, expected in zip(*((got, want) if several else ([got], [want])), strict=True):
        if isinstance(actual, xg.Array):
            assert actual.device == compiled_device
            assert_close(actual, np.asarray(expected), 1e-10)
        else:
            assert not isinstance(actual, np.ndarray)
            assert actual == expected


SPELLINGS = {
    "operands by name": lambda x: np.tile(A=np.repeat(x, repeats=2, axis=0), reps=2),
    "axes by name": lambda x: np.take(np.moveaxis(x, source=0, destination=1), indices=[1]),
    "defaults spelt out": lambda x: np.take(np.reshape(x, -1, order="C"), [1], None, None, "raise"),
    "keepdims by position": lambda x: np.sum(x, 0, None, None, True) + x.max(1, None, True),
    "ddof by position": lambda x: np.std(x, 0, None, None, 1) + x.var(1, None, None, 2),
    "dtype by position": lambda x: np.full_like(x, 2.5, np.int8),
    "narrow sum": lambda x: (x > 0).sum(dtype=np.uint8),
    "order": lambda x: x.copy(order="F").reshape(1, 9, order="C").flatten("C"),
    "rows": lambda x: np.concatenate(np.stack(x, 1)),
    "several": lambda x: np.hstack(np.atleast_2d(x[0, 0], x[1])),
    "upper triangle": lambda x: np.linalg.eigvalsh(x, UPLO="U"),
    "complex upper": lambda x: np.angle(
        np.linalg.eigh(x + 1j * np.triu(x, 1), "U")[1][1:, 0]
        / np.linalg.eigh(x + 1j * np.triu(x, 1), "U")[1][0, 0],
        deg=True,
    ),
    "absolute rank": lambda x: np.linalg.matrix_rank(np.stack([x, 9 * x]), tol=1.5),
    "rcond": lambda x: np.linalg.pinv(x, rcond=0.6),
    "r alone": lambda x: np.abs(np.linalg.qr(x, "r")),
    "vecdot": lambda x: np.vecdot(x, x + 1, axis=0),
    "floating ufuncs": lambda x: np.fabs(x.astype(int)) + np.rint(x.astype(int)),
    "integer linspace": lambda x: np.linspace(x[0, 0] * 0, -7, 4, dtype=int),
    "float32 linspace": lambda x: np.linspace(x.astype(np.float32)[0, 0] * 0, 3, 4),
    "beyond the dtype": lambda x: np.stack([(u := (x > 1).astype(np.uint8)) < 256, u == -100]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings(name, device):
    want, got = SPELLINGS[name](MATRIX), SPELLINGS[name](xp.asarray(MATRIX, device=device))
    assert got.dtype == want.dtype
    assert_close(got, want, 1e-10)


def test_a_traced_integer_beyond_the_dtype_compares(device, maybe_jit):
    pixels = on(device, np.uint8([0, 255]))
    below = maybe_jit(lambda x, limit: xp.less(x, limit))
    assert xg.to_numpy(below(pixels, np.int64(256))).tolist() == [True, True]
    assert xg.to_numpy(below(pixels, np.int64(-1))).tolist() == [False, False]


def test_nans_can_count_as_equal():
    x = xp.asarray([1.0, np.nan])
    assert np.array_equal(x, x, equal_nan=True)
    assert not np.array_equal(x, x)


def test_round_gives_a_python_number():
    assert (round(xp.asarray(2.5)), round(xp.asarray(0.126), 2)) == (2, 0.13)
    with pytest.raises(xg.TraceError, match="round"):
        xg.jit(lambda rate: round(rate, 2))(0.126)


def test_the_manual_lists_every_function():
    text = (Path(__file__).parents[2] / "docs/arrays.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `np\.?(\w*)` \| (.*) \|$", text, re.MULTILINE)
    listed = {
        f"{module}.{name}".lstrip(".") for module, names in rows for name in names.split(", ")
    }
    assert listed == set(FUNCTIONS)


def test_numpy_code_is_differentiated(device, maybe_jit):
    def f(d):
        return np.sum(np.linalg.solve(np.diag(d), np.ones_like(d)))

    assert_close(maybe_jit(xg.grad(f))(on(device, [1.0, 2.0])), [-1, -0.25])


@pytest.mark.parametrize(
    "ufunc",
    [np.arctanh, np.conjugate, np.fabs, np.exp2, np.deg2rad, np.degrees, scipy.special.erf],
    ids=attrgetter("__name__"),
)
def test_ufuncs_of_other_names(ufunc):
    x = np.array([-0.5, 0.25])
    result = ufunc(xp.asarray(x))
    assert isinstance(result, xg.Array)
    assert_close(result, ufunc(x))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.median(x),
        lambda x: np.linalg.lstsq(x, x),
        lambda x: np.add.reduce(x),
        lambda x: np.sum(x, out=np.zeros(())),
        lambda x: np.take(x, [0], 0, None, "wrap"),
        lambda x: np.reshape(x, -1, order="F"),
        lambda x: np.ravel(x, "F"),
        lambda x: np.linalg.svd(x, hermitian=True),
        lambda x: x.sum(0, axis=1),
    ],
)
def test_what_is_not_supported_raises(call):
    with pytest.raises(TypeError):
        call(xp.asarray(MATRIX))


@pytest.mark.parametrize("call", [np.median, np.cbrt, lambda x: np.dstack([[1.0], x])])
def test_and_says_so_if_a_derivative_is_at_stake(call):
    with pytest.raises(xg.TraceError, match="stop_gradient"):
        xg.vjp(call, np.ones(1))
