"""Primitives that take their positions from an array: gather, scatter, sort, and the check."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xpgrad.core import dtypes
from xpgrad.core.backend import Backend, Native
from xpgrad.core.composite import Decomposition
from xpgrad.core.errors import user_line
from xpgrad.core.primitive import Primitive, Pullback, unstaged
from xpgrad.core.values import PRIMITIVES, Concrete, Derivatives, Flags, Params, Value, Values
from xpgrad.ops.accumulation import accurate_scatter, scatter_drifts
from xpgrad.ops.elementwise import mul_no_nan, select
from xpgrad.ops.linear import LinearOp, Movement, full, with_batch_dim, zeros_like
from xpgrad.ops.movement import broadcast, cast, iota, permute, reshape


class Bounds(NamedTuple):
    """The range that some integers must lie in, ends included, and the error if one does not."""

    low: int
    high: int
    error: type[Exception]
    #: Has `{}` where the offending integer goes.
    message: str

    def enforce(self, least: int, greatest: int, line: str | None = None) -> None:
        if least < self.low or greatest > self.high:
            offender = greatest if greatest > self.high else least
            raise self.error(f"{self.message.format(offender)} ({line or user_line()}).")


def _check(lib: Backend, x: Native, *, bounds: Bounds) -> Native:
    if all(x.shape):  # A batch may be empty.
        bounds.enforce(int(lib.xp.min(x)), int(lib.xp.max(x)))
    return x


check_p = Primitive("check", lambda x, *, bounds: (x.shape, x.dtype), _check)
check_p.can_raise = check_p.pointwise = True


def check(x: Value, bounds: Bounds) -> Value:
    """The int64 array `x`, once it is known to lie within `bounds`."""
    if x.size and bounds.low > bounds.high:  # Nothing can, so there is no safe value to go on with.
        raise bounds.error(f"{bounds.message.format('any')} ({user_line()}).")
    return check_p(x, bounds=bounds) if x.size else x


# Below, positions are a 1-d int64 array, already checked, into the first axis.


def _gather(lib: Backend, x: Native, positions: Native) -> Native:
    return lib.xp.take(x, positions, axis=0)


def _gather_transpose(index: int, x: Value, positions: Value) -> Pullback:
    shape = x.shape
    return lambda g: scatter_add(full(shape, 0, g.dtype, g.device), positions, g)


def _one_table(x: Value, positions: Value) -> tuple[Value, Value]:
    """Stacks the batch of `x` into one table, and offsets each element's positions into it."""
    size, count, *row = x.shape
    starts = iota(positions.shape, 0, gather_p.place([x, positions], {})) * count
    return reshape(x, (size * count, *row)), reshape(starts + positions, (positions.size,))


class _Gather(Movement):
    def batched(self, size: int, args: Values, mapped: Flags, params: Params) -> Value:
        x, positions = args
        if not mapped[1]:
            swap = (1, 0, *range(2, x.ndim))
            return permute(gather(permute(x, swap), positions), swap)
        table, flat = _one_table(*args) if mapped[0] else (x, reshape(positions, (positions.size,)))
        return reshape(gather(table, flat), positions.shape + table.shape[1:])


gather_p = _Gather(
    "gather",
    lambda x, positions: (positions.shape + x.shape[1:], x.dtype),
    _gather,
    _gather_transpose,
)


def _scatter(name: str) -> Callable[..., Native]:
    """A scatter in the standard's functions, which include no assignment to positions."""

    def scatter(lib: Backend, x: Native, positions: Native, rows: Native) -> Native:
        xp = lib.xp
        combine, count = getattr(xp, name), positions.shape[0]

        def by_row(mask: Native) -> Any:
            return xp.reshape(mask, (-1, *(1,) * (x.ndim - 1)))

        order = xp.argsort(positions, stable=True)
        positions, rows = xp.take(positions, order), xp.take(rows, order, axis=0)
        # A doubling scan leaves the total of each run of equal positions in its last row.
        # Differences of a cumulative sum would be shorter, but lose small terms.
        step = 1
        while step < count:
            same = by_row(positions[step:] == positions[:-step])
            later = rows[step:, ...]
            merged = xp.where(same, combine(later, rows[:-step, ...]), later)
            rows = xp.concat([rows[:step, ...], merged])
            step *= 2
        wanted = xp.arange(x.shape[0], dtype=positions.dtype, device=lib.native_device)
        last = xp.clip(xp.searchsorted(positions, wanted, side="right") - 1, 0, None)
        hit = by_row(xp.take(positions, last) == wanted)
        return xp.where(hit, combine(x, xp.take(rows, last, axis=0)), x)

    return scatter


def _scatter_batched(op: Primitive, x: Value, positions: Value, rows: Value) -> Value:
    table, flat = _one_table(x, positions)
    return (
        reshape(op(table, flat, reshape(rows, flat.shape + x.shape[2:])), x.shape)
        if rows.size
        else x
    )


def _scatter_add_transpose(index: int, x: Value, positions: Value, rows: Value) -> Pullback:
    return (lambda g: g) if index == 0 else lambda g: gather_p(g, positions)


class _ScatterAdd(LinearOp):
    def evaluate(self, args: Sequence[Any], params: Params) -> Concrete:
        in_turn = super().evaluate
        if not scatter_drifts(args[2]) or self.name in self.place(args, params).backend.overrides:
            return in_turn(args, params)
        with unstaged():
            return accurate_scatter(lambda *xs: in_turn(xs, params), *args).concrete(self.name)


