"""Replaces a file atomically, and removes the temporary files of writers that died.

The draft is written in its own folder, beside a file that the writer keeps locked. The system
releases the lock when the writer dies, however that happens.
"""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shutil
import stat
import sys
import time
import zlib
from collections.abc import Iterator
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_FOLDER = re.compile(r"\.xpgrad-[0-9a-f]{16}(?:-(?P<host>[0-9a-f]{8}))?\.tmp")
#: Some shared file systems keep locks to one host, so another's draft must also be this old.
_STALE_SECONDS = 3600


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(platform.node())):08x}"


def _new_name(parent: str) -> str:
    return os.path.join(parent, f".xpgrad-{os.urandom(8).hex()}-{_host()}.tmp")


def _lock_file(folder: str) -> BinaryIO:
    return open(os.path.join(folder, "lock"), "ab")


def _remove_if_abandoned(folder: str) -> None:
    """Raises OSError if it is in use. The rename warns a writer that has yet to lock it."""
    doomed = _new_name(os.path.dirname(folder))
    with contextlib.ExitStack() as held:
        if sys.platform != "win32":  # There, a folder with an open file cannot be renamed.
            fcntl.flock(held.enter_context(_lock_file(folder)), fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.rename(folder, doomed)
    shutil.rmtree(doomed)


def _sweep(parent: str) -> None:
    with contextlib.suppress(OSError):  # A folder may be writable, and yet not readable.
        for match in filter(None, map(_FOLDER.fullmatch, os.listdir(parent))):
            with contextlib.suppress(OSError):
                status = os.lstat(folder := os.path.join(parent, match[0]))
                is_stale = time.time() - status.st_mtime > _STALE_SECONDS
                if stat.S_ISDIR(status.st_mode) and (match["host"] in (None, _host()) or is_stale):
                    _remove_if_abandoned(folder)


@contextlib.contextmanager
def _own_folder(parent: str) -> Iterator[str]:
    """Yields a new folder, locked so that `_sweep` leaves it alone."""
    while True:
        folder = _new_name(parent)
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            os.mkdir(folder)
            with contextlib.suppress(FileNotFoundError):  # Another save has swept it already.
                if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):  # The umask is for files.
                    os.chmod(folder, os.stat(folder).st_mode | stat.S_IRWXU)
                lock = stack.enter_context(_lock_file(folder))
                if sys.platform != "win32":
                    with contextlib.suppress(OSError):  # With no locks, nothing is swept either.
                        fcntl.flock(lock, fcntl.LOCK_EX)
            if os.path.isdir(folder):
                yield folder
                return


@contextlib.contextmanager
def atomic_replace(file: str) -> Iterator[str]:
    """Yields the name of a draft, which replaces `file` once it is flushed to the disk."""
    file = os.path.realpath(file)  # A symbolic link keeps pointing to it.
    _sweep(os.path.dirname(file))  # First, since the disk may be full of them.
    # The folder also takes the temporary file that safetensors makes beside its own.
    with _own_folder(os.path.dirname(file)) as folder:
        draft = os.path.join(folder, "draft")
        # safetensors makes its files private. This one shows what the umask allows.
        with open(draft, "xb"):
            mode = stat.S_IMODE(os.stat(file if os.path.exists(file) else draft).st_mode)
        yield draft
        with open(draft, "r+b") as written:
            os.fsync(written.fileno())
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            os.chmod(draft, mode)
        os.replace(draft, file)
