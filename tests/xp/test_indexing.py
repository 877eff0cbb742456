"""Indexing, assignment and views, against NumPy."""

import math

import numpy as np
import pytest
from helpers import assert_equal, on
from hypothesis import HealthCheck, given, settings, strategies as st
from hypothesis.extra import numpy as hnp

import xpgrad as xg
from xpgrad import xp

quick = settings(
    max_examples=80,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
shapes = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)


def numbered(shape):
    return np.arange(1.0, 1 + math.prod(shape)).reshape(shape)


@st.composite
def keys(draw, shape):
    """Any mix of the kinds of index. A few do not fit, and must raise as they do in NumPy."""
    key, axis = [], 0
    while axis < len(shape) and draw(st.integers(0, 5)):
        size = shape[axis]
        kind = draw(st.sampled_from(["slice", "array", "int", "mask", "new", "bool", "..."]))
        positions = st.integers(-size, size - 1) if size else st.just(0)
        width = 1
        if kind == "slice" or (not size and kind in ("int", "array")):
            key.append(draw(st.slices(size + 1)))
        elif kind == "int":
            key.append(draw(positions))
        elif kind == "array":
            like = st.sampled_from([(), (2,), (1,), (3, 1), (3, 2), (0,)])
            key.append(draw(hnp.arrays(np.int64, like, elements=positions)))
        elif kind == "mask":
            width = draw(st.integers(1, len(shape) - axis))
            key.append(draw(hnp.arrays(bool, shape[axis : axis + width])))
        elif kind == "..." and not any(item is ... for item in key):
            key.append(...)
            width = draw(st.integers(0, len(shape) - axis))
        else:
            key.append(draw(st.booleans()) if kind == "bool" else None)
            width = 0
        axis += width
    return tuple(key)


def draw_case(data, device):
    """An array and a key that NumPy accepts, or None once both have refused the key."""
    host = numbered(data.draw(shapes))
    key = data.draw(keys(host.shape))
    try:
        host[key]
    except IndexError:
        with pytest.raises(IndexError):
            xp.asarray(host, device=device)[xg.to_device(key, device)]
        return None
    return host, key


@quick
@given(data=st.data())
def test_reading_and_its_gradient(device, data):
    if case := draw_case(data, device):
        host, key = case
        x, there = xg.to_device(case, device)
        part, pullback = xg.vjp(lambda x: x[there], x)
        assert_equal(part, host[key])
        cotangent, expected = numbered(np.shape(host[key])), np.zeros(host.size)
        np.add.at(expected, np.ravel(host[key]).astype(int) - 1, cotangent.ravel())
        assert_equal(pullback(on(device, cotangent))[0], expected.reshape(host.shape))


@quick
@given(data=st.data())
def test_assignment_and_its_gradient(device, data):
    def assigned(x, new, key):
        x = x.copy()
        x[key] = new
        return x

    if case := draw_case(data, device):
        host, key = case
        shape = np.shape(host[key])
        new = -numbered(shape[data.draw(st.integers(0, len(shape))) :])
        expected = assigned(host, new, key)
        x, given, there = xg.to_device((host, new, key), device)
        result, pullback = xg.vjp(lambda x, new: assigned(x, new, there), x, given)
        assert_equal(result, expected)
        # Each element of the result says by its number where it came from.
        by_x, by_new = pullback(x)
        assert_equal(by_x, np.where(expected > 0, host, 0))
        assert_equal(by_new, np.reshape([host[expected == n].sum() for n in new.flat], new.shape))


@quick
@given(data=st.data())
def test_views_and_writes_in_any_order(device, data):
    host = numbered(data.draw(hnp.array_shapes(max_dims=3, min_side=2, max_side=4)))
    pairs = [(host, xp.asarray(host, device=device))]
    for step in range(1, 9):
        theirs, ours = pairs[data.draw(st.integers(0, len(pairs) - 1))]
        action = data.draw(st.sampled_from(["index", "permute", "flip", "assign", "add"]))
        key = data.draw(hnp.basic_indices(theirs.shape, allow_newaxis=True))
        if action == "index":
            part = theirs[key]
            pairs.append((part if isinstance(part, np.ndarray) else np.array(part), ours[key]))
        elif action == "permute":
            axes = data.draw(st.permutations(range(theirs.ndim)))
            pairs.append((theirs.transpose(axes), xp.permute_dims(ours, axes)))
        elif action == "flip" and theirs.ndim:
            pairs.append((np.flip(theirs), xp.flip(ours)))
        elif action == "assign":
            theirs[key] = ours[key] = -step
        else:
            theirs[key] += 100 * step
            ours[key] += 100 * step
    for theirs, ours in pairs:
        assert_equal(ours, theirs)


def test_of_repeated_writes_the_last_wins_and_gets_the_gradient(device, maybe_jit):
    def f(values):
        x = xp.zeros(2)
        x[[0, 0]] = values
        return xp.sum(x)

    value, gradient = maybe_jit(xg.value_and_grad(f))(on(device, [3.0, 4.0]))
    assert_equal(value, 4)
    assert_equal(gradient, [0, 1])


def test_an_augmented_write_to_repeated_positions_counts_once(device):
    x = xp.zeros(3, device=device)
    x[[0, 0, 2]] += 1
    assert_equal(x, [1, 0, 1])


@pytest.mark.parametrize("bad", [3, -4])
def test_an_index_out_of_range_is_named_with_its_axis_and_size(device, maybe_jit, bad):
    def write(x, i):
        x[:, i] = 0.0
        return x

    x = on(device, numbered((2, 3)))
    for f, expected in [(lambda x, i: x[:, i], [[1, 3], [4, 6]]), (write, [[0, 2, 0], [0, 5, 0]])]:
        f = maybe_jit(f)
        with pytest.raises(IndexError, match=rf"{bad} .* axis 1 .* size 3 \(test_indexing\.py"):
            f(xp.asarray(x), on(device, [0, bad]))
        assert_equal(f(xp.asarray(x), on(device, [0, -1])), expected)


@pytest.mark.parametrize("key", [3, (0, 0), 1.0, [0.5], "a", [True, False], (..., ...)], ids=repr)
def test_a_bad_key_raises_and_changes_nothing(device, key):
    x = xp.ones(3, device=device)
    with pytest.raises(IndexError):
        x[key]
    with pytest.raises(IndexError):
        x[key] = 0.0
    assert_equal(x, [1, 1, 1])


def test_a_value_of_the_wrong_shape_raises(device):
    with pytest.raises(ValueError, match=r"\(3,\).*\(2,\)"):
        xp.ones(3, device=device)[1:] = [1.0, 2.0, 3.0]


def test_indices_and_values_on_the_host_are_refused(other_device):
    x = xp.ones(3, device=other_device)
    with pytest.raises(xg.DeviceMismatchError):
        x[np.array([0])]
    with pytest.raises(xg.DeviceMismatchError):
        x[:1] = np.zeros(1)
    x[[0, np.int64(1)]] = np.float32(2)
    assert_equal(x, [2, 2, 1])


def test_a_computed_integer_gives_a_view(device, maybe_jit):
    def f(x):
        rows = x * 1
        rows[xp.argmax(x[:, 0])][1] = 0
        for i in xp.arange(2):
            row, element = rows[i], rows[i, 0]
            row *= i + 1
            element += 100
        return rows

    x = on(device, [[1.0, 2], [3, 4]])
    assert_equal(xg.vjp(maybe_jit(f), x)[0], [[1, 2], [6, 0]])
    assert_equal(maybe_jit(xg.grad(lambda x: f(x).sum()))(x), [[1, 1], [2, 0]])
