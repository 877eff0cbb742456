"""What `xpgrad doctor` tries on the CPU."""

from __future__ import annotations

from importlib.util import find_spec

import numpy as np

from xpgrad.core.checkup import Absent, Checkup, Facts, Probe
from xpgrad.debug.doctor import gradients
from xpgrad.debug.doctor.general import installed, reinstall


def _numpy() -> Facts:
    yield "version", np.__version__
    blas = np.show_config(mode="dicts").get("Build Dependencies", {}).get("blas", {})
    yield "BLAS", f"{blas.get('name', 'unknown')} {blas.get('version', '')}"
    for case in gradients.elementwise, gradients.product, gradients.eigenvalues, gradients.fourier:
        case().verify("cpu")


def _scipy() -> Facts:
    yield "version", installed("scipy")
    gradients.special().verify("cpu")


def _llvm() -> Facts:
    if find_spec("llvmlite") is None:
        raise Absent(
            "jit runs op by op on the CPU, since llvmlite is not installed. It comes with xpgrad "
            "only where it has a wheel: x86-64 and 64-bit Arm, on Linux, macOS and Windows.",
            'To build it, with the LLVM that it asks for: pip install "llvmlite>=0.45"',
        )
    yield "llvmlite", installed("llvmlite")
    from llvmlite import binding

    from xpgrad_numpy.device.threads import thread_count

    yield "version", ".".join(map(str, binding.llvm_version_info))
    yield "processor", binding.get_host_cpu_name()
    yield "threads", str(thread_count())
    gradients.elementwise().verify_compiled("cpu")
    gradients.product().verify_compiled("cpu")


_THREADS = "sets the threads of jit and of BLAS, and with them the order of BLAS's sums"

CHECKUP = Checkup(
    [
        Probe("NumPy", _numpy, repair=reinstall("numpy")),
        Probe("SciPy", _scipy, ["NumPy"], reinstall("scipy")),
        Probe("LLVM", _llvm, ["NumPy"], reinstall("llvmlite"), "fused loops on the CPU"),
    ],
    {
        "XPGRAD_NUM_THREADS": "sets the threads of jit",
        "OMP_NUM_THREADS": _THREADS,
        "OPENBLAS_NUM_THREADS": _THREADS,
        "MKL_NUM_THREADS": _THREADS,
        "OPENBLAS_CORETYPE": "picks the kernels of BLAS, which round differently",
        "NPY_DISABLE_CPU_FEATURES": "picks NumPy's kernels, which round differently",
    },
)
