"""Finding out whether this process is one of several, and joining the others."""

from __future__ import annotations

import os
import sys

from xpgrad.core.errors import located
from xpgrad.distributed.group import Inherited, World
from xpgrad.distributed.launchers import Launcher, launcher

#: Where a rank leaves its number, its local number and the size, for its workers.
_PLACE = "XPGRAD_PARENT_RANK"

_group: World | None = None


def _inherited() -> World | None:
    """The group of the rank for which multiprocessing has spawned this process, if it has."""
    module = sys.modules.get("multiprocessing")
    if module is None or _PLACE not in os.environ:
        return None
    # A worker has no parent yet while it imports the script again.
    if module.parent_process() or getattr(module.current_process(), "_inheriting", False):
        return Inherited(*map(int, os.environ[_PLACE].split()))
    return None


def _without_mpi(started: Launcher) -> RuntimeError:
    problem = f"{started.name} started {started.size} ranks, which xpgrad cannot join without MPI"
    return RuntimeError(located(problem, f"Start them with: mpiexec -n {started.size} python ..."))


def init() -> None:
    """Joins the other ranks, if a launcher such as `mpiexec` started this process.

    From then on loaders give each rank its share of a batch, `fit` trains on all ranks together,
    and an uncaught exception on one rank ends them all. To call it again does no harm. Under a
    launcher whose ranks MPI cannot join, such as `torchrun`, it raises `RuntimeError`.
    """
    global _group
    started, has_mpi = launcher(), "mpi4py.MPI" in sys.modules
    if _group or _inherited() or not (started or has_mpi):
        return
    if started and not (started.offers_mpi or has_mpi):
        raise _without_mpi(started)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # The latter, if it finds no MPI library.
        if started is None or started.is_alone:
            return
        problem = f"{started.name} started this process, and to join the others needs mpi4py"
        repair = 'Install it, and an MPI if there is none: pip install "xpgrad[mpi]" mpich'
        raise ImportError(located(problem, repair)) from error
    if started and started.size > 1 and MPI.COMM_WORLD.size == 1:
        if not started.offers_mpi:
            raise _without_mpi(started)
        problem = f"{started.name} started {started.size} ranks, but MPI finds each of them alone"
        raise RuntimeError(located(problem, f"mpi4py uses {MPI.get_vendor()[0]}. {started.repair}"))
    _group = World(MPI)
    os.environ[_PLACE] = f"{_group.rank} {_group.local_rank} {_group.size}"


def peers() -> World | None:
    """The group, if this process has joined one with others in it."""
    group = _group or _inherited()
    return group if group is not None and group.size > 1 else None


def joined() -> World | None:
    """The group, or None for a process that is on its own. Raises if it should have joined one."""
    group = _group or peers()
    if group is None and (started := launcher()) and started.size > 1:
        problem = f"{started.name} started {started.size} ranks, and this one has not joined them"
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
