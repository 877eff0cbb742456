"""Compiled code on disk. A cache that is damaged, shared or read-only does no harm."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_DIGEST = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("XPGRAD_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "xpgrad")


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives. `key` must hold the source and everything else that it depends on."""
    name = hashlib.sha256(key.encode()).hexdigest()
    path = directory() / name

    def seal(code: bytes) -> bytes:
        return hashlib.sha256(name.encode() + code).digest()

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        # Loading truncated machine code would crash the process.
        if stored[:_DIGEST] == seal(stored[_DIGEST:]):
            return stored[_DIGEST:]
    code = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, name)
            draft.write_bytes(seal(code) + code)
            draft.replace(path)
    return code