scatter_add_p: LinearOp = _ScatterAdd(
    "scatter_add",
    lambda x, positions, rows: (x.shape, x.dtype),
    _scatter("add"),
    _scatter_add_transpose,
    lambda *args: _scatter_batched(scatter_add_p, *args),
)


class _ScatterMax(Primitive):
    """Ties share the derivative equally."""

    @staticmethod
    def _share(index: int, out: Value, x: Value, positions: Value, rows: Value) -> Value:
        counting = dtypes.promote(x.dtype, dtypes.float32)
        stays, wins = cast(x.eq(out), counting), cast(rows.eq(gather(out, positions)), counting)
        ties = scatter_add(stays, positions, wins)
        return cast(wins / gather(ties, positions) if index else stays / ties, x.dtype)

    def jvp(self, tangents: Derivatives, out: Value, args: Values, params: Params) -> Value:
        of_x, of_rows = (
            zeros_like(args[n])
            if (t := tangents[n]) is None
            else mul_no_nan(t, self._share(n, out, *args))
            for n in (0, 2)
        )
        return scatter_add(of_x, args[1], of_rows)

    def vjp(self, index: int, out: Value, args: Values, params: Params) -> Pullback:
        return lambda g: mul_no_nan(
            gather(g, args[1]) if index else g, self._share(index, out, *args)
        )


#: No operand holds a NaN, which a GPU's atomic maximum would skip.
scatter_max_p: Primitive = _ScatterMax(
    "scatter_max",
    lambda x, positions, rows: (x.shape, x.dtype),
    _scatter("maximum"),
    lambda *args: _scatter_batched(scatter_max_p, *args),
)


def last_writers(x: Value, positions: Value) -> Value:
    """For each row of `x`, the index of the last of `positions` that names it, or else -1."""
    unwritten = full(x.shape[:1], -1, dtypes.int64, x.device)
    return scatter_max_p(unwritten, positions, iota(positions.shape, 0, x.device))


def winners(x: Value, positions: Value) -> Value:
    """For each of `positions`, the index of the last one that names the same row of `x`."""
    shape = (positions.size, positions.size)
    if positions.size**2 > x.shape[0]:
        return gather(last_writers(x, positions), positions)
    same = broadcast(positions, shape).eq(broadcast(reshape(positions, (shape[0], 1)), shape))
    return PRIMITIVES["max"](select(same, iota(shape, 1, x.device), 0), axes=(1,))


def select_rows(mask: Value, chosen: Value, otherwise: Value | float) -> Value:
    """`select`, with one element of `mask` for each row."""
    column = reshape(mask, (mask.size, *(1,) * (chosen.ndim - 1)))
    return select(broadcast(column, chosen.shape), chosen, otherwise)


def _scatter_set(x: Value, positions: Value, rows: Value) -> Value:
    writers = last_writers(x, positions)
    return select_rows(writers >= 0, gather(rows, select(writers < 0, 0, writers)), x)


def _scatter_set_transpose(index: int, x: Value, positions: Value, rows: Value) -> Pullback:
    if index == 0:
        shape = rows.shape
        return lambda g: scatter_set(g, positions, full(shape, 0, g.dtype, g.device))
    if positions.size == 1:
        return lambda g: gather(g, positions)
    wins = winners(x, positions).eq(iota(positions.shape, 0, x.device))
    return lambda g: select_rows(wins, gather(g, positions), 0)


class _ScatterSet(Movement):
    def batched(self, size: int, args: Values, mapped: Flags, params: Params) -> Value:
        x, _, rows = (arg if has else with_batch_dim(arg, size) for arg, has in zip(args, mapped))
        if mapped[1]:
            return _scatter_batched(self, x, args[1], rows)
        swap = (1, 0, *range(2, x.ndim))
        return permute(scatter_set(permute(x, swap), args[1], permute(rows, swap)), swap)


#: `x` with `rows` at `positions`. Of several writes to one row the last wins, and it alone gets
#: the derivative.
scatter_set_p = _ScatterSet(
    "scatter_set",
    lambda x, positions, rows: (x.shape, x.dtype),
    Decomposition(_scatter_set),
    _scatter_set_transpose,
)


def scatter_set(x: Value, positions: Value, rows: Value) -> Value:
    return scatter_set_p(x, positions, rows) if rows.size else x


def gather(x: Value, positions: Value) -> Value:
    if not positions.size or not x.size:
        return full(positions.shape + x.shape[1:], 0, x.dtype, gather_p.place([x, positions], {}))
    return gather_p(x, positions)


def scatter_add(x: Value, positions: Value, rows: Value) -> Value:
    return scatter_add_p(x, positions, rows) if rows.size else x


#: Along the last axis: stable, with NaN last.
argsort_p = Primitive(
    "argsort",
    lambda x: (x.shape, dtypes.int64),
    lambda lib, x: lib.xp.argsort(x, axis=-1, stable=True),
)


def _top_k(lib: Backend, x: Native, *, k: int) -> Native:
    backwards = lib.run(argsort_p, [lib.xp.flip(x, axis=-1)], {})
    return (x.shape[-1] - 1) - lib.xp.flip(backwards, axis=-1)[..., :k]


#: The positions of the `k` greatest along the last axis: NaN first, and ties in their order.
top_k_p = Primitive("top_k", lambda x, *, k: ((*x.shape[:-1], k), dtypes.int64), _top_k)
