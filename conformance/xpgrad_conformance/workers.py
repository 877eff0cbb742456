"""Running cases on all cores, in processes whose crash is a failure like any other."""

from __future__ import annotations

import gc
import multiprocessing
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from importlib import import_module

import xpgrad as xg
from xpgrad.core.cpu_count import usable_cores
from xpgrad_conformance import runner
from xpgrad_conformance.problems import Problem
from xpgrad_conformance.runner import Entry, Result

#: Each process has a context of its own on a GPU, of about half a gigabyte.
_MOST_JOBS = 8
#: Below this many cases for each, processes take longer to start than they save.
_LEAST_CASES = 50
#: These start threads or hold a GPU, and a fork can use neither.
_UNFORKABLE = ("cupy", "jax", "torch")

#: The cases of the run. A fork inherits them, and any other process selects them again.
_entries: dict[str, Entry] = {}


def default_jobs(cases: int) -> int:
    """One if a fork is ruled out, since a new process would lack what has been patched here."""
    if any(library in sys.modules for library in _UNFORKABLE):
        return 1
    return max(1, min(usable_cores(), _MOST_JOBS, cases // _LEAST_CASES))


def _open(devices: Iterable[str]) -> dict[str, str]:
    reasons = {}
    for device in devices:
        try:
            xg.to_device((), device)
        except xg.DeviceError as error:
            reasons[device] = str(error)
        else:
            if device.lower().partition(":")[0] == "jax":
                import_module("jax").config.update("jax_enable_x64", True)
    return reasons


def _start(programs: int) -> None:
    if not _entries:
        _entries.update((entry.name, entry) for entry in runner.select(programs=programs))
    # Tracing makes many small objects, and the collector would keep walking those that stay.
    gc.freeze()
    gc.set_threshold(50_000)


def _run(name: str, devices: Sequence[str], missing: Collection[str]) -> list[Result]:
    _open(device for device in devices if device not in missing)
    return list(runner.run([_entries[name]], devices, missing))


class Workers:
    """Runs `entries` in `jobs` processes, or in this one if that is 1."""

    def __init__(self, entries: Sequence[Entry], jobs: int, programs: int) -> None:
        self._names, self._jobs, self._programs = [entry.name for entry in entries], jobs, programs
        _entries.clear()
        _entries.update(zip(self._names, entries))

    @contextmanager
    def _pool(self, jobs: int) -> Iterator[ProcessPoolExecutor]:
        forks = sys.platform == "linux" and not any(name in sys.modules for name in _UNFORKABLE)
        context = multiprocessing.get_context("fork" if forks else "spawn")
        pool = ProcessPoolExecutor(jobs, context, _start, (self._programs,))
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)

    def missing(self, devices: Sequence[str]) -> dict[str, str]:
        """The devices that cannot be used, each with the reason."""
        if self._jobs == 1:
            return _open(devices)
        with self._pool(1) as pool:
            return pool.submit(_open, devices).result()

    def _alone(self, name: str, device: str, missing: Collection[str]) -> Result:
        try:
            with self._pool(1) as pool:
                return pool.submit(_run, name, [device], missing).result()[0]
        except BrokenProcessPool:
            crash = Problem("crash", "the process that ran it died")
            return Result(_entries[name].family, name, device, "failed", [crash])

    def results(self, devices: Sequence[str], missing: Collection[str]) -> Iterator[list[Result]]:
        """For each case in order, its result on each device."""
        pending = deque(self._names)
        if self._jobs == 1:
            yield from (_run(name, devices, missing) for name in pending)
            return
        while pending:
            try:
                with self._pool(self._jobs) as pool:
                    for future in [pool.submit(_run, name, devices, missing) for name in pending]:
                        yield future.result()
                        pending.popleft()
            except BrokenProcessPool:
                # Any unfinished case may have done it. Each gets to be the first of them in turn.
                name = pending.popleft()
                yield [self._alone(name, device, missing) for device in devices]
