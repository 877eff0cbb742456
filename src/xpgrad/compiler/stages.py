"""Printing and verifying the IR between the compiler's stages.

`XPGRAD_DUMP=1` prints every stage to standard error, and `XPGRAD_VERIFY=1` verifies it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import TypeVar

from xpgrad.graph.verifier import VerificationError

IR = TypeVar("IR")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")


def after_stage(
    name: str, ir: IR, printer: Callable[[IR], str], verifier: Callable[[IR], None] | None = None
) -> IR:
    """Prints and verifies what the stage `name` made, if the environment asks, and returns it."""
    if _is_set("XPGRAD_DUMP"):  # First, so that an IR that is rejected can be read.
        print(f"=== {name} ===\n{printer(ir)}\n", file=sys.stderr)
    if verifier is not None and _is_set("XPGRAD_VERIFY"):
        try:
            verifier(ir)
        except VerificationError as error:
            raise VerificationError(f"Invalid IR after {name}: {error}") from None
    return ir
