"""Under any launcher, `init` joins the ranks or says why it cannot."""

import os
import sys
import types

import pytest

import xpgrad as xg
from xpgrad.distributed import launch

SBATCH = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0"
SRUN = "SLURM_JOB_ID=7 SLURM_NTASKS=2 SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2"
ONE_TASK = "SLURM_NTASKS=1 SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1"
TORCHRUN = "TORCHELASTIC_RUN_ID=none WORLD_SIZE=2 RANK=0 LOCAL_RANK=0"


@pytest.fixture
def start(monkeypatch):
    """Sets a launcher's variables, and an mpi4py that finds so many ranks, or none at all."""

    def start(variables, found):
        monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
        mpi = types.SimpleNamespace(
            COMM_WORLD=types.SimpleNamespace(size=found), get_vendor=lambda: ("Some MPI", (1,))
        )
        monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
        monkeypatch.setitem(sys.modules, "mpi4py", found and types.SimpleNamespace(MPI=mpi))
        group = types.SimpleNamespace(rank=0, local_rank=0, size=found)
        monkeypatch.setattr(launch, "World", lambda mpi: group)
        monkeypatch.setattr(launch, "_group", None)

    return start


@pytest.mark.parametrize("found", [None, 1])
@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ("WORLD_SIZE=2 RANK=1", "torchrun"),
        ("WORLD_SIZE=2 RANK=0", "torchrun"),
        (TORCHRUN, "torchrun"),
        (f"{ONE_TASK} {TORCHRUN}", "torchrun"),
        (f"{ONE_TASK} PMIX_RANK=0 WORLD_SIZE=2 LOCAL_RANK=1", "torchrun"),
        (f"PMI_SIZE=1 {TORCHRUN}", "torchrun"),
        ("HOROVOD_SIZE=2 HOROVOD_RANK=0", "horovodrun"),
        (SRUN, "srun"),
        (f"{SRUN} PMI_SIZE=2 PMI_RANK=0", "srun"),
        (f"{SRUN} PMIX_RANK=0", "srun"),
        ("SLURM_NTASKS=2 SLURM_PROCID=1", "srun"),
        ("SLURM_NTASKS=2 SLURM_PROCID=0 SLURM_STEP_ID=3", "srun"),
        (f"{SBATCH} OMPI_COMM_WORLD_SIZE=2 PMIX_RANK=0", "Open MPI"),
        ("PMI_SIZE=2 PMI_RANK=0 MPI_LOCALNRANKS=2", "MPICH"),
        ("MV2_COMM_WORLD_SIZE=2", "MVAPICH"),
        ("PMIX_RANK=1", "PMI launcher"),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=2", "Cray's mpiexec"),
        ("ALPS_APP_PE=1", "aprun"),
        ("JSM_NAMESPACE_SIZE=2", "jsrun"),
        ("FLUX_JOB_SIZE=2 FLUX_TASK_RANK=0", "Flux"),
    ],
)
def test_ranks_that_cannot_be_joined_raise_and_name_the_launcher(start, variables, name, found):
    start(variables, found)
    for call in (xg.distributed.init, xg.distributed.rank):
        with pytest.raises((RuntimeError, ImportError), match=rf"{name}.*test_launchers\.py"):
            call()


@pytest.mark.parametrize("found", [None, 1])
@pytest.mark.parametrize(
    "variables",
    [
        "",
        SBATCH,
        f"{SBATCH} WORLD_SIZE=4",
        f"{SBATCH} SLURM_STEP_ID=4294967290",
        ONE_TASK,
        f"{ONE_TASK} PMIX_RANK=0",
        f"{ONE_TASK} PMI_SIZE=1 PMI_RANK=0",
        f"{SRUN} OMPI_COMM_WORLD_SIZE=1",
        "WORLD_SIZE=1 RANK=0 TORCHELASTIC_RUN_ID=none",
        "WORLD_SIZE= RANK=",
    ],
)
def test_a_process_on_its_own_goes_on(start, variables, found):
    start(variables, found)
    xg.distributed.init()
    assert (xg.distributed.rank(), xg.distributed.world_size()) == (0, 1)


@pytest.mark.parametrize(
    "variables",
    [
        f"{SRUN} PMIX_RANK=0",
        f"{SRUN} PMIX_RANK=0 WORLD_SIZE=2 RANK=0",
        "OMPI_COMM_WORLD_SIZE=2 WORLD_SIZE=2 RANK=0",
        "PMI_SIZE=2 WORLD_SIZE=1 RANK=0",
        "PMIX_RANK=0",
        "PMIX_RANK=0 WORLD_SIZE=2 RANK=0",
    ],
)
def test_ranks_that_mpi_finds_are_joined(start, variables):
    start(variables, 2)
    xg.distributed.init()
    assert xg.distributed.world_size() == 2
