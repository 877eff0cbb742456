"""What `jit` traces and what it holds static, and how trees and arrays go in and out."""

import collections
import copy
import dataclasses
import enum
import functools
import math
import pickle
import types

import numpy as np
import pytest
from jitting import listed, on
from numpy.testing import assert_allclose, assert_array_equal

import xpgrad as xg
from xpgrad import nn, xp

Pair = collections.namedtuple("Pair", "first second")
Mode = enum.Enum("Mode", "ADD SUBTRACT")


@dataclasses.dataclass
class Batch:
    x: object
    scale: float
    name: str = "batch"


class Interval:
    def __init__(self, low, high, closed):
        self.low, self.high, self.closed = low, high, closed


xg.tree.register(
    Interval,
    lambda node: ([(node.low, node.high)], node.closed),
    lambda closed, children: Interval(*children[0], closed),
)


def counted(f):
    """`f` jitted, with a list that grows by one at each trace: twice for a kind of call."""
    traces = []

    @functools.wraps(f)
    def traced(*args, **kwargs):
        traces.append(None)
        return f(*args, **kwargs)

    return xg.jit(traced), traces


@pytest.fixture
def doubled():
    """A new one for each test: shared, it would warn of their many traces."""
    return xg.jit(decorated.__wrapped__)


@xg.jit
def decorated(x):
    """Twice x."""
    return 2 * x


def test_new_numbers_in_arrays_and_floats_do_not_retrace(device):
    f, traces = counted(lambda x, scale: x * scale)
    for scale in [2.0, -0.5, 3.0, math.inf]:
        assert listed(f(on(device, [1, scale]), scale)) == [scale, scale * scale]
    assert len(traces) == 2


def test_numpy_integers_and_bools_are_traced(device):
    f, traces = counted(lambda x, i, flip: xp.where(flip, -x[i], x[i]))
    x = on(device, [5, 6, 7])
    assert listed(f(x, np.int64(0), np.True_)) == -5
    assert listed(f(x, np.int64(-1), np.False_)) == 7
    assert len(traces) == 2
    assert listed(f(x, np.int8(-1), np.False_)) == 7
    assert listed(f(x, np.uint64(1), np.False_)) == 6


def test_an_unsigned_scalar_beyond_int64_does_not_wrap(device):
    f = xg.jit(lambda x, n: x + n)
    assert listed(f(on(device, [0]), np.uint64(1))) == [1]
    assert listed(f(on(device, [0]), np.uint64(2**63))) == [2.0**63]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_traced_scalars_are_weak(device, dtype):
    def f(x, s, n):
        return xp.multiply(x, s * s + 1), xp.add(x, n)

    arguments = on(device, [1, 2], dtype), 0.5, np.int64(3)
    for got, wanted in zip(xg.to_numpy(xg.jit(f)(*arguments)), xg.to_numpy(f(*arguments))):
        assert_array_equal(got, wanted, strict=True)


def test_a_traced_float_keeps_all_its_digits(device):
    assert listed(xg.jit(lambda x, s: x + s)(on(device, 0), 0.1)) == 0.1


def test_a_traced_integer_that_does_not_fit_raises_as_a_plain_one_does(device, maybe_jit):
    f = maybe_jit(lambda x, n: xp.add(x, n))
    assert listed(f(on(device, [1], np.int8), np.int64(100))) == [101]
    with pytest.raises(OverflowError, match="300"):
        f(on(device, [1], np.int8), np.int64(300))


def test_arithmetic_on_scalars_alone_gives_a_scalar():
    f = xg.jit(lambda a, b: (a * b + 1, a < b))
    for a, b in [(2.0, 3.0), (5.0, 4.0)]:
        value, less = f(a, b)
        assert isinstance(value, float)
        assert (value, less) == (a * b + 1, a < b)


def test_static_values_are_told_apart_even_when_equal():
    f, traces = counted(lambda value: repr(value))
    values = [1, True, "1", b"1", None, Mode.ADD, (1,), [1], slice(1)]
    for value in values * 2:
        assert f(value) == repr(value)
    assert len(traces) == 2 * len(values)


def test_ints_decide_shapes_and_loops(device):
    @xg.jit
    def f(x, n, axis):
        for _ in range(n):
            x = x + 1
        return x.sum(axis=axis)

    x = on(device, [[0, 0, 0]])
    assert [listed(f(x, *rest)) for rest in [(1, 0), (2, 0), (2, 1)]] == [[1] * 3, [2] * 3, [6]]


def test_each_shape_dtype_and_device_has_its_own_trace(other_device):
    f, traces = counted(lambda x: x + x)
    arrays = [on("cpu", [1]), on("cpu", [[1]]), on("cpu", [1], np.int64), on(other_device, [1])]
    for x in arrays * 2:
        assert xg.device_of(f(x)) == xg.device_of(x)
        assert_array_equal(xg.to_numpy(f(x)), 2 * xg.to_numpy(x), strict=True)
    assert len(traces) == 2 * len(arrays)


