"""Optimisers: pure update rules, and the `Optimizer` that keeps their state."""

from xpgrad.optim.optimizer import Optimizer
from xpgrad.optim.rule import Rule
from xpgrad.optim.rules import adam, sgd

__all__ = ["Optimizer", "Rule", "adam", "sgd"]
