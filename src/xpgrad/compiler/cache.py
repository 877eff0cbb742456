"""Compiled code on disk. A cache that is damaged, shared, full or read-only does no harm."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

_DIGEST = hashlib.sha256().digest_size
#: The directory may hold other things. Only files with this ending are ever removed.
_ENDING = ".xpgrad-kernel"
_MOST_BYTES = 2**29
#: About how often the cache is pruned while `_MOST_BYTES` are written.
_COUNTS = 32


def directory() -> Path:
    if chosen := os.environ.get("XPGRAD_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "xpgrad")


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The result of `build`, from disk if possible. `key` must hold all that it depends on."""
    name = hashlib.sha256(key.encode()).hexdigest()
    path = directory() / f"{name}{_ENDING}"

    def seal(code: bytes) -> bytes:
        return hashlib.sha256(name.encode() + code).digest()

    stored = _read(path)
    # Loading truncated machine code would crash the process.
    if stored[:_DIGEST] == seal(stored[_DIGEST:]):
        return stored[_DIGEST:]
    code = build()
    with contextlib.suppress(OSError):
        _write(path, seal(code) + code)
    # The name is as good as a random number, so processes need not agree on whose turn it is.
    if int(name, 16) % (_MOST_BYTES // _COUNTS) < _DIGEST + len(code):
        _prune(path.parent)
    return code


def _read(path: Path) -> bytes:
    stored = b""
    if not os.path.isfile(path):  # To open a pipe would wait for a writer.
        return stored
    with contextlib.suppress(OSError), path.open("rb") as file:
        # To load another user's machine code would let them run anything as this one.
        if not hasattr(os, "geteuid") or os.fstat(file.fileno()).st_uid in (0, os.geteuid()):
            stored = file.read()
            os.utime(path)  # It is now the last to be pruned.
    return stored


def _write(path: Path, contents: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A draft that a killed process leaves behind is pruned in its turn.
    draft = path.with_stem(os.urandom(8).hex())
    try:
        draft.touch(mode=0o644, exist_ok=False)
        draft.write_bytes(contents)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _prune(folder: Path) -> None:
    """Removes the files that were used longest ago, until the rest fit."""
    files = []
    for path in folder.glob(f"*{_ENDING}"):
        with contextlib.suppress(OSError):  # Another process may be pruning too.
            facts = path.stat()
            files.append((facts.st_mtime_ns, facts.st_size, path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > _MOST_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
