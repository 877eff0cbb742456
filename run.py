"""Runs xpgrad from a checkout, setting up all that it needs in .venv.

  python run.py digits [--device NAME]    train the digits classifier and check its gradients
  python run.py test [pytest arguments]   run the tests, the conformance suite among them
  python run.py lint                      check style, formatting, types and imports
  python run.py package [--all]           build the wheel, and try it as a user would

It takes Python 3.11 or later, and nothing else.
"""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import subprocess
import sys
import venv
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
SCRIPTS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = SCRIPTS / ("python.exe" if os.name == "nt" else "python")
#: What the environment holds. It is written last, so an install cut short is tried again.
RECEIPT = VENV / "installed.json"

MOST_WORKERS = 8

#: Fails in a half-made environment, whose Python would install into the system's own packages.
IS_USABLE = "import sys; sys.exit(sys.prefix == sys.base_prefix or sys.version_info < (3, 11))"

NO_PIP = """\
This Python has neither ensurepip nor pip 22.3 or later, so it cannot install anything.
On Debian or Ubuntu: sudo apt install python3-venv"""


def run(*command: str | Path) -> int:
    """Runs a command in the checkout, and returns its exit status."""
    return subprocess.call(command, cwd=ROOT)


def announce(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def cuda_extra() -> str | None:
    """The extra that suits the NVIDIA driver, if there is one."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    major = version.value // 1000
    if major < 12:
        announce(f"Leaving the GPU out: its driver is for CUDA {major}, and 12 is the least")
        return None
    return "cuda12" if major == 12 else "cuda13"


def succeeds(*command: str | Path) -> bool:
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except OSError:
        return False


def make_environment() -> None:
    announce(f"Making {VENV}")
    try:
        venv.create(VENV, clear=True, symlinks=os.name != "nt")
    except (OSError, ValueError) as error:
        sys.exit(f"Could not make {VENV}: {error}")


def add_pip() -> None:
    if succeeds(PYTHON, "-m", "ensurepip"):
        return
    # Debian ships ensurepip apart, but a pip from outside can do its work.
    outer_pip = (sys.executable, "-m", "pip", "--python", PYTHON)
    if not succeeds(*outer_pip, "--version"):
        sys.exit(NO_PIP)
    if run(*outer_pip, "install", "--quiet", "pip"):
        sys.exit("Could not install pip: the cause is above.")


def read_receipt() -> dict[str, Any]:
    try:
        return dict(json.loads(RECEIPT.read_text()))
    except (OSError, TypeError, ValueError):
        return {}


def install(*extras: str | None) -> None:
    """Makes sure that .venv holds the project, editable, with these extras."""
    wanted = set(filter(None, extras))
    project = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    receipt = read_receipt()
    present = set(receipt.get("extras", []))
    # A copied environment would go on running the old checkout's code.
    copied = receipt.get("root", str(ROOT)) != str(ROOT)
    # Two builds of CuPy would write over each other's files.
    clash = {"cuda12", "cuda13"} <= wanted | present
    if copied or clash or not succeeds(PYTHON, "-c", IS_USABLE):
        make_environment()
        present = set()
    elif receipt.get("project") != project:
        present = set()
    if wanted <= present:
        return

    target = f".[{','.join(sorted(wanted))}]"
    announce(f"Installing {target}")
    if not succeeds(PYTHON, "-m", "pip", "--version"):
        add_pip()
    if run(PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-e", target):
        sys.exit(f"Could not install {target}: the cause is above.")
    receipt = {"root": str(ROOT), "project": project, "extras": sorted(wanted | present)}
    RECEIPT.write_text(json.dumps(receipt))


def digits(arguments: list[str]) -> int:
    install("examples", cuda_extra())
    return run(PYTHON, "examples/digits.py", *arguments)


def test(arguments: list[str]) -> int:
    # Without a GPU, NVRTC alone still compiles the CUDA source that jit generates.
    install("test", cuda_extra() or "nvrtc")
    # Workers that each start a BLAS thread for every core would only fight over them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return run(PYTHON, "-m", "pytest", f"-n={min(cores or 1, MOST_WORKERS)}", *arguments)


def lint(arguments: list[str]) -> int:
    if arguments:
        sys.exit("lint takes no arguments.")
    install("lint", "test")
    failures = []
    for check in ("ruff check", "ruff format --check", "mypy", "lint-imports"):
        announce(check)
        tool, *options = check.split()
        if run(SCRIPTS / tool, *options):
            failures.append(check)
    announce(f"Failed: {', '.join(failures)}" if failures else "All checks passed")
    return int(bool(failures))


def package(arguments: list[str]) -> int:
    install("lint")
    return run(PYTHON, "tests/try_package.py", *arguments)


COMMANDS = {"digits": digits, "test": test, "lint": lint, "package": package}


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 (any Python may start this file)
        sys.exit(f"xpgrad needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    name, *arguments = sys.argv[1:] or [""]
    if name in ("-h", "--help"):
        print(__doc__)
        return 0
    if name not in COMMANDS:
        sys.exit(__doc__)
    try:
        return COMMANDS[name](arguments)
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
