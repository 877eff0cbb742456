"""The stages before loops are built, by their printed form."""

import numpy as np
from lowering import lowered, ones

import xpgrad as xg
from xpgrad import xp


def normalize(x):
    e = xp.exp(x)  # %1. Its sum is %2, and the quotient %5.
    return e / xp.sum(e, axis=1, keepdims=True)


def reduced_both_ways(g):
    def f(x):
        y = g(x)  # %1
        return xp.sum(y, axis=0), xp.max(y, axis=1)

    return lowered(f, ones(40, 30))


def test_a_reduction_shares_its_loop_with_what_follows_for_each_row():
    stages = lowered(normalize, ones(4, 30))
    stages.assert_prints("materialize", "materialized: %2 %5\ninlined: %1 %3 %4")
    stages.assert_prints("group_loops", "loop [4] over [30]: %2 = sum, %5 = divide; reads %0")


def test_a_value_that_only_its_own_loop_reads_gets_no_buffer():
    lowered(normalize, ones(4, 30)).assert_prints("assign_buffers", "argument: %0\nresult: %5")


def test_a_cheap_value_is_computed_in_each_place():
    stages = reduced_both_ways(lambda x: x * 2)
    stages.assert_prints("materialize", "materialized: %2 %3\ninlined: %1")


def test_an_expensive_value_is_computed_once():
    stages = reduced_both_ways(lambda x: x**x)
    stages.assert_prints("materialize", "materialized: %1 %2 %3")
    stages.assert_prints(
        "group_loops",
        """
        loop [30] over [40]: %1 = pow, %2 = sum; reads %0
        loop [40] over [30]: %3 = max; reads %1
        """,
    )
    stages.assert_prints("assign_buffers", "argument: %0\ntemporary: %1\nresult: %2 %3")


def test_a_function_is_not_recomputed_under_a_broadcast():
    lowered(lambda x, b: x + xp.exp(b), ones(40, 30), ones(30)).assert_prints(
        "group_loops",
        """
        loop [30]: %2 = exp; reads %1
        loop [1200]: %4 = add; reads %0 %2
        """,
    )


def test_a_tiled_matmul_takes_its_epilogue():
    stages = lowered(lambda x, w, b: xp.tanh(x @ w + b), ones(64, 48), ones(48, 32), ones(32))
    stages.assert_prints(
        "group_loops", "matmul [1, 64, 32] over [48]: %3 = tiled_matmul, %6 = tanh; reads %0 %1 %2"
    )


def test_the_parts_of_a_concatenation_are_computed_into_it():
    lowered(lambda x: (xp.concat([xp.exp(x), x]), x), ones(8)).assert_prints(
        "group_loops",
        """
        loop [8]: %1 to operand 0 of %2; reads %0
        loop [8]: %0 to operand 1 of %2; reads %0
        loop [8]: %0 to output 1; reads %0
        """,
    )


def test_a_host_call_has_its_operands_materialised():
    lowered(lambda x: xg.callback(np.sort, x, -x), np.ones(8)).assert_prints(
        "group_loops",
        """
        loop [8]: %1 = negative; reads %0
        host_call: %2 = callback; reads %1
        loop [8]: %3 to output 0; reads %3
        """,
    )


def test_the_body_of_a_scan_goes_through_the_same_stages():
    def f(c, xs):
        return xg.scan(lambda c, x: (xp.flip(c) + x, None), c, xs)[0]

    stages = lowered(f, ones(8), ones(5, 8))
    stages.assert_prints("body: group_loops", "loop [8]: %3 = add; reads %0 %1")
    stages.assert_prints("body: assign_buffers", "slice: %0 %1 %3")
