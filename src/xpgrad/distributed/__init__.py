"""Data-parallel training over MPI. Without a launcher, the same calls work in one process."""

from xpgrad.core.public import publish
from xpgrad.distributed.launch import init, local_rank, rank, world_size
from xpgrad.distributed.trees import all_mean, broadcast

__all__ = ["all_mean", "broadcast", "init", "local_rank", "rank", "world_size"]

publish(globals())
