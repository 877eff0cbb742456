"""What `jit` asks of a backend, and the op-by-op replay that serves when it declines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias, cast

from xpgrad.core.backend import Native
from xpgrad.core.devices import NOWHERE, Device
from xpgrad.core.values import Concrete, from_host
from xpgrad.graph.graph import Graph, Node, replay

#: Takes arguments and gives results. An argument is a Python or NumPy scalar if `is_scalar`, and
#: else a native array, which is not written to. Results are new.
Runner: TypeAlias = Callable[[Sequence[Native]], list[Native]]


@dataclass(frozen=True)
class Task:
    """A graph to run on one device.

    Its inputs are the arguments, then `cells` cells. Its outputs are the results, then a new
    value for each cell that `writes` lists. Those are written in place, unless a check fails.
    """

    graph: Graph
    device: Device
    cells: int = 0
    writes: tuple[int, ...] = ()


def is_scalar(argument: Node) -> bool:
    """Whether an argument comes by value: it is real, 0-d, and belongs to no device."""
    return argument.device is NOWHERE and not argument.shape and argument.dtype.kind != "c"


class Executable(Protocol):
    def bind(self, cells: Sequence[Native]) -> Runner:
        """The task as a function, over these cell buffers, which are contiguous and never move."""

    def explain(self) -> str:
        """A description of its kernels and library calls."""


class Compiler(Protocol):
    """A backend that generates code."""

    def compile(self, task: Task) -> Executable | None:
        """Generated code for a task, or None to have it replayed op by op."""


def compile_task(task: Task) -> Executable | None:
    """The task as its device's backend compiles it, if that has a compiler and accepts it."""
    backend = task.device.backend
    return cast(Compiler, backend).compile(task) if hasattr(backend, "compile") else None


class Replay:
    """Runs a task that has no cells through its backend's eager implementations."""

    def __init__(self, task: Task) -> None:
        self._graph = task.graph

    def bind(self, cells: Sequence[Native]) -> Runner:
        return self._run

    def _run(self, arguments: Sequence[Native]) -> list[Native]:
        inputs = [
            from_host(x, node.dtype)
            if node.device is NOWHERE
            else Concrete(x, node.shape, node.dtype, node.device)
            for x, node in zip(arguments, self._graph.inputs)
        ]
        return [value.concrete("Returning x").copy() for value in replay(self._graph, inputs)]

    def explain(self) -> str:
        names = [node.name for node in self._graph.nodes if node.op]
        return f"{len(names)} operations, replayed one by one: {', '.join(names)}"
