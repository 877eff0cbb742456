"""Each pass, by the text of a graph before and after it."""

# ruff: noqa: E501

from dataclasses import replace

import numpy as np
import pytest
from graphs import assert_prints, graph_of, ones, task_of

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.compiler import pipeline
from xpgrad.compiler.context import CompileContext
from xpgrad.compiler.target import How, Layouts, Lowering, Strategy, Target
from xpgrad.core.devices import CPU
from xpgrad.graph.verifier import verify_graph
from xpgrad_numpy.backend import NumPyBackend

PASSES = {each.__name__: each for each in pipeline.PASSES}
#: Unlike a backend's targets, these have no thresholds that tuning could move.
PLAIN = Target(matmul_strategy=lambda *_: Strategy.TILED)
BLAS = replace(PLAIN, matmul_strategy=lambda *_: Strategy.LIBRARY)
CHANNELS_LAST = Layouts(((0, 2, 1),) * 2, ((0, 2, 1),), lambda position, tensor: True)


def around(name, f, *args, target=PLAIN, overrides=()):
    """The graph of `f` as the pipeline hands it to a pass, and as that leaves it."""
    task = task_of(f, *args)
    written = tuple(len(task.graph.inputs) - task.cells + cell for cell in task.writes)
    graph, context = task.graph, CompileContext(target, CPU, overrides, written)
    for earlier in pipeline.PASSES[: list(PASSES).index(name)]:
        graph = earlier(graph, context)
    result = PASSES[name](graph, context)
    verify_graph(result)
    return graph, result


def assert_unchanged(name, f, *args, **options):
    before, after = around(name, f, *args, **options)
    assert after is before


@pytest.fixture
def whole_composites(monkeypatch):
    """Has `jit` leave composites to the compiler, as it does where a library may take them."""
    monkeypatch.setattr(NumPyBackend, "replaces", lambda *_: True)


@pytest.mark.parametrize("name", PASSES)
def test_every_pass_has_a_test_of_its_text(name):
    assert any(test.startswith(f"test_{name}") for test in globals())


@pytest.mark.parametrize("name", [name for name in PASSES if name != "simplify"])
def test_a_pass_that_matches_nothing_returns_its_graph(name):
    graph = graph_of(lambda x: xp.sum(xp.sin(x), axis=1), ones(2, 40))
    assert PASSES[name](graph, CompileContext(replace(PLAIN, epilogues=True), CPU)) is graph


def test_defer_checks():
    def f(total, table, i):
        total.value = xp.take(table, i)

    before, after = around("defer_checks", f, nn.State(ones(2)), ones(5), np.array([1, 2]))
    assert_prints(
        before,
        """
        graph(%0: float32[5], %1: int64[2], %2: float32[2]):
          %3: int64[2] = check[bounds=-5..4] %1
          %4: bool[2] = less %3 0
          %5: int64[2] = add %3 5
          %6: int64[2] = where %4 %5 %3
          %7: float32[2] = gather %0 %6
          checks %3
          return %7
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[5], %1: int64[2], %2: float32[2]):
          %3: int64[] = min[axes=(0,)] %1
          %4: int64[] = max[axes=(0,)] %1
          %5: bool[] = less 4 %4
          %6: bool[] = less %3 -5
          %7: bool[] = bitwise_or %5 %6
          %8: int64[] = where %7 1 0
          %9: int64[] = where %5 %4 %3
          %10: int64[2] = clamp[bounds=-5..4] %1
          %11: bool[2] = less %10 0
          %12: int64[2] = add %10 5
          %13: int64[2] = where %11 %12 %10
          %14: float32[2] = gather %0 %13
          %15: bool[] = equal %8 0
          %16: float32[2] = where %15 %14 %2
          %17: int64[] = where %15 2 1
          return %16 %17 %8 %9
        """,
    )


def test_defer_checks_has_a_loop_carry_the_error_and_end_on_it():
    def f(table, i):
        return xg.while_loop(lambda i: i != 0, lambda i: xg.switch(i, [lambda: table]), i)

    assert_prints(
        around("defer_checks", f, np.array(0), np.array(1))[1],
        """
        graph(%0: int64[], %1: int64[]):
          %2: bool[] = not_equal %1 0
          %3: int64[] = transfer[device=cpu] 0
          %4: bool[] = equal %3 0
          %5: bool[] = bitwise_and %2 %4
          %6: (bool[], int64[], int64[], int64[]) = while[num_carry=4 device=cpu] %5 %1 %3 %3 %0
            graph(%0: bool[], %1: int64[], %2: int64[], %3: int64[], %4: int64[]):
              %5: bool[] = less 0 %1
              %6: bool[] = less %1 0
              %7: bool[] = bitwise_or %5 %6
              %8: int64[] = where %7 1 0
              %9: int64[] = where %5 %1 %1
              %10: bool[] = equal %2 0
              %11: int64[] = where %10 %8 %2
              %12: int64[] = where %10 %9 %3
              %13: int64[] = clamp[bounds=0..0] %1
              %14: (int64[]) = switch[device=cpu] %13 %4
                graph(%0: int64[], %1: int64[]):
                  return %1
              %15: int64[] = tuple_item[index=0] %14
              %16: bool[] = not_equal %15 0
              %17: bool[] = equal %11 0
              %18: bool[] = bitwise_and %16 %17
              return %18 %15 %11 %12
          %7: int64[] = tuple_item[index=1] %6
          %8: int64[] = tuple_item[index=2] %6
          %9: int64[] = tuple_item[index=3] %6
          %10: bool[] = equal %8 0
          %11: int64[] = where %10 2 1
          return %7 %11 %8 %9
        """,
    )


