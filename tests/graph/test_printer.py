"""The text of a graph."""

# ruff: noqa: E501

import numpy as np
from graphs import assert_prints, graph_of, ones

import xpgrad as xg
from xpgrad import xp
from xpgrad.graph.printer import format_graph


def test_operands_types_parameters_and_literals():
    graph = graph_of(lambda x: xp.sum(x[1:, ::2] * 0.1, axis=1) > 2, ones(4, 3))
    assert_prints(
        graph,
        """
        graph(%0: float32[4, 3]):
          %1: float32[3, 2] = slice[window=(1:4, 0:3:2)] %0
          %2: float32[3, 2] = multiply %1 0.1
          %3: float32[3] = sum[axes=(1,)] %2
          %4: bool[3] = less 2.0 %3
          return %4
        """,
    )


def test_an_array_constant_has_a_line_of_its_own():
    assert_prints(
        graph_of(lambda x: x + xp.asarray([1.0, 2.0]), ones(2)),
        """
        graph(%0: float32[2]):
          %1: float64[2] = constant
          %2: float64[2] = transfer[device=cpu] %1
          %3: float64[2] = cast %0
          %4: float64[2] = add %3 %2
          return %4
        """,
    )


def test_checks_are_listed_even_if_nothing_uses_them():
    graph = graph_of(lambda x, i: (x[i], -x)[1], ones(3), np.array([1]))
    assert_prints(
        graph,
        """
        graph(%0: float32[3], %1: int64[1]):
          %2: int64[1] = check[bounds=-3..2] %1
          %3: float32[3] = negative %0
          checks %2
          return %3
        """,
    )


def test_a_node_shows_its_operands():
    graph = graph_of(lambda x, y: x + y, ones(3), ones(3))
    assert repr(graph.outputs[0]) == "%2: float32[3] = add %0 %1"


def test_tuples_and_bodies_which_are_numbered_apart():
    def outer(h, x):
        return xg.scan(lambda h, _: (h * x, None), h, length=2)[0], xp.sum(h)

    graph = graph_of(lambda h, xs: xg.scan(outer, h, xs, reverse=True), ones(3), ones(5, 3))
    assert_prints(
        graph,
        """
        graph(%0: float32[3], %1: float32[5, 3]):
          %2: (float32[3], float32[5]) = scan[num_carry=1 num_xs=1 length=5 reverse=True device=cpu] %0 %1
            graph(%0: float32[3], %1: float32[3]):
              %2: (float32[3]) = scan[num_carry=1 num_xs=0 length=2 reverse=False device=cpu] %0 %1
                graph(%0: float32[3], %1: float32[3]):
                  %2: float32[3] = multiply %0 %1
                  return %2
              %3: float32[3] = tuple_item[index=0] %2
              %4: float32[] = sum[axes=(0,)] %0
              return %3 %4
          %3: float32[3] = tuple_item[index=0] %2
          %4: float32[5] = tuple_item[index=1] %2
          return %3 %4
        """,
    )


def test_dead_work_does_not_change_the_numbering():
    def wasteful(x):
        xp.exp(x) + 1
        return xp.sin(xp.cos(x))

    texts = [format_graph(graph_of(f, ones(3))) for f in (wasteful, lambda x: xp.sin(xp.cos(x)))]
    assert texts[0] == texts[1]
