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
from xpgrad.graph.graph import UNBOUNDED, Graph, Node, ScanSpec, bodies
from xpgrad.ops.indexing import Bounds

#: These parameters are left out. A body is printed below its node, a library's layouts show as the
#: transposes around it, and the others repeat the node's type.
_HIDDEN = ("graph", "branches", "compiled", "layouts", "shape", "dtype", "types")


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
        yield from (f"    {line}" for body in bodies(node.params) for line in _lines(body))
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
    if isinstance(spec := shown.pop("spec", None), ScanSpec):
        fields = dataclasses.asdict(spec)
        usual = ["has_flag"] * (not spec.has_flag)
        usual = [*fields][1:] if spec.length == UNBOUNDED else usual
        shown = {name: x for name, x in fields.items() if name not in usual} | shown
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
    if isinstance(name := getattr(x, "name", None), str) and not isinstance(x, (np.dtype, Device)):
        return name
    is_plain = x is None or isinstance(x, (int, float, complex, str, np.dtype, Device))
    return str(x) if is_plain else f"<{type(x).__name__}>"  # A repr could hold an address.