def test_defer_checks_orders_effects_by_the_error():
    def f(x):
        xg.debug.callback(id, x)
        xg.debug.callback(id, x)

    assert_prints(
        around("defer_checks", f, ones())[1],
        """
        graph(%0: float32[]):
          %1: int64[] = transfer[device=cpu] 0
          %2: int64[] = effect[action=<function>] %1 %0
          %3: int64[] = effect[action=<function>] %2 %0
          checks %2 %3
          return
        """,
    )


def test_seal_overrides_leaves_the_rest_to_be_optimised():
    def f(x):
        return xp.sin(x.T).T.T ** 2

    assert_prints(
        around("seal_overrides", f, ones(2, 3), overrides={"sin"})[1],
        """
        graph(%0: float32[2, 3]):
          %1: float32[3, 2] = permute[axes=(1, 0)] %0
          %2: (float32[3, 2]) = overridden[op=sin device=cpu] %1
          %3: float32[3, 2] = tuple_item[index=0] %2
          %4: float32[2, 3] = permute[axes=(1, 0)] %3
          %5: float32[3, 2] = permute[axes=(1, 0)] %4
          %6: float32[3, 2] = pow %5 2.0
          return %6
        """,
    )

    assert_prints(
        around("simplify", f, ones(2, 3), overrides={"sin"})[1],
        """
        graph(%0: float32[2, 3]):
          %1: float32[3, 2] = permute[axes=(1, 0)] %0
          %2: (float32[3, 2]) = overridden[op=sin device=cpu] %1
          %3: float32[3, 2] = tuple_item[index=0] %2
          %4: float32[3, 2] = multiply %3 %3
          return %4
        """,
    )


def test_seal_overrides_keeps_an_overridden_check_from_being_deferred():
    assert_unchanged("defer_checks", xp.take, ones(5), np.array([1, 2]), overrides={"check"})


def test_hoist_checks():
    def f(x, steps):
        return xg.scan(lambda x, i: (xg.switch(i, [xp.sin], x), None), x, steps)[0]

    assert_prints(
        around("hoist_checks", f, ones(), np.zeros(9, int))[1],
        """
        graph(%0: float32[], %1: int64[9]):
          %2: int64[9] = check[bounds=0..0] %1
          %3: (float32[]) = scan[num_carry=1 num_xs=1 length=9 reverse=False device=cpu] %0 %1
            graph(%0: float32[], %1: int64[]):
              %2: int64[] = clamp[bounds=0..0] %1
              %3: (float32[]) = switch[device=cpu] %2 %0
                graph(%0: int64[], %1: float32[]):
                  %2: float32[] = sin %1
                  return %2
              %4: float32[] = tuple_item[index=0] %3
              return %4
          %4: float32[] = tuple_item[index=0] %3
          checks %2
          return %4
        """,
    )


def test_hoist_checks_leaves_one_that_a_carry_feeds():
    def f(table, i):
        return xg.scan(lambda i, _: (table[i], None), i, length=9)[0]

    assert_unchanged("hoist_checks", f, np.zeros(4, int), np.array(1))


def chooses(x, y):
    return xg.cond(x[0] > 0, lambda: (xp.sin(x), y * y), lambda: (-x, y))[0]


def test_eliminate_dead_code_in_a_branch():
    before, after = around("eliminate_dead_code", chooses, ones(3), ones(2))
    assert_prints(
        before,
        """
        graph(%0: float32[3], %1: float32[2]):
          %2: float32[1] = slice[window=(0:1,)] %0
          %3: float32[] = reshape %2
          %4: bool[] = less 0.0 %3
          %5: bool[] = bitwise_invert %4
          %6: int64[] = cast %5
          %7: (float32[3], float32[2]) = switch[device=cpu] %6 %0 %1
            graph(%0: int64[], %1: float32[3], %2: float32[2]):
              %3: float32[3] = sin %1
              %4: float32[2] = multiply %2 %2
              return %3 %4
            graph(%0: int64[], %1: float32[3], %2: float32[2]):
              %3: float32[3] = negative %1
              return %3 %2
          %8: float32[3] = tuple_item[index=0] %7
          return %8
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[3], %1: float32[2]):
          %2: float32[1] = slice[window=(0:1,)] %0
          %3: float32[] = reshape %2
          %4: bool[] = less 0.0 %3
          %5: bool[] = bitwise_invert %4
          %6: int64[] = cast %5
          %7: (float32[3]) = switch[device=cpu] %6 %0
            graph(%0: int64[], %1: float32[3]):
              %2: float32[3] = sin %1
              return %2
            graph(%0: int64[], %1: float32[3]):
              %2: float32[3] = negative %1
              return %2
          %8: float32[3] = tuple_item[index=0] %7
          return %8
        """,
    )


def test_select_branches_computes_all_of_those_that_are_cheap():
    target = replace(PLAIN, speculation=12)
    assert_prints(
        around("select_branches", chooses, ones(3), ones(2), target=target)[1],
        """
        graph(%0: float32[3], %1: float32[2]):
          %2: float32[1] = slice[window=(0:1,)] %0
          %3: float32[] = reshape %2
          %4: bool[] = less 0.0 %3
          %5: bool[] = bitwise_invert %4
          %6: int64[] = cast %5
          %7: float32[3] = sin %0
          %8: bool[] = equal %6 1
          %9: float32[3] = negative %0
          %10: bool[3] = broadcast %8
          %11: float32[3] = where %10 %9 %7
          return %11
        """,
    )


