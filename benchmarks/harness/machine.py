"""The hardware that a run was made on."""

from __future__ import annotations

import os
import platform
import subprocess
from pathlib import Path


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    name = next(names, platform.processor() or platform.machine())
    return f"{cores()} cores of {name}"


def _card() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        name, driver = subprocess.check_output(query, text=True).splitlines()[0].rsplit(", ", 1)
    except (OSError, subprocess.CalledProcessError, IndexError, ValueError):
        return "An unknown GPU"
    return f"{name} (driver {driver})"


def describe(device: str) -> str:
    host = f"{_processor()}, {platform.system()}, Python {platform.python_version()}"
    return f"{_card()}, {host}" if device == "gpu" else host
