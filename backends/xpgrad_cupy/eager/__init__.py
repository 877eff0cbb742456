"""Primitives that run one at a time, where the generic path will not do."""
