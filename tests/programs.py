"""Seeded random programs that mix arithmetic, views, writes, reductions and products."""

import numpy as np

import xpgrad as xg
from xpgrad import xp

SIZES = [1, 2, 3, 5, 17, 40]


def _axis(rng, x):
    return int(rng.integers(x.ndim))


def _window(rng, x):
    def one(size):
        start = int(rng.integers(size))
        stop, step = int(rng.integers(start + 1, size + 1)), int(rng.choice([1, 1, 2, 3]))
        return slice(start, stop, step) if rng.random() < 0.8 else slice(None, None, -step)

    return tuple(one(size) for size in x.shape)


def _like(x, y):
    """The elements of y, repeated or cut to the shape of x."""
    return xp.tile(y.reshape(-1), -(-x.size // y.size))[: x.size].reshape(x.shape)


def _reshape(rng, x, y):
    rows = int(rng.choice([n for n in range(1, min(x.size, 64) + 1) if x.size % n == 0]))
    return x.reshape(rows, -1) if rng.random() < 0.7 else x.reshape(1, -1, rows)


def _reduce(rng, x, y):
    function = [xp.mean, xp.max, xp.min, xp.var][rng.integers(4)]
    axes = tuple(axis for axis in range(x.ndim) if rng.random() < 0.5)
    reduced = function(x, axis=axes, keepdims=True)
    return x - reduced if rng.random() < 0.5 else reduced


def _assign(rng, x, y):
    x, window = x.copy(), _window(rng, x)
    view = x[window]
    view *= xp.cos(_like(view, y))
    return x


def _indices(rng, x, count):
    return xp.asarray(rng.integers(-x.shape[0], x.shape[0], count), device=x.device)


def _write_rows(rng, x, y):
    x, rows = x.copy(), _indices(rng, x, 4)
    x[rows] = _like(x[rows], y)
    return x


def _product(rng, x, y):
    columns = int(rng.choice([1, 4, 33]))
    other = _like(xp.zeros((*x.shape[:-2], columns, x.shape[-1])), y)
    return x @ other.mT / x.shape[-1]


STEPS = [
    lambda rng, x, y: xp.tanh(x) + 0.3 * x,
    lambda rng, x, y: xp.exp(-x * x),
    lambda rng, x, y: x * xp.sin(_like(x, y)),
    lambda rng, x, y: x + _like(x[..., :1], y),
    lambda rng, x, y: xp.where(x > 0.123, x, 0.5 * _like(x, y)),
    lambda rng, x, y: xp.permute_dims(x, tuple(rng.permutation(x.ndim).tolist())),
    lambda rng, x, y: xp.flip(x, axis=_axis(rng, x)),
    lambda rng, x, y: xp.roll(x, int(rng.integers(-3, 4)), axis=_axis(rng, x)),
    lambda rng, x, y: xp.concat([x, x[..., :2] * 2], axis=-1),
    lambda rng, x, y: x[_window(rng, x)],
    lambda rng, x, y: x[_indices(rng, x, int(rng.choice(SIZES[:5])))],
    lambda rng, x, y: xp.scatter_add(x, rows := _indices(rng, x, 6), _like(x[rows], y)),
    _reshape,
    _reduce,
    _assign,
    _write_rows,
    _product,
]


def random_program(seed):
    """A function that gives a few arrays and a gradient, and its float64 arguments."""
    rng = np.random.default_rng(seed)
    shapes = [rng.choice(SIZES[: 7 - ndim], ndim) for ndim in rng.integers(1, 4, 2)]
    arguments = [rng.normal(size=shape) for shape in shapes]

    def forward(a, b):
        rng, values = np.random.default_rng(seed), [a, b]
        for _ in range(rng.integers(3, 10)):
            x, y = values[-int(rng.integers(1, 3))], values[rng.integers(len(values))]
            values.append(STEPS[rng.integers(len(STEPS))](rng, x, y))
        loss = sum(xp.sum(xp.sin(value + n)) for n, value in enumerate(values[-3:]))
        return loss, values[-2:]

    return xg.value_and_grad(forward, argnums=(0, 1), has_aux=True), arguments
