"""What `grad` costs for each operation without `jit`, and what importing costs, as Markdown.

    python benchmarks/eager.py

Each figure is taken in a fresh process, the libraries in turn, and is the median of several rounds.
A time counts only if the gradient is right. Imports read cached bytecode, as after `pip install`.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import timeit
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from harness import machine, report

ROUNDS, OPERATIONS = 100, 300
START = np.linspace(0.1, 1.6, 16)


def chain(sin: Callable[[Any], Any], x: Any) -> Any:
    for _ in range(ROUNDS):
        x = sin(x) * 0.9 + x
    return x.sum()


def by_hand() -> Any:
    x, slope = START, 1.0
    for _ in range(ROUNDS):
        x, slope = np.sin(x) * 0.9 + x, slope * (np.cos(x) * 0.9 + 1)
    return slope


def with_xpgrad() -> Callable[[], Any]:
    import xpgrad as xg

    gradient = xg.grad(lambda x: chain(xg.xp.sin, x))
    return lambda: gradient(START)


def with_torch() -> Callable[[], Any]:
    import torch

    x = torch.tensor(START, requires_grad=True)
    return lambda: torch.autograd.grad(chain(torch.sin, x), x)[0]


def with_autograd() -> Callable[[], Any]:
    import autograd
    import autograd.numpy

    gradient = autograd.grad(lambda x: chain(autograd.numpy.sin, x))
    return lambda: gradient(START)


def with_jax() -> Callable[[], Any]:
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    gradient, x = jax.grad(lambda x: chain(jax.numpy.sin, x)), jax.numpy.asarray(START)
    return lambda: gradient(x).block_until_ready()


GRADIENTS = {"xpgrad": with_xpgrad, "torch": with_torch, "autograd": with_autograd, "jax": with_jax}
#: xpgrad can't import more quickly than this, which it builds on.
FLOOR = "array_api_compat.numpy"


def microseconds_an_operation(library: str) -> float:
    gradient = GRADIENTS[library]()
    np.testing.assert_allclose(np.asarray(gradient()), by_hand(), rtol=1e-9)
    # `timeit` would turn the garbage collector off, which a user doesn't.
    timer = timeit.Timer(gradient, setup="import gc; gc.enable()")
    calls = max(1, round(0.1 / timer.timeit(1)))
    return median(timer.repeat(7, calls)) / calls / OPERATIONS * 1e6


def _in_a_fresh_process(code: str) -> float | None:
    here = f"import sys; sys.path.append({str(Path(__file__).resolve().parent)!r})"
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", f"{here}; {code}"]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=environment)
    return None if done.returncode else float(done.stdout.split()[-1])


def measure(module: str) -> dict[str, float | None]:
    clock = "time.perf_counter()"
    codes = {"import_s": f"import time; start = {clock}; import {module}; print({clock} - start)"}
    if module in GRADIENTS:
        codes["operation_us"] = f"import eager; print(eager.microseconds_an_operation({module!r}))"
    return {figure: _in_a_fresh_process(code) for figure, code in codes.items()}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--contenders", nargs="+", choices=GRADIENTS, default=list(GRADIENTS))
    parser.add_argument("--runs", type=int, default=3, help="report the median of so many runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every measurement here")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")

    modules = [*filter(find_spec, args.contenders), FLOOR]
    _in_a_fresh_process("import xpgrad; print(0)")  # A checkout may have no bytecode yet.
    runs = [{module: measure(module) for module in modules} for _ in range(args.runs)]
    rows = {name: ["not installed"] * 2 for name in args.contenders}
    for module in modules:
        rows[module] = [
            report.median_cell([run[module].get(figure) for run in runs], template)
            for figure, template in (("operation_us", "{:.1f}"), ("import_s", "{:.3f}"))
        ]
    hardware = machine.describe("cpu")
    print(report.table(f"{hardware}:", ["microseconds an operation", "seconds to import"], rows))
    if args.json:
        args.json.write_text(json.dumps({"hardware": hardware, "runs": runs}, indent=1) + "\n")
    return int(any(None in figures.values() for run in runs for figures in run.values()))


if __name__ == "__main__":
    sys.exit(main())
