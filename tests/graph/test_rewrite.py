"""`rewrite`, and the use map."""

import numpy as np
from graphs import assert_prints, graph_of, ones

from xpgrad import xp
from xpgrad.core.values import literal
from xpgrad.graph.rewrite import rewrite, rewrite_to_fixpoint
from xpgrad.ops.elementwise import cos, sin


def named(name):
    return lambda node: node.name == name


def test_a_graph_in_which_nothing_matches_is_not_copied():
    graph = graph_of(xp.sin, ones(3))
    assert rewrite(graph, None, named("cos")) is graph


def test_it_merges_what_has_become_equal_and_leaves_the_old_graph():
    graph = graph_of(lambda x: xp.exp(xp.sin(x)) + xp.exp(xp.cos(x)), ones(3))
    assert_prints(
        rewrite(graph, lambda node, args: cos(*args), named("sin")),
        """
        graph(%0: float32[3]):
          %1: float32[3] = cos %0
          %2: float32[3] = exp %1
          %3: float32[3] = add %2 %2
          return %3
        """,
    )
    assert_prints(
        graph,
        """
        graph(%0: float32[3]):
          %1: float32[3] = sin %0
          %2: float32[3] = exp %1
          %3: float32[3] = cos %0
          %4: float32[3] = exp %3
          %5: float32[3] = add %2 %4
          return %5
        """,
    )


def test_it_folds_what_has_become_constant():
    graph = graph_of(lambda x, rate: x * (-rate * 2), ones(3), 1.0)
    folded = rewrite(graph, lambda node, args: literal(4, node.dtype), named("negative"))
    assert_prints(
        folded,
        """
        graph(%0: float32[3], %1: float64[]):
          %2: float32[3] = multiply %0 8.0
          return %2
        """,
    )


def test_an_unused_check_survives_and_nodes_keep_their_lines():
    def f(x, i):
        x[i]
        return xp.sin(x)

    graph = graph_of(f, ones(3), np.array([1]))
    new = rewrite(graph, lambda node, args: cos(*args), named("sin"))
    assert [node.name for node in new.checks] == ["check"]
    lines = [[node.line for node in each.nodes if node.op] for each in (graph, new)]
    assert lines[0] == lines[1]
    assert len(set(lines[0])) == 2


def test_a_fixpoint_rewrites_what_the_rule_made():
    def rule(node, args):
        return (sin if node.name == "tan" else cos)(*args)

    graph = rewrite_to_fixpoint(graph_of(xp.tan, ones(3)), rule, lambda x: x.name in ("tan", "sin"))
    assert_prints(
        graph,
        """
        graph(%0: float32[3]):
          %1: float32[3] = cos %0
          return %1
        """,
    )


def test_the_use_map_counts_each_operand_and_output():
    graph = graph_of(lambda x: (y := xp.sin(x), xp.cos(y * y)), ones(3))
    x, sine, square, cosine = graph.nodes
    assert graph.uses == {x: [sine], sine: [square, square, None], square: [cosine], cosine: [None]}
    assert graph.sole_user(square, "sin", "cos") is cosine
    assert graph.sole_user(square, "sin") is None
    assert graph.sole_user(sine, "multiply") is None
    assert graph.sole_user(cosine, "cos") is None
