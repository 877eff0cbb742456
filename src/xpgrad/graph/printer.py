"""A graph as text, in the manner of a jaxpr.

    graph(%0: float32[4, 3]):
      %1: float32[4, 3] = multiply %0 2.0
      %2: float32[4] = sum[axes=(1,)] %1
      return %2

Nodes are numbered by position, so equal graphs print alike. Scalar constants are shown in place.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from xpgrad.core.devices import Device
from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.tuples import MultiPrimitive
from xpgrad.graph.graph import Graph, Node, ScanSpec
from xpgrad.ops.indexing import Bounds

#: These parameters are left out. A body is printed below its node, a library's layouts show as the
#: transposes around it, and the others repeat the node's type.
_HIDDEN = ("graph", "layouts", "shape", "dtype", "types")


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph))


def node_names(graph: Graph) -> dict[Node, str]:
    """What the text of `graph` calls each of its nodes."""
    nodes = dict.fromkeys([*graph.inputs, *graph.nodes])
    literals = {x: str(x.literal) for x in nodes if x.literal is not None}
    return literals | {x: f"%{n}" for n, x in enumerate(x for x in nodes if x not in literals)}


def format_type(shape: Shape, dtype: DType) -> str:
    return f"{dtype}{list(shape)}"


def _lines(graph: Graph) -> Iterator[str]:
    names, inputs = node_names(graph), set(graph.inputs)
    yield f"graph({', '.join(f'{names[x]}: {_type(x)}' for x in graph.inputs)}):"
    for node in graph.nodes:
        if node in inputs or not names[node].startswith("%"):
            continue
        operation = [f"{node.name or 'constant'}{_params(node)}", *(names[x] for x in node.args)]
        yield f"  {names[node]}: {_type(node)} = {' '.join(operation)}"
        if "graph" in node.params:
            yield from (f"    {line}" for line in _lines(node.params["graph"]))
    if graph.checks:
        yield f"  checks {' '.join(names[x] for x in graph.checks)}"
    yield " ".join(["  return", *(names[x] for x in graph.outputs)])


def _type(node: Node) -> str:
    if not isinstance(node.op, MultiPrimitive):
        return format_type(node.shape, node.dtype)
    results = node.op.abstract_results(*node.args, **node.params)
    return f"({', '.join(format_type(*each) for each in results)})"


def _params(node: Node) -> str:
    shown = {name: x for name, x in node.params.items() if name not in _HIDDEN}
    if isinstance(shown.get("spec"), ScanSpec):
        shown = dataclasses.asdict(shown.pop("spec")) | shown
    shown |= dict(shown.pop("options", ()))
    return f"[{' '.join(f'{name}={_param(x)}' for name, x in shown.items())}]" if shown else ""


def _param(x: object) -> str:
    if isinstance(x, Bounds):
        return f"{x.low}..{x.high}"
    if isinstance(x, range):
        return f"{x.start}:{x.stop}" + (f":{x.step}" if x.step != 1 else "")
    if isinstance(x, tuple):
        items = [_param(item) for item in x]
        return f"({', '.join(items)}{',' * (len(items) == 1)})"
    is_plain = x is None or isinstance(x, (int, float, complex, str, np.dtype, Device))
    return str(x) if is_plain else f"<{type(x).__name__}>"  # A repr could hold an address.
