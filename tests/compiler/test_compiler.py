"""Compiled code against eager code, and the shape of what the compiler makes."""

import os

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from programs import random_program

import xpgrad as xg
from xpgrad import nn, optim, xp
from xpgrad.compiler.kernel.index import flatten, unflatten, variables
from xpgrad_cupy.codegen import render

SEEDS = range(int(os.environ.get("XPGRAD_RANDOM_PROGRAMS", "30")))


def assert_same(got, wanted, tolerance=1e-10):
    got, wanted = (xg.tree.leaves(xg.to_numpy(tree)) for tree in (got, wanted))
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True)


def summary(f, *args):
    """How many kernels, library calls, checks and bytes `explain` reports."""
    head = xg.jit(f).explain(*args).splitlines()[0].replace(",", "")
    return [int(word) for word in head.split() if word.isdecimal()]


def products_in(f, *args):
    text = xg.jit(f).explain(*args)
    return text.count("matmul over") + text.count("call: matmul")


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed, compiled_device):
    f, arguments = random_program(seed)
    assert_same(xg.jit(f)(*xg.to_device(arguments, compiled_device)), f(*arguments))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program_on_an_emulated_gpu(seed, emulated_gpu, monkeypatch):
    if seed % 2:  # Small arrays take the wide loads and the shared memory of large ones.
        monkeypatch.setattr("xpgrad_cupy.codegen.loops.BUSY", 1)
        monkeypatch.setattr("xpgrad_cupy.codegen.render._function", render._function.__wrapped__)
        monkeypatch.setattr("xpgrad.compiler.program.memory._WORTH_REUSING", 1)
    f, arguments = random_program(10_000 + seed)
    assert_same(xg.jit(f)(*arguments), f(*arguments))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.data())
def test_reshaping_contiguous_data_needs_no_division(factors, data):
    shape, other = tuple(factors), tuple(data.draw(st.permutations(factors)))
    position = flatten(variables(shape), shape)
    assert flatten(unflatten(position, other), other) == position


@pytest.mark.parametrize("shape", [(70_001,), (3, 5_003), (5_003, 3), (4_200, 17), (300, 1_025)])
@pytest.mark.parametrize("reduction", ["sum", "max", "argmin"])
def test_long_reductions(shape, reduction, compiled_device):
    x = np.random.default_rng(0).normal(size=shape) - 5
    axes = [None, *range(len(shape))]
    got = xg.jit(lambda x: [getattr(xp, reduction)(x, axis=axis) for axis in axes])
    wanted = [np.asarray(getattr(np, reduction)(x, axis=axis)) for axis in axes]
    assert_same(got(xg.to_device(x, compiled_device)), wanted)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-12)])
def test_products_read_views_where_they_lie(dtype, tolerance, compiled_device, only_libraries):
    def products(a, b):
        return [
            a[1, 3:, :70] @ b[0, 10:80, 1:],
            a[0].T @ b[2].T,
            a.mT[:, :, :90] @ b[:, 5:95],
            a[::2, ::2, ::-1] @ b[:1, :100],
            a.transpose(1, 0, 2).reshape(120, 300) @ b.reshape(-1, 120)[:300],
            (a[0] @ b[0, :100]).T,
        ]

    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=shape).astype(dtype) for shape in [(3, 120, 100), (3, 110, 120)])
    compiled, arguments = xg.jit(products), xg.to_device((a, b), compiled_device)
    assert products_in(products, *arguments) == 6
    for _ in range(3):  # On a GPU: launched one by one, then captured, then replayed.
        assert_same(compiled(*arguments), products(a, b), tolerance)


@pytest.mark.parametrize(
    "update",
    [
        lambda a, b: (b, a),
        lambda a, b: (a.T + b, xp.flip(b) * a),
        lambda a, b: (xp.roll(a, 1, axis=0) - a, a - xp.mean(b)),
        lambda a, b: (a @ b / 70, a[0] + b[:, :1]),
        lambda a, b: (a + 1, a + 1),
    ],
)
def test_cells_written_in_place_see_only_old_values(update, compiled_device):
    def step(a, b):
        a.value, b.value = update(xp.asarray(a), xp.asarray(b))

    eager = [nn.State(x) for x in np.random.default_rng(0).normal(size=(2, 70, 70))]
    cells, compiled = xg.to_device(eager, compiled_device), xg.jit(step)
    for _ in range(3):
        step(*eager)
        compiled(*cells)
    assert_same(cells, eager)


def test_more_arguments_than_one_launch_can_take(compiled_device):
    arrays = [np.full(3, float(n)) for n in range(520)]
    doubled = xg.jit(lambda xs: [2 * x for x in xs])
    assert_same(doubled(xg.to_device(arrays, compiled_device)), [2 * x for x in arrays])


def test_a_long_chain_compiles(compiled_device):
    def chain(x):
        for _ in range(400):
            x = x * 0.999 + 0.001 * xp.flip(x)
        return x

    x = np.arange(7.0)
    assert_same(xg.jit(chain)(xg.to_device(x, compiled_device)), chain(xp.asarray(x)))


def test_an_elementwise_chain_fuses_into_its_reduction(compiled_device):
    x = xg.to_device(np.ones((64, 300)), compiled_device)
    assert summary(lambda x: xp.sum(xp.tanh(x * x + 1).T * 2, axis=0), x) == [1, 0, 0, 0]


def test_dead_and_repeated_work_goes_but_a_check_stays(compiled_device):
    def f(a, rows):
        a.T @ a, a[rows]
        return a @ a + a @ a

    arguments = xg.to_device((np.ones((200, 200)), np.arange(3)), compiled_device)
    assert (products_in(f, *arguments), summary(f, *arguments)[2]) == (1, 1)


def test_temporaries_share_memory(compiled_device):
    def f(x):
        for _ in range(20):
            x = xp.tanh(x @ x)
        return x

    x = xg.to_device(np.ones((128, 128)), compiled_device)
    assert summary(f, x)[3] <= 3 * 128 * 128 * 8


def test_one_kernel_updates_every_parameter(compiled_device):
    model = nn.Sequential(*(nn.Linear(n, n + 1) for n in range(3, 9)))
    opt = optim.Optimizer(model, optim.adam())
    arguments = xg.to_device((opt, model, xg.tree.map(np.ones_like, model)), compiled_device)
    assert summary(optim.Optimizer.update, *arguments)[:2] == [2, 0]  # The other is for scalars.
