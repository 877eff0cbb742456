"""Starts a contender in a process of its own, with cold caches."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from harness.contenders import CONTENDERS
from harness.results import Result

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


def _environment(scratch: Path) -> dict[str, str]:
    caches = {name: tempfile.mkdtemp(dir=scratch) for name in CACHES}
    return {**os.environ, **caches, **NO_TF32}


def launch(name: str, workload: str, device: str, timeout: float) -> Result:
    """The contender's measurements, or why there are none. A failure's output goes to stderr."""
    library = CONTENDERS[name].library
    if find_spec(library) is None:
        return Result("not installed", f"there is no module {library}")

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        result, log = scratch / "result.json", scratch / "log.txt"
        command = [sys.executable, str(MEASURE), name, workload, device, str(result)]
        # A pipe would stay open for as long as any compiler that the contender left running.
        with log.open("wb") as sink:
            try:
                status = subprocess.call(
                    command, env=_environment(scratch), stdout=sink, stderr=sink, timeout=timeout
                )
            except subprocess.TimeoutExpired:
                return Result("failed", f"not finished after {timeout:g} s")
        if status == 0:
            return Result(**json.loads(result.read_text()))
        lines = log.read_text(errors="replace").splitlines()

    print(*lines[-20:], sep="\n", file=sys.stderr)
    errors = [line for line in lines if line.partition(": ")[0].endswith("Error")]
    return Result("failed", errors[-1] if errors else f"exit status {status}")
