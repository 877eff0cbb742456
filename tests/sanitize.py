"""Runs generated kernels and every case of a bad index under NVIDIA's compute-sanitizer.

python tests/sanitize.py [TOOL]     memcheck, unless racecheck, initcheck or synccheck is named
"""

import shutil
import subprocess
import sys

from xpgrad_conformance import runner
from xpgrad_conformance.command import main
from xpgrad_conformance.records import FAMILIES

#: Between them: vector loads and their remainders, every kind of reduction, tiles, scatters, scans.
KERNELS = [
    *("programs/random[float32-0]", "programs/random[float16-2]", "/scan[", "xp.add[float32]"),
    *("xp.sum[long", "xp.argmax[long", "xp.concat[large]", "xp.scatter_add[", "nn.softmax[long"),
    *("nn.Sequential[medium]", "nn.layer_norm[medium]", "nn.cross_entropy[large]", "nn.LSTM[f"),
    *("nn.embedding[medium]", "nn.conv2d[wide]", "nn.max_pool2d[options]", "optim.adam[float32]"),
]
BAD_INDICES = [
    runner.listed_case(family, record, case).name
    for family, records in FAMILIES.items()
    for record in records
    for case in record.cases
    if case.error is IndexError
]
ARGUMENTS = ["--devices", "gpu", *(f"-k={text}" for text in KERNELS + BAD_INDICES)]


def watched():
    import cupy

    # Within a block of CuPy's pool, a stray access would go unseen.
    cupy.cuda.set_allocator(None)
    return main([*ARGUMENTS, "--jobs=1"])


def launch(tool="memcheck"):
    sanitizer = shutil.which("compute-sanitizer")
    if sanitizer is None:
        return "compute-sanitizer, which comes with the CUDA toolkit, is not on the PATH."
    # A plain run first compiles the kernels, on several cores.
    if status := main([*ARGUMENTS, "--jobs=4"]):
        return status
    options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    return subprocess.call([sanitizer, *options, sys.executable, __file__, "--watched"])


if __name__ == "__main__":
    sys.exit(watched() if sys.argv[1:] == ["--watched"] else launch(*sys.argv[1:]))
