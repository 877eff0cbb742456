"""What conformance records cannot state: aliasing, limits, and derivatives at special points."""

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_close, assert_equal, on

import xpgrad as xg
from xpgrad import xp


def test_the_namespace_has_every_name_of_the_reference_library():
    strict = pytest.importorskip("array_api_strict")
    own = {"ArrayAPIStrictFlags", "Device", "__version__"}
    assert {name for name in strict.__all__ if "_flags" not in name} - own <= set(xp.__all__)


def test_parts_alias_their_base(device, maybe_jit):
    def f(z):
        z = xp.asarray(z, copy=True)
        real, imag = xp.real(z), xp.imag(z)
        imag[0] = 7
        z *= 2
        real += 1
        return z, imag

    z, imag = maybe_jit(f)(on(device, [1 + 2j, 3 + 4j]))
    assert_equal(z, [3 + 14j, 7 + 8j])
    assert_equal(imag, [14, 8])


@pytest.mark.parametrize(
    "narrow",
    [
        lambda: xp.asarray(np.complex64(1j), dtype=xp.float32),
        lambda: xp.asarray([xp.asarray(1j)], dtype=xp.float64),
        lambda: xp.full(2, 1j, dtype=xp.int32),
        lambda: xp.linspace(0, 1j, 3, dtype=xp.float64),
        lambda: xp.pad(xp.zeros(2), 1, constant_values=1j),
        lambda: xp.zeros(2).fill([1j, 2]),
    ],
)
def test_an_imaginary_part_is_never_dropped(narrow):
    with pytest.raises(TypeError, match="imaginary"):
        narrow()


def test_complex_of_an_array_keeps_no_derivative_hidden():
    assert complex(xp.asarray(1 + 2j)) == 1 + 2j
    with pytest.raises(xg.TraceError, match="stop_gradient"):
        xg.grad(lambda z: abs(complex(z)))(np.array(1j))


def test_second_derivatives_of_a_running_product_at_zeros(device):
    def f(x):
        return xp.sum(xp.cumulative_prod(x))  # a + ab + abc

    x, unit = on(device, [0.0, 0.0, 5.0]), on(device, [1.0, 0.0, 0.0])
    assert_equal(xg.grad(lambda x: xg.grad(f)(x)[0])(x), [0, 6, 0])
    assert_equal(xg.jvp(xg.grad(f), (x,), (unit,))[1], [0, 6, 0])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [1, 4, 7])
def test_each_lane_searches_its_own_table(device, side, length):
    tables = np.array(
        [[0, 1, 1, 1, 2, np.inf, np.nan], [-1, -1, 0, np.nan, np.nan, np.nan, np.nan]]
    )
    tables, values = tables[:, :length], np.array([-2, -1, 0, 1, 1.5, np.inf, np.nan])
    search = xg.vmap(lambda table, values: xp.searchsorted(table, values, side=side), (0, None))
    expected = [np.searchsorted(table, values, side) for table in tables]
    assert_equal(search(on(device, tables), on(device, values)), np.array(expected))


def test_the_border_of_pad_is_differentiable(device, maybe_jit):
    def f(fill, x):
        return xp.sum(xp.pad(x, 1, constant_values=fill))

    assert_close(maybe_jit(xg.grad(f))(on(device, 0.5), on(device, np.ones((2, 3)))), 14.0)


def test_einsum_makes_no_needless_outer_product():
    n = 2**20  # In the order given, the first product would have 2**40 elements.
    assert xp.einsum("i,j,i,j", *[xp.ones(n)] * 4) == n * n


def test_half_precision_is_floating():
    for dtype in (xp.float16, xp.bfloat16):
        assert xp.isdtype(dtype, ("bool", "real floating"))
        assert not xp.isdtype(dtype, "integral")
        assert xp.result_type(dtype, xp.int64, 1.0) == dtype
        ours, theirs = xp.finfo(dtype), ml_dtypes.finfo(dtype)
        assert (ours.bits, ours.dtype) == (16, dtype)
        assert (ours.eps, ours.max) == (float(theirs.eps), float(theirs.max))
    with pytest.raises(ValueError, match="no kind"):
        xp.isdtype(xp.float32, "floating")


def test_from_dlpack_takes_any_producer():
    class Producer:
        def __dlpack__(self, **options):
            return np.arange(3).__dlpack__(**options)

        def __dlpack_device__(self):
            return (1, 0)

    assert_equal(xp.from_dlpack(Producer()), [0, 1, 2])
    with pytest.raises(BufferError):
        xp.from_dlpack(Producer(), copy=False)


def test_an_export_without_a_copy_shares_with_that_array_alone():
    x = xp.zeros(3)
    other = x.copy()
    np.from_dlpack(x, copy=False)[0] = 1
    assert_equal(x, [1, 0, 0])
    assert_equal(other, [0, 0, 0])
    with pytest.raises(BufferError):
        np.from_dlpack(x[1:], copy=False)


def test_a_reshaped_array_is_exported_without_a_copy():
    base = xp.zeros(4)
    square, other = base.reshape(2, 2), base.copy()
    np.from_dlpack(square, copy=False)[1, 0] = 1
    assert_equal(square, [[0, 0], [1, 0]])
    assert_equal(base, [0, 0, 1, 0])
    assert_equal(other, [0, 0, 0, 0])


def test_lists_and_numbers_join_the_device_of_the_arrays(device):
    x = xp.asarray([1.0, 3.0], device=device)
    results = [
        (xp.searchsorted([0, 2], x), [1, 2]),
        (xp.isin([1, 2], x), [True, False]),
        (xp.clip([0, 5], x), [1, 5]),
        (xp.meshgrid(x, [7])[1], [[7, 7]]),
        (np.isclose(x, 3), [False, True]),
    ]
    for actual, expected in results:
        assert actual.device == device
        assert_equal(actual, expected)
