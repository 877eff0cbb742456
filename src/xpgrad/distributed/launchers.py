"""Which launcher has started this process, going by the variables that each one sets."""

from __future__ import annotations

import os
from typing import NamedTuple

#: Slurm numbers the batch script and the interactive shell as steps from here up.
_SPECIAL_STEPS = 0xFFFFFFF0


class Launcher(NamedTuple):
    name: str
    #: The number of ranks, or the least that it can be where the launcher does not say.
    size: int
    #: Whether this is known to be the only one.
    is_alone: bool = False
    #: Whether MPI may be able to join them.
    offers_mpi: bool = True
    #: What to do if the MPI of mpi4py cannot.
    repair: str = "Take the mpiexec of that."


def _number(name: str) -> int:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else 0


def _up_to(*ranks: str) -> int:
    """The least number of ranks that has room for this one, or 0 if it has no number."""
    return max((_number(name) + 1 for name in ranks if name in os.environ), default=0)


def _srun_size() -> int:
    """A batch script is told the job's number of tasks too, though it runs only once."""
    is_step = "SLURM_STEP_ID" in os.environ and _number("SLURM_STEP_ID") < _SPECIAL_STEPS
    is_task = is_step or _number("SLURM_PROCID") > 0
    return _number("SLURM_STEP_NUM_TASKS") or (_number("SLURM_NTASKS") if is_task else 0)


def launcher() -> Launcher | None:
    """The innermost one: srun often starts torchrun, or the daemons of an mpiexec."""
    # A job script may export WORLD_SIZE for ranks that it has yet to start.
    world = _number("WORLD_SIZE") if _up_to("RANK", "LOCAL_RANK") else 0
    if world > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
        return Launcher("torchrun", world, offers_mpi=False)

    # srun sets PMI_SIZE as well, but only an mpiexec sets MPI_LOCALNRANKS.
    is_srun = _srun_size() == _number("PMI_SIZE") and "MPI_LOCALNRANKS" not in os.environ
    for found in [
        Launcher("Open MPI's mpiexec", _number("OMPI_COMM_WORLD_SIZE")),
        Launcher("MVAPICH's mpirun", _number("MV2_COMM_WORLD_SIZE")),
        Launcher("An MPICH-style mpiexec", 0 if is_srun else _number("PMI_SIZE")),
    ]:
        if found.size:
            return found._replace(is_alone=found.size == 1)

    use_pmi = "Give srun its PMI, as in --mpi=pmix or --mpi=pmi2, or take its mpiexec."
    others = [
        Launcher("Cray's mpiexec", max(_number("PALS_LOCAL_SIZE"), _up_to("PALS_RANKID"))),
        Launcher("Cray's aprun", _up_to("ALPS_APP_PE")),
        Launcher("LSF's jsrun", size := _number("JSM_NAMESPACE_SIZE"), is_alone=size == 1),
        Launcher("Flux", size := _number("FLUX_JOB_SIZE"), is_alone=size == 1),
        Launcher("Slurm's srun", size := _srun_size(), is_alone=size == 1, repair=use_pmi),
        Launcher("A PMI launcher", _up_to("PMIX_RANK", "PMI_RANK", "PMI_ID")),
    ]
    largest = max(others, key=lambda found: found.size)
    # Some MPIs abort under a scheduler that gives them no PMI, so a lone task leaves MPI alone.
    has_peers = largest.size > 0 and not largest.is_alone
    for name, size in [
        ("torchrun, or another launcher that sets WORLD_SIZE,", world),
        ("horovodrun", _number("HOROVOD_SIZE")),
    ]:
        if size > max(largest.size, 1):
            return Launcher(name, size, offers_mpi=has_peers)
    return largest if has_peers else None