def test_keywords_go_by_name(device):
    f = xg.jit(lambda a, b=10.0, *, self=1.0: (a - b) * self)
    one, five = on(device, 1), on(device, 5)
    for _ in range(2):
        assert listed(f(one)) == -9
        assert listed(f(a=one, b=five)) == -4
        assert listed(f(b=one, a=five)) == 4
        assert listed(f(one, self=five)) == -45


def test_trees_go_in_and_come_out(device):
    @xg.jit
    def f(tree):
        batch, pair = tree["batch"], tree["pair"]
        total = Batch(batch.x * batch.scale, 1.5, batch.name)
        return [total, Pair(pair.second[0], pair.first), {"none": None, "count": 3}]

    for n in [1.0, 2.0]:
        pair = Pair(on(device, -n), [on(device, n, np.int32)])
        batch, pair, rest = f({"batch": Batch(on(device, [n]), n, "mine"), "pair": pair})
        assert (listed(batch.x), batch.scale, batch.name) == ([n * n], 1.5, "mine")
        assert (listed(pair.first), listed(pair.second)) == (n, -n)
        assert rest == {"none": None, "count": 3}


def test_the_order_of_a_dict_is_part_of_its_structure():
    f = xg.jit(lambda d: xp.stack(list(d.values())))
    one, two = np.array(1), np.array(2)
    assert listed(f({"a": one, "b": two})) == [1, 2]
    assert listed(f({"b": two, "a": one})) == [2, 1]


def test_equal_keys_of_different_types_are_told_apart():
    f = xg.jit(lambda d: repr(list(d)))
    assert [f({key: None}) for key in (1, True, 1.0)] == ["[1]", "[True]", "[1.0]"]


def test_a_registered_type_is_a_tree_and_its_extra_is_static():
    f = xg.jit(lambda i: Interval(i.low, i.high + (1 if i.closed else 0), False))
    for closed, high in [(True, 6), (False, 5), (True, 6)]:
        assert f(Interval(np.array(0), np.array(5), closed)).high == high


def test_a_tree_that_contains_itself_is_refused(doubled):
    tree = [np.ones(1)]
    tree.append(tree)
    with pytest.raises(ValueError, match="contains itself"):
        doubled(tree)


class Slotted:
    __slots__ = ("factor",)


@pytest.mark.parametrize("make", [types.SimpleNamespace, Slotted])
def test_a_settings_object_is_read_again_when_it_changes(make):
    f, settings = xg.jit(lambda x, settings: x * settings.factor), make()
    for settings.factor in [2, 3.0, 2]:
        assert f(np.array(1.0), settings) == settings.factor


@pytest.mark.parametrize("make", [set, collections.deque, bytearray, collections.Counter])
def test_a_collection_that_is_no_tree_is_read_again_when_it_changes(make):
    f, items = xg.jit(lambda x, items: x * len(items)), make([1, 2])
    assert f(np.array(1.0), items) == 2
    items.clear()
    assert f(np.array(1.0), items) == 0


def test_a_function_that_changes_a_static_argument_does_so_in_every_call():
    @xg.jit
    def f(x, log):
        log.used = True
        return x + 1

    log = types.SimpleNamespace()
    for _ in range(3):
        log.used = False
        f(np.array(0), log)
        assert log.used


class Record(dict):
    pass


@pytest.mark.parametrize(
    "hide",
    [
        lambda x: types.SimpleNamespace(x=x),
        lambda x: types.SimpleNamespace(xs=[x]),
        lambda x: Record(x=x),
        lambda x: collections.deque([x]),
    ],
)
def test_arrays_hidden_in_what_is_no_tree_are_refused(hide):
    with pytest.raises(xg.TraceError, match=r"tree\.register"):
        xg.jit(lambda hidden: 0)(hide(np.ones(2)))
    with pytest.raises(xg.TraceError, match=r"tree\.register"):
        xg.jit(hide)(np.ones(2))


def test_functions_are_static_arguments():
    f = xg.jit(lambda g, x: g(x))
    assert [f(g, np.array(-2.0)) for g in (xp.abs, xp.square, xp.abs)] == [2, 4, 2]


def test_results_are_native_unless_an_argument_is_an_array(doubled, device):
    x = on(device, [1, 2])
    for _ in range(2):
        assert type(doubled(x)) is type(x)
        assert type(xg.jit(xp.sum)(x)) is type(x)
        assert type(doubled(xp.asarray(x))) is xg.Array
        assert listed(doubled(xp.asarray(x)[::-1])) == [4, 2]