def test_eliminate_dead_code_follows_a_carry_through_inner_loops():
    def f(x, unused):
        def outer(state):
            return xg.fori_loop(0, 2, lambda i, state: (state[0] / 2, state[1] + 1), state)

        return xg.while_loop(lambda state: state[0] > 1, outer, (x, unused))[0]

    assert_prints(
        around("eliminate_dead_code", f, ones(), ones(3))[1],
        """
        graph(%0: float32[], %1: float32[3]):
          %2: bool[] = less 1.0 %0
          %3: (bool[], float32[]) = while[num_carry=2 device=cpu] %2 %0
            graph(%0: bool[], %1: float32[]):
              %2: (float32[]) = scan[num_carry=1 num_xs=0 length=2 reverse=False device=cpu] %1
                graph(%0: float32[]):
                  %1: float32[] = divide %0 2.0
                  return %1
              %3: float32[] = tuple_item[index=0] %2
              %4: bool[] = less 1.0 %3
              return %4 %3
          %4: float32[] = tuple_item[index=1] %3
          return %4
        """,
    )


def halves(x):
    return xg.while_loop(lambda x: x[0] > 1, lambda x: x / 2, x)


def test_fuse_loops_gives_each_element_of_a_map_a_lane():
    target = replace(PLAIN, has_lanes=True)
    before, after = around("fuse_loops", xg.vmap(halves), ones(5, 1), target=target)
    assert_prints(
        before,
        """
        graph(%0: float32[5, 1]):
          %1: float32[5] = reshape %0
          %2: bool[5] = less 1.0 %1
          %3: (float32[5, 1]) = map[size=5 mapped=(True, True) device=cpu] %2 %0
            graph(%0: bool[], %1: float32[1]):
              %2: (bool[], float32[1]) = while[num_carry=2 device=cpu] %0 %1
                graph(%0: bool[], %1: float32[1]):
                  %2: float32[1] = divide %1 2.0
                  %3: float32[] = reshape %2
                  %4: bool[] = less 1.0 %3
                  return %4 %2
              %3: float32[1] = tuple_item[index=1] %2
              return %3
          %4: float32[5, 1] = tuple_item[index=0] %3
          return %4
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[5, 1]):
          %1: float32[5] = reshape %0
          %2: bool[5] = less 1.0 %1
          %3: float32[1, 5] = permute[axes=(1, 0)] %0
          %4: (float32[1, 5]) = procedure[procedure=lanes_while device=cpu] %2 %3
          %5: float32[1, 5] = tuple_item[index=0] %4
          %6: float32[5, 1] = permute[axes=(1, 0)] %5
          return %6
        """,
    )


@pytest.mark.parametrize(("size", "name"), [(3, "procedure"), (300, "while")])
def test_fuse_loops_gives_one_lane_to_a_tiny_loop_alone(size, name):
    after = around("fuse_loops", halves, ones(size), target=replace(PLAIN, has_lanes=True))[1]
    assert [x.name for x in after.nodes if x.op and x.op.multiple_results] == [name]


def test_fuse_loops_expands_a_map_that_has_no_kernel():
    after = around("fuse_loops", xg.vmap(halves), ones(5, 1))[1]
    assert [x.name for x in after.nodes if x.op and x.op.multiple_results] == ["while"]


def test_apply_lowerings_takes_the_first_entry_that_applies():
    def entry(how, function, applies=lambda node: True):
        return Lowering(how, lambda node, args, context: function(*args), applies)

    entries = [
        entry(How.UNROLLED, lambda x: x - 1),
        entry(How.DECOMPOSITION, lambda x: x - 2, lambda node: node.size > 3),
        entry(How.DECOMPOSITION, lambda x: x - 3),
    ]
    target = replace(PLAIN, lowerings=lambda: {"cumulative_sum": entries})
    assert_prints(
        around("apply_lowerings", xp.cumulative_sum, ones(3), target=target)[1],
        """
        graph(%0: float32[3]):
          %1: float32[3] = subtract %0 3.0
          return %1
        """,
    )


def test_optimize_scans_hoists_matmuls():
    def f(h, xs, w):
        return xg.scan(lambda h, x: (xp.tanh(h + x @ w), xp.exp(h)), h, xs)[0]

    before, after = around("optimize_scans", f, ones(2, 4), ones(5, 2, 3), ones(3, 4))
    assert_prints(
        before,
        """
        graph(%0: float32[2, 4], %1: float32[5, 2, 3], %2: float32[3, 4]):
          %3: (float32[2, 4]) = scan[num_carry=1 num_xs=1 length=5 reverse=False device=cpu] %0 %1 %2
            graph(%0: float32[2, 4], %1: float32[2, 3], %2: float32[3, 4]):
              %3: float32[2, 4] = matmul %1 %2
              %4: float32[2, 4] = add %0 %3
              %5: float32[2, 4] = tanh %4
              return %5
          %4: float32[2, 4] = tuple_item[index=0] %3
          return %4
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[2, 4], %1: float32[5, 2, 3], %2: float32[3, 4]):
          %3: float32[10, 3] = reshape %1
          %4: float32[10, 4] = matmul %3 %2
          %5: float32[5, 2, 4] = reshape %4
          %6: (float32[2, 4]) = scan[num_carry=1 num_xs=1 length=5 reverse=False device=cpu] %0 %5
            graph(%0: float32[2, 4], %1: float32[2, 4]):
              %2: float32[2, 4] = add %0 %1
              %3: float32[2, 4] = tanh %2
              return %3
          %7: float32[2, 4] = tuple_item[index=0] %6
          return %7
        """,
    )


def test_optimize_scans_hoists_what_is_invariant_and_expensive():
    def f(x, c):
        return xg.while_loop(lambda x: x < 9, lambda x: x + 2 * xp.cosh(c), x)

    after = around("optimize_scans", f, ones(), ones())[1]
    (loop,) = (x for x in after.nodes if x.name == "while")
    assert [x.name for x in loop.params["graph"].nodes if x.op] == ["multiply", "add", "less"]


