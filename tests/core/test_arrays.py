"""`xg.Array`: views, writes, passing by value, promotion, and what may leave xpgrad."""

import copy
import math
import pickle

import numpy as np
import pytest
from helpers import assert_close, assert_equal, is_native, on

import xpgrad as xg
from xpgrad import nn, xp

GRID = np.arange(6.0).reshape(1, 2, 3)

VIEWS = {
    "slice": lambda lib, x: x[0, :, ::-2],
    "new axis": lambda lib, x: x[..., None, 1],
    "T": lambda lib, x: x.T,
    "mT": lambda lib, x: x.mT,
    "permute_dims": lambda lib, x: lib.permute_dims(x, (2, 0, 1)),
    "moveaxis": lambda lib, x: lib.moveaxis(x, 0, -1),
    "reshape": lambda lib, x: lib.reshape(x, (3, 2)),
    "squeeze": lambda lib, x: lib.squeeze(x, axis=0),
    "expand_dims": lambda lib, x: lib.expand_dims(x, axis=1),
    "flip": lambda lib, x: lib.flip(x, axis=2),
    "asarray": lambda lib, x: lib.asarray(x),
    "astype, copy=False": lambda lib, x: lib.astype(x, x.dtype, copy=False),
    "view of a view": lambda lib, x: lib.flip(x[0].T, axis=0)[1:],
}
COPIES = {
    "index list": lambda x: x[[0]],
    "mask": lambda x: x[x > -1],
    "one element": lambda x: x[0, 0, 0],
    "positive": lambda x: +x,
    "copy": lambda x: x.copy(),
    "copy.copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "flatten": lambda x: x.flatten(),
    "astype": lambda x: xp.astype(x, x.dtype),
    "asarray, copy=True": lambda x: xp.asarray(x, copy=True),
    "reshape, copy=True": lambda x: xp.reshape(x, x.shape, copy=True),
    "concat of one": lambda x: xp.concat([x]),
    "sum over no axis": lambda x: xp.sum(x, axis=()),
    "to_device": lambda x: xg.to_device(x, x.device),
    "stop_gradient": xg.stop_gradient,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_and_its_base_see_each_others_writes(device, view):
    def program(lib, x):
        part = view(lib, x)
        part[-1, ...] = -1.0
        x *= 2
        part += 1
        return x, part

    for actual, expected in zip(
        program(xp, xp.asarray(GRID, device=device)), program(np, GRID.copy())
    ):
        assert_equal(actual, expected)


@pytest.mark.parametrize("make", COPIES.values(), ids=COPIES)
def test_everything_else_copies(device, make):
    x = xp.asarray(GRID, device=device)
    made = make(x)
    made[...] = -1.0
    assert_equal(x, GRID)
    x += 5
    assert xp.all(made == -1)


def test_writing_through_a_broadcast_raises(device):
    x = xp.zeros(3, device=device)
    wide = xp.broadcast_to(x, (2, 3))
    with pytest.raises(ValueError, match="broadcast"):
        wide[0][1] = 1.0
    x[1] = 7.0
    assert_equal(wide, [[0, 7, 0], [0, 7, 0]])


def test_a_long_chain_of_views_needs_no_recursion():
    base = view = xp.zeros(3001)
    for _ in range(3000):
        view = view[1:]
    view[0] = 1.0
    assert float(base[-1]) == float(xp.sum(base)) == float(view[0]) == 1


def test_an_overlapping_assignment_reads_before_it_writes(device):
    x = xp.arange(5.0, device=device)
    x[1:] += x[:-1]
    assert_equal(x, [0, 1, 3, 5, 7])


def test_asarray_shares_nothing_with_a_native_array(device):
    native = on(device, [1.0, 2.0])
    x = xp.asarray(native)
    native[0] = 9.0
    x[1] = 8.0
    assert_equal(x, [1, 8])
    assert_equal(native, [9, 2])


def test_in_place_operators_keep_shape_and_dtype(device):
    x, n = xp.ones(2, dtype=xp.float32, device=device), xp.arange(2, device=device)
    x += xp.ones(2, device=device)
    assert x.dtype == xp.float32
    with pytest.raises(ValueError, match=r"\(2, 2\)"):
        x += xp.ones((2, 2), device=device)
    with pytest.raises(TypeError, match="float64"):
        n /= 2
    assert_equal(x, [2, 2])
    assert_equal(n, [0, 1])


def test_writes_through_views_are_differentiable(device, maybe_jit):
    def f(x):
        y = xp.zeros((2, 3))
        column = y.T[1]
        y[0] = x
        column *= x[2]
        x[0] = 0.0
        return xp.sum(y * y) + xp.sum(x)

    x = on(device, [1.0, 2.0, 3.0])
    assert_close(maybe_jit(xg.grad(f))(x), [2, 37, 31])
    assert_close(maybe_jit(lambda x: xg.jvp(f, (x,), (x,))[1])(x), 169)
    assert_equal(x, [1, 2, 3])


@pytest.mark.parametrize("lift", [lambda x: x, xp.asarray], ids=["native", "Array"])
def test_arguments_are_passed_by_value(device, lift):
    def f(x, other, *, named):
        x[0] = other[0] = named[0] = 0.0
        return xp.sum(x)

    x = lift(on(device, [1.0, 2.0]))
    assert_equal(xg.grad(f)(x, x, named=x), [0, 1])
    assert_equal(x, [1, 2])


def test_one_array_passed_twice_is_two_arguments(device, maybe_jit):
    x = xp.asarray(3.0, device=device)
    by_first, by_second = maybe_jit(xg.grad(lambda a, b: a * b * b, argnums=(0, 1)))(x, x)
    assert (float(by_first), float(by_second)) == (9, 18)


@pytest.mark.parametrize("lift", [lambda x: x, xp.asarray], ids=["native", "Array"])
def test_results_alias_neither_arguments_nor_each_other(device, maybe_jit, lift):
    x = lift(on(device, [1.0, 2.0]))
    (first, second), (third, _) = maybe_jit(lambda x: xg.jvp(lambda x: (x, x), (x,), (x,)))(x)
    first[0] = third[1] = 9.0
    assert_equal(x, [1, 2])
    assert_equal(second, [1, 2])


def test_a_gradient_can_be_written_to(device, maybe_jit):
    x = on(device, [1.0, 2.0])
    a, b = maybe_jit(xg.grad(lambda a, b: xp.sum(a + b), argnums=(0, 1)))(x, x)
    a[0] = 5.0
    assert_equal(a, [5, 1])
    assert_equal(b, [1, 1])


def test_changes_after_vjp_do_not_reach_its_pullback(device):
    x, closed, cell = on(device, [1.0, 2.0]), on(device, [3.0, 4.0]), nn.State(on(device, 2.0))
    y, pullback = xg.vjp(lambda x: x * x * closed * cell, x)
    x[...] = closed[...] = y[...] = cell.value = 0.0
    assert_equal(pullback(on(device, [1.0, 1.0]))[0], [12, 32])


def test_a_closed_over_array_that_changes_midway_is_read_each_time(device):
    buffer = on(device, [1.0, 1.0])

    def f(x):
        first = x * buffer
        buffer[0] = 10.0
        return xp.sum(first + x * buffer)

    assert_equal(xg.grad(f)(on(device, [1.0, 1.0])), [11, 2])


@pytest.mark.parametrize("transform", [xg.grad, xg.jit])
def test_a_write_to_an_array_from_outside_raises(device, transform):
    outside = xp.zeros(2, device=device)

    def f(x):
        outside[1:][0] = x
        return x

    with pytest.raises(xg.TraceError, match=r"nn\.State"):
        transform(f)(on(device, 1.0))
    assert_equal(outside, [0, 0])


def test_an_inner_transform_cannot_write_to_an_outer_ones_array():
    def outer(x):
        total = xp.zeros(())
        return xg.grad(lambda y: total.__iadd__(x * y))(1.0)

    with pytest.raises(xg.TraceError, match="outside the transform"):
        xg.grad(outer)(1.0)


def test_a_stale_view_read_under_jit_stays_usable(device):
    base = xp.zeros(3, device=device)
    view = base[1:]
    base += 1
    assert_equal(xg.jit(lambda x: x + view)(on(device, [1.0, 2.0])), [2, 3])
    assert_equal(view, [1, 1])


CALLS = {
    "grad": xg.grad(xp.sum),
    "value": lambda x: xg.value_and_grad(xp.sum)(x)[0],
    "aux": lambda x: xg.grad(lambda x: (xp.sum(x), {"x": x}), has_aux=True)(x)[1]["x"],
    "jvp": lambda x: xg.jvp(xp.sin, (x,), (x,))[1],
    "pullback": lambda x: xg.vjp(xp.sin, x)[1](x)[0],
    "jit": lambda x: xg.jit(xp.sum)(x),
    "layer": nn.Tanh(),
    "loss": lambda x: nn.mse_loss(x, x),
    "stop_gradient": xg.stop_gradient,
    "astype": lambda x: xg.astype(x, xp.float32),
    "ravel": lambda x: xg.tree.ravel([x])[0],
    "state_dict": lambda x: xg.state_dict({"x": x})["x"],
    "permutation": lambda x: xg.random.permutation(xg.random.key(0), x),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_native_in_native_out(device, call):
    x = on(device, [1.0, 2.0])
    assert is_native(call(x), device)
    assert type(call(xp.asarray(x))) is xg.Array


def test_every_array_argument_is_an_array_inside(device, maybe_jit):
    def f(x, rest, *, named):
        assert {type(x), type(rest["labels"]), type(named), type(nn.relu(x))} == {xg.Array}
        return xp.sum(x)

    maybe_jit(xg.grad(f))(on(device, [1.0]), {"labels": on(device, [1])}, named=on(device, [True]))


def test_closed_over_native_arrays_mix_with_arrays(device, maybe_jit):
    table = on(device, [1.0, 2.0, 3.0])

    def f(x, i):
        return xp.sum(x * table + xp.multiply(table, x) + x * xp.asarray(table)[i])

    assert_equal(maybe_jit(xg.grad(f))(on(device, [1.0] * 3), on(device, [2, 2, 0])), [5, 7, 7])


def test_numpy_defers_to_an_array():
    weights = np.array([1.0, 2.0])
    gradient = xg.grad(lambda x: np.sum(weights * np.sin(x)) + weights @ x)(np.zeros(2))
    assert_equal(gradient, [2, 4])


@pytest.mark.parametrize("index", [np.array([0, 1]), np.array(1)], ids=["vector", "0-d"])
def test_indexing_a_native_table_under_jit_names_the_way_out(index):
    table = np.arange(3.0)
    with pytest.raises(xg.TraceError, match=r"xp\.asarray"):
        xg.jit(lambda i: table[i])(index)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("int64", "float32", "float32"),
        ("bool", "float32", "float32"),
        ("float32", "float64", "float64"),
        ("uint8", "int8", "int16"),
        ("float32", 2.0, "float32"),
        ("float32", np.float64(2), "float32"),
        ("int8", np.int64(2), "int8"),
        ("int8", 2.0, "float64"),
        ("bool", 2, "int64"),
    ],
)
def test_promotion(device, maybe_jit, first, second, expected):
    other = on(device, [2], second) if isinstance(second, str) else second
    result = xg.to_numpy(maybe_jit(xp.add)(on(device, [1], first), other))
    assert (result.dtype, result[0]) == (expected, 3)


