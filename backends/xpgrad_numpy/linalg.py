"""Factorisations and Fourier transforms through NumPy and SciPy."""

from __future__ import annotations

from xpgrad.core.backend import Implementation

IMPLEMENTATIONS: dict[str, Implementation] = {}