def test_optimize_scans_sinks_a_sum_of_matmuls():
    def f(total, h):
        def step(carry, _):
            total, h = carry
            return (total + h.T @ h, xp.sin(h)), None

        return xg.scan(step, (total, h), length=5)[0][0]

    before, after = around("optimize_scans", f, ones(3, 3), ones(2, 3))
    assert_prints(
        before,
        """
        graph(%0: float32[3, 3], %1: float32[2, 3]):
          %2: (float32[3, 3], float32[2, 3]) = scan[num_carry=2 num_xs=0 length=5 reverse=False device=cpu] %0 %1
            graph(%0: float32[3, 3], %1: float32[2, 3]):
              %2: float32[3, 2] = permute[axes=(1, 0)] %1
              %3: float32[3, 3] = matmul %2 %1
              %4: float32[3, 3] = add %0 %3
              %5: float32[2, 3] = sin %1
              return %4 %5
          %3: float32[3, 3] = tuple_item[index=0] %2
          return %3
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[3, 3], %1: float32[2, 3]):
          %2: (float32[2, 3], float32[5, 2, 3]) = scan[num_carry=1 num_xs=0 length=5 reverse=False device=cpu] %1
            graph(%0: float32[2, 3]):
              %1: float32[2, 3] = sin %0
              return %1 %0
          %3: float32[5, 2, 3] = tuple_item[index=1] %2
          %4: float32[5, 3, 2] = permute[axes=(0, 2, 1)] %3
          %5: float32[5, 2, 3] = permute[axes=(0, 2, 1)] %4
          %6: float32[10, 3] = reshape %5
          %7: float32[10, 3] = reshape %3
          %8: float32[3, 10] = permute[axes=(1, 0)] %6
          %9: float32[3, 3] = matmul %8 %7
          %10: float32[3, 3] = add %0 %9
          return %10
        """,
    )


def test_transpose_matmuls():
    before, after = around("transpose_matmuls", lambda a, b: (a @ b).T, ones(2, 3), ones(3, 4))
    assert_prints(
        before,
        """
        graph(%0: float32[2, 3], %1: float32[3, 4]):
          %2: float32[2, 4] = matmul %0 %1
          %3: float32[4, 2] = permute[axes=(1, 0)] %2
          return %3
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[2, 3], %1: float32[3, 4]):
          %2: float32[4, 3] = permute[axes=(1, 0)] %1
          %3: float32[3, 2] = permute[axes=(1, 0)] %0
          %4: float32[4, 2] = matmul %2 %3
          %5: float32[2, 4] = permute[axes=(1, 0)] %4
          %6: float32[4, 2] = permute[axes=(1, 0)] %5
          return %6
        """,
    )


def test_transpose_matmuls_leaves_one_that_is_also_used_as_it_is():
    assert_unchanged("transpose_matmuls", lambda a: ((a @ a).T, a @ a + 1), ones(3, 3))


def test_lower_scatters():
    def f(x, rows):
        x = xp.asarray(x, copy=True)
        x[xp.asarray([3, 3])] = rows
        return x

    before, after = around("lower_scatters", f, ones(5, 4), ones(2, 4))
    assert_prints(
        before,
        """
        graph(%0: float32[5, 4], %1: float32[2, 4]):
          %2: int64[2] = constant
          %3: int64[2] = transfer[device=cpu] %2
          %4: int64[] = min[axes=(0,)] %3
          %5: int64[] = max[axes=(0,)] %3
          %6: bool[] = less 4 %5
          %7: bool[] = less %4 -5
          %8: bool[] = bitwise_or %6 %7
          %9: int64[] = where %8 1 0
          %10: int64[] = where %6 %5 %4
          %11: int64[2] = clamp[bounds=-5..4] %3
          %12: bool[2] = less %11 0
          %13: int64[2] = add %11 5
          %14: int64[2] = where %12 %13 %11
          %15: float32[5, 4] = scatter_set %0 %14 %1
          %16: bool[] = equal %9 0
          %17: int64[] = where %16 2 1
          return %15 %17 %9 %10
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[5, 4], %1: float32[2, 4]):
          %2: int64[2] = constant
          %3: int64[2] = transfer[device=cpu] %2
          %4: int64[] = min[axes=(0,)] %3
          %5: int64[] = max[axes=(0,)] %3
          %6: bool[] = less 4 %5
          %7: bool[] = less %4 -5
          %8: bool[] = bitwise_or %6 %7
          %9: int64[] = where %8 1 0
          %10: int64[] = where %6 %5 %4
          %11: int64[2] = clamp[bounds=-5..4] %3
          %12: bool[2] = less %11 0
          %13: int64[2] = add %11 5
          %14: int64[2] = where %12 %13 %11
          %15: int64[] = transfer[device=cpu] -1
          %16: int64[5] = broadcast %15
          %17: int64[2] = iota[size=2 device=cpu]
          %18: int64[5] = scatter_max %16 %14 %17
          %19: float32[5, 4] = update_rows %0 %14 %1 %18
          %20: bool[] = equal %9 0
          %21: int64[] = where %20 2 1
          return %19 %21 %9 %10
        """,
    )


