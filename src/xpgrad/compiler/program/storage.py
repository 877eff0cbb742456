"""Which buffer holds each stored node."""

from __future__ import annotations

from collections.abc import Callable, Collection

from xpgrad.compiler.fusion.grouping import Space
from xpgrad.compiler.kernel.buffers import Buffer, Role
from xpgrad.compiler.kernel.index import Index, flatten
from xpgrad.compiler.kernel.ir import Launch
from xpgrad.compiler.program.builder import LoopBuilder, build_loop
from xpgrad.compiler.target import Target
from xpgrad.core.values import Concrete
from xpgrad.graph import Node


def buffer_like(role: Role, like: Node | Buffer, place: int = 0) -> Buffer:
    return Buffer(role, like.shape, like.dtype, place)


def is_in_reach(buffer: Buffer, target: Target) -> bool:
    """Whether a library can use it."""
    return not target.fixed_libraries or (buffer.is_fixed and buffer.is_aligned)


class Storage:
    """The buffers of one graph. It shares `constants` with its scans, and `run`s its copies."""

    def __init__(
        self,
        target: Target,
        stored: Collection[Node],
        constants: dict[Concrete, Buffer],
        run: Callable[[Launch], None],
    ) -> None:
        self._target, self._stored, self._constants, self._run = target, stored, constants, run
        #: A node that has not been given a buffer when it is first asked for gets a new one.
        self.buffers: dict[Node, Buffer] = {}
        self._copies: dict[Buffer, Buffer] = {}

    def of(self, node: Node) -> Buffer:
        """It has the node's size, but a scan's constant may have another shape."""
        if node not in self.buffers:
            if node.op is None:
                assert node.known is not None
                constant = buffer_like(Role.CONSTANT, node, len(self._constants))
                self.buffers[node] = self._constants.setdefault(node.known, constant)
            else:
                self.buffers[node] = buffer_like(Role.TEMPORARY, node)
        return self.buffers[node]

    def source(self, node: Node, position: Index) -> Buffer | None:
        """Where a loop loads it from, or None if the loop computes it."""
        is_number = node.op is None and node.known is not None and node.size == 1
        return self.of(node) if node in self._stored and not is_number else None

    def fixed(self, node: Node) -> Buffer:
        """The node at an address that is the same in every call."""
        return self.of(node) if self.of(node).is_fixed else self.copied(node)

    def for_library(self, node: Node) -> Buffer:
        return self.of(node) if is_in_reach(self.of(node), self._target) else self.copied(node)

    def copied(self, node: Node) -> Buffer:
        """A copy in the arena of what it holds before any cell is written."""
        buffer = self.of(node)
        if buffer not in self._copies:
            self._copies[buffer] = copy = buffer_like(Role.TEMPORARY, buffer)

            def fill(loop: LoopBuilder) -> None:
                point = loop.point(copy.shape)
                loop.store(copy, point, loop.load(buffer, flatten(point, copy.shape)))

            if copy.size:
                self._run(build_loop(self._target, Space(copy.size), [copy.shape], fill))
        return self._copies[buffer]
