"""Starting real ranks on this machine, with whichever MPI mpi4py uses."""

import functools
import os
import pickle
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

_VENDOR = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(MPI.get_vendor()[0])
"""
_NAMES = ["mpiexec", "mpirun", "mpiexec.hydra", "mpiexec.mpich", "mpiexec.openmpi", "prterun"]
_FOLDERS = ["/usr/local/mpi/bin", "/opt/hpcx/ompi/bin", "/usr/lib64/openmpi/bin"]
#: Open MPI otherwise refuses to start in a container, where the only user is root.
_ENVIRONMENT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def _output(*command):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | _ENVIRONMENT)
    return done.stdout + done.stderr


@functools.cache
def _launcher():
    """The start of a command line. One MPI's launcher would start another's ranks each alone."""
    vendor = _output(sys.executable, "-c", _VENDOR)
    folders = [str(Path(sys.executable).parent), *os.get_exec_path(), *_FOLDERS]
    found = (shutil.which(name, path=folder) for folder in folders for name in _NAMES)
    for program in filter(None, found):
        version = _output(program, "--version").lower()
        if "Open MPI" in vendor:
            if any(sign in version for sign in ("open mpi", "open-mpi", "openrte", "prrte")):
                return [program, "--oversubscribe", "--bind-to", "none"]
        elif "hydra" in version or "intel" in version:
            return [program, "-launcher", "fork", "-hosts", "127.0.0.1"]
    pytest.fail(f"No mpiexec fits mpi4py's MPI. Try: pip install mpich\n{vendor}", pytrace=False)


def launch(ranks, *arguments):
    """Runs Python with `arguments` on so many ranks. A job that hangs fails the test."""
    pytest.importorskip("mpi4py")
    command = [*_launcher(), "-n", str(ranks), sys.executable, *map(str, arguments)]
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    # Ranks import the test's module, to unpickle its programs.
    own = {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    environment = os.environ | _ENVIRONMENT | own
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, text=True, env=environment, **pipes
    ) as job:
        try:
            out, err = job.communicate(timeout=240)
        except subprocess.TimeoutExpired:
            job.terminate()  # The launcher then ends its ranks.
            pytest.fail(f"The job hung.\n{job.communicate()[1]}", pytrace=False)
    return subprocess.CompletedProcess(command, job.returncode, out, err)


class Job:
    """One launch, in which every rank calls each of `programs` as `program(device, folder)`."""

    def __init__(self, ranks, device, folder, programs):
        self.ranks, self.device = ranks, device
        (folder / "job").write_bytes(pickle.dumps((device, programs)))
        done = launch(ranks, "-W", "error", __file__, folder)
        assert done.returncode == 0, done.stderr
        self._outcomes = [pickle.loads((folder / str(n)).read_bytes()) for n in range(ranks)]

    def results(self, program):
        """What `program` returned on each rank."""
        results, errors = zip(*(each[program.__name__] for each in self._outcomes))
        if any(errors):
            pytest.fail("\n".join(filter(None, errors)), pytrace=False)
        return results


def _run_job(folder):
    import xpgrad as xg

    xg.distributed.init()
    (device, programs), outcomes = pickle.loads((folder / "job").read_bytes()), {}
    for program in programs:
        xg.seed(0)
        try:
            outcomes[program.__name__] = program(device, folder), None
        except (Exception, pytest.fail.Exception):
            outcomes[program.__name__] = None, traceback.format_exc()
    (folder / str(xg.distributed.rank())).write_bytes(pickle.dumps(outcomes))


if __name__ == "__main__":
    _run_job(Path(sys.argv[1]))
