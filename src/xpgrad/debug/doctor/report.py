"""The doctor's results as JSON data, and as text."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from typing import Any

from xpgrad.core.errors import printable
from xpgrad.debug.doctor.runner import Part, ProbeResults

_KEPT = ("status", "cause", "repair", "facts", "output", "seconds")


def _entry(part: Part, required: Collection[str]) -> dict[str, Any]:
    entry = {"section": part.section, "name": part.name, "fast_path": part.fast_path}
    entry |= {key: getattr(part.outcome, key) for key in _KEPT}
    is_essential = part.section in required and not (part.optional or part.fast_path)
    if is_essential and entry["status"] == "off":
        entry["status"] = "failed"
    return entry


def summarize(found: ProbeResults, required: Collection[str] = ()) -> dict[str, Any]:
    """What `--json` writes. In a `required` section, a missing essential part is a failure."""
    parts = [_entry(part, required) for part in found.parts]
    return {
        "ok": all(part["status"] != "failed" for part in parts),
        "parts": parts,
        "environment": {
            name: {"value": os.environ[name], "effect": effect}
            for name, effect in found.variables.items()
        },
    }


def _rows(part: dict[str, Any], width: int) -> Iterator[str]:
    facts = [f"{key}: {value}" for key, value in part["facts"].items()]
    first, *rest = [*facts, *part["cause"].splitlines(), *part["repair"].splitlines()] or [""]
    status = "FAILED" if part["status"] == "failed" else part["status"]
    yield f"  {status:8} {part['name']:{width}}  {first}"
    yield from (" " * (width + 13) + line for line in rest)


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    parts = summary["parts"]
    width = max(len(part["name"]) for part in parts)
    for section in dict.fromkeys(part["section"] for part in parts):
        yield section
        for part in parts:
            if part["section"] == section:
                yield from _rows(part, width)
        yield ""
    if fast := [part for part in parts if part["fast_path"]]:
        yield "Fast paths"
        for part in fast:
            state = {"ok": "on", "failed": "broken"}.get(part["status"], "off")
            why = f" ({part['cause']})" if part["status"] == "skipped" else ""
            yield f"  {state:8} {part['name']:{width}}  {part['fast_path']}{why}"
        yield ""
    if summary["environment"]:
        yield "Environment"
        for name, variable in summary["environment"].items():
            yield f"  {name}={variable['value']}  ({variable['effect']})"
        yield ""
    if summary["ok"]:
        yield "Everything that is installed works."
    for part in parts:
        if part["status"] == "failed":
            yield f"At fault: {part['name']} ({part['section']})"
            yield from (f"  {line}" for line in f"{part['cause']}\n{part['repair']}".splitlines())


def render(summary: dict[str, Any]) -> str:
    """The report for a terminal, with control characters escaped."""
    return "\n".join(printable(line.rstrip()) for line in _lines(summary))
