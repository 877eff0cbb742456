"""jacrev, jacfwd and hessian, against derivatives worked out by hand."""

import numpy as np
import pytest
from helpers import assert_close, assert_equal, is_native, on, random

import xpgrad as xg
from xpgrad import nn, xp


@pytest.fixture(params=[xg.jacrev, xg.jacfwd])
def jacobian(request):
    return request.param


def test_blocks_have_the_axes_of_the_result_first(jacobian, device, maybe_jit):
    def f(p, scale):
        return {"y": p["a"] @ p["x"] * scale, "n": xp.argmax(p["x"]), "one": xp.ones(1)}, scale * 2

    a, x = random(2, 3), random(3, seed=1)
    p = xg.to_device({"a": a, "x": x, "none": np.ones(0)}, device)
    blocks, aux = maybe_jit(jacobian(f, (0, 1), has_aux=True))(p, 2.0)
    by_p, by_scale = blocks["y"]
    assert is_native(by_scale, device)
    assert_close(by_p["a"], 2 * np.eye(2)[:, :, None] * x)
    assert_close(by_p["x"], 2 * a)
    assert_equal(by_p["none"], np.ones((2, 0)))
    assert_close(by_scale, a @ x)
    assert_equal(blocks["one"][0]["x"], np.zeros((1, 3)))
    assert (blocks["n"], aux) == (None, 4)


def test_the_function_runs_once(jacobian, device, maybe_jit):
    kept = xg.to_device(nn.State(np.zeros(3)), device)

    def f(x):
        y = x * xg.random.uniform(xg.random.next_key(), (3,), x.dtype)
        kept.value += y
        return y

    found = maybe_jit(jacobian(f))(on(device, np.ones(3)))
    assert_equal(found, np.diag(xg.to_numpy(kept)))


def test_that_of_a_model_is_a_model(jacobian):
    found = jacobian(lambda model: model(np.array([2.0, 3.0])))(nn.Linear(2, 2))
    assert_equal(found.weight.value, np.eye(2)[:, :, None] * [2, 3])
    assert found.bias.dtype == np.float32


def test_results_may_be_complex_but_not_arguments(jacobian):
    x = np.array([0.5, 1.0])
    assert_close(jacobian(lambda x: xp.exp(1j * x))(x), np.diag(1j * np.exp(1j * x)))
    with pytest.raises(TypeError, match="real input"):
        jacobian(xp.sin)(x * 1j)


def test_hessian_under_vmap(device, maybe_jit):
    f = xg.hessian(lambda x, y: (x[0] ** 2 * x[1] * y, y), has_aux=True)
    found, aux = maybe_jit(xg.vmap(f))(on(device, [[1.0, 2.0], [3.0, 4.0]]), on(device, [1.0, 2.0]))
    assert_equal(found, [[[4, 2], [2, 0]], [[16, 12], [12, 0]]])
    assert_equal(aux, [1, 2])
