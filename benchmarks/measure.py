"""Measures one contender on one workload. `run.py` starts it, in a fresh process each time.

Usage: measure.py CONTENDER WORKLOAD DEVICE RESULT_FILE
"""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from pathlib import Path
from time import perf_counter

from harness.contenders import CONTENDERS, Trainer
from harness.memory import memory_gauge
from harness.results import Result
from harness.workloads import WORKLOADS, Problem

COMPARED_STEPS = 20
TIMED_LOOPS = 7


def milliseconds_a_step(trainer: Trainer, steps: int) -> float:
    step = trainer.step
    start = perf_counter()
    for _ in range(steps):
        step()
    trainer.synchronize()
    return (perf_counter() - start) * 1e3 / steps


def measure(name: str, workload: str, device: str) -> Result:
    contender, steps = CONTENDERS[name], WORKLOADS[workload].cpu_steps_a_loop
    library = contender.load()
    versions = library.start(device)
    peak_bytes = memory_gauge(device)
    trainer = getattr(library, contender.mode)(Problem(workload, device), device)
    trainer.synchronize()

    start = perf_counter()
    first_loss = trainer.step()
    trainer.synchronize()
    first_step = perf_counter() - start

    losses = [float(first_loss)] + [float(trainer.step()) for _ in range(COMPARED_STEPS - 1)]
    milliseconds_a_step(trainer, steps)  # Warm-up.
    loops = [milliseconds_a_step(trainer, steps) for _ in range(TIMED_LOOPS)]
    return Result(
        losses=losses,
        loops_ms=loops,
        first_step_s=first_step,
        peak_bytes=peak_bytes(),
        versions=versions,
    )


if __name__ == "__main__":
    name, workload, device, result_file = sys.argv[1:]
    Path(result_file).write_text(json.dumps(asdict(measure(name, workload, device))))
