"""A step that changes a few rows of a large carry costs no more than those rows do."""

import itertools
import math
import re
from dataclasses import replace

import numpy as np
import pytest
from lowering import WITHOUT_LANES, lowered

import xpgrad as xg
from xpgrad import xp
from xpgrad.compiler.kernel.ir import Kernel
from xpgrad.compiler.program.ir import Repeat, leaves

ROWS = 72


def put(a, index, value):
    a = xp.asarray(a, copy=True)
    a[index] = value
    return a


def reads(loop, x):
    return loop(lambda i, total: total * 0.9 + xp.sin(x[i]) * x[0] + x[1, 1], x[2])


def appends(loop, x):
    def step(i, state):
        y = xp.sin(state[0]) + x[0]
        return y, put(state[1], i, y)

    return loop(step, (x[1], xp.zeros_like(x)))[1]


def reads_before_it_writes(loop, x):
    return loop(lambda i, a: put(a, i + 1, xp.flip(a[i + 1]) * 0.5 + a[i]), x)


def reads_after_it_writes(loop, x):
    def step(i, state):
        a = put(state[0], i, state[1])
        return a, a[i // 2] + a[i]

    return loop(step, (x, x[0]))[1]


def reads_the_old_after_it_writes(loop, x):
    return loop(lambda i, state: (put(state[0], i, state[1]), state[0][i] * 2), (x, x[0]))[1]


def writes_twice(loop, x):
    def step(i, a):
        a = put(a, i, a[i + 1] + 1)
        return put(
            a, xp.stack([i * xp.asarray(n) for n in (1, 0, 1)]), xp.stack([a[i], x[i], x[0]])
        )

    return loop(step, x)


def swaps(loop, x):
    return loop(lambda i, a: put(put(a, i, a[2 * i]), 2 * i, a[i]), x)


def eliminates(loop, x):
    def step(i, a):
        return put(a, i + 1, a[i + 1] - xp.tanh(a[i + 1][0] * a[i * 0][0]) * a[i * 0])

    return loop(step, x)


def writes_columns(loop, x):
    start = xp.zeros((2, ROWS, x.shape[1]))
    return loop(lambda i, a: put(a, (slice(None), i), xp.stack([x[i], x[0] * i])), start)


def writes_in_a_branch(loop, x):
    return loop(lambda i, a: xg.cond(i % 3 == 0, lambda: put(a, i, a[i + 1] * 2), lambda: a), x)


def writes_in_an_inner_loop(loop, x):
    return loop(lambda i, a: xg.fori_loop(0, 2, lambda j, a: put(a, i + j, a[j] + i), a), x)


PROGRAMS = [
    *(reads, appends, reads_before_it_writes, reads_after_it_writes, reads_the_old_after_it_writes),
    *(swaps, writes_twice, writes_columns, writes_in_a_branch, writes_in_an_inner_loop),
]


def with_gradient(program, loop):
    return xg.value_and_grad(lambda x: xp.sum(xp.sin(program(loop, x))))


def unrolled(step, val):
    for i in range(5):
        val = step(i, val)
    return val


def open_ended(step, val):
    return xg.fori_loop(0, xp.asarray(5), step, val)


def counted(step, val):
    return xg.fori_loop(0, 5, step, val)


@pytest.mark.parametrize("program", [*PROGRAMS, eliminates])
@pytest.mark.parametrize(("columns", "loop"), [(2, open_ended), (140, open_ended), (140, counted)])
def test_the_results(program, columns, loop, compiled_device):
    x = np.random.default_rng(0).normal(size=(ROWS, columns))
    found = xg.jit(with_gradient(program, loop))(xg.to_device(x, compiled_device))
    for a, b in zip(xg.to_numpy(found), with_gradient(program, unrolled)(x)):
        np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("program", [writes_twice, reads_the_old_after_it_writes])
def test_the_results_in_any_order_that_a_gpu_may_take(program, emulated_gpu):
    test_the_results(program, 140, counted, "cpu")


@pytest.mark.parametrize(
    ("program", "loop"),
    [*itertools.product(PROGRAMS, [open_ended, counted]), (eliminates, counted)],
)
def test_no_loop_in_a_step_goes_through_the_whole_array(program, loop):
    f, target = with_gradient(program, loop), replace(WITHOUT_LANES, speculation=0)
    steps = lowered(f, np.ones((ROWS, 140)), target=target).program.steps
    inside = leaves([step for step in steps if isinstance(step, Repeat)])
    launches = [x for step in inside if isinstance(step, Kernel) for x in step.launches]
    assert 140 <= max(math.prod(x.loop.shape) for x in launches) <= 3 * 140


def test_a_product_with_the_whole_carry_is_not_materialised():
    def appended(a):
        return xg.fori_loop(0, 9, lambda i, a: put(a, i, xp.sum(a * a[0], axis=1) @ a), a)

    a, f = np.full((ROWS, 4000), 1e-4), xg.jit(appended)
    np.testing.assert_allclose(f(a), appended(a), rtol=1e-12)
    planned = re.search(r"([\d,]+) bytes planned", str(f.explain(a)))[1]
    assert int(planned.replace(",", "")) < 1.5 * a.nbytes


def gates(state, x):
    whole = xp.tanh(xp.concat([state, x, state * x, state + x], axis=1))
    a, b, c, d = (whole[:, 40 * n : 40 * (n + 1)] for n in range(4))
    return a * b + c * d, None


def edges(state, x):
    whole = xp.sin(state + x)
    return whole * xp.cos(whole[:, :1]) + whole[:1, :], None


@pytest.mark.parametrize("step", [gates, edges])
def test_slices_of_what_a_step_computes_whole_need_no_scatter(step):
    f = xg.grad(lambda x: xp.sum(xg.scan(step, x[0], x)[0] ** 2))
    program = lowered(f, np.ones((3, 8, 40)), target=WITHOUT_LANES).program
    kernels = [x for x in leaves(program.steps) if isinstance(x, Kernel)]
    assert kernels
    assert not [x.name for x in kernels if "scatter" in x.name]
