"""Measures one contender on one workload. `run.py` starts it, in a fresh process each time.

Its one argument is the task, as JSON. It answers on stdout when it is ready, waits for a line on
stdin, answers with its measurements, and keeps its memory until stdin is closed.
"""

from __future__ import annotations

import gc
import json
import math
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from time import perf_counter

import numpy as np
from harness.contenders import CONTENDERS, Caller, Trainer
from harness.memory import peak_resident_bytes, resident_bytes
from harness.results import Result
from harness.workloads import WORKLOADS, Problem, Size

COMPARED_STEPS = 20
#: At most so many elements of each of a program's results are compared.
COMPARED_ELEMENTS = 1000
TIMED_LOOPS = 7
#: A card that has been idle must raise its clocks, and the wait that ends a loop must not count.
WARM_UP_MS, LOOP_MS = 200, 60


def milliseconds_a_step(trainer: Trainer | Caller, steps: int) -> float:
    step = trainer.step
    start = perf_counter()
    for _ in range(steps):
        step()
    trainer.synchronize()
    return (perf_counter() - start) * 1e3 / steps


def warm_up(trainer: Trainer | Caller, workload: str, device: str) -> int:
    """Returns how many steps make a loop."""
    if device == "cpu" and workload in WORKLOADS:
        milliseconds_a_step(trainer, steps := WORKLOADS[workload].cpu_steps_a_loop)
        return steps
    steps = 5
    while (milliseconds := milliseconds_a_step(trainer, steps)) * steps < WARM_UP_MS / 2:
        steps *= 2
    return max(5, math.ceil(LOOP_MS / milliseconds))


def sampled(caller: Caller, results: object) -> list[list[float]]:
    """Elements of each result, at places that depend on its size alone."""
    return [
        np.random.default_rng(0).permutation(array.ravel())[:COMPARED_ELEMENTS].tolist()
        for array in caller.download(results)
    ]


def measure(
    contender: str,
    workload: str,
    size: Size,
    device: str,
    early: bool,
    warm: bool,
    answer: Callable[[object], None],
) -> None:
    """`early` takes the first step before waiting for the turn, and `warm` takes no other."""
    library = CONTENDERS[contender].load()
    versions = library.start(device)
    idle = resident_bytes()
    problem = Problem(workload, size)
    if not early:
        answer("ready")
    trainer = CONTENDERS[contender].prepare(problem, device)
    trainer.synchronize()

    start = perf_counter()
    first = trainer.step()
    trainer.synchronize()
    first_step = perf_counter() - start
    outputs = sampled(trainer, first) if isinstance(trainer, Caller) else []
    losses = [outputs[0][0] if outputs else float(first)]
    if warm:
        answer(asdict(Result(losses=losses, first_step_s=first_step)))
        return

    gc.collect()  # What compiling left is not for a timed loop to clear away.
    if early:
        answer("ready")
    if isinstance(trainer, Trainer):
        losses += [float(trainer.step()) for _ in range(COMPARED_STEPS - 1)]
    steps = warm_up(trainer, workload, device)
    loops = [milliseconds_a_step(trainer, steps) for _ in range(TIMED_LOOPS)]
    result = Result(
        losses=losses,
        outputs=outputs,
        loops_ms=loops,
        first_step_s=first_step,
        peak_bytes=peak_resident_bytes(),
        idle_bytes=idle,
        versions=versions,
    )
    answer(asdict(result))


def main() -> None:
    # Whatever a library prints goes to stderr, and leaves the pipe to the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def answer(message: object) -> None:
        print(json.dumps(message), file=answers, flush=True)
        if not sys.stdin.readline():
            sys.exit()

    measure(**json.loads(sys.argv[1]), answer=answer)


if __name__ == "__main__":
    main()
