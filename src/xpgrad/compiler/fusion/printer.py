"""The decisions of fusion as text. Nodes have the names that the printed graph gives them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from xpgrad.compiler.fusion.grouping import Group, Space, Work
from xpgrad.compiler.fusion.kinds import Kind
from xpgrad.compiler.fusion.materialization import Materialization
from xpgrad.graph import Graph, Node
from xpgrad.graph.printer import node_names


def format_nodes(graph: Graph, sets: Mapping[str, Iterable[Node]]) -> str:
    """A line for each set of nodes that is not empty."""
    names = node_names(graph)
    lines = ((label, _listed(nodes, names)) for label, nodes in sets.items())
    return "\n".join(f"{label}: {text}" for label, text in lines if text)


def format_materialization(materialization: Materialization) -> str:
    computed = {x for x, kind in materialization.kinds.items() if kind is not Kind.GIVEN}
    chosen = materialization.materialized
    sets = {"materialized": computed & chosen, "inlined": computed - chosen}
    return format_nodes(materialization.graph, sets)


def format_groups(materialization: Materialization, groups: Sequence[Group]) -> str:
    names, lines = node_names(materialization.graph), []
    for group in groups:
        if group.step is not None:
            what, works = materialization.kinds[group.step].name.lower(), [Work(group.step)]
        else:
            assert group.space is not None
            what, works = _space(group.space), group.works
        reads = _listed(group.reads.keys() - group.members, names)
        computes = ", ".join(_work(work, names) for work in works)
        lines.append(f"{what}: {computes}" + f"; reads {reads}" * bool(reads))
    return "\n".join(lines)


def _listed(nodes: Iterable[Node], names: Mapping[Node, str]) -> str:
    """In order, and without the scalar constants, which are part of the code."""
    named = (names[x] for x in nodes if names[x].startswith("%"))
    return " ".join(sorted(named, key=lambda name: int(name[1:])))


def _space(space: Space) -> str:
    if space.matmul:
        return f"matmul {list(space.matmul[:3])} over [{space.matmul.inner}]"
    return f"loop [{space.outer}]" + f" over [{space.terms}]" * (space.terms != 1)


def _work(work: Work, names: Mapping[Node, str]) -> str:
    value, owner, position = work
    if owner is None:
        return f"{names[value]} = {value.name}"
    if isinstance(owner, int):
        return f"{names[value]} to output {owner}"
    return f"{names[value]} to operand {position} of {names[owner]}"
