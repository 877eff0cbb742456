"""Primitives that run one at a time, where NumPy and SciPy beat the generic path."""
