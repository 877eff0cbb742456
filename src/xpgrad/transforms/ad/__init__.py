"""Automatic differentiation: forward mode, reverse mode and Jacobians."""
