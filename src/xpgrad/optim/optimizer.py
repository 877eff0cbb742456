"""`Optimizer`: a rule, with its state in cells."""

from __future__ import annotations

import warnings
from typing import Any, TypeVar

from xpgrad import xp
from xpgrad.core.array import Array
from xpgrad.core.boundary import Call, boxed
from xpgrad.core.cells import Cell, State
from xpgrad.core.context import context
from xpgrad.core.errors import located, mismatch
from xpgrad.core.objects import TreeObject
from xpgrad.core.structure import Flat
from xpgrad.core.values import Value
from xpgrad.optim.rule import Rate, Rule, can_train, require
from xpgrad.placement import device_of
from xpgrad.transforms.differential import fitted, is_trained, leaf_value

Tree = TypeVar("Tree")


def _parameters(flat: Flat) -> dict[str, int]:
    """The position of each leaf that can be trained, by path."""
    return {
        name: position
        for position, (name, leaf, owned) in enumerate(zip(flat.names, flat.leaves, flat.owned))
        if can_train(leaf, owned)
    }


def _warn_of_lost_ties(flat: Flat) -> None:
    seen: dict[object, str] = {}
    for name, leaf in zip(flat.names, flat.leaves):
        if isinstance(leaf, Cell) and leaf._ancestor is not None and can_train(leaf, True):
            first = seen.setdefault(leaf._ancestor, name)
            if first != name:
                warnings.warn(
                    f"{first!r} and {name!r} are copies of one Param, moved in separate calls, so "
                    "their tie is lost. Move them in one: a, b = xg.to_device((a, b), device)",
                    stacklevel=3,
                )
                return


def _keep(cell: Cell, value: Value) -> None:
    if value.dtype is not cell.dtype:
        problem = f"The optimiser's state is {cell.dtype}, but this step makes it {value.dtype}"
        repair = "Cast them together: model, opt = xg.astype((model, opt), dtype)"
        raise TypeError(located(problem, repair))
    if value is not cell._read():
        cell._write(value)


class Optimizer(TreeObject):
    """Trains the parameters of `tree` by `rule`.

    It keeps no reference to `tree`: state is matched to parameters by path. Frozen parameters
    have state too, so they can be unfrozen later.
    """

    _sealed = ("shapes", "state")

    def __init__(self, tree: Any, rule: Rule) -> None:
        if not (hasattr(rule, "init") and hasattr(rule, "update")):
            repair = "Call the rule, as in optim.Optimizer(model, optim.adam(1e-3))."
            raise TypeError(located(f"Expected an update rule, got {rule!r}", repair))
        flat = Flat(tree)
        flat.refuse_hidden("The optimiser")
        _warn_of_lost_ties(flat)
        with Call((tree,)):
            params = {name: xp.asarray(flat.leaves[i]) for name, i in _parameters(flat).items()}
            if not params:
                repair = "Wrap a module's weights in nn.Param."
                raise ValueError(located("The optimiser was given nothing to train", repair))
            state = Flat(rule.init(params))
            cells = [State(leaf) for leaf in state.leaves]
        self.rule = rule
        self.shapes = {name: param.shape for name, param in params.items()}
        self.state = state.rebuild(cells)

    def update(self, tree: Tree, grads: Any) -> Tree:
        """Takes one step, and returns the updated tree.

        Cells are written in place, all of them or none. Plain arrays are replaced in the result.
        A gradient of None leaves its parameter, and the state for it, alone.
        """
        with Call((tree, grads)) as call:
            flat, cells = Flat(tree), Flat(self.state)
            positions = self._matched(flat)
            params = {name: xp.asarray(flat.leaves[i]) for name, i in positions.items()}
            if (here := device_of(self.state)) != (there := device_of(params)):
                raise mismatch(f"The optimiser is on {here} and its parameters on {there}")
            given = flat.align(grads, "the gradient")
            gradients = {
                name: Array(fitted(given[i], params[name]._read(), f"The gradient of {name!r}"))
                if given[i] is not None and is_trained(flat.leaves[i], flat.owned[i])
                else None
                for name, i in positions.items()
            }
            before = [Array(cell._read()) for cell in cells.leaves]
            updates, state = self.rule.update(gradients, cells.rebuild(before), params)
            for cell, new in zip(cells.leaves, cells.align(state, "the rule's state")):
                _keep(cell, leaf_value(new))

            leaves = [
                leaf if owned else boxed(leaf) for leaf, owned in zip(flat.leaves, flat.owned)
            ]
            for name, position in positions.items():
                if updates[name] is not None:
                    moved = xp.astype(params[name] + updates[name], params[name].dtype)
                    if isinstance(leaves[position], Cell):
                        leaves[position].value = moved
                    else:
                        leaves[position] = moved
            updated: Tree = call.result(flat.update(leaves))
            return updated

    def _matched(self, flat: Flat) -> dict[str, int]:
        positions = _parameters(flat)
        shapes = {
            name: tuple(getattr(flat.leaves[i], "shape", ())) for name, i in positions.items()
        }
        if shapes != self.shapes:
            then, now = self.shapes.get, shapes.get
            differences = [
                f"  {name!r}: {then(name, 'absent')} then, {now(name, 'absent')} now"
                for name in self.shapes | shapes
                if then(name) != now(name)
            ]
            problem = "The tree is not like the one that the optimiser was built for"
            raise ValueError(located(problem, "\n".join(differences)))
        return positions

    def _rate(self) -> Rate:
        rates: list[Rate] = [
            c.node for c in Flat(self.state).containers if isinstance(c.node, Rate)
        ]
        if len(rates) != 1:
            raise ValueError(
                located(f"opt.lr needs one learning rate, but the rule has {len(rates)}")
            )
        return rates[0]

    @property
    def lr(self) -> Any:
        """The learning rate of the next step. Assigning one replaces a schedule."""
        rate = self._rate().value
        return float(rate) if context.level == 0 else rate.value

    @lr.setter
    def lr(self, value: Any) -> None:
        if callable(value):
            repair = "Give a schedule to the rule, as in optim.adam(schedule)."
            raise TypeError(located("opt.lr takes a number", repair))
        require("lr", value)
        rate = self._rate()
        with Call((rate,)):
            rate.value.value = xp.asarray(value, dtype=rate.value.dtype, device=rate.value.device)
            rate.scheduled.value = False

    def __repr__(self) -> str:
        return f"Optimizer({self.rule!r}, {len(self.shapes)} parameters)"
