"""Printing and verifying the IR between the compiler's stages.

`XPGRAD_DUMP=1` prints every stage to standard error, and `XPGRAD_VERIFY=1` verifies it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any


def _tools(stage: str) -> tuple[Callable[..., str], Callable[..., None] | None]:
    """A stage's printer and verifier. They load only now, since a first call waits for imports."""
    from xpgrad.compiler.fusion import printer as fusion
    from xpgrad.compiler.program import printer, verifier
    from xpgrad.graph.printer import format_graph
    from xpgrad.graph.verifier import verify_graph

    after_passes: dict[str, tuple[Callable[..., str], Callable[..., None] | None]] = {
        "materialize": (fusion.format_materialization, None),
        "group_loops": (fusion.format_groups, None),
        "assign_buffers": (printer.format_storage, None),
        "build_steps": (printer.format_loops, verifier.verify_loops),
        "schedule": (printer.format_program, verifier.verify_program),
        "plan_memory": (lambda program, _: printer.format_arena(program), verifier.verify_arena),
    }
    return after_passes.get(stage, (format_graph, verify_graph))


def after_stage(stage: str, *ir: Any, depth: int = 0) -> None:
    """Prints and verifies what a stage made, `depth` bodies deep, if the environment asks."""
    dump, verify = (os.getenv(x, "") not in ("", "0") for x in ("XPGRAD_DUMP", "XPGRAD_VERIFY"))
    if not (dump or verify):
        return
    from xpgrad.graph.verifier import VerificationError

    printer, verifier = (str, None) if isinstance(ir[0], str) else _tools(stage)
    name = "body: " * depth + stage
    if dump:  # First, so that an IR that is rejected can be read.
        print(f"=== {name} ===\n{printer(*ir)}\n", file=sys.stderr)
    if verify and verifier is not None:
        try:
            verifier(*ir)
        except VerificationError as error:
            raise VerificationError(f"Invalid IR after {name}: {error}") from None
