"""Programs that the compiler once got wrong, or took too long over."""

import numpy as np
import pytest
from helpers import assert_equal, random
from test_compiler import assert_same, summary

import xpgrad as xg
from xpgrad import nn, xp


def test_a_long_chain_of_reshapes_and_transposes_compiles(compiled_device):
    def shuffled(x):
        for shape in [(6, 35), (10, 21), (14, 15)] * 20:
            x = xp.reshape(x, shape).T
        return x + 1

    x = np.arange(210.0)
    got = xg.jit(shuffled)(xg.to_device(x, compiled_device))
    np.testing.assert_array_equal(xg.to_numpy(got), xg.to_numpy(shuffled(x)), strict=True)


@pytest.fixture
def agrees(generating_device):
    """Compares a compiled function with the eager one on the CPU."""

    def check(f, *arrays):
        got = xg.jit(f)(*xg.to_device(arrays, generating_device))
        assert_same(got, f(*map(xp.asarray, arrays)))

    return check


def test_positions_past_32_bits_in_an_array_that_is_never_stored(generating_device):
    def diagonal(a, b):
        return xp.reshape(a[:, None] * b, (-1,))[:: a.size + 2]

    a, b = random(2, 70_001)
    got = xg.jit(diagonal)(*xg.to_device((a, b), generating_device))
    rows, columns = np.divmod(np.arange(0, a.size**2, a.size + 2), a.size)
    assert_equal(got, a[rows] * b[columns])


def test_a_reduction_whose_total_turns_out_not_to_matter(agrees):
    def f(x, y):
        return xp.imag(xp.astype(xp.sum(x, axis=1), xp.complex128)) + y

    agrees(f, random(300, 200), random(300))


def test_a_library_reads_a_reshaped_odd_row_in_a_scan(agrees, only_libraries):
    def f(ws, h):
        def layer(h, w):
            w = xp.reshape(w, (3, 5, 1))
            return xg.scan(lambda h, _: (xp.tanh(w[..., 0].T @ (w[..., 0] @ h)), None), h, length=2)

        return xg.scan(layer, h, ws)[0]

    agrees(f, random(3, 5, 3), random(5, 4))


@pytest.mark.parametrize(
    "between",
    [
        lambda y, b: xp.astype(xp.astype(y, xp.int64) + xp.astype(b, xp.int64), y.dtype),
        lambda y, b: xp.astype(y > 0, y.dtype) + b,
        lambda y, b: xp.astype(xp.astype(y, xp.bool), y.dtype) + b,
        lambda y, b: xp.astype(xp.astype(y, xp.float32), y.dtype) + b,
    ],
)
def test_a_cast_between_a_product_and_its_bias_counts(between, agrees, only_libraries):
    agrees(lambda x, b: between(x @ x, b), random(6, 6), random(6))


def test_a_call_that_raises_survives_a_bias_being_fused(only_libraries, generating_device):
    def f(x, b):
        xp.linalg.cholesky(-x @ x.T)
        return x @ x + b

    with pytest.raises(np.linalg.LinAlgError):
        xg.jit(f)(*xg.to_device((random(6, 6), random(6)), generating_device))


@pytest.mark.parametrize(
    ("narrow", "wide", "size"),
    [("float32", "int64", 0.75), ("int8", "int64", 5), ("float16", "float32", 100)],
)
def test_products_are_widened_before_a_scan_adds_them(narrow, wide, size, agrees):
    def f(total, xs):
        return xg.scan(lambda total, x: (total + xp.astype(x @ x, wide), None), total, xs)[0]

    agrees(f, np.zeros((2, 2), wide), np.full((12, 2, 2), size, narrow))


def test_a_scan_does_not_make_large_arrays_for_all_steps_at_once(compiled_device):
    def f(xs, w):
        def step(total, x):
            pairs = xp.exp(-((x[:, None] - x) ** 2))
            return xp.tanh(total + pairs @ w), None

        return xg.scan(step, xp.zeros_like(w), xs)[0]

    arguments = xg.to_device((random(2000, 512), random(512, 64)), compiled_device)
    assert summary(f, *arguments)[3] < 2**26


def test_short_sums_of_minus_zero_are_zero_as_long_ones_are(agrees):
    agrees(lambda x: [xp.signbit(xp.sum(x[:, :n], axis=1)) for n in (1, 2, 40)], -np.zeros((2, 40)))


def test_writes_to_part_of_a_cell(generating_device):
    def step(cells, rows, new):
        a, b, c, d, e, f = cells
        a[:, rows] = new
        b[:, rows] += new
        c[rows % 3, rows] = xp.sum(a[:, :4], axis=0)
        d[1:, 2::5] = d[:2, 1::5] + 1
        e[1:, ::3] *= 2
        turned = xp.asarray(f.value, copy=True)
        turned[rows] = 7
        f.value = turned.T
        return xp.sum(a, axis=0)

    eager = [nn.State(x) for x in (*random(5, 3, 20), random(20, 20))]
    cells, compiled = xg.to_device(eager, generating_device), xg.jit(step)
    for rows in ([4, 19, 4, -20], [0, 1, 2, 3]):
        arguments = np.array(rows), random(3, 4, seed=rows[0])
        got = compiled(cells, *xg.to_device(arguments, generating_device))
        assert_same((got, cells), (step(eager, *map(xp.asarray, arguments)), eager))
    with pytest.raises(IndexError):
        compiled(cells, *xg.to_device((np.array([0, 1, 2, 20]), random(3, 4)), generating_device))
    assert_same(cells, eager)


@pytest.mark.parametrize("dtype", [np.float32, xp.bfloat16, np.int8])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_write_to_a_few_rows_of_a_cell_visits_only_those(axis, dtype, gpu_program):
    def step(cache, rows, new):
        cache[(slice(None),) * axis + (rows,)] = new

    cache = nn.State(np.zeros((100, 100, 8), dtype))
    new = np.moveaxis(np.ones((3, 100, 8), dtype), 0, axis).copy()
    program = gpu_program(step, cache, np.array([4, 9, 4]), new)
    assert max(x.loop.points for kernel in program.steps for x in kernel.launches) == new.size


@pytest.mark.parametrize(
    ("name", "usual"), [("gather", lambda x, rows: x[rows]), ("where", np.where)]
)
def test_an_assignment_runs_the_overrides_that_it_runs_eagerly(name, usual, maybe_jit):
    def doubled(*operands):
        result = usual(*operands)
        return 2 * result if result.dtype.kind == "f" else result

    def assigned(x, positions, values):
        y = x * 1
        y[positions] = values
        return y

    with xg.Device("cpu").backend.override(name, doubled):
        result = maybe_jit(assigned)(xp.zeros(3), xp.asarray([1]), xp.asarray([5.0]))
    assert result.tolist() == [0, 10, 0]
