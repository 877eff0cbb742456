"""`Optimizer`: a rule, with its state in cells."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, TypeVar

from xpgrad import xp
from xpgrad._validation import bounded
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.boundary import Call, boxed
from xpgrad.core.context import context
from xpgrad.core.errors import located, mismatch
from xpgrad.core.transactions.sharing import serialised
from xpgrad.core.tree.cells import Cell, State
from xpgrad.core.tree.completeness import Unseen
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.roles import are_swapped, note_parameters
from xpgrad.core.tree.structure import Flat
from xpgrad.core.values import Value
from xpgrad.ops.precision import precision
from xpgrad.optim import scaling
from xpgrad.optim.formula import Rate
from xpgrad.optim.gating import LossScale
from xpgrad.optim.rule import Named, Parameters, Rule, as_dtype, can_train, named_rule, wide
from xpgrad.placement import device_of
from xpgrad.transforms.arguments import leaf_value

Tree = TypeVar("Tree")
Part = TypeVar("Part")

_HINTS = {
    "step": "Write opt.update(model, grads).",
    "zero_grad": "Each gradient starts from zero. To add several up, use optim.accumulate.",
    "param_groups": "Read or assign opt.lr. For a rule for each group, use optim.partition.",
    "state_dict": "Write xg.state_dict(opt).",
    "load_state_dict": "Write xg.load_state_dict(opt, d).",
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


def _write_state(cell: Cell, value: Value) -> None:
    if value.dtype is not cell.dtype:
        problem = f"The optimiser's state is {cell.dtype}, but this step makes it {value.dtype}"
        repair = "Cast them together: model, opt = xg.astype((model, opt), dtype)"
        raise TypeError(located(problem, repair))
    if value is not cell._read():
        cell._write(value)


def _float_if_concrete(cell: Cell) -> Any:
    """The cell's value as a float, unless it may be traced or `vmap` has batched it."""
    return cell.value if context.level or cell.shape else float(cell.value)