def test_block_attention(whole_composites):
    q, k = ones(1, 2, 192, 8), ones(1, 2, 16, 8)
    target = replace(PLAIN, max_scores=2 * 64 * 16)
    before, after = around(
        "block_attention", nn.scaled_dot_product_attention, q, k, k, target=target
    )
    assert_prints(
        before,
        """
        graph(%0: float32[1, 2, 192, 8], %1: float32[1, 2, 16, 8], %2: float32[1, 2, 16, 8]):
          %3: (float32[1, 2, 192, 8], float32[1, 2, 192]) = attention[scale=0.3535533905932738 causal=False] %0 %1 %2
          %4: float32[1, 2, 192, 8] = tuple_item[index=0] %3
          return %4
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[1, 2, 192, 8], %1: float32[1, 2, 16, 8], %2: float32[1, 2, 16, 8]):
          %3: int64[192] = iota[size=192 device=cpu]
          %4: int64[192, 1] = reshape %3
          %5: int64[1, 1, 192, 1] = broadcast %4
          %6: float32[1, 2, 3, 64, 8] = reshape %0
          %7: float32[3, 1, 2, 64, 8] = permute[axes=(2, 0, 1, 3, 4)] %6
          %8: int64[1, 1, 3, 64, 1] = reshape %5
          %9: int64[3, 1, 1, 64, 1] = permute[axes=(2, 0, 1, 3, 4)] %8
          %10: (float32[3, 1, 2, 64, 8], float32[3, 1, 2, 64]) = scan[num_carry=0 num_xs=2 length=3 reverse=False device=cpu] %7 %9 %1 %2
            graph(%0: float32[1, 2, 64, 8], %1: int64[1, 1, 64, 1], %2: float32[1, 2, 16, 8], %3: float32[1, 2, 16, 8]):
              %4: float32[1, 2, 64, 8] = multiply %0 0.35355338
              %5: float32[1, 2, 8, 16] = permute[axes=(0, 1, 3, 2)] %2
              %6: float32[1, 2, 64, 16] = matmul %4 %5
              %7: float32[1, 2, 64] = max[axes=(3,)] %6
              %8: float32[1, 2, 64, 1] = reshape %7
              %9: float32[1, 2, 64, 16] = broadcast %8
              %10: float32[1, 2, 64, 16] = subtract %6 %9
              %11: float32[1, 2, 64, 16] = exp %10
              %12: float32[1, 2, 64] = sum[axes=(3,)] %11
              %13: float32[1, 2, 64, 8] = matmul %11 %3
              %14: float32[1, 2, 64, 1] = reshape %12
              %15: float32[1, 2, 64, 8] = broadcast %14
              %16: float32[1, 2, 64, 8] = divide %13 %15
              %17: float32[1, 2, 64] = log %12
              %18: float32[1, 2, 64] = add %7 %17
              return %16 %18
          %11: float32[3, 1, 2, 64, 8] = tuple_item[index=0] %10
          %12: float32[1, 2, 3, 64, 8] = permute[axes=(1, 2, 0, 3, 4)] %11
          %13: float32[1, 2, 192, 8] = reshape %12
          return %13
        """,
    )


def test_block_attention_leaves_few_scores_whole(whole_composites):
    q, target = ones(1, 2, 192, 8), replace(PLAIN, max_scores=2 * 192 * 192)
    assert_unchanged("block_attention", nn.scaled_dot_product_attention, q, q, q, target=target)


def test_decompose(whole_composites):
    before, after = around("decompose", lambda x: nn.softmax(x, dim=1), ones(2, 3))
    assert_prints(
        before,
        """
        graph(%0: float32[2, 3]):
          %1: (float32[2, 3]) = axis_softmax[axes=(1,)] %0
          %2: float32[2, 3] = tuple_item[index=0] %1
          return %2
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[2, 3]):
          %1: float32[2] = max[axes=(1,)] %0
          %2: float32[2, 1] = reshape %1
          %3: float32[2, 3] = broadcast %2
          %4: float32[2, 3] = subtract %0 %3
          %5: float32[2, 3] = exp %4
          %6: float32[2] = sum[axes=(1,)] %5
          %7: float32[2] = divide 1.0 %6
          %8: float32[2, 1] = reshape %7
          %9: float32[2, 3] = broadcast %8
          %10: float32[2, 3] = multiply %5 %9
          return %10
        """,
    )


def test_decompose_leaves_what_a_library_takes_or_a_backend_overrides(whole_composites):
    f, target = (lambda x: nn.softmax(x, dim=1)), replace(PLAIN, layouts=lambda *_: CHANNELS_LAST)
    assert_unchanged("decompose", f, ones(2, 3, 4), target=target)
    assert_unchanged("decompose", f, ones(2, 3, 4), overrides={"axis_softmax"})


def test_remove_empty_arrays():
    def f(x):
        return xp.concat([xp.sin(x[:0]), x, x]), xp.cos(x[3:])

    before, after = around("remove_empty_arrays", f, ones(3))
    assert_prints(
        before,
        """
        graph(%0: float32[3]):
          %1: float32[0] = slice[window=(0:0,)] %0
          %2: float32[0] = sin %1
          %3: float32[6] = concat[axis=0] %2 %0 %0
          %4: float32[0] = cos %1
          return %3 %4
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[3]):
          %1: float32[] = transfer[device=cpu] 0.0
          %2: float32[0] = broadcast %1
          %3: float32[6] = concat[axis=0] %0 %0
          return %3 %2
        """,
    )


def test_lower_barriers():
    def f(x, cotangent):
        return xg.vjp(xg.checkpoint(xp.exp), x)[1](cotangent)

    before, after = around("lower_barriers", f, ones(3), ones(3))
    assert_prints(
        before,
        """
        graph(%0: float32[3], %1: float32[3]):
          %2: float32[3] = optimization_barrier %0 %1
          %3: float32[3] = exp %2
          %4: float32[3] = mul_no_nan %1 %3
          return %4
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[3], %1: float32[3]):
          %2: float32[1] = slice[window=(0:1,)] %1
          %3: float32[] = reshape %2
          %4: bool[] = equal %3 %3
          %5: bool[] = not_equal %3 %3
          %6: bool[] = bitwise_or %4 %5
          %7: float32[3] = where %6 %0 0.0
          %8: float32[3] = exp %7
          %9: float32[3] = mul_no_nan %1 %8
          return %9
        """,
    )


