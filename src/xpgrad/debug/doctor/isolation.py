"""Runs a probe in a child process, and interprets how that ended."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

#: A child times itself out. The parent waits this much longer, for startup, before it kills it.
_GRACE_SECONDS = 30
_OUTPUT_KEPT = 8000


@dataclass
class Outcome:
    """How a probe ended: "ok", "off" (not there), "failed", or "skipped" for what it needs."""

    status: str
    cause: str = ""
    repair: str = ""
    facts: dict[str, str] = field(default_factory=dict)
    #: The end of what the process printed.
    output: str = ""
    seconds: float = 0.0
    busy: bool = False
    outline: dict[str, Any] | None = None


def _wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        process.kill()
        # A process that is stuck inside a driver outlives even that.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)


def _describe_exit(code: int | None, output: str, limit: float) -> str:
    """How a process ended, and where, going by the stack that faulthandler printed."""
    frame = re.search(r'most recent call first\):\n(?:.*\n)*?  File "([^<].*)", line (\d+)', output)
    place = f" at {frame[1]}:{frame[2]}" if frame else ""
    if code is None or re.search(r"Timeout \([\d:.]+\)!", output):
        return f"Hung{place}, and was stopped after {limit:g} s. If it is only slow: --timeout"
    if code < 0:
        name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
        return f"Crashed with {name}{place}."
    last = output.strip().rpartition("\n")[2]
    return f"Ended the process with status {code}{place}. {'' if frame else last}".rstrip()


def isolated(section: str, name: str | None, limit: float) -> Outcome:
    """Runs a section's probe for at most `limit` seconds, or with no `name` lists its probes."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="xpgrad-", ignore_cleanup_errors=True) as scratch:
        messages, printed = Path(scratch, "news"), Path(scratch, "printed")
        messages.touch()
        child = [sys.executable, "-P", "-m", "xpgrad.debug.doctor.child"]
        command = [*child, str(messages), str(limit), section, *([] if name is None else [name])]
        # The child finds the packages that this process would. An empty cache makes compilers run.
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "XPGRAD_CACHE_DIR": scratch}
        with printed.open("wb") as file:  # A pipe would stay open for as long as any grandchild.
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=env
            )
        code = _wait(process, limit + _GRACE_SECONDS)
        output = printed.read_text(encoding="utf-8", errors="replace")
        *lines, _unfinished = messages.read_text(encoding="utf-8").split("\n")

    facts: dict[str, str] = {}
    told: dict[str, Any] = {}
    for line in map(json.loads, lines):
        facts.update([line.pop("fact")] if "fact" in line else [])
        told.update(line)
    # A library that crashes only as the process ends would do so to the user's programs too.
    if "status" not in told or (code != 0 and told["status"] != "failed"):
        told = {"status": "failed", "cause": _describe_exit(code, output, limit)}
    seconds = round(time.monotonic() - started, 2)
    return Outcome(**told, facts=facts, output=output[-_OUTPUT_KEPT:], seconds=seconds)