class Optimizer(TreeObject):
    """Trains the parameters of `tree` by `rule`.

    It keeps no reference to `tree`: state is matched to parameters by path. Frozen parameters
    have state too, so they can be unfrozen later. Built over `nn.parameters(model)`, it has none
    for them, and still updates `model`.
    """

    _sealed = ("_shapes", "state")
    _unsaved = ("_scaling",)
    #: With a `grad_scaler`, when `scale` was last called.
    _scaling: State | None = None

    def __init__(self, tree: Any, rule: Rule) -> None:
        named = named_rule(rule)
        with Call((tree,)):
            params = Parameters(tree)
            Unseen(params.flat, thorough=True).refuse("The optimiser")
            if not params.arrays:
                repair = "Wrap a module's weights in nn.Param."
                raise ValueError(located("The optimiser was given nothing to train", repair))
            named = named.bound(params.widened)
            state = Flat(named.start(params.widened))
            cells = [State(leaf) for leaf in state.leaves]
        _warn_of_lost_ties(params.flat)
        self.rule = named
        self._shapes = {name: param.shape for name, param in params.arrays.items()}
        self.state = state.rebuild(cells)
        if scales := self._parts(LossScale):
            self._scaling = scaling.new_record(scales[0].value)
        note_parameters(params.leaves)

    @serialised
    def update(self, tree: Tree, grads: Any) -> Tree:
        """Takes one step, and returns the updated tree.

        Cells are written in place, all of them or none. Plain arrays are replaced in the result.
        A gradient of None leaves its parameter, and the state for it, alone.
        """
        with Call((tree, grads)) as call, precision("float32"):
            params, cells = Parameters(tree, self._shapes), Flat(self.state)
            if are_swapped(params.leaves, grads):
                problem = "opt.update got the gradients first and the parameters second"
                raise TypeError(located(problem, "Write opt.update(model, grads)."))
            self._require_like(params.arrays)
            there = device_of(params.arrays)
            if cells.leaves and (here := device_of(cells.leaves)) != there:
                raise mismatch(f"The optimiser is on {here} and its parameters on {there}")
            if self._scaling is not None:
                scaling.require_scaled(self._scaling, Flat(grads).leaves)
            before = cells.rebuild([Array(cell._read()) for cell in cells.leaves])
            updates, state = self.rule.advance(params.gradients(grads), before, params.widened)
            for cell, new in zip(cells.leaves, cells.align(state, "the rule's state")):
                if new is not None:
                    _write_state(cell, leaf_value(new))

            flat = params.flat
            leaves = [x if owned else boxed(x) for x, owned in zip(flat.leaves, flat.owned)]
            for name, update in updates.items():
                position = params.positions[name]
                moved = as_dtype(params.widened[name] + update, params.arrays[name].dtype)
                if isinstance(leaves[position], Cell):
                    leaves[position].value = moved
                else:
                    leaves[position] = moved
            updated: Tree = call.result(flat.update(leaves))
            if not any(isinstance(leaf, Cell) for leaf in flat.leaves):
                note_parameters(Flat(updated).leaves)
            return updated

    def _require_like(self, params: Named) -> None:
        shapes = {name: param.shape for name, param in params.items()}
        if shapes != self._shapes:
            then, now = self._shapes.get, shapes.get
            differences = [
                f"  {name!r}: {then(name, 'absent')} then, {now(name, 'absent')} now"
                for name in self._shapes | shapes
                if then(name) != now(name)
            ]
            problem = "The tree is not like the one that the optimiser was built for"
            raise ValueError(located(problem, "\n".join(differences)))

    def _parts(self, kind: type[Part]) -> list[Part]:
        return [c.node for c in Flat(self.state).containers if isinstance(c.node, kind)]

    def _rate(self) -> Rate:
        rates = self._parts(Rate)
        if len(rates) != 1:
            problem = f"opt.lr needs one learning rate, but the rule has {len(rates)}"
            raise ValueError(located(problem, "Give each rule its own schedule." if rates else ""))
        return rates[0]

    @property
    def lr(self) -> Any:
        """The learning rate of the next step. Assigning one replaces a schedule."""
        return _float_if_concrete(self._rate().value)

    @lr.setter
    @serialised
    def lr(self, value: Any) -> None:
        if callable(value):
            repair = "Give a schedule to the rule, as in optim.adam(schedule)."
            raise TypeError(located("opt.lr takes a number", repair))
        value, rate = bounded("lr", value), self._rate()
        with Call((rate,)):
            rate.value[...] = xp.asarray(value, dtype=rate.value.dtype, device=rate.value.device)
            rate.scheduled[...] = False

    def scale(self, loss: Any) -> Any:
        """`loss` times the scale of the rule's `grad_scaler`, or just `loss` if it has none."""
        scales = self._parts(LossScale)
        if len(scales) > 1:
            problem = f"opt.scale needs one loss scale, but the rule has {len(scales)}"
            raise ValueError(located(problem, "Put one grad_scaler round the whole rule."))
        if not scales:
            return loss
        with Call((loss, scales)) as call:
            scaled = wide(loss) * scales[0].value
            if self._scaling is not None:
                scaling.note_scaled(self._scaling, loss)
                scaling.mark_traces(scaled._read())
            return call.result(scaled)

    def _cast_dtypes(self, dtype: Any) -> dict[Cell, Any]:
        moments = dict.fromkeys(Flat(self.state).leaves, dtypes.widened(dtype))
        settings = Flat((self._parts(Rate), self._parts(LossScale))).leaves
        return moments | {cell: cell.dtype for cell in settings}

    if not TYPE_CHECKING:  # A type checker would take this to mean that any attribute exists.

        def __getattr__(self, name):
            if name in _HINTS:
                problem = f"An optimiser has no .{name}"
                raise AttributeError(located(problem, _HINTS[name]))
            return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        return f"Optimizer({self.rule!r}, {len(self._shapes)} parameters)"