def test_call_libraries():
    target = replace(PLAIN, layouts=lambda *_: CHANNELS_LAST)
    before, after = around("call_libraries", nn.conv1d, ones(2, 3, 8), ones(4, 3, 2), target=target)
    assert_prints(
        before,
        """
        graph(%0: float32[2, 3, 8], %1: float32[4, 3, 2]):
          %2: float32[2, 4, 7] = conv[stride=(1,) padding=((0, 0),) dilation=(1,) groups=1] %0 %1
          return %2
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[2, 3, 8], %1: float32[4, 3, 2]):
          %2: float32[2, 8, 3] = permute[axes=(0, 2, 1)] %0
          %3: float32[4, 2, 3] = permute[axes=(0, 2, 1)] %1
          %4: (float32[2, 7, 4]) = library[name=conv dilation=(1,) groups=1 padding=((0, 0),) stride=(1,)] %2 %3
          %5: float32[2, 7, 4] = tuple_item[index=0] %4
          %6: float32[2, 4, 7] = permute[axes=(0, 2, 1)] %5
          return %6
        """,
    )


def test_lower_convolutions():
    before, after = around("lower_convolutions", nn.conv1d, ones(2, 3, 8), ones(4, 3, 2))
    assert_prints(
        before,
        """
        graph(%0: float32[2, 3, 8], %1: float32[4, 3, 2]):
          %2: float32[2, 4, 7] = conv[stride=(1,) padding=((0, 0),) dilation=(1,) groups=1] %0 %1
          return %2
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[2, 3, 8], %1: float32[4, 3, 2]):
          %2: float32[2, 3, 2, 7] = patches[kernel=(2,) stride=(1,) dilation=(1,)] %0
          %3: float32[3, 2, 2, 7] = permute[axes=(1, 2, 0, 3)] %2
          %4: float32[1, 6, 14] = reshape %3
          %5: float32[1, 4, 6] = reshape %1
          %6: float32[1, 4, 14] = tiled_matmul %5 %4
          %7: float32[4, 2, 7] = reshape %6
          %8: float32[2, 4, 7] = permute[axes=(1, 0, 2)] %7
          return %8
        """,
    )


def test_lower_matmuls_by_each_strategy():
    strategies = {2: Strategy.REDUCTION, 3: Strategy.TILED, 4: Strategy.LIBRARY}
    target = replace(PLAIN, matmul_strategy=lambda sizes, *_: strategies[sizes.rows])
    arguments = ones(2, 5), ones(3, 5), ones(4, 5), ones(5, 6)
    before, after = around(
        "lower_matmuls", lambda a, b, c, w: (a @ w, b @ w, c @ w), *arguments, target=target
    )
    assert_prints(
        before,
        """
        graph(%0: float32[2, 5], %1: float32[3, 5], %2: float32[4, 5], %3: float32[5, 6]):
          %4: float32[2, 6] = matmul %0 %3
          %5: float32[3, 6] = matmul %1 %3
          %6: float32[4, 6] = matmul %2 %3
          return %4 %5 %6
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[2, 5], %1: float32[3, 5], %2: float32[4, 5], %3: float32[5, 6]):
          %4: float32[2, 6] = reduced_matmul %0 %3
          %5: float32[3, 6] = tiled_matmul %1 %3
          %6: (float32[4, 6]) = library[name=matmul] %2 %3
          %7: float32[4, 6] = tuple_item[index=0] %6
          return %4 %5 %7
        """,
    )


def test_lower_matmuls_with_split_k():
    target = replace(PLAIN, split_k=lambda sizes: 4)
    before, after = around("lower_matmuls", xp.matmul, ones(2, 32), ones(32, 3), target=target)
    assert_prints(
        before,
        """
        graph(%0: float32[2, 32], %1: float32[32, 3]):
          %2: float32[2, 3] = matmul %0 %1
          return %2
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[2, 32], %1: float32[32, 3]):
          %2: float32[2, 4, 8] = reshape %0
          %3: float32[4, 2, 8] = permute[axes=(1, 0, 2)] %2
          %4: float32[4, 8, 3] = reshape %1
          %5: float32[4, 2, 3] = tiled_matmul %3 %4
          %6: float32[2, 3] = sum[axes=(0,)] %5
          return %6
        """,
    )


def test_lower_matmuls_widens_half_precision_that_the_library_cannot_read():
    a = ones(2, 2, dtype=np.float16)
    before, after = around("lower_matmuls", lambda a: a @ a, a, target=BLAS)
    assert_prints(
        before,
        """
        graph(%0: float16[2, 2]):
          %1: float16[2, 2] = matmul %0 %0
          return %1
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float16[2, 2]):
          %1: float32[2, 2] = cast %0
          %2: (float32[2, 2]) = library[name=matmul] %1 %1
          %3: float32[2, 2] = tuple_item[index=0] %2
          %4: float16[2, 2] = cast %3
          return %4
        """,
    )


def test_lower_matmuls_gives_a_library_a_complex_one_as_four_real_ones():
    _, after = around("lower_matmuls", lambda a: a @ a, ones(2, 2, dtype=np.complex64), target=BLAS)
    assert [x.args[0].dtype for x in after.nodes if x.name == "library"] == [np.float32] * 4


