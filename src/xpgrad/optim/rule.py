"""The `Rule` protocol, and the base class of the built-in rules."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeAlias

from xpgrad import xp
from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.boundary import entry
from xpgrad.core.errors import located
from xpgrad.core.tree.cells import Cell, Param
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.roles import are_swapped
from xpgrad.core.tree.structure import Flat
from xpgrad.ops.precision import precision
from xpgrad.transforms.arguments import fitted, is_floating, is_trained, leaf_value, like

#: Parameters, gradients or updates by path, in float32 or wider.
Named: TypeAlias = dict[str, Array]


class Rule(Protocol):
    """A pure update rule. Its updates are added to the parameters."""

    def init(self, params: Any) -> Any:
        """The state before the first step: a tree of arrays."""

    def update(self, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        """The updates and the next state. A gradient of None gives an update of None."""


def as_dtype(x: Array, dtype: dtypes.DType) -> Array:
    return x if x.dtype is dtype else xp.astype(x, dtype)


def wide(x: Any) -> Array:
    """In half precision, squared gradients and `eps` underflow, and averages stall."""
    x = xp.asarray(x)
    return as_dtype(x, dtypes.widened(x.dtype))


def can_train(leaf: Any, owned: bool) -> bool:
    """Whether a leaf is trained, or would be if it were unfrozen."""
    return (isinstance(leaf, Param) if isinstance(leaf, Cell) else not owned) and is_floating(leaf)


class Follower(TreeObject):
    """Holds copies of parameters, as `EMA` does. No rule updates them, even in a trained tree."""


class Parameters:
    """The trainable leaves of a tree. With `known`, frozen ones count only if named there."""

    def __init__(self, tree: Any, known: Container[str] | None = None) -> None:
        self.flat = flat = Flat(tree)
        self.positions = {
            name: position
            for position, (name, leaf) in enumerate(zip(flat.names, flat.leaves))
            if can_train(leaf, flat.owned[position])
            and (known is None or name in known or is_trained(leaf, flat.owned[position]))
        }
        self.arrays = {name: xp.asarray(flat.leaves[i]) for name, i in self.positions.items()}
        self.widened = {name: wide(array) for name, array in self.arrays.items()}

    @property
    def leaves(self) -> list[Any]:
        return [self.flat.leaves[position] for position in self.positions.values()]

    def gradients(self, grads: Any) -> Named:
        """Those of `grads` that are not None, except for frozen parameters and followers."""
        flat, found = self.flat, {}
        given = flat.align(grads, "the gradient")
        followers = [c.path for c in flat.containers if isinstance(c.node, Follower)]
        for name, i in self.positions.items():
            if any(flat.paths[i][: len(path)] == path for path in followers):
                continue
            if given[i] is not None and is_trained(flat.leaves[i], flat.owned[i]):
                is_wide = leaf_value(given[i]).dtype is self.widened[name].dtype
                param = (self.widened if is_wide else self.arrays)[name]._read()
                found[name] = wide(Array(fitted(given[i], param, f"The gradient of {name!r}")))
        return found


@dataclass(frozen=True)
class NamedRule:
    """A rule over dicts of arrays. This class handles trees, ties, None and half precision.

    Rules are dataclasses, not closures, so that an optimiser pickles and `jit` can compare two.
    """

    @property
    def unscales(self) -> bool:
        """Whether it starts by dividing a loss scale out of the gradients."""
        return False

    def start(self, params: Named) -> Any:
        """The state before the first step."""
        return ()

    def advance(self, grads: Named, state: Any, params: Named) -> tuple[Named, Any]:
        """The updates and the next state. `grads` lacks the parameters that have no gradient."""
        raise NotImplementedError

    def bound(self, params: Named) -> Self:
        """This rule specialised to these parameters: `partition` assigns its labels here."""
        return self

    @entry
    def init(self, params: Any) -> Any:
        return self.start(Parameters(params).widened)

    @entry
    def update(self, grads: Any, state: Any, params: Any) -> Any:
        found = Parameters(params)
        if are_swapped(found.leaves, grads):
            problem = "A rule's update got the parameters first and their gradients last"
            raise TypeError(located(problem, "Write rule.update(grads, state, params)."))
        with precision("float32"):
            updates, state = self.advance(found.gradients(grads), state, found.widened)
        leaves: list[Any] = [None] * len(found.flat.leaves)
        for name, update in updates.items():
            position, narrowed = found.positions[name], as_dtype(update, found.arrays[name].dtype)
            leaves[position] = like(found.flat.leaves[position], narrowed._read())
        return found.flat.rebuild(leaves), state


@dataclass(frozen=True)
class Foreign(NamedRule):
    """A user's rule. It gets dicts by path, and arrays of its own, which it may write to."""

    rule: Any

    def start(self, params: Named) -> Any:
        return entry(self.rule.init)(params)

    def advance(self, grads: Named, state: Any, params: Named) -> tuple[Named, Any]:
        result = entry(self.rule.update)({name: grads.get(name) for name in params}, state, params)
        if not (isinstance(result, tuple) and len(result) == 2):
            problem = f"{type(self.rule).__name__}.update must return (updates, state)"
            raise TypeError(located(f"{problem}, got {type(result).__name__}"))
        updates = {}
        for name, update in zip(params, Flat(params).align(result[0], "the rule's updates")):
            # Where a gradient is None, `tree.map` over the parameters gives the parameter itself.
            if update is not None and name in grads:
                updates[name] = _as_update(xp.asarray(update), params[name], name)
        return updates, result[1]

    def __repr__(self) -> str:
        return repr(self.rule)


def _as_update(update: Array, param: Array, name: str) -> Array:
    if update.shape not in (param.shape, ()):
        problem = f"The update of {name!r} has the shape {update.shape}, not {param.shape}"
        raise ValueError(located(problem))
    return xp.broadcast_to(as_dtype(update, param.dtype), param.shape)


def named_rule(rule: Any) -> NamedRule:
    """`rule` as a `NamedRule`, wrapped if it is a user's."""
    if isinstance(rule, NamedRule):
        return rule
    if isinstance(rule, type) or not (hasattr(rule, "init") and hasattr(rule, "update")):
        repair = "Call the rule, as in optim.Optimizer(model, optim.adam(1e-3))."
        raise TypeError(located(f"Expected an update rule, got {type(rule).__name__}", repair))
    return Foreign(rule)


def state_of(name: str, states: dict[str, Any]) -> Any:
    if name not in states:
        repair = "Use the state that rule.init made from these parameters."
        raise ValueError(located(f"The rule's state has nothing for {name!r}", repair))
    return states[name]
