"""The parts that belong to no backend: Python, the required packages, the kernel cache and MPI."""

from __future__ import annotations

import platform
import sys
import tempfile
from collections.abc import Collection
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from xpgrad.compiler.cache import directory
from xpgrad.core.checkup import Absent, Broken, Checkup, Facts, Probe
from xpgrad.debug.doctor.isolation import Outcome

SECTION = "xpgrad"
#: A package that brings an MPI library and mpiexec. MPICH has none for Windows, and Intel does.
_MPI = "impi-rt" if sys.platform == "win32" else "mpich"


def installed(package: str) -> str:
    """The version of a package, which is not imported for it."""
    try:
        return version(package)
    except PackageNotFoundError:
        return "no known version"


def reinstall(*packages: str) -> str:
    """The advice for packages that are there and do not work."""
    return f"Reinstall it: pip install --upgrade --force-reinstall {' '.join(packages)}"


def installation(backends: Collection[str]) -> Outcome:
    facts = {
        "xpgrad": installed("xpgrad"),
        "Python": f"{platform.python_version()} ({sys.executable})",
        "system": platform.platform(),
    }
    if "cpu" in backends:
        return Outcome("ok", facts=facts)
    repair = "In a checkout of xpgrad: pip install ."
    return Outcome("failed", "The entry points of the backends are missing.", repair, facts)


def cache() -> Outcome:
    path = directory()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
        size = sum(entry.stat().st_size for entry in path.iterdir() if entry.is_file())
    except OSError as error:
        cause = f"{path} cannot be written ({error.strerror}), so each process compiles anew."
        return Outcome("off", cause, "Set XPGRAD_CACHE_DIR to a directory of your own.")
    return Outcome("ok", facts={"directory": str(path), "holds": f"{size / 1e6:.1f} MB"})


def _packages() -> Facts:
    for package in ("array-api-compat", "loky", "ml_dtypes", "safetensors", "tqdm"):
        yield package, installed(package)
        try:
            import_module(package.replace("-", "_"))
        except Exception as error:
            raise Broken(f"{package} cannot be imported: {error}", reinstall(package)) from error


def _mpi() -> Facts:
    if find_spec("mpi4py") is None:
        repair = f"To train in several processes: pip install mpi4py {_MPI}"
        raise Absent("mpi4py is not installed.", repair)
    yield "mpi4py", installed("mpi4py")
    import_module("mpi4py").rc.initialize = False  # Some MPIs abort outside their launcher.
    library = import_module("mpi4py.MPI").Get_library_version()
    yield "library", " ".join(library.strip("\0").partition("\n")[0].split())


CHECKUP = Checkup(
    [
        Probe("packages", _packages, repair=reinstall("ml_dtypes", "safetensors")),
        Probe("MPI", _mpi, repair=reinstall("mpi4py", _MPI), optional=True),
    ],
    {
        "XPGRAD_CACHE_DIR": "moves the kernel cache",
        "XPGRAD_DUMP": "1 prints every stage of the compiler",
        "XPGRAD_VERIFY": "1 verifies every stage of the compiler",
        "SCIPY_ARRAY_API": "1 lets gradients through SciPy",
        "LD_LIBRARY_PATH": "can put other libraries in place of those that pip installed",
        "LD_PRELOAD": "can replace any function of any library",
    },
)
