"""The steps of random programs that loop and branch, nested in each other and in transforms.

They work on a state of one shape, and on an integer `tag` that decides each path. Under `vmap`,
each element has its own. It depends on the state only in float64, where rounding cannot change it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import xpgrad as xg
from xpgrad import nn, random, xp
from xpgrad_conformance.flows import Flow
from xpgrad_conformance.programs.steps import PLAIN, STEPS, Dice, Step, filled, in_full

#: Some states fit a lane of one kernel, and the last two do not.
_STATES = ((1,), (3,), (2, 2), (4,), (3, 3), (2, 1, 3), (5, 7), (3, 67))
#: Their second derivatives are not smooth, or they enlarge even a small array.
_LEFT_OUT = ("select", "long_sum")


@dataclass(frozen=True)
class _Block:
    """A function from a state and a tag to a state. It is the same each time that it is traced."""

    kind: Kind
    seed: int
    dtype: str
    flow: Flow
    #: An array to close over.
    y: Any
    #: How many more levels may be nested in it.
    depth: int

    def __call__(self, x: Any, tag: Any) -> Any:
        if self.dtype == "float64":
            tag = tag + xp.astype(xp.floor(2.3 * xp.sin(x.reshape(-1)[0]) + 3.37), xp.int64)
        return self.kind(self, Dice(self.seed, self.dtype, self.flow), x, tag)

    def inner(self, dice: Dice) -> _Block:
        kinds = _NESTING if self.depth and dice.coin() else _STRAIGHT
        seed = dice.pick(range(1000))
        return replace(self, kind=dice.pick(kinds), seed=seed, depth=max(self.depth - 1, 0))


Kind = Callable[[_Block, Dice, Any, Any], Any]


# Straight code


def _plain(block: _Block, dice: Dice, x: Any, tag: Any) -> Any:
    step = STEPS[dice.pick([name for name in PLAIN if name not in _LEFT_OUT])]
    return 0.5 * (x + filled(x.shape, xp.sin(step(dice, x, block.y))))


def _lookup(block: _Block, dice: Dice, x: Any, tag: Any) -> Any:
    table = block.y.reshape(-1)
    return xp.sin(x) * xp.cos(table[tag % len(table)]) + 0.3 * x[tag % (2 * len(x)) - len(x)]


def _write(block: _Block, dice: Dice, x: Any, tag: Any) -> Any:
    x = x.copy()
    x[tag % len(x)] = xp.cos(x[-1] + filled(x.shape[1:], block.y))
    return x


def _noise(block: _Block, dice: Dice, x: Any, tag: Any) -> Any:
    key = random.fold_in(random.key(block.seed), tag)
    return x * xp.astype(random.uniform(key, x.shape, device=x.device), x.dtype)


# Branches


def _cond(block: _Block, dice: Dice, x: Any, tag: Any) -> Any:
    return block.flow.cond(tag % 3 == 1, block.inner(dice), block.inner(dice), x, tag // 2)


def _switch(block: _Block, dice: Dice, x: Any, tag: Any) -> Any:
    branches = [lambda x, tag: x, *(block.inner(dice) for _ in range(dice.pick([1, 2, 3])))]
    return block.flow.switch(tag % len(branches), branches, x, tag + 1)


def _guard(block: _Block, dice: Dice, x: Any, tag: Any) -> Any:
    """Where it is not taken, the first branch has a bad index and the root of a negative number."""
    row, inner = tag % (len(x) + 2), block.inner(dice)
    room = xp.astype(xp.sign(2 * (len(x) - row) - 1), x.dtype) * (1 + x * x)
    return block.flow.cond(row < len(x), lambda: inner(x[row] / xp.sqrt(room), tag), lambda: -x)


# Loops


def _while(block: _Block, dice: Dice, x: Any, tag: Any) -> Any:
    """One more step would read past the end of the table."""
    inner, steps, forgets = block.inner(dice), tag % dice.pick([2, 4, 5]), dice.coin()
    table = xp.sin(filled([4], block.y))

    def body(state: Any) -> Any:
        now, before, n = state
        after = inner(now, tag + n) - 0.25 * before * table[4 - steps + n]
        return after, xp.ones_like(now) if forgets else now, n + 1

    now, before, _ = block.flow.while_loop(lambda state: state[2] < steps, body, (x, xp.cos(x), 0))
    return dice.pick([now, now - 0.5 * before])


def _fori(block: _Block, dice: Dice, x: Any, tag: Any) -> Any:
    inner, bounds = block.inner(dice), dice.pick([(0, 3), (2, 3), (tag % 3, 3), (1, tag % 5)])
    return block.flow.fori_loop(*bounds, lambda i, x: inner(x, tag + i), x)


def _scan(block: _Block, dice: Dice, x: Any, tag: Any) -> Any:
    inner, reverse = block.inner(dice), dice.coin()
    tags = tag + xp.arange(dice.pick([1, 2, 3]), device=x.device)
    last, xs = block.flow.scan(lambda x, tag: (inner(x, tag), x), x, tags, reverse=reverse)
    return 0.5 * (last + xp.mean(xs, axis=0))


def _cells(block: _Block, dice: Dice, x: Any, tag: Any) -> Any:
    """A loop reads a cell, and a branch in it writes that."""
    inner, cell = block.inner(dice), nn.State(xg.stop_gradient(x))

    def write(x: Any) -> None:
        cell.value = xp.sin(cell + xg.stop_gradient(x))

    def body(i: Any, x: Any) -> Any:
        block.flow.cond((tag + i) % 2 == 0, write, lambda x: None, x)
        return inner(x * xp.cos(cell), tag)

    return block.flow.fori_loop(0, tag % 4, body, x) - 0.5 * cell


def _equation(block: _Block, dice: Dice, x: Any, tag: Any) -> Any:
    """Each step of the solver gains more than two digits."""
    flow, is_linear = block.flow, dice.coin()

    def iterate(residual: Callable[[Any], Any], start: Any) -> Any:
        return flow.fori_loop(0, 7, lambda _, z: z - residual(z), start)

    def solved(x: Any, y: Any) -> Any:
        def matvec(z: Any) -> Any:
            return z + xp.sin(x * y) * xp.roll(z, 1) / 256

        def f(z: Any) -> Any:
            return z - x + flow.cond(tag % 2 == 0, xp.sin, xp.cos, xp.roll(z, 1) + y) / 256

        if is_linear:
            return flow.custom_linear_solve(matvec, x, lambda a, b: iterate(lambda z: a(z) - b, b))
        return flow.custom_root(f, x, iterate)

    return in_full(solved, x, xp.sin(filled(x.shape, block.y)))


# Transforms


def _vmap(block: _Block, dice: Dice, x: Any, tag: Any, sizes: tuple[int, ...] = (1, 2, 3)) -> Any:
    inner, size = replace(block.inner(dice), kind=dice.pick(_PATHS)), dice.pick(sizes)
    xs = xp.sin(x + filled((size, *x.shape), block.y))
    tags = tag + xp.arange(size, device=x.device)
    mapped: list[Callable[[], Any]] = [
        lambda: block.flow.vmap(inner)(xs, tags),
        lambda: block.flow.vmap(lambda x: inner(x, tag))(xs),
        lambda: block.flow.vmap(lambda tag: inner(x, tag))(tags),
        lambda: block.flow.vmap(lambda x, tag: _slope(inner, x, tag))(xs, tags),
    ]
    return xp.mean(xp.sin(dice.pick(mapped)() + xs), axis=0)


def _slope(inner: _Block, x: Any, tag: Any) -> Any:
    return xp.tanh(xg.grad(lambda x: xp.sum(xp.sin(inner(x, tag)), dtype=xp.float64))(x))


def _grad(block: _Block, dice: Dice, x: Any, tag: Any) -> Any:
    return _slope(replace(block.inner(dice), kind=dice.pick(_PATHS), depth=0), x, tag)


def _jvp(block: _Block, dice: Dice, x: Any, tag: Any) -> Any:
    inner = replace(block.inner(dice), kind=dice.pick(_PATHS))
    out, slope = xg.jvp(lambda x: inner(x, tag), [x], [xp.cos(x)])
    return 0.5 * (out + xp.tanh(slope))


def _checkpoint(block: _Block, dice: Dice, x: Any, tag: Any) -> Any:
    return xg.checkpoint(replace(block.inner(dice), kind=dice.pick(_PATHS)))(x, tag)


_STRAIGHT: tuple[Kind, ...] = (_plain, _plain, _plain, _lookup, _write, _noise)
_PATHS: tuple[Kind, ...] = (_cond, _switch, _guard, _while, _fori, _scan, _cells, _equation)
_NESTING: tuple[Kind, ...] = (*_PATHS, _vmap, _grad, _jvp, _checkpoint)


def _as_step(kind: Kind, depth: int) -> Step:
    def step(dice: Dice, x: Any, y: Any) -> Any:
        state, closed = filled(dice.pick(_STATES), x), filled([dice.pick([2, 5, 150])], y)
        tag = xp.asarray(dice.pick(range(60)), device=x.device)
        seed = dice.pick(range(1000))
        return _Block(kind, seed, dice.dtype, dice.flow, closed, depth)(state, tag)

    return step


def _any_of(*kinds: Kind) -> Kind:
    return lambda block, dice, x, tag: dice.pick(kinds)(block, dice, x, tag)


CONTROL_FLOW: dict[str, Step] = {
    "branch": _as_step(_any_of(_cond, _switch, _guard), depth=1),
    "loop": _as_step(_any_of(_while, _while, _fori, _scan, _cells, _equation), depth=1),
    # The batches fill part of a vector of lanes, or more than one.
    "mapped_paths": _as_step(partial(_vmap, sizes=(2, 3, 9)), depth=1),
}
