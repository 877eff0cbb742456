"""Loop fusion: values that are computed over the same points share a loop.

A group can hold pointwise values, reductions that share their axes, and what follows from those
for each row, so a softmax or a normalisation is one pass over memory. A value that only its own
group reads is never stored.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias

from xpgrad.compiler.fusion.kinds import INLINE, Kind
from xpgrad.compiler.fusion.materialization import Materialization
from xpgrad.compiler.fusion.reductions import around
from xpgrad.compiler.fusion.views import unreshaped
from xpgrad.compiler.target import MatmulSizes, sizes_of
from xpgrad.graph import Node
from xpgrad.graph.graph import ancestry

#: The limits on one loop, which keep its registers and the time to compile it in bounds.
_MOST_NODES, _MOST_ARRAYS, _MOST_REDUCTIONS = 400, 28, 6
_WORTH_SHARING = 64

#: How a loop over (before, terms, after) reads an array. It is (terms, after) if the array has one
#: element for each (before, after), and None for any other pattern.
Access: TypeAlias = tuple[int, int] | None
ELEMENTWISE: Access = (1, 1)
Reads: TypeAlias = dict[Node, set[Access]]


class Space(NamedTuple):
    """The iteration space of a loop, in the order of memory. It reduces over `terms`."""

    before: int
    terms: int = 1
    after: int = 1
    #: The sizes of a tiled matmul, whose result has `before` elements.
    matmul: MatmulSizes | None = None

    @property
    def outer(self) -> int:
        return self.before * self.after

    @property
    def whole(self) -> int:
        return self.outer * self.terms

    @property
    def is_flat(self) -> bool:
        return self.terms == 1 and not self.matmul


class Work(NamedTuple):
    """A value to compute. If it has an `owner`, an output or a node, it is copied there."""

    value: Node
    owner: Node | int | None = None
    position: int = 0


@dataclass(eq=False)
class Group:
    """The work of one loop. If it has no `space`, it is the single node `step` instead."""

    space: Space | None
    works: list[Work]
    reads: Reads
    nodes: int = 0
    step: Node | None = None
    #: Greater than that of every group whose results it reads.
    level: int = 0
    is_read: bool = False
    merged_into: Group | None = field(default=None, repr=False)

    @property
    def members(self) -> set[Node]:
        return {work.value for work in self.works if work.owner is None}

    def current(self) -> Group:
        group = self
        while group.merged_into:
            group = group.merged_into
        return group


def _through(view: Node, access: Access) -> Access:
    """How the operand of a view is read, if the view is read by `access`."""
    source = view.args[0]
    is_broadcast = view.size != source.size
    if view.name in ("reshape", "transfer", "stop_gradient", "broadcast") and not is_broadcast:
        return access
    if view.name != "broadcast" or access != ELEMENTWISE:
        return None
    padded = (1,) * (view.ndim - source.ndim) + source.shape
    axes = tuple(axis for axis, size in enumerate(view.shape) if size != padded[axis])
    return around(view.shape, axes)[1:] if math.prod(padded[min(axes) : max(axes)]) == 1 else None


def reads_of(
    materialization: Materialization, roots: Iterable[tuple[Node, Access]], own: Node | None = None
) -> tuple[Reads, int]:
    """The materialised nodes that computing `roots` reads, and how many nodes that visits."""
    found: Reads = defaultdict(set)
    seen = set(roots)
    pending = list(seen)
    while pending:
        node, access = pending.pop()
        if node is not own and node in materialization.materialized:
            found[node].add(access)
            continue
        if materialization.kinds[node] is Kind.VIEW:
            inner = {(node.args[0], _through(node, access))}
        elif node.op is not None and node.op.pointwise:
            everywhere = (node.size, 1) if access == ELEMENTWISE else None
            inner = {(x, access if x.size == node.size else everywhere) for x in node.args}
        else:
            inner = {(x, None) for x in node.args}
        pending += inner - seen
        seen |= inner
    return dict(found), len(seen)


class _Grouping:
    """Assigns the materialised nodes to groups, one by one in order of computation."""

    def __init__(self, materialization: Materialization) -> None:
        self._kinds, self._materialization = materialization.kinds, materialization
        self._reads = partial(reads_of, materialization)
        self.groups: list[Group] = []
        self._added: set[Node] = set()
        #: The groups that write each materialised node, and those that read it elementwise.
        self._producers: dict[Node, list[Group]] = defaultdict(list)
        self._readers: dict[Node, list[Group]] = defaultdict(list)

    def add(self, node: Node) -> None:
        """Finds the group that computes a node, if that is materialised and has none yet."""
        if node in self._added or node not in self._materialization.materialized:
            return
        self._added.add(node)
        kind, args = self._kinds[node], node.args
        if kind is Kind.TUPLE_ITEM:
            self._producers[node] = self._producers[args[0]]
        elif kind is Kind.CONCAT:
            self._producers[node] = [self._part(node, n) for n in range(len(args))]
        elif kind in INLINE:
            self._add_loop(node, Space(node.size), [(node, ELEMENTWISE)])
        elif kind is Kind.REDUCTION:
            space = Space(*around(args[0].shape, node.params["axes"]))
            self._add_loop(node, space, [(args[0], ELEMENTWISE)])
        elif kind is Kind.TILED_MATMUL:
            space = Space(node.size, matmul=sizes_of(*args))
            self._add_loop(node, space, [(x, None) for x in args])
        elif kind is not Kind.GIVEN:
            self._add_step(node, kind)

    def copy(self, value: Node, owner: Node | int, position: int = 0) -> Group:
        """Finds the group that copies `value` to somewhere other than its own buffer."""
        work = Work(value, owner, position)
        return self._place(Group(Space(value.size), [work], *self._reads([(value, ELEMENTWISE)])))

    def _part(self, concat: Node, position: int) -> Group:
        """What writes one part of a concatenation: the library that computes it, or a copy."""
        part = concat.args[position]
        if unreshaped(part) in self._materialization.concat_parts:
            return self._producers[unreshaped(part)][0]
        return self.copy(part, concat, position)

    def _add_loop(self, node: Node, space: Space, roots: list[tuple[Node, Access]]) -> None:
        self._producers[node] = [self._place(Group(space, [Work(node)], *self._reads(roots, node)))]

    def _add_step(self, node: Node, kind: Kind) -> None:
        # A scan starts from copies of its carries, and a scatter from one of its first operand.
        copied, operands = int(kind is Kind.SCATTER), list(node.args)
        if kind is Kind.REPEAT:
            copied, operands = node.params["spec"].num_carry, list(map(unreshaped, node.args))
        elif kind in (Kind.PROCEDURE, Kind.SWITCH):
            operands = list(map(unreshaped, node.args))
        elif kind is Kind.LIBRARY:
            operands = [base for base, _ in self._materialization.operands[node]]
        updates = self._materialization.updates[node]
        readers = [reader for update in updates.values() for reader in update.readers]
        for earlier in ancestry(readers, self._added.__contains__):
            self.add(earlier)
        first = [
            self.copy(x, node, n) for n, x in enumerate(node.args[:copied]) if n not in updates
        ]
        reads = [*operands[copied:], *(unreshaped(node.args[n]) for n in updates), *readers]
        group = Group(None, [], *self._reads((x, None) for x in reads), step=node)
        self._settle(group, {*self._sources(group), *(each.current() for each in first)})
        self._producers[node] = [group]

    def _sources(self, group: Group) -> set[Group]:
        return {producer.current() for node in group.reads for producer in self._producers[node]}

    def _settle(self, group: Group, sources: Iterable[Group]) -> None:
        for source in sources:
            group.level, source.is_read = max(group.level, source.level + 1), True
        self.groups.append(group)

    def _place(self, new: Group) -> Group:
        sources = sorted(
            self._sources(new), key=lambda g: g.works[0].value.number if g.works else 0
        )
        partners = self._partners(new, sources)
        self._settle(new, set(sources).difference(partners))
        if partners:
            self.groups.append(_merged([*partners, new]))
        for node, accesses in new.reads.items():
            if ELEMENTWISE in accesses:
                self._readers[node].append(new)
        return new

    def _partners(self, new: Group, sources: Sequence[Group]) -> Sequence[Group]:
        """The groups that `new` can merge with, without making a cycle of dependencies."""
        top = max((group.level for group in sources), default=-1)
        latest = [group for group in sources if group.level == top]
        if latest and self._fit(latest, new):
            return latest
        elementwise = [node for node, accesses in new.reads.items() if ELEMENTWISE in accesses]
        elementwise.sort(key=lambda node: (-node.size * node.dtype.itemsize, node.number))
        # A group that nothing reads yet can be delayed until `new` is ready.
        idle = (g.current() for node in elementwise for g in self._producers[node][:1])
        candidates = [group for group in idle if not group.is_read]
        # Sharing a small array saves nothing, and would have one thread do the work of many.
        shared = [node for node in elementwise if node.size >= _WORTH_SHARING]
        siblings = (g.current() for node in shared for g in self._readers[node][-4:])
        candidates += [group for group in siblings if top < group.level <= top + 2]
        return next(([group] for group in candidates if self._fit([group], new)), [])

    def _is_too_much(self, groups: Sequence[Group]) -> bool:
        works = [work for group in groups for work in group.works]
        kinds = [self._kinds[work.value] for work in works if work.owner is None]
        return (
            sum(group.nodes for group in groups) > _MOST_NODES
            or len(works) > _MOST_ARRAYS
            or len({node for group in groups for node in group.reads}) > _MOST_ARRAYS
            or kinds.count(Kind.REDUCTION) > _MOST_REDUCTIONS
        )

    def _fit(self, groups: Sequence[Group], new: Group) -> bool:
        """Whether `new` can join `groups`. It may read their results only at the current point."""
        space = _common([*groups, new])
        if space is None or self._is_too_much([*groups, new]):
            return False
        assert new.space is not None
        members = set().union(*(group.members for group in groups))
        for node, accesses in new.reads.items():
            if node in members:
                is_spread = node.size < new.space.whole
                if accesses != {(space.terms, space.after) if is_spread else ELEMENTWISE}:
                    return False
                if node.size != (space.outer if is_spread else new.space.whole):
                    return False
            elif any(producer.current() in groups for producer in self._producers[node]):
                return False
        return True


def _merged(groups: Sequence[Group]) -> Group:
    whole = Group(_common(groups), [], {})
    for group in groups:
        whole.works += group.works
        whole.nodes += group.nodes
        whole.level = max(whole.level, group.level)
        whole.is_read |= group.is_read
        for node, accesses in group.reads.items():
            whole.reads[node] = whole.reads.get(node, set()) | accesses
        group.merged_into = whole
    return whole


def _common(groups: Sequence[Group]) -> Space | None:
    """The space that all the groups can be computed in, if there is one."""
    spaces = [group.space for group in groups if group.space]
    if len(spaces) < len(groups):
        return None
    shaped = [space for space in spaces if not space.is_flat]
    space = shaped[0] if shaped else spaces[0]
    if any(other != space or other.matmul for other in shaped[1:]):
        return None
    fits = all(x.before in (space.outer, space.whole) for x in spaces if x.is_flat)
    return space if fits else None


def group_loops(materialization: Materialization, copied: Mapping[int, Node]) -> list[Group]:
    """The groups of a graph, in an order in which they can run.

    `copied` has the outputs, by position, that cannot be computed straight into their buffers.
    """
    grouping = _Grouping(materialization)
    for node in materialization.graph.nodes:
        grouping.add(node)
    for position, node in copied.items():
        grouping.copy(node, position)
    return sorted((g for g in grouping.groups if not g.merged_into), key=lambda g: g.level)
