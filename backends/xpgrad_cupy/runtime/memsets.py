"""Putting kernels in place of the memsets that libraries leave in a CUDA graph.

Many plans of cuBLASLt and cuDNN begin by zeroing a counter. Between two kernels, a memset node
stalls the graph for several times as long as a third kernel does.
"""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver as cuda

from xpgrad_cupy.codegen.render import Source, header
from xpgrad_cupy.codegen.target import THREADS
from xpgrad_cupy.device.driver import NO_EDGE_DATA, CudaFunction, about_edges, checked

#: The driver fills more than this faster.
_MOST_BYTES = 2**18

_dependencies = about_edges("cuGraphNodeGetDependencies")
_dependents = about_edges("cuGraphNodeGetDependentNodes")
_add_edges = about_edges("cuGraphAddDependencies")


def source() -> Source:
    return Source("fill_memory", header("device.cuh") + header("memsets.cuh"), 1, 0, [])


def _listed(query: Any, owner: Any) -> list[Any]:
    """The nodes that a query gives, once it has said how many there are."""
    count = checked(query(owner, 0))
    if not count:
        return []
    checked(result := query(owner, count))
    return list(result[1])


def replace(fill: CudaFunction, graph: Any) -> None:
    """`fill` is the kernel of `source()`, and has to live as long as the graph."""
    for node in _listed(cuda.cuGraphGetNodes, graph):
        if checked(cuda.cuGraphNodeGetType(node)) != cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMSET:
            continue
        memset = checked(cuda.cuGraphMemsetNodeGetParams(node))
        size = memset.width * memset.elementSize
        if memset.height != 1 or not 0 < size <= _MOST_BYTES:
            continue
        words = int(memset.dst), size, memset.value, memset.elementSize
        kernel = fill.add_to(graph, words, -(-size // THREADS), _listed(_dependencies, node))
        for later in _listed(_dependents, node):
            checked(_add_edges(graph, [kernel], [later], *NO_EDGE_DATA, 1))
        checked(cuda.cuGraphDestroyNode(node))
