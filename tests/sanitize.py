"""Runs generated kernels and every case of a bad index under NVIDIA's compute-sanitizer.

python tests/sanitize.py [TOOL]     memcheck, unless racecheck, initcheck or synccheck is named
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from xpgrad_conformance import runner
from xpgrad_conformance.command import main
from xpgrad_conformance.records import FAMILIES

#: Between them: vector loads and their remainders, every kind of reduction, tiles, scatters, scans.
KERNELS = [
    *("programs/random[float32-0]", "programs/random[float16-2]", "/scan[", "xp.add[float32]"),
    *("xp.sum[long", "xp.argmax[long", "xp.concat[large]", "xp.scatter_add[", "nn.softmax[long"),
    *("nn.Sequential[medium]", "nn.layer_norm[medium]", "nn.cross_entropy[large]", "nn.LSTM[f"),
    *("nn.embedding[medium]", "nn.conv2d[wide]", "nn.max_pool2d[options]", "optim.adam[float32]"),
    *("long-sum[split", "long-sum[packed", "tiled-product[split-inner]", "stencil[packed]"),
    *("long-sort[network", "long-top-k[", "long-running-", "long-search["),
    *("mapped-nest[", "finished-element[", "checkpoints[", "programs/control-flow[float64-0]"),
]
BAD_INDICES = [
    runner.listed_case(family, record, case).name
    for family, records in FAMILIES.items()
    for record in records
    for case in record.cases
    if case.error is IndexError
]
CASES = KERNELS + BAD_INDICES
#: The sanitizer is slow, so the work is dealt out to so many processes for each of the two parts.
SHARES = 4


class Share:
    """A plugin that has pytest run every so many of its tests."""

    def __init__(self, number):
        self.number = number

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = items[self.number :: SHARES]


def watched(part, share):
    import cupy

    # Within a block of CuPy's pool, a stray access would go unseen.
    cupy.cuda.set_allocator(None)
    if part == "kernels":
        tests = Path(__file__).parent / "gpu" / "test_gpu_kernels.py"
        return pytest.main(["-q", "-m", "gpu", str(tests)], [Share(int(share))])
    chosen = [f"-k={text}" for text in CASES[int(share) :: SHARES]]
    return main(["--devices", "gpu", "--jobs=1", *chosen])


def launch(tool="memcheck"):
    sanitizer = shutil.which("compute-sanitizer")
    if sanitizer is None:
        return "compute-sanitizer, which comes with the CUDA toolkit, is not on the PATH."
    options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    command = [sanitizer, *options, sys.executable, __file__, "--watched"]
    runs = [
        subprocess.Popen([*command, part, str(share)])
        for part in ("kernels", "cases")
        for share in range(SHARES)
    ]
    return max(abs(run.wait()) for run in runs)


if __name__ == "__main__":
    sys.exit(watched(*sys.argv[2:]) if sys.argv[1:2] == ["--watched"] else launch(*sys.argv[1:]))
