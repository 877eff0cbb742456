"""Runs contenders, each in a process of its own with cold caches, and times them one by one.

Importing and compiling take most of a run, so many processes may get ready at once. None is timed
until all are ready, and then each has the machine to itself while the rest wait on a pipe.
"""

from __future__ import annotations

import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from harness import memory
from harness.contenders import CONTENDERS
from harness.results import OURS, Result
from harness.workloads import Size

MEASURE = Path(__file__).resolve().parents[1] / "measure.py"

CACHES = (
    "XPGRAD_CACHE_DIR",
    "CUPY_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "JAX_COMPILATION_CACHE_DIR",
    "TMPDIR",  # Inductor keeps its precompiled headers there, whatever its cache is.
)
NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0", "CUPY_TF32": "0", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}


class Entry(NamedTuple):
    contender: str
    workload: str
    size: Size


@dataclass(frozen=True)
class Rules:
    device: str
    #: How many processes get ready at once.
    jobs: int = 1
    #: Seconds for a process to get ready, and again for its turn.
    timeout: float = 600
    #: The contenders whose first step is also taken with warm caches.
    warm: tuple[str, ...] = (OURS,)


class Process:
    """One run of `measure.py`. After a failure it does nothing, and `failure` says why."""

    def __init__(self, entry: Entry, rules: Rules, folder: Path, *, warm: bool = False) -> None:
        self.entry, self.rules, self.folder = entry, rules, folder
        self.crowded = rules.jobs > 1 and CONTENDERS[entry.contender].compiles_long and not warm
        self.warm, self.log = warm, folder / ("warm.log" if warm else "cold.log")
        self.child: subprocess.Popen[bytes] | None = None
        self.failure, self.closed = "", False

    def get_ready(self) -> None:
        if self.closed:
            return
        task = {"device": self.rules.device, "early": self.crowded, "warm": self.warm}
        caches = {name: str(self.folder / name) for name in CACHES}
        for cache in caches.values():
            os.makedirs(cache, exist_ok=True)
        own = CONTENDERS[self.entry.contender].environment
        with self.log.open("wb") as log:
            self.child = subprocess.Popen(
                [sys.executable, MEASURE, json.dumps(self.entry._asdict() | task)],
                env={**os.environ, **caches, **NO_TF32, **own},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self._answer()

    def take_turn(self) -> Result:
        if not self.failure:
            with suppress(OSError):  # If it has died, the missing answer says so.
                os.write(self.child.stdin.fileno(), b"go\n")
            answer = self._answer()
        return Result("failed", self.failure) if self.failure else Result(**answer)

    def _answer(self) -> Any:
        started = time.monotonic()
        alarm = threading.Timer(self.rules.timeout, self.child.kill)
        alarm.daemon = True
        alarm.start()
        line = self.child.stdout.readline()
        late = time.monotonic() - started >= self.rules.timeout
        if not line:
            status = self.child.wait()
        alarm.cancel()
        if line:
            return json.loads(line)
        lines = self.log.read_text(errors="replace").splitlines()
        title = f"{self.entry.workload}, {self.entry.contender} failed:"
        print("\n    ".join([title, *lines[-20:]]), file=sys.stderr, flush=True)
        errors = [line for line in lines if line.partition(": ")[0].endswith("Error")]
        cause = errors[-1] if errors else f"exit status {status}"
        self.failure = f"not finished after {self.rules.timeout:g} s" if late else cause
        return None

    def close(self) -> None:
        self.closed = True
        if self.child is not None:
            with self.child:
                self.child.kill()


def _turn(process: Process, context_bytes: int | None) -> Result:
    """A process's measurements, after which it is gone."""
    on_gpu = context_bytes is not None
    before = memory.settled_gpu_bytes() if on_gpu and not process.crowded else None
    result = process.take_turn()
    held = memory.used_gpu_bytes() if on_gpu else None
    process.close()
    if on_gpu and process.crowded:
        # It took its memory while others took theirs, so what counts is what it gives back.
        left = memory.settled_gpu_bytes()
        before = None if left is None else left + context_bytes
    if process.rules.device == "gpu" and not process.failure:
        known = held is not None and before is not None and held >= before
        result = replace(result, peak_bytes=held - before if known else None)
    return replace(result, crowded=process.crowded)


def _heat(
    entries: list[Entry], rules: Rules, context_bytes: int | None
) -> Iterator[tuple[Entry, Result]]:
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        pool = stack.enter_context(ThreadPoolExecutor(rules.jobs))
        processes = []
        for entry in entries:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            for warm in (False, True) if entry.contender in rules.warm else (False,):
                process = Process(entry, rules, folder, warm=warm)
                processes.append(stack.enter_context(closing(process)))
        # The longest start first: those that compile, and of them the later, larger workloads.
        list(pool.map(Process.get_ready, sorted(processes, key=lambda p: p.crowded)[::-1]))
        for process in processes:
            if not process.warm:
                result = _turn(process, context_bytes)
                yield process.entry, result
            elif result.status == "failed":
                process.close()
            else:
                again = _turn(process, context_bytes)
                if again.losses and not math.isclose(
                    again.losses[0], result.losses[0], rel_tol=1e-2
                ):
                    again = Result("failed", "its first loss is another with warm caches")
                warmed = replace(result, warm_first_step_s=again.first_step_s)
                yield process.entry, again if again.status == "failed" else warmed


def launch(entries: list[Entry], rules: Rules) -> Iterator[tuple[Entry, Result]]:
    """Each entry's measurements as they come, or why there are none. A later one replaces the
    earlier of the same entry. A failure's output goes to stderr.
    """
    able = []
    for entry in entries:
        contender = CONTENDERS[entry.contender]
        if entry.workload in contender.unable:
            yield entry, Result("not run", contender.unable[entry.workload])
        elif find_spec(contender.library) is None:
            yield entry, Result("not installed", f"there is no module {contender.library}")
        else:
            able.append(entry)
    # On an idle card, all that is in use now is the bare context that asking has made.
    context_bytes = memory.settled_gpu_bytes() if rules.device == "gpu" else None
    for heat in [able] if rules.jobs > 1 else [[entry] for entry in able]:
        yield from _heat(heat, rules, context_bytes)
