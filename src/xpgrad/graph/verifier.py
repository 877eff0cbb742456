"""Checks the invariants of a graph, on which every pass relies."""

from __future__ import annotations


class VerificationError(AssertionError):
    """An IR breaks one of its invariants. That is a bug in the stage that made it."""
