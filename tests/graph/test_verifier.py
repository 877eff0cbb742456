"""The verifier rejects each kind of broken graph, and names the node."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import graph_of, ones

import xpgrad as xg
from xpgrad import xp
from xpgrad.core import dtypes
from xpgrad.graph.verifier import VerificationError, verify_graph


def model(x, w, i):
    q = xp.linalg.qr(xp.reshape(x, (3, 2))).Q
    h = xp.tanh(q.T @ w + xp.sum(w, axis=0)) * 2
    return xg.scan(lambda total, row: (total + xp.sin(row), xp.sum(row)), h[0], h), x[i]


def trace():
    return graph_of(model, ones(6), ones(3, 4), np.array([1]))


def first(graph, name):
    return next(node for node in graph.nodes if node.name == name)


def after(graph, name):
    return graph.uses[first(graph, name)][0]


def body(graph):
    return first(graph, "scan").params["graph"]


def constant(graph):
    return after(graph, "tanh").args[1]


def assert_rejects(graph, message):
    with pytest.raises(VerificationError, match=message):
        verify_graph(graph)


def test_a_traced_graph_passes():
    verify_graph(trace())


def test_the_message_has_the_printed_name_the_primitive_and_the_users_line():
    graph = graph_of(lambda x: xp.sin(xp.cos(x)), ones(3))
    graph.outputs[0].shape = (4,)
    line = r"\S*test_verifier.py:\d+"
    assert_rejects(graph, rf"^%2 \(sin at {line}\) has the type float32\[4\], not float32\[3\]$")


#: A node, one of its attributes, a function from the graph to a wrong value, and the message.
BROKEN_NODES = [
    ("tanh", "dtype", lambda g: dtypes.float64, r"tanh.*float64\[2, 4\], not float32\[2, 4\]"),
    ("tanh", "args", lambda g: (after(g, "tanh"),), "tanh.*comes before its operand 0"),
    ("tanh", "args", lambda g: (first(g, "tanh"),), "tanh.*comes before its operand 0"),
    ("tanh", "args", lambda g: (first(trace(), "add"),), "no operation.*neither an input"),
    ("tanh", "args", lambda g: (constant(trace()),), "tanh.*operand 0 from another graph"),
    ("tanh", "args", lambda g: (first(g, "qr"),), "tanh.*takes a tuple as operand 0"),
    ("tuple_item", "args", lambda g: g.inputs[:1], "tuple_item.*takes no tuple as operand 0"),
    ("tuple_item", "params", lambda g: {"index": 2}, "takes item 2 of a tuple of 2"),
    ("tuple_item", "params", lambda g: {"index": 1}, r"float32\[3, 2\], not float32\[2, 2\]"),
    ("sum", "params", lambda g: {}, "sum.*fails abstract evaluation"),
    ("add", "args", lambda g: (g.inputs[0], first(g, "matmul")), r"add.*fit: float32\[6\], "),
    ("reshape", "args", lambda g: g.inputs[1:2], "reshape.*do not fit"),
    ("broadcast", "args", lambda g: g.inputs[:1], "broadcast.*do not fit"),
    ("permute", "params", lambda g: {"axes": (1, 1)}, "permute.*do not fit"),
    ("matmul", "args", lambda g: (first(g, "reshape"), g.inputs[1]), "matmul.*do not fit"),
    ("scan", "args", lambda g: first(g, "scan").args[::-1], "scan.*do not fit its body"),
    ("scan", "args", lambda g: first(g, "scan").args[:1], "scan.*do not fit its body"),
]


@pytest.mark.parametrize(("name", "attribute", "wrong", "message"), BROKEN_NODES)
def test_a_broken_node(name, attribute, wrong, message):
    graph = trace()
    setattr(first(graph, name), attribute, wrong(graph))
    assert_rejects(replace(graph), message)  # The copy has not cached its nodes.


@pytest.mark.parametrize(
    ("field", "wrong", "message"),
    [
        ("inputs", lambda g: g.inputs[1:], "neither an input of this graph nor a constant"),
        ("inputs", lambda g: g.inputs * 2, "is an input, and is also defined elsewhere"),
        ("inputs", lambda g: (*g.inputs, first(g, "tanh")), "tanh.*is an input"),
        ("outputs", lambda g: (first(g, "qr"),), "qr.*is a tuple, and so cannot be an output"),
        ("checks", lambda g: (), "can raise, but is not among the checks"),
        ("checks", lambda g: (*g.checks, first(g, "tanh")), "tanh.*checks, but cannot raise"),
    ],
)
def test_a_broken_graph(field, wrong, message):
    graph = trace()
    assert_rejects(replace(graph, **{field: wrong(graph)}), message)


def test_a_constant_of_another_type_than_its_node():
    graph = trace()
    constant(graph).dtype = dtypes.int64
    assert_rejects(graph, r"int64\[\], not float32\[\]")


def test_a_broken_node_in_a_body():
    graph = trace()
    first(body(graph), "sin").shape = (5,)
    assert_rejects(graph, r"scan.*has a body in which %2 \(sin")


def test_a_body_that_reads_a_value_of_the_enclosing_graph():
    graph = trace()
    first(body(graph), "sin").args = (graph.inputs[0],)
    first(graph, "scan").params["graph"] = replace(body(graph))
    assert_rejects(graph, "has a body in which .* is neither an input")


def test_a_body_that_changes_the_type_of_a_carry():
    graph = trace()
    first(graph, "scan").params["graph"] = replace(body(graph), outputs=body(graph).outputs[::-1])
    assert_rejects(graph, "changes the type of a carry")
