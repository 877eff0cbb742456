"""Checks the invariants of a graph, on which every pass relies."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from xpgrad.core.dtypes import DType, Shape
from xpgrad.core.tuples import MultiPrimitive, tuple_item
from xpgrad.graph.graph import Graph, Node, bodies
from xpgrad.graph.printer import format_type, node_names


class VerificationError(AssertionError):
    """An IR breaks one of its invariants. That is a bug in the stage that made it."""


def verify_graph(graph: Graph) -> None:
    """Raises `VerificationError` for the first node that is malformed."""
    if found := next(_problems(graph), None):
        raise VerificationError(_message(graph, *found))
    checks = set(graph.checks)
    for node in graph.nodes:
        if node.can_raise and node not in checks:
            raise VerificationError(_message(graph, node, "can raise, but is not among the checks"))


def _message(graph: Graph, node: Node, problem: str) -> str:
    """Names the node as the printer does."""
    what = " at ".join(filter(None, [node.name or "no operation", node.line]))
    return f"{node_names(graph)[node]} ({what}) {problem}"


def _problems(graph: Graph) -> Iterator[tuple[Node, str]]:
    inputs = set[Node]()
    for node in graph.inputs:
        if node in inputs or node.op is not None:
            yield node, "is an input, and is also defined elsewhere"
        inputs.add(node)
    for node in graph.nodes:
        if problem := _leaf_problem(node, inputs) if node.op is None else _operation_problem(node):
            yield node, problem
    for node in filter(_is_tuple, graph.outputs):
        yield node, "is a tuple, and so cannot be an output"
    for node in graph.checks:
        if not node.can_raise:
            yield node, "is among the checks, but cannot raise"


def _is_tuple(node: Node) -> bool:
    return node.op is not None and node.op.multiple_results


def _leaf_problem(node: Node, inputs: Collection[Node]) -> str | None:
    if node in inputs:
        return None
    if node.known is None:
        return "is neither an input of this graph nor a constant"
    return _type_problem(node, node.known.shape, node.known.dtype)


def _type_problem(node: Node, shape: Shape, dtype: DType) -> str | None:
    if node.shape == shape and node.dtype is dtype:
        return None
    return f"has the type {format_type(node.shape, node.dtype)}, not {format_type(shape, dtype)}"


def _operation_problem(node: Node) -> str | None:
    op, args, params = node.op, node.args, node.params
    assert op is not None
    for position, arg in enumerate(args):
        if arg.trace is not node.trace:
            return f"takes operand {position} from another graph"
        if arg.number >= node.number:
            return f"comes before its operand {position}"
        if _is_tuple(arg) != (op is tuple_item):
            return f"takes {'a' if _is_tuple(arg) else 'no'} tuple as operand {position}"
    if op is tuple_item:
        (source,) = args
        assert isinstance(source.op, MultiPrimitive)
        results = source.op.abstract_results(*source.args, **source.params)
        if not 0 <= params["index"] < len(results):
            return f"takes item {params['index']} of a tuple of {len(results)}"
        return _type_problem(node, *results[params["index"]])
    try:
        expected = op.abstract_eval(*args, **params)
    except (TypeError, ValueError, LookupError) as error:
        return f"fails abstract evaluation: {error!r}"
    if not _operands_fit(node):
        types = ", ".join(format_type(x.shape, x.dtype) for x in args)
        return f"has operands that do not fit: {types}"
    problems = (_body_problem(node, body) for body in bodies(params))
    return next(filter(None, problems), None) or _type_problem(node, *expected)


def _operands_fit(node: Node) -> bool:
    """What abstract evaluation takes on trust, since it runs for every eager operation too."""
    match node.name, node.args:
        case "reshape", (x,):
            return x.size == node.size
        case "broadcast", (x,):
            pairs = zip(x.shape[::-1], node.shape[::-1])
            return x.ndim <= node.ndim and all(old in (1, new) for old, new in pairs)
        case "permute", (x,):
            return sorted(node.params["axes"]) == list(range(x.ndim))
        case "matmul", (a, b):
            return (*a.shape[:-2], a.shape[-1]) == b.shape[:-1] and a.dtype is b.dtype
    return not (node.op and node.op.pointwise) or len({x.shape for x in node.args} - {()}) <= 1


def _types(nodes: Sequence[Node]) -> list[tuple[Shape, DType]]:
    return [(x.shape, x.dtype) for x in nodes]


def _body_problem(node: Node, body: Graph) -> str | None:
    if found := next(_problems(body), None):
        return f"has a body in which {_message(body, *found)}"
    expected = _types(body.inputs)
    if spec := node.params.get("spec"):
        carry, xs, constants = spec.split(expected)
        if _types(body.outputs[: spec.num_carry]) != carry:
            return "has a body that changes the type of a carry"
        expected = [*carry, *(((spec.length, *shape), dtype) for shape, dtype in xs), *constants]
    elif mapped := node.params.get("mapped"):
        size = (node.params["size"],)
        expected = [(size * has + shape, dtype) for (shape, dtype), has in zip(expected, mapped)]
    elif _types(body.outputs) != _types(bodies(node.params)[0].outputs):
        return "has branches whose results differ in type"
    return None if _types(node.args) == expected else "has operands that do not fit its body"
