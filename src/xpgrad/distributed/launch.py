"""Finding out whether this process is one of several, and joining the others."""

from __future__ import annotations

import os
import sys

from xpgrad.core.errors import located
from xpgrad.distributed.group import Group, Inherited

#: Where launchers put the number of ranks. Slurm sets its own whether or not it provides MPI.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
#: These tell of a launcher, but not of the number.
_SIGNS = ("PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID")
#: Where a rank leaves its number, its local number and the size, for its workers.
_PLACE = "XPGRAD_PARENT_RANK"

_group: Group | None = None


def _announced_size() -> int:
    """The number of ranks according to the launcher, or 0 if none has said."""
    return next((int(size) for name in _SIZES if (size := os.environ.get(name, "")).isdecimal()), 0)


def _inherited() -> Group | None:
    """The group of the rank for which multiprocessing has spawned this process, if it has."""
    module = sys.modules.get("multiprocessing")
    if module is None or _PLACE not in os.environ:
        return None
    # A worker has no parent yet while it imports the script again.
    if module.parent_process() or getattr(module.current_process(), "_inheriting", False):
        return Inherited(*map(int, os.environ[_PLACE].split()))
    return None


def init() -> None:
    """Joins the other ranks, if `mpiexec` started this process. Otherwise it does nothing.

    From then on loaders give each rank its share of a batch, `fit` trains on all ranks together,
    and an uncaught exception on one rank ends them all. To call it again does no harm.
    """
    global _group
    size = _announced_size()
    is_launched = size or any(name in os.environ for name in _SIGNS)
    if _group or _inherited() or not (is_launched or "mpi4py.MPI" in sys.modules):
        return
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # The latter, if it finds no MPI library.
        if size == 1:
            return
        repair = 'Install it, and an MPI if there is none: pip install "xpgrad[mpi]" mpich'
        raise ImportError(located("Running on several ranks needs mpi4py", repair)) from error
    if size > 1 and MPI.COMM_WORLD.size == 1:
        problem = f"The launcher started {size} ranks, but MPI finds each of them alone"
        library = MPI.get_vendor()[0]
        raise RuntimeError(located(problem, f"mpi4py uses {library}: take the mpiexec of that."))
    _group = Group(MPI)
    os.environ[_PLACE] = f"{_group.rank} {_group.local_rank} {_group.size}"


def peers() -> Group | None:
    """The group, if this process has joined one with others in it."""
    group = _group or _inherited()
    return group if group is not None and group.size > 1 else None


def joined() -> Group | None:
    """The group, or None for a process that is on its own. Raises if it should have joined one."""
    group = _group or peers()
    if group is None and (size := _announced_size()) > 1:
        problem = f"This process is one of {size} ranks, and has not joined the others"
        raise RuntimeError(located(problem, "Call xg.distributed.init() first."))
    return group


def rank() -> int:
    """The number of this process, from 0."""
    return group.rank if (group := joined()) else 0


def local_rank() -> int:
    """The number of this process among those on its machine, by which to choose a GPU."""
    return group.local_rank if (group := joined()) else 0


def world_size() -> int:
    """The number of processes."""
    return group.size if (group := joined()) else 1
