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
from itertools import takewhile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
SCRIPTS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = SCRIPTS / ("python.exe" if os.name == "nt" else "python")
#: What the environment holds. It is written last, so an install cut short is tried again.
RECEIPT = VENV / "installed.json"

MOST_WORKERS = 8
COUNT_CORES = "from xpgrad.core.cpu_count import usable_cores; print(usable_cores())"

#: Compute capabilities: the least that xpgrad takes, and the least that CUDA 13 does.
OLDEST_CARD, OLDEST_CARD_OF_CUDA_13 = (6, 0), (7, 5)
#: The driver's numbers for the major and the minor part of a capability.
CAPABILITY_ATTRIBUTES = 75, 76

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


def ask(function: Any, *arguments: int) -> int:
    """The number that a function of the NVIDIA driver gives."""
    answer = ctypes.c_int()
    if code := function(ctypes.byref(answer), *arguments):
        raise OSError(f"its driver gives CUDA error {code}")
    return answer.value


def oldest_card(driver: ctypes.CDLL) -> tuple[int, ...]:
    """The least compute capability among the cards that are used, or else that of the first."""
    if code := driver.cuInit(0):
        raise OSError(f"its driver gives CUDA error {code}")
    cards = [ask(driver.cuDeviceGet, index) for index in range(ask(driver.cuDeviceGetCount))]
    if not cards:
        raise OSError("its driver finds no card")
    capabilities = [
        tuple(ask(driver.cuDeviceGetAttribute, part, card) for part in CAPABILITY_ATTRIBUTES)
        for card in cards
    ]
    return min(takewhile(lambda x: x >= OLDEST_CARD, capabilities), default=capabilities[0])


def cuda_extra() -> str | None:
    """The extra that suits the NVIDIA driver and its cards, if there is one."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    try:
        cuda, card = ask(driver.cuDriverGetVersion) // 1000, oldest_card(driver)
    except OSError as error:
        problem = str(error)
    else:
        if card < OLDEST_CARD:
            problem = f"a card has compute capability {card[0]}.{card[1]}, and 6.0 is the least"
        elif cuda < 12:
            problem = f"its driver is for CUDA {cuda}, and 12 is the least"
        else:
            return "cuda12" if cuda == 12 or card < OLDEST_CARD_OF_CUDA_13 else "cuda13"
    announce(f"Leaving the GPU out: {problem}")
    return None


def extras_for_tests(cuda: str | None, system: str) -> list[str]:
    """What the tests need beside the extra for CUDA, if any. `system` is as in `sys.platform`."""
    if cuda == "cuda12" and system == "linux":
        return ["test", cuda]
    # Without a GPU, NVRTC alone still compiles the CUDA source that jit generates.
    return ["test", "reference", cuda or "nvrtc"]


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
    # Packages for two versions of CUDA would write over each other's files.
    clash = "cuda12" in wanted | present and {"cuda13", "nvrtc"} & (wanted | present)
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


def add_cuda_12() -> None:
    """Its bindings and compiler, apart from the rest, for the tests of older drivers and cards."""
    if not (VENV / "cuda12").exists():
        packages = "cuda-bindings>=12.9,<13", "nvidia-cuda-nvrtc-cu12>=12.9"
        pip = PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"
        if run(*pip, "--target", VENV / "cuda12", *packages):
            sys.exit("Could not install the bindings of CUDA 12: the cause is above.")


def digits(arguments: list[str]) -> int:
    install("examples", cuda_extra())
    return run(PYTHON, "examples/digits.py", *arguments)


def test(arguments: list[str]) -> int:
    extras = extras_for_tests(cuda_extra(), sys.platform)
    if "reference" not in extras:
        announce("Skipping the comparisons with PyTorch, whose build for Linux needs CUDA 13")
    install(*extras)
    if sys.platform == "linux" and "cuda12" not in extras:
        add_cuda_12()
    # Workers that each start a BLAS thread for every core would only fight over them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    cores = int(subprocess.check_output([PYTHON, "-c", COUNT_CORES]))
    workers = f"-n={min(cores, MOST_WORKERS)}"
    # The slow tests lie together, so a worker that has finished takes some from another.
    return run(PYTHON, "-m", "pytest", workers, "--dist=worksteal", *arguments)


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