def test_widen_half_precision():
    before, after = around(
        "widen_half_precision", lambda x: xp.flip(xp.sin(x)) < x, ones(3, dtype=np.float16)
    )
    assert_prints(
        before,
        """
        graph(%0: float16[3]):
          %1: float16[3] = sin %0
          %2: float16[3] = flip[axes=(0,)] %1
          %3: bool[3] = less %2 %0
          return %3
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float16[3]):
          %1: float32[3] = cast %0
          %2: float32[3] = sin %1
          %3: float16[3] = cast %2
          %4: float16[3] = flip[axes=(0,)] %3
          %5: float32[3] = cast %4
          %6: bool[3] = less %5 %1
          return %6
        """,
    )


def test_expand_operations_mean_and_small_powers():
    before, after = around("expand_operations", lambda x: (xp.mean(x), x**3, x**5), ones(4))
    assert_prints(
        before,
        """
        graph(%0: float32[4]):
          %1: float32[] = mean[axes=(0,)] %0
          %2: float32[4] = pow %0 3.0
          %3: float32[4] = pow %0 5.0
          return %1 %2 %3
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[4]):
          %1: float32[] = sum[axes=(0,)] %0
          %2: float32[4] = multiply %0 0.125
          %3: float32[] = sum[axes=(0,)] %2
          %4: float32[] = abs %1
          %5: bool[] = less %4 inf
          %6: float32[] = divide %1 4.0
          %7: float32[] = divide %3 0.5
          %8: float32[] = where %5 %6 %7
          %9: float32[4] = multiply %0 %0
          %10: float32[4] = multiply %9 %0
          %11: float32[4] = pow %0 5.0
          return %8 %10 %11
        """,
    )


def test_expand_operations_a_long_scatter():
    def f(x, rows):
        return xp.scatter_add(x, xp.argmax(rows, axis=1), rows)

    before, after = around("expand_operations", f, ones(3, 2), ones(200, 2))
    scatters = [[x.dtype for x in g.nodes if x.name == "scatter_add"] for g in (before, after)]
    assert scatters == [[np.float32], [np.float64]]


def test_expand_operations_keeps_the_derivative_of_tanh_with_it():
    target = replace(PLAIN, store_tanh_derivative=True)
    before, after = around(
        "expand_operations",
        lambda x, t: xg.jvp(xp.tanh, (x,), (t,)),
        ones(3),
        ones(3),
        target=target,
    )
    assert_prints(
        before,
        """
        graph(%0: float32[3], %1: float32[3]):
          %2: float32[3] = tanh %0
          %3: float32[3] = sech_squared %0
          %4: float32[3] = mul_no_nan %1 %3
          return %2 %4
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[3], %1: float32[3]):
          %2: float32[3] = tanh %0
          %3: float32[3] = sech_squared %0
          %4: float32[3] = store_with %3 %2
          %5: float32[3] = mul_no_nan %1 %4
          return %2 %5
        """,
    )


def test_simplify_sinks_and_cancels_transposes():
    def f(x, y):
        z = xp.sin(x.T) * y.T
        return z.T, xp.sum(z[1:], axis=0)

    before, after = around("simplify", f, ones(2, 3), ones(2, 3))
    assert_prints(
        before,
        """
        graph(%0: float32[2, 3], %1: float32[2, 3]):
          %2: float32[3, 2] = permute[axes=(1, 0)] %0
          %3: float32[3, 2] = sin %2
          %4: float32[3, 2] = permute[axes=(1, 0)] %1
          %5: float32[3, 2] = multiply %3 %4
          %6: float32[2, 3] = permute[axes=(1, 0)] %5
          %7: float32[2, 2] = slice[window=(1:3, 0:2)] %5
          %8: float32[2] = sum[axes=(0,)] %7
          return %6 %8
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[2, 3], %1: float32[2, 3]):
          %2: float32[2, 3] = sin %0
          %3: float32[2, 3] = multiply %2 %1
          %4: float32[2, 2] = slice[window=(0:2, 1:3)] %3
          %5: float32[2] = sum[axes=(1,)] %4
          return %3 %5
        """,
    )


def test_simplify_cancels_casts_through_views():
    def f(x):
        return xp.astype(xp.flip(xp.astype(x, xp.float32)), xp.float16)

    before, after = around("simplify", f, ones(3, dtype=np.float16))
    assert_prints(
        before,
        """
        graph(%0: float16[3]):
          %1: float32[3] = cast %0
          %2: float32[3] = flip[axes=(0,)] %1
          %3: float16[3] = cast %2
          return %3
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float16[3]):
          %1: float16[3] = flip[axes=(0,)] %0
          return %1
        """,
    )


def test_simplify_joins_the_gradient_of_a_split():
    def f(x, a, b):
        return xg.vjp(lambda x: (x[:2], x[2:]), x)[1]((a, b))

    before, after = around("simplify", f, ones(5), ones(2), ones(3))
    assert_prints(
        before,
        """
        graph(%0: float32[2], %1: float32[3]):
          %2: float32[] = transfer[device=cpu] 0.0
          %3: float32[5] = broadcast %2
          %4: float32[5] = update_slice[window=(2:5,)] %3 %1
          %5: float32[5] = update_slice[window=(0:2,)] %3 %0
          %6: float32[5] = add %4 %5
          return %6
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[2], %1: float32[3]):
          %2: float32[5] = concat[axis=0] %0 %1
          return %2
        """,
    )


