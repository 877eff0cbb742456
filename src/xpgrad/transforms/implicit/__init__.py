"""Implicit differentiation: the derivatives of a solution come from its equation."""
