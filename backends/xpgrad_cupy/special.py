"""Special functions through CuPy."""

from __future__ import annotations

from xpgrad.core.backend import Implementation

IMPLEMENTATIONS: dict[str, Implementation] = {}