def test_new_arrays_go_to_the_device_of_the_arguments(device):
    f = xg.jit(lambda key, x: xp.ones(2))
    assert xg.device_of(f(xg.random.key(0), on(device, 0))) == device
    assert xg.device_of(f(xg.random.key(0), None)) == "cpu"


def test_a_function_may_compute_nothing(doubled, device):
    assert xg.jit(lambda: None)() is None
    assert xg.jit(lambda x: (x.shape, "text", 2.5))(on(device, [1])) == ((1,), "text", 2.5)
    assert listed(doubled(on(device, np.ones((2, 0))))) == [[], []]


def test_results_are_never_overwritten(doubled, device):
    results = [doubled(on(device, [n])) for n in range(5)]
    assert [listed(result) for result in results] == [[2 * n] for n in range(5)]


@pytest.mark.parametrize("wrap", [lambda x: x, xp.asarray], ids=["native", "Array"])
def test_results_alias_neither_arguments_nor_constants_nor_each_other(device, wrap):
    constant, state = on(device, [7, 8]), nn.State(on(device, [5, 6]))

    @xg.jit
    def f(x):
        y = x + 1
        return x, x, x[:], y, y, y.reshape(2), constant, state.value

    x = wrap(on(device, [1, 2]))
    wanted = [[1, 2]] * 3 + [[2, 3]] * 3 + [[7, 8], [5, 6]]
    for _ in range(2):
        for result, values in zip(f(x), wanted, strict=True):
            assert listed(result) == values
            result[0] = -1
    assert (listed(x), listed(constant), listed(state)) == ([1, 2], [7, 8], [5, 6])


def test_returned_containers_are_new_in_each_call():
    f = xg.jit(lambda: {"items": [1], "tags": {1}})
    f()["items"].append(2)
    f()["tags"].add(2)
    assert f() == {"items": [1], "tags": {1}}


def test_an_argument_changed_in_place_is_read_again(doubled, device):
    x = on(device, [1, 2])
    before = doubled(x)
    x[0] = 10
    assert (listed(before), listed(doubled(x))) == ([2, 4], [20, 4])


@pytest.mark.parametrize(
    "view",
    [lambda x: x.T[:3, :], lambda x: x[::2, ::2], lambda x: x[:3, 1:4], lambda x: x[2::-1, 2::-1]],
)
def test_strided_arguments(device, view):
    f, host = xg.jit(lambda x: (x @ x.T, x * 2)), np.arange(25.0).reshape(5, 5)
    f(on(device, view(host)))
    product, twice = xg.to_numpy(f(view(on(device, host))))
    assert_array_equal(product, view(host) @ view(host).T)
    assert_array_equal(twice, 2 * view(host))


class Subclass(np.ndarray):
    def reshape(self, *shape):
        raise AssertionError("The subclass was not left behind")


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: np.frombuffer(x.tobytes()).reshape(x.shape),
        lambda x: np.frombuffer(b" " + x.tobytes(), offset=1).reshape(x.shape),
        lambda x: np.broadcast_to(x[0], x.shape),
        np.asfortranarray,
        lambda x: x.view(Subclass),
    ],
    ids=["swapped", "read-only", "unaligned", "broadcast", "fortran", "subclass"],
)
@pytest.mark.parametrize("compiles", [True, False])
def test_unusual_numpy_arrays(make, compiles, monkeypatch):
    if not compiles:
        monkeypatch.setattr(xg.devices()[0].backend, "compile", lambda task: None)
    f, plain = xg.jit(lambda x: (x, x.reshape(-1) * 3)), np.arange(6.0).reshape(2, 3)
    f(plain)
    same, tripled = f(make(plain))
    assert type(same) is type(tripled) is np.ndarray
    assert same.flags.writeable
    assert_array_equal(same, np.array(make(plain), np.float64), strict=True)
    assert_array_equal(tripled, 3 * same.ravel())


def test_a_masked_array_is_refused_even_after_a_plain_one(doubled):
    doubled(np.ones(2))
    with pytest.raises(TypeError, match="mask"):
        doubled(np.ma.array(np.ones(2), mask=[True, False]))


def test_an_unsupported_dtype_is_refused(doubled):
    with pytest.raises(TypeError, match="dtype"):
        doubled(np.array(["a"]))


def test_it_looks_and_pickles_like_its_function():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Twice x.")
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    for clone in [pickle.loads(pickle.dumps(xg.jit(xp.exp))), copy.deepcopy(xg.jit(xp.exp))]:
        assert_allclose(clone(np.array(1.0)), math.e, rtol=1e-15)


def test_it_takes_a_function():
    with pytest.raises(TypeError, match=r"jit\(f\)\(x\)"):
        xg.jit(np.ones(2))