@pytest.mark.parametrize("dtype", [object, str, "timedelta64[s]"])
def test_a_dtype_that_is_not_held_raises(dtype):
    with pytest.raises(TypeError, match="no dtype"):
        xg.to_device(np.ones(2, dtype), "cpu")


def test_a_python_float_stays_weak(device, maybe_jit):
    def f(rate, x):
        y = (1 - rate) ** 2 * x / -rate
        assert y.dtype == xp.float32
        return xp.sum(y)

    x = on(device, [1.0, 3.0], np.float32)
    value, gradient = xg.to_numpy(maybe_jit(xg.value_and_grad(f))(0.5, x))
    assert (value.dtype, value) == (np.float32, -2)
    assert (gradient.dtype, gradient.shape, gradient) == (np.float64, (), 12)
    _, tangent = xg.to_numpy(maybe_jit(lambda r, x: xg.jvp(f, (r, x), (1.0, None)))(0.5, x))
    assert (tangent.dtype, tangent) == (np.float32, 12)


EXITS = {
    "float": float,
    "math": math.sin,
    "item": lambda x: x.item(),
    "tolist": lambda x: x.tolist(),
    "asarray": np.asarray,
    "nested list": lambda x: np.array([x, x]),
    "dlpack": np.from_dlpack,
    "to_numpy": xg.to_numpy,
    "pickle": pickle.dumps,
}


