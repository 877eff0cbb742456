"""The ranks of one job: how they keep in step, exchange arrays, and end together.

Before any exchange the ranks compare a digest of their requests. A rank that ends or fails takes
part in that comparison too, so whatever goes wrong, no rank waits for one that will never come.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from xpgrad.core.backend import Backend, Link, Native
from xpgrad.core.errors import located
from xpgrad.distributed.requests import ENDED, FAILED, Request, disagreement
from xpgrad.distributed.status import has_crashed, watch_exit

T = TypeVar("T")

#: Seconds for which a failed rank lets the others print their own errors before it aborts.
_GRACE = 1.0
#: MPI counts elements in 32 bits.
_MOST_ELEMENTS = 2**30


def _wait(pending: Any, limit: float = math.inf) -> bool:
    """Whether an operation completes in time. MPI's own wait fills a core, and ignores Ctrl-C."""
    start = time.monotonic()
    while not pending.Test():
        if (waited := time.monotonic() - start) > limit:
            return False
        if waited > 1e-4:
            time.sleep(min(waited / 16, 2e-3))
    return True


class World:
    """All the ranks, on communicators of their own, so that a program may use MPI besides."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._process = mpi, os.getpid()
        self._comm, self._ending = mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Dup()
        self.rank: int = self._comm.rank
        self.size: int = self._comm.size
        self.local_rank: int = self._comm.Split_type(mpi.COMM_TYPE_SHARED).rank
        #: The link that was last offered, and whether it could connect.
        self._link: Link | None = None
        self._is_linked = False
        #: The last error that every rank was told of.
        self._shared: Exception | None = None
        #: The requests that showed a rank to have ended. Nothing can be exchanged after that.
        self._last_requests: list[Request] = []
        self._is_midway = self._has_left = False
        self._status = 0
        if self.size > 1:
            self._report, sys.excepthook = sys.excepthook, self._fail
            watch_exit(self._note_status)
            atexit.register(self._leave)

    @contextlib.contextmanager
    def _meeting(self, request: Request, *flags: bool) -> Iterator[list[int]]:
        """A barrier at which the ranks compare requests. Yields whether any has set each flag."""
        if self.size > 1 and os.getpid() != self._process:
            problem = f"This is a worker of rank {self.rank}, and cannot reach the other ranks"
            raise RuntimeError(
                located(problem, 'Do this in the rank, under __name__ == "__main__".')
            )
        if self._is_midway:
            problem = "An earlier exchange with the other ranks broke off, or is still under way"
            raise RuntimeError(located(problem, "Use one thread, and restart after an interrupt."))
        if self._last_requests:
            raise disagreement(self._last_requests)
        self._is_midway = True
        header = np.zeros(4, np.int64)
        header[: 2 + len(flags)] = request.digest, -request.digest, *flags
        _wait(self._comm.Iallreduce(self._mpi.IN_PLACE, header, self._mpi.MAX))
        if header[0] != -header[1]:
            requests = self._comm.allgather(request)
            if any(x.doing == ENDED for x in requests):
                self._last_requests = requests
            self._is_midway, self._shared = False, disagreement(requests)
            raise self._shared
        yield header[2:].tolist()
        self._is_midway = False

    def gather(self, request: Request, item: T) -> list[T]:
        """The `item` of each rank, which has to be small."""
        with self._meeting(request):
            return list(self._comm.allgather(item))

    def exchange(
        self, request: Request, backend: Backend, arrays: Sequence[Native], summed: int
    ) -> list[Native]:
        """The sums over the ranks of the first `summed` vectors, and rank 0's of the others."""
        link = backend.link()
        with self._meeting(request, link is None, link is not self._link) as (lacking, changed):
            if link is not None and not lacking:
                if changed:
                    self._link = link
                    self._is_linked = link.connect(self.rank, self._comm.allgather)
                if self._is_linked:
                    return [*map(link.sum, arrays[:summed]), *map(link.broadcast, arrays[summed:])]
            hosts = [backend.download(x) for x in arrays]
            for number, host in enumerate(hosts):
                self._in_place(host, is_sum=number < summed)
        return [backend.upload(host) for host in hosts]

    def _in_place(self, host: Native, is_sum: bool) -> None:
        elements = host.view(host.real.dtype if is_sum else np.uint8)
        for start in range(0, elements.size, _MOST_ELEMENTS):
            part = elements[start : start + _MOST_ELEMENTS]
            if is_sum:
                self._comm.Allreduce(self._mpi.IN_PLACE, part)
            else:
                self._comm.Bcast(part)

    @contextlib.contextmanager
    def together(self, name: str) -> Iterator[None]:
        """A block that all ranks leave at once. If it raises on one, it raises on each."""
        try:
            yield
        except Exception as error:
            if error is not self._shared:
                self._announce(Request(FAILED, note=f"{type(error).__name__}: {error}"))
            raise
        self.gather(Request(f"is at the end of {name}"), None)

    def _announce(self, request: Request) -> None:
        """Tells the other ranks of `request`, so that those that expect another one raise."""
        with contextlib.suppress(RuntimeError), self._meeting(request):
            pass

    def _is_active(self) -> bool:
        return not (self._has_left or self._mpi.Is_finalized()) and os.getpid() == self._process

    def _fail(self, *exception: Any) -> None:
        """Shows an uncaught exception, and ends the job."""
        exception[1].add_note(f"This is rank {self.rank} of {self.size}.")
        try:
            self._report(*exception)
        finally:
            self._end(_GRACE)

    def _note_status(self, status: int) -> None:
        self._status = status

    def _leave(self) -> None:
        """Runs as Python exits. A rank that has done well waits for the others."""
        if has_crashed():  # Another hook has shown the exception.
            self._status = self._status or 1
        if self._is_active() and not self._status:
            self._announce(Request(ENDED))
        self._end(_GRACE if self._status or self._is_midway else math.inf)

    def _end(self, limit: float) -> None:
        """Lets each rank exit with its own status if all get here in time, or else kills them."""
        if self._is_active():
            self._has_left, in_time = True, False
            try:
                for stream in (sys.stderr, sys.stdout):
                    with contextlib.suppress(Exception):  # It may be closed, or None.
                        stream.flush()
                in_time = _wait(self._ending.Ibarrier(), limit)
            finally:
                if not in_time:
                    self._mpi.COMM_WORLD.Abort(self._status or 1)


class Inherited(World):
    """The group in a spawned worker. As in a forked one, only the rank numbers are usable."""

    def __init__(self, rank: int, local_rank: int, size: int) -> None:
        self.rank, self.local_rank, self.size = rank, local_rank, size
        self._process, self._link, self._shared = 0, None, None
