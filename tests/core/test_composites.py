"""What a backend may replace of a composite, and what always follows from its definition."""

import contextlib
import gc
import re
import tracemalloc

import numpy as np
import pytest
from helpers import assert_close, random

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.core.devices import resolve
from xpgrad.core.values import PRIMITIVES
from xpgrad.ops.attention import attention

QKV = [random(1, 2, 3, 4, seed=seed) for seed in range(3)]


def attend(q, k, v):
    return nn.scaled_dot_product_attention(q, k, v, is_causal=True)


def loss(qkv):
    return xp.sum(attend(*qkv) ** 2)


@contextlib.contextmanager
def replaced(device, factor=1.0):
    """Both passes as library calls, which are listed. The backward one is wrong by `factor`."""
    backend, calls = resolve(device).backend, []

    def library(name, factor):
        def function(*operands, **params):
            calls.append((name, params))
            return [x * factor for x in PRIMITIVES[name].impl(backend, *operands, **params)]

        return backend.override(name, function)

    with library("attention", 1.0), library("attention_backward", factor):
        yield calls


def in_a_scan(qkv):
    return xg.scan(lambda total, _: (total + loss(qkv), None), 0.0, length=1)[0]


def in_lanes(qkv):
    return xp.sum(xg.vmap(attend, (0, None, None))(qkv[0][None], *qkv[1:]) ** 2)


@pytest.mark.parametrize("f", [loss, in_lanes, in_a_scan, xg.checkpoint(loss)])
def test_a_backend_replaces_both_passes(f, compiled_device, maybe_jit):
    qkv = xg.to_device(QKV, compiled_device)
    expected = xg.grad(loss)(qkv)
    with replaced(compiled_device, factor=2.0) as calls:
        found = maybe_jit(xg.grad(f))(qkv)
    assert {name for name, _ in calls} == {"attention", "attention_backward"}
    for x, y in zip(found, expected):
        assert_close(x, 2 * y)


def test_jit_sees_the_definition_unless_the_backend_has_a_call():
    assert "attention" not in xg.jit(xg.grad(loss)).explain(QKV).replace("attention.py", "")
    with replaced("cpu"):
        assert "attention_backward" in xg.jit(xg.grad(loss)).explain(QKV)


def test_forward_mode_and_higher_orders_hold_with_a_replacement(device):
    qkv = xg.to_device(QKV, device)

    def derivatives():
        slope = xg.grad(lambda qkv: sum(xp.sum(g**2) for g in xg.grad(loss)(qkv)))
        return [*xg.jvp(xg.grad(loss), (qkv,), (qkv,))[1], *slope(qkv)]

    expected = derivatives()
    with replaced(device):
        for x, y in zip(derivatives(), expected):
            assert_close(x, y)


def test_check_names_a_wrong_replacement():
    with replaced("strict", factor=2.0):
        culprit = xg.check(loss, QKV, devices=["cpu", "strict"]).culprit
    assert (culprit.op, culprit.primitive) == ("scaled_dot_product_attention", "attention_backward")
    assert (culprit.device, culprit.phase) == ("strict", "backward")


def primitive(*arrays, **params):
    outs = attention.results(*(x._read() for x in arrays), scale=0.7, causal=True, **params)
    return [xg.Array(x) for x in outs]


def test_other_parameters_reach_both_passes():
    with replaced("cpu") as calls:
        xg.vmap(xg.grad(lambda q: xp.sum(primitive(q, q, q, hint=7)[0])))(np.stack(QKV))
    assert [params["hint"] for _, params in calls] == [7, 7]


@pytest.mark.parametrize("results", [slice(0, 2), slice(1, 2)])
def test_the_logsumexp_has_a_derivative(results):
    arrays = [*QKV, random(1, 2, 1, 3, seed=3)]
    xg.check(lambda xs: primitive(*xs)[results], arrays, devices=["cpu"]).raise_if_failed()


def test_the_scores_are_not_kept_for_the_backward_pass():
    x = random(512, 4)
    xg.vjp(attend, x, x, x)
    tracemalloc.start()
    try:
        _, pullback = xg.vjp(attend, x, x, x)
        gc.collect()
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 512 * 512
    assert pullback(x)[0].shape == x.shape


def test_jit_plans_memory_for_the_scores_of_one_layer_at_a_time():
    def deep(x):
        for _ in range(6):
            x = attend(x, x, x)
        return xp.sum(x**2)

    text = xg.jit(xg.grad(deep)).explain(random(512, 4))
    planned = int(re.search(r"([\d,]+) bytes planned", text)[1].replace(",", ""))
    assert planned < 5 * 512 * 512 * 8
