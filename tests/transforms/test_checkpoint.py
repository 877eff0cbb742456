"""checkpoint changes the memory that a gradient takes, and nothing else."""

import re
import tracemalloc

import numpy as np
import pytest
from graphs import graph_of
from helpers import assert_close, assert_equal, on, random

import xpgrad as xg
from xpgrad import nn, xp


def plain(f):
    return f


TRANSFORMS = {
    "value": plain,
    "grad": lambda f: xg.grad(f, (0, 1)),
    "hessian": xg.hessian,
    "reverse twice": lambda f: xg.jacrev(xg.grad(f), 1),
    "grad of jvp": lambda f: xg.grad(lambda w, x: xg.jvp(f, (w, x), (w, x))[1]),
    "vmap of grad": lambda f: xg.vmap(xg.grad(f), (None, 0)),
    "grad of vmap": lambda f: xg.grad(lambda w, x: xp.sum(xg.vmap(f, (None, 0))(w, x) ** 2)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_values_draws_and_writes_are_as_without_it(name, device, maybe_jit):
    def outcome(wrap, device, jit):
        calls = xg.to_device(nn.State(0.0), device)

        def f(w, x):
            def block(h, *, power):
                calls.value += 1
                noise = xg.random.uniform(xg.random.next_key(), h.shape, h.dtype)
                return {"h": wrap(xp.sin)(h @ w) ** power * noise * calls, "power": power}

            out = wrap(block)(wrap(block)(x, power=2)["h"], power=1)
            return xp.sum(out["h"]) * out["power"]

        xg.seed(0)
        g, args = jit(TRANSFORMS[name](f)), xg.to_device((random(2, 2), random(3, 2)), device)
        return xg.tree.leaves([g(*args), g(*args), calls])

    expected = outcome(plain, "cpu", plain)
    for a, b in zip(outcome(xg.checkpoint, device, maybe_jit), expected, strict=True):
        assert_close(a, b, 1e-10)


def test_a_module_is_differentiated_through_it(device, maybe_jit):
    model, x = xg.to_device((nn.Linear(2, 1), np.ones(2, np.float32)), device)
    grads = maybe_jit(xg.grad(lambda model, x: xg.checkpoint(model)(x)[0]))(model, x)
    assert_equal(grads.weight.value, [[1, 1]])


def test_branches_and_masks_work_eagerly(device):
    f = xg.checkpoint(lambda x: xp.sum(x[x > 0] ** 2) if x[0] > 0 else x[0])
    assert_equal(xg.grad(f)(on(device, [1.0, -1.0, 2.0])), [2, 0, 4])
    assert_equal(xg.grad(f)(on(device, [-1.0, -1.0, 2.0])), [1, 0, 0])
    with pytest.raises(xg.TraceError, match="A branch on x"):
        xg.jit(f)(on(device, [1.0]))
    with pytest.raises(xg.TraceError, match="drop the derivative"):
        xg.grad(xg.checkpoint(lambda x: x * float(x * 2)))(1.0)


def test_an_unused_bad_index_still_raises(device, maybe_jit):
    f = xg.checkpoint(lambda x, i: (x[i], xp.sum(x))[1])
    with pytest.raises(IndexError):
        maybe_jit(xg.grad(f))(on(device, [1.0]), on(device, 3))


def deep(wrap):
    def block(w, h):
        for _ in range(8):
            h = xp.tanh(h @ w)
        return h

    def f(w, h):
        for _ in range(8):
            h = wrap(block)(w, h)
        return xp.sum(h * h)

    return xg.grad(f)


def test_it_lowers_peak_memory_eagerly():
    def peak(wrap):
        args = random(16, 16), random(2000, 16)
        tracemalloc.start()
        try:
            deep(wrap)(*args)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(xg.checkpoint) < peak(plain) / 3


def test_it_lowers_planned_memory_under_jit(compiled_device):
    def planned(wrap):
        args = xg.to_device((random(64, 64), random(2000, 64)), compiled_device)
        text = xg.jit(deep(wrap)).explain(*args)
        return int(re.search(r"([\d,]+) bytes planned", text)[1].replace(",", ""))

    assert planned(xg.checkpoint) < planned(plain) / 2


def test_an_operand_that_the_loss_ignores_gets_no_cotangent(maybe_jit):
    def loss(a):
        return xp.sum(xg.checkpoint(lambda a, b: (2 * a, 2 * b))(a, a @ (a * xp.inf))[0])

    assert_equal(maybe_jit(xg.grad(loss))(np.eye(2)), np.full((2, 2), 2))


def test_a_checkpointed_module_is_trained_moved_and_saved(device, maybe_jit):
    layer = nn.Linear(2, 1)
    model = xg.to_device(nn.Sequential(xg.checkpoint(layer)), device).eval()
    assert list(xg.state_dict(model)) == ["0.module.weight", "0.module.bias"]
    assert not model[0].module.training
    grads = maybe_jit(xg.grad(lambda model, x: xp.sum(model(x))))(model, on(device, [2.0, 3.0]))
    assert_equal(grads[0].module.weight, [[2, 3]])


def test_a_batch_of_cotangents_shares_one_recomputation():
    graph = graph_of(xg.jacrev(xg.checkpoint(xp.exp)), random(5))
    names = [node.name for node in graph.nodes]
    assert names.index("optimization_barrier") < names.index("exp")
    assert [node.shape for node in graph.nodes if node.name == "exp"] == [(5,)]