def test_simplify_sums_a_small_matmul_along_its_operands_rows():
    target = replace(PLAIN, matmul_strategy=lambda *_: Strategy.REDUCTION)
    before, after = around(
        "simplify", lambda a, v: (a @ v, a.T @ v), ones(3, 3), ones(3, 1), target=target
    )
    assert_prints(
        before,
        """
        graph(%0: float32[3, 3], %1: float32[3, 1]):
          %2: float32[3, 1] = reduced_matmul %0 %1
          %3: float32[3, 3] = permute[axes=(1, 0)] %0
          %4: float32[3, 1] = reduced_matmul %3 %1
          return %2 %4
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[3, 3], %1: float32[3, 1]):
          %2: float32[3, 1, 3] = reshape %0
          %3: float32[1, 1, 3] = reshape %1
          %4: float32[3, 1, 3] = broadcast %3
          %5: float32[3, 1, 3] = multiply %2 %4
          %6: float32[3, 1] = sum[axes=(2,)] %5
          %7: float32[3, 3, 1] = reshape %0
          %8: float32[3, 1, 1] = reshape %1
          %9: float32[3, 3, 1] = broadcast %8
          %10: float32[3, 3, 1] = multiply %7 %9
          %11: float32[3, 1] = sum[axes=(0,)] %10
          return %6 %11
        """,
    )


def test_lower_reductions_takes_adjacent_axes_first():
    before, after = around("lower_reductions", lambda x: xp.sum(x, axis=(0, 2)), ones(5, 2, 20))
    assert_prints(
        before,
        """
        graph(%0: float32[5, 2, 20]):
          %1: float32[2] = sum[axes=(0, 2)] %0
          return %1
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[5, 2, 20]):
          %1: float32[5, 2] = sum[axes=(2,)] %0
          %2: float32[2] = sum[axes=(0,)] %1
          return %2
        """,
    )


def test_lower_reductions_splits_a_long_one():
    target = replace(PLAIN, reduction_splits=lambda before, terms, after: 4 if terms > 99 else 1)
    before, after = around("lower_reductions", xp.max, ones(101), target=target)
    assert_prints(
        before,
        """
        graph(%0: float32[101]):
          %1: float32[] = max[axes=(0,)] %0
          return %1
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[101]):
          %1: float32[1, 101, 1] = reshape %0
          %2: float32[1, 96, 1] = slice[window=(0:1, 0:96, 0:1)] %1
          %3: float32[1, 4, 24, 1] = reshape %2
          %4: float32[1, 4, 1] = max[axes=(2,)] %3
          %5: float32[1, 1] = max[axes=(1,)] %4
          %6: float32[1, 5, 1] = slice[window=(0:1, 96:101, 0:1)] %1
          %7: float32[1, 1] = max[axes=(1,)] %6
          %8: float32[1, 1] = maximum %5 %7
          %9: float32[] = reshape %8
          return %9
        """,
    )


def test_lower_reductions_of_complex_and_empty_arrays():
    arguments = ones(3, dtype=np.complex64), ones(0, 2)
    before, after = around(
        "lower_reductions", lambda z, x: (xp.sum(z), xp.prod(x, axis=0)), *arguments
    )
    assert_prints(
        before,
        """
        graph(%0: complex64[3]):
          %1: complex64[] = sum[axes=(0,)] %0
          %2: float32[] = transfer[device=cpu] 1.0
          %3: float32[2] = broadcast %2
          return %1 %3
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: complex64[3]):
          %1: float32[3] = real %0
          %2: float32[] = sum[axes=(0,)] %1
          %3: float32[3] = imag %0
          %4: float32[] = sum[axes=(0,)] %3
          %5: complex64[] = complex %2 %4
          %6: float32[] = transfer[device=cpu] 1.0
          %7: float32[2] = broadcast %6
          return %5 %7
        """,
    )


def test_fuse_epilogues():
    arguments, target = (ones(2, 3), ones(3, 4), ones(4)), replace(BLAS, epilogues=True)
    before, after = around("fuse_epilogues", lambda x, w, b: x @ w + b, *arguments, target=target)
    assert_prints(
        before,
        """
        graph(%0: float32[2, 3], %1: float32[3, 4], %2: float32[4]):
          %3: (float32[2, 4]) = library[name=matmul] %0 %1
          %4: float32[2, 4] = tuple_item[index=0] %3
          %5: float32[2, 4] = broadcast %2
          %6: float32[2, 4] = add %4 %5
          return %6
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[2, 3], %1: float32[3, 4], %2: float32[4]):
          %3: (float32[2, 4]) = library[name=matmul] %0 %1 %2
          %4: float32[2, 4] = tuple_item[index=0] %3
          return %4
        """,
    )


def test_fuse_epilogues_leaves_a_matmul_that_is_also_needed_without_its_bias():
    arguments, target = (ones(3, 3), ones(3)), replace(BLAS, epilogues=True)
    assert_unchanged("fuse_epilogues", lambda x, b: (x @ x + b, x @ x), *arguments, target=target)


def test_compile_bodies():
    def f(h):
        return xg.scan(lambda h, _: (h @ h, None), h, length=5)[0]

    before, after = around("compile_bodies", f, ones(2, 2))
    assert_prints(
        before,
        """
        graph(%0: float32[2, 2]):
          %1: (float32[2, 2]) = scan[num_carry=1 num_xs=0 length=5 reverse=False device=cpu] %0
            graph(%0: float32[2, 2]):
              %1: float32[2, 2] = matmul %0 %0
              return %1
          %2: float32[2, 2] = tuple_item[index=0] %1
          return %2
        """,
    )
    assert_prints(
        after,
        """
        graph(%0: float32[2, 2]):
          %1: (float32[2, 2]) = scan[num_carry=1 num_xs=0 length=5 reverse=False device=cpu] %0
            graph(%0: float32[2, 2]):
              %1: float32[2, 2] = tiled_matmul %0 %0
              return %1
          %2: float32[2, 2] = tuple_item[index=0] %1
          return %2
        """,
    )