@pytest.mark.parametrize("leave", EXITS.values(), ids=EXITS)
def test_a_derivative_is_never_dropped_silently(device, leave):
    x = on(device, 1.0)
    for attempt in [
        lambda: xg.grad(leave)(x),
        lambda: xg.grad(leave)(nn.Param(x)),
        lambda: xg.jvp(leave, (x,), (x,)),
        lambda: xg.grad(lambda a: xg.grad(lambda b: leave(a))(1.0))(x),
    ]:
        with pytest.raises(xg.TraceError) as caught:
            attempt()
        for word in ["xg.stop_gradient", "SCIPY_ARRAY_API=1", "array_api_dispatch"]:
            assert word in str(caught.value)


def test_dlpack_exports_a_copy():
    x = xp.arange(3.0)
    exported = np.from_dlpack(x)
    assert_equal(exported, [0, 1, 2])
    assert not np.shares_memory(exported, np.from_dlpack(x))
    assert x.__dlpack_device__() == exported.__dlpack_device__()


def test_branches_masks_and_printing_work_under_grad(device, capsys):
    def f(x):
        print(x, f"{x[0]:.2f}")
        scale = float(xg.stop_gradient(x[0]))
        return xp.sum(x[x > 0]) * scale if x[0] > 0 else xp.sum(x)

    assert_equal(xg.grad(f)(on(device, [2.0, -1.0])), [2, 0])
    assert capsys.readouterr().out == "[ 2. -1.] 2.00\n"


def test_a_value_kept_from_a_finished_transform_is_a_constant(device):
    kept = []
    xg.grad(lambda x: kept.append(x * 2) or x)(on(device, 3.0))
    assert float(kept[0]) == 6
    assert_equal(xg.grad(lambda x: x * kept[0])(on(device, 1.0)), 6)


def test_only_one_element_converts_to_a_python_number(device):
    pair = xp.ones(2, device=device)
    for convert, error in [(bool, ValueError), (float, TypeError), (int, TypeError)]:
        with pytest.raises(error, match=r"\(2,\)"):
            convert(pair)
    assert [10, 20][xp.asarray(1, device=device)] == 20


@pytest.mark.parametrize("make", [xp.asarray, xg.nn.Param])
@pytest.mark.parametrize(
    ("name", "spelling"),
    [("detach", "xg.stop_gradient"), ("backward", "xg.grad"), ("at", "xp.scatter_add")],
)
def test_another_librarys_method_is_absent_and_names_ours(make, name, spelling):
    x = make(np.ones(2))
    with pytest.raises(AttributeError, match=rf"(?s)no \.{name}.*{spelling}"):
        getattr(x, name)
    assert name not in dir(x)
    assert "reshape" in dir(x)
