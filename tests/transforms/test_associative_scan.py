"""`associative_scan`: its order, its work and its errors."""

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import xp


def join(a, b):
    """Joins two spans of positions, and marks those that were not neighbours."""
    return a[0], xp.where(a[1] + 1 == b[0], b[1], -9)


def test_every_length_joins_neighbours_in_order_with_linear_work():
    for length in range(40):
        pairs = []

        def counted(a, b, pairs=pairs):
            pairs.append(len(a[0]))
            return join(a, b)

        first, last = xg.associative_scan(counted, (np.arange(length), np.arange(length)))
        assert type(first) is np.ndarray
        assert (first.tolist(), last.tolist()) == ([0] * length, [*range(length)])
        assert all(pairs) and sum(pairs) <= 2 * length and len(pairs) <= 2 * length.bit_length()


def test_a_negative_axis_counts_from_the_end_of_each_leaf(maybe_jit):
    def sums(*elems):
        return xg.associative_scan(lambda a, b: [*map(xp.add, a, b)], elems, True, -1)

    row, rows = maybe_jit(sums)(np.ones(3), np.ones((2, 3)))
    assert (row.tolist(), rows.tolist()) == ([3, 2, 1], [[3, 2, 1]] * 2)


def test_fn_may_write_to_its_arguments():
    def add(a, b):
        a += b
        return a

    x = xp.ones(5)
    assert xg.associative_scan(add, x).tolist() == [1, 2, 3, 4, 5]
    assert x.tolist() == [1] * 5


@pytest.mark.parametrize(
    ("fn", "elems", "error", "message"),
    [
        (lambda a, b: xp.sum(a + b), np.ones(4), ValueError, r"fn has the shape \(\), not \(2,\)"),
        (xp.divide, np.arange(4), TypeError, "fn has the dtype float64, not int64"),
        (lambda a, b: None, np.ones(4), ValueError, "fn is None"),
        (lambda a, b: a[:1], (np.ones(4), np.ones(4)), ValueError, "the result of fn"),
        (xp.add, [1.0, 2.0], ValueError, "Stack the elements"),
        (xp.add, range(3), TypeError, "cannot slice a range"),
        (xp.add, (), ValueError, "one length, got none"),
        (np.ones(3), xp.add, TypeError, "takes a function"),
    ],
)
def test_misuse(fn, elems, error, message):
    with pytest.raises(error, match=message):
        xg.associative_scan(fn, elems)
