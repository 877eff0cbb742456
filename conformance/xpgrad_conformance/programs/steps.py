"""The steps of random programs. Each makes an array from two earlier ones, of any shapes.

A step keeps numbers near 1, and has a smooth gradient: at a kink, two sound roundings could part.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad_conformance.flows import TRACED, Flow

T = TypeVar("T")
#: Some suit vector loads and tiles, and the others leave a remainder.
SIZES = (1, 2, 3, 4, 5, 8, 16, 17, 40, 64)
#: Steps that enlarge an array keep it to about so many elements.
_MOST = 20_000


class Dice:
    """The choices within one step."""

    def __init__(self, seed: int, dtype: str, flow: Flow = TRACED) -> None:
        self.rng = np.random.RandomState(seed)
        #: That of the program, even when it is run in float64 to gauge its rounding.
        self.dtype = dtype
        self.flow = flow

    def pick(self, options: Sequence[T]) -> T:
        return options[self.rng.randint(len(options))]

    def coin(self) -> bool:
        return self.pick([False, True])

    def axis(self, x: Any) -> int:
        return self.pick(range(x.ndim))

    def size(self, others: int) -> int:
        """The length of a new axis, beside so many other elements."""
        return self.pick([n for n in SIZES if n == 1 or n * others <= _MOST])

    def window(self, x: Any) -> tuple[slice, ...]:
        def one(size: int) -> slice:
            start, step = self.pick(range(size)), self.pick([1, 1, 2, 3])
            part = slice(start, self.pick(range(start, size)) + 1, step)
            return self.pick([part, part, slice(None), slice(None, None, -step)])

        return tuple(map(one, x.shape))

    def rows(self, x: Any, count: int) -> Any:
        return xp.asarray(self.rng.randint(-len(x), len(x), count, np.int64), device=x.device)


Step = Callable[[Dice, Any, Any], Any]
STEPS: dict[str, Step] = {}


def _step(function: Step) -> Step:
    STEPS[function.__name__.lstrip("_")] = function
    return function


def filled(shape: Sequence[int], y: Any) -> Any:
    """The elements of `y`, repeated or cut to fill `shape`."""
    size = math.prod(shape)
    return xp.tile(y.reshape(-1), -(-size // y.size))[:size].reshape(tuple(shape))


def _matrix(x: Any) -> Any:
    return x.reshape(-1, x.shape[-1])


# Arithmetic


@_step
def _unary(dice: Dice, x: Any, y: Any) -> Any:
    functions: list[Callable[[Any], Any]] = [
        lambda x: xp.tanh(x) + 0.3 * x,
        lambda x: xp.exp(-x * x),
        lambda x: xp.log(1 + x * x),
        lambda x: x / xp.sqrt(2 + x**2),
        nn.gelu,
        nn.sigmoid,
    ]
    return dice.pick(functions)(x)


@_step
def _binary(dice: Dice, x: Any, y: Any) -> Any:
    other = filled([size if dice.coin() else 1 for size in x.shape][dice.axis(x) :], y)
    return dice.pick([xp.add, xp.subtract, xp.multiply, xp.logaddexp])(x, xp.sin(other))


@_step
def _outer(dice: Dice, x: Any, y: Any) -> Any:
    rows = x.reshape(-1, 1) if x.ndim > 2 else x[..., None]
    return rows * xp.cos(filled([dice.size(x.size)], y))


@_step
def _select(dice: Dice, x: Any, y: Any) -> Any:
    if dice.coin():
        return xp.where(x > 0.125, xp.tanh(x - 0.125) ** 2, 0)
    mask = xp.arange(x.shape[-1], device=x.device) % 3 == 0
    return xp.where(mask, x, filled(x.shape, y)) + xp.astype(mask, x.dtype)


@_step
def _cast(dice: Dice, x: Any, y: Any) -> Any:
    if dice.dtype == "float64":
        return xp.astype(xp.astype(x, xp.float32), x.dtype)
    wider = xp.float64 if dice.dtype == "float32" else xp.float32
    return xp.astype(xp.sin(xp.astype(x, wider)), x.dtype)


# Views and joins


@_step
def _permute(dice: Dice, x: Any, y: Any) -> Any:
    axes = tuple(dice.rng.permutation(x.ndim).tolist())
    moved = xp.permute_dims(x, axes)
    return moved * xp.permute_dims(xp.cos(x), axes) if dice.coin() else moved


@_step
def _reshape(dice: Dice, x: Any, y: Any) -> Any:
    rows = dice.pick([n for n in range(1, 65) if x.size % n == 0])
    return x.reshape(dice.pick([(rows, -1), (-1, rows), (1, -1, rows), (-1,)]))


@_step
def _flip(dice: Dice, x: Any, y: Any) -> Any:
    return xp.flip(x, axis=dice.axis(x))


@_step
def _roll(dice: Dice, x: Any, y: Any) -> Any:
    return xp.roll(x, dice.pick(range(-4, 5)), axis=dice.axis(x))


@_step
def _slice(dice: Dice, x: Any, y: Any) -> Any:
    return x[dice.window(x)]


@_step
def _join(dice: Dice, x: Any, y: Any) -> Any:
    other = filled(x.shape, y)[..., : dice.pick(SIZES)]
    if dice.coin() or x.size > _MOST:
        return xp.concat([other, x[..., ::2] * 0.5], axis=-1)
    return xp.pad(x, [(dice.pick([0, 1, 4]), dice.pick([0, 2])) for _ in x.shape])


@_step
def _gates(dice: Dice, x: Any, y: Any) -> Any:
    """The gradients of slices that tile an axis are one concatenation."""
    axis, count = dice.axis(x), dice.pick([2, 3, 4])
    moved = xp.moveaxis(x, axis, -1)
    if not (width := moved.shape[-1] // count):
        return x
    first, *rest = (moved[..., n * width : (n + 1) * width] for n in range(count))
    for part in rest:
        first = first * nn.sigmoid(part) + xp.tanh(part)
    return xp.moveaxis(first, -1, axis)


# Indices and writes


@_step
def _gather(dice: Dice, x: Any, y: Any) -> Any:
    return x[dice.rows(x, dice.size(x.size // len(x)))]


@_step
def _scatter(dice: Dice, x: Any, y: Any) -> Any:
    rows = dice.rows(x, 6)
    return xp.scatter_add(x, rows, filled(x[rows].shape, y))


@_step
def _write_view(dice: Dice, x: Any, y: Any) -> Any:
    x = x.copy()
    view = x.T if x.ndim == 2 and dice.coin() else x
    view = view[dice.window(view)]
    view *= xp.cos(filled(view.shape, y))
    return x


@_step
def _write_rows(dice: Dice, x: Any, y: Any) -> Any:
    x, rows = x.copy(), dice.rows(x, 4)
    x[rows] = filled(x[rows].shape, y)
    return x


# Reductions and products


@_step
def _reduce(dice: Dice, x: Any, y: Any) -> Any:
    function = dice.pick([xp.mean, xp.var, xp.max, xp.min])
    # In less than float64, which of two near elements is the greater is a matter of rounding.
    is_kinked = function in (xp.max, xp.min) and dice.dtype != "float64"
    axes = tuple(axis for axis in range(x.ndim) if dice.coin())
    reduced = function(xg.stop_gradient(x) if is_kinked else x, axis=axes, keepdims=True)
    return x - reduced if dice.coin() else reduced


@_step
def _by_rows(dice: Dice, x: Any, y: Any) -> Any:
    """Several reductions, each of which needs the last."""
    axis = dice.pick([-1, -1, dice.axis(x)])
    functions: list[Callable[[], Any]] = [
        lambda: nn.softmax(x, dim=axis),
        lambda: nn.log_softmax(x, dim=axis) / 4,
        lambda: nn.layer_norm(x, x.shape[-1], xp.cos(filled(x.shape[-1:], y)), eps=0.5),
        lambda: x * xp.mean(xp.sin(x), axis=0) - xp.mean(xp.cos(x), axis=-1, keepdims=True),
        lambda: xp.cumulative_sum(x, axis=axis) / x.shape[axis],
    ]
    return dice.pick(functions)()


@_step
def _long_sum(dice: Dice, x: Any, y: Any) -> Any:
    """Long enough to be cut into pieces."""
    shape, axis = dice.pick([((2, 9000), 1), ((4099, 4), 0), ((3, 1024, 5), 1)])
    return x + filled(x.shape[-1:], xp.mean(xp.sin(filled(shape, y)), axis=axis))


@_step
def _product(dice: Dice, x: Any, y: Any) -> Any:
    batch = x.shape[:-2] if dice.coin() else ()
    inner = x.shape[-1]
    columns = dice.size(max(x.size // inner, inner * math.prod(batch)))
    by_rows = dice.coin()
    other = xp.tanh(filled((*batch, *(inner, columns)[:: 1 if by_rows else -1]), y))
    product = x @ (other if by_rows else other.mT)
    return xp.tanh(product / inner + filled([columns], y)) if dice.coin() else product / inner


# Solvers, spectra, orders and prefixes


def in_full(function: Callable[..., Any], x: Any, *others: Any) -> Any:
    """`function` in float32 or more."""
    wide = xp.result_type(x.dtype, xp.float32)
    return xp.astype(function(*(xp.astype(each, wide) for each in (x, *others))), x.dtype)


@_step
def _solve(dice: Dice, x: Any, y: Any) -> Any:
    n, batch = dice.pick([1, 2, 3, 3, 4, 7]), dice.pick([(), (), (3,)])
    linalg, order = xp.linalg, dice.rng.permutation(n).tolist()
    functions: list[Callable[[Any, Any], Any]] = [
        lambda a, b: linalg.solve(a[..., order, :], b),
        lambda a, b: linalg.inv(a[..., order, :]) @ b,
        lambda a, b: linalg.cholesky(a @ a.mT) @ b / 3,
        lambda a, b: xp.tanh(linalg.det(a[..., order, :] / 2))[..., None, None] * b,
        lambda a, b: linalg.slogdet(a).logabsdet[..., None, None] * b / n,
        lambda a, b: linalg.solve_ex(a[..., order, :], b).result,
        lambda a, b: linalg.inv_ex(a).result @ b,
        lambda a, b: linalg.cholesky_ex(a @ a.mT).result @ b / 3,
    ]
    a = xp.sin(filled((*batch, n, n), x)) / n + 2 * xp.eye(n, dtype=x.dtype, device=x.device)
    return in_full(dice.pick(functions), a, filled((*batch, n, dice.pick([1, 2])), y))


@_step
def _fourier(dice: Dice, x: Any, y: Any) -> Any:
    axis, fft = dice.axis(x), xp.fft
    n = x.shape[axis]
    functions: list[Callable[[Any], Any]] = [
        lambda x: fft.irfft(xp.exp(1j * xp.real(fft.rfft(x, axis=axis)) / n), n=n, axis=axis),
        lambda x: xp.imag(fft.fft(x * (1 + 2j), axis=axis)) / n,
        lambda x: xp.real(fft.ifftn(x + 1j * xp.cos(x))),
    ]
    return in_full(dice.pick(functions), x)


@_step
def _sort(dice: Dice, x: Any, y: Any) -> Any:
    """Between near elements, rounding would decide where the gradient goes."""
    axis, descending = dice.axis(x), dice.coin()
    count = dice.pick(range(min(x.shape[axis], 5))) + 1
    if dice.coin():
        keys = xp.asarray(dice.rng.randint(9, size=x.shape, dtype=np.int64), device=x.device)
        top = xp.top_k(keys, count, axis=axis).indices
        order = dice.pick([top, xp.argsort(keys, axis=axis, descending=descending)])
        return xp.take_along_axis(x, order, axis=axis)
    if dice.dtype == "float64":
        x = x + xp.asarray(dice.rng.normal(size=x.shape), device=x.device)
    else:
        x = xg.stop_gradient(x)
    top = xp.top_k(x, count, axis=axis).values
    return dice.pick([top, xp.sort(x, axis=axis, descending=descending)])


@_step
def _prefixes(dice: Dice, x: Any, y: Any) -> Any:
    axis = dice.axis(x)
    if dice.coin():
        return xp.cumulative_prod(1 + xp.sin(x) / max(x.shape[axis], 2), axis=axis)

    def compose(first: Any, second: Any) -> Any:
        """Each row is a slope and an offset."""
        slope, offset = first[:, 0] * second[:, 0], first[:, 1] * second[:, 0] + second[:, 1]
        return xp.stack([slope, offset], axis=1)

    rows = _matrix(x)[:7]
    maps = xp.stack([xp.cos(rows) / 2, filled(rows.shape, y)], axis=1)
    return dice.flow.associative_scan(compose, maps, reverse=dice.coin())[:, 1]


# Transforms


def _inner(dice: Dice, y: Any) -> Callable[[Any], Any]:
    """A function of one array, by a step that is not itself a transform."""
    step, seed = STEPS[dice.pick(PLAIN)], dice.pick(range(1000))
    return lambda x: xp.sin(step(Dice(seed, dice.dtype), x, y))


PLAIN = list(STEPS)


@_step
def _grad(dice: Dice, x: Any, y: Any) -> Any:
    # A second derivative must be smooth too, which that of `select` is not.
    def energy(x: Any) -> Any:
        return xp.sum(xp.sin(step(Dice(seed, dice.dtype), x, y)), dtype=xp.float64)

    step = STEPS[dice.pick(["unary", "binary", "permute", "slice", "gates", "by_rows", "product"])]
    seed = dice.pick(range(1000))
    return xp.tanh(xg.grad(energy)(x))


@_step
def _jvp(dice: Dice, x: Any, y: Any) -> Any:
    step = STEPS[dice.pick([name for name in PLAIN if name != "select"])]
    seed, tangent = dice.pick(range(1000)), xp.cos(filled(x.shape, y))
    out, slope = xg.jvp(lambda x: step(Dice(seed, dice.dtype), x, y), [x], [tangent])
    return out + xp.tanh(slope)


@_step
def _vmap(dice: Dice, x: Any, y: Any) -> Any:
    x = x if x.ndim > 1 else x[None]
    axis = dice.axis(x)
    # Each mapped call may enlarge its array, so there must be few.
    few = x[(slice(None),) * axis + (slice(4),)]
    return xg.vmap(_inner(dice, y), axis, dice.pick([0, -1]))(few)


@_step
def _checkpoint(dice: Dice, x: Any, y: Any) -> Any:
    return xg.checkpoint(_inner(dice, y))(x)


@_step
def _scan(dice: Dice, x: Any, y: Any) -> Any:
    """A recurrence with a carried value, its value of a step ago, a count, and stacked results."""
    xs = _matrix(x)[:12, :64]
    xs = xs.reshape(len(xs), 2, -1) if xs.shape[-1] % 2 == 0 and dice.coin() else xs
    width, multiplies, stacked = xs.shape[-1], dice.coin(), dice.pick(range(4))
    weight = xp.sin(filled((width, width) if multiplies else (width,), y))

    def body(carry: Any, row: Any) -> Any:
        now, before, count = carry
        mixed = now @ weight / width if multiplies else now * weight
        after = xp.tanh(0.5 * mixed + row - 0.25 * before)
        results = [after, now, before * row, row * xp.astype(count % 2, row.dtype)]
        return (after, now, count + 1), results[stacked]

    start = xp.cos(xs[0]), xp.zeros_like(xs[0]), xp.asarray(0, device=x.device)
    (last, before, _), ys = xg.scan(body, start, xs, reverse=dice.coin())
    return dice.pick([ys, ys + last, last - before])
