"""Rules made of several: one after another, or each for its own parameters."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from xpgrad import xp
from xpgrad.core.errors import located
from xpgrad.optim.rule import Named, NamedRule, Rule, named_rule

_OUTERMOST = "Put one grad_scaler round the whole rule."


@dataclass(frozen=True)
class Chain(NamedRule):
    rules: tuple[NamedRule, ...]

    @property
    def unscales(self) -> bool:
        return self.rules[0].unscales

    def bound(self, params: Named) -> Self:
        return replace(self, rules=tuple(rule.bound(params) for rule in self.rules))

    def start(self, params: Named) -> Any:
        return tuple(rule.start(params) for rule in self.rules)

    def advance(self, grads: Named, state: Any, params: Named) -> tuple[Named, Any]:
        states = []
        for rule, before in zip(self.rules, state, strict=True):
            grads, after = rule.advance(grads, before, params)
            states.append(after)
        return grads, tuple(states)


def chain(*rules: Rule) -> Rule:
    """Applies `rules` in order: the updates of each are the gradients of the next."""
    if not rules:
        raise ValueError(located("chain needs at least one rule"))
    named = tuple(map(named_rule, rules))
    if any(rule.unscales for rule in named[1:]):
        problem = "The rules before the grad_scaler in this chain would get scaled gradients"
        raise ValueError(located(problem, _OUTERMOST))
    return Chain(named)


class ParamGroup(NamedTuple):
    label: Hashable
    rule: NamedRule
    paths: tuple[str, ...] = ()

    def select(self, arrays: Named) -> Named:
        return {path: arrays[path] for path in self.paths if path in arrays}


@dataclass(frozen=True)
class Partition(NamedRule):
    #: None once the groups have their paths, so that an optimiser with a lambda still pickles.
    label_fn: Callable[[str, Any], Hashable] | None
    groups: tuple[ParamGroup, ...]

    def bound(self, params: Named) -> Self:
        if self.label_fn is None:
            if unlabelled := set(params).difference(*(group.paths for group in self.groups)):
                repair = "An optimiser's rule is for its own parameters. Call partition again."
                raise ValueError(located(f"{min(unlabelled)!r} has no label", repair))
            return self
        paths: dict[Hashable, list[str]] = {group.label: [] for group in self.groups}
        for path, param in params.items():
            label = self.label_fn(path, xp.asarray(param, copy=True))
            if not isinstance(label, Hashable) or label not in paths:
                problem = f"{path!r} has the label {label!r}, but the rules are for {list(paths)}"
                raise ValueError(located(problem))
            paths[label].append(path)
        groups = [group._replace(paths=tuple(paths[group.label])) for group in self.groups]
        groups = [group._replace(rule=group.rule.bound(group.select(params))) for group in groups]
        return replace(self, label_fn=None, groups=tuple(groups))

    def start(self, params: Named) -> Any:
        groups = self.bound(params).groups
        return {group.label: group.rule.start(group.select(params)) for group in groups}

    def advance(self, grads: Named, state: Any, params: Named) -> tuple[Named, Any]:
        updates, states = {}, {}
        for group in self.bound(params).groups:
            found, states[group.label] = group.rule.advance(
                group.select(grads), state[group.label], group.select(params)
            )
            updates.update(found)
        return updates, states


def partition(label_fn: Callable[[str, Any], Hashable], rules: Mapping[Any, Rule]) -> Rule:
    """Trains each parameter by `rules[label_fn(path, array)]`. A tie goes by its first path."""
    if not (callable(label_fn) and isinstance(rules, Mapping)):
        problem = "partition takes a function of (path, array), then a dict from labels to rules"
        raise TypeError(located(problem))
    groups = tuple(ParamGroup(label, named_rule(rule)) for label, rule in rules.items())
    if len({group.rule.unscales for group in groups}) > 1:
        problem = "The rules of this partition that have no grad_scaler would get scaled gradients"
        raise ValueError(located(problem, _OUTERMOST))
    return Partition(label_fn, groups)
