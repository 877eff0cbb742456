"""What `jit` asks of a backend. It is defined beside the graph, since `scan` asks the same."""

from xpgrad.graph.task import Executable, Replay, Runner, Task, is_scalar

__all__ = ["Executable", "Replay", "Runner", "Task", "is_scalar"]
