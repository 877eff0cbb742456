"""The engine on PyTorch's and JAX's arrays. `xpgrad conformance --devices torch jax` does more."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_close, assert_equal, assert_state, is_native, on, random, state

import xpgrad as xg
from xpgrad import nn, optim, xp
from xpgrad_conformance import runner


@pytest.fixture(params=["torch", "jax"])
def library(request):
    request.getfixturevalue(request.param)
    return request.param


def squares(x):
    return xp.sum(x * x)


def test_neither_is_imported_unless_asked_for():
    code = """
import sys, numpy, xpgrad as xg
xg.jit(xg.grad(xg.xp.sum))(xg.to_device(numpy.ones(2), "strict")), xg.devices()
assert not {"torch", "jax"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_a_library_that_is_not_installed_is_named(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(xg.DeviceError, match=f"pip install {name}"):
        xg.to_device((), f"{name}:cuda:7")


def test_names_and_device_objects(library):
    x = on(library.upper(), [1.0])
    found = xg.device_of(x)
    assert type(x).__module__.startswith(library)
    assert str(found) == library
    assert found is xg.device_of(on(x.device, 1.0)) is pickle.loads(pickle.dumps(found))
    assert found not in xg.devices()
    for place in ["", "abacus", "cuda:99"]:
        with pytest.raises(xg.DeviceError):
            xg.to_device((), f"{library}:{place}")


def test_native_in_native_out_with_writes_and_negative_steps(library, maybe_jit):
    def f(x):
        y = x[::-1] * x
        y[::-2] += x[:2]
        y[[0, 0]] = x[1:3] ** 2
        return squares(y)

    host = random(4)
    x = on(library, host)
    gradient = maybe_jit(xg.grad(f))(x)
    assert is_native(gradient, library)
    assert_close(gradient, xg.grad(f)(host))
    assert_equal(x, host)


def test_a_closed_over_array_mixes_on_either_side(library):
    w = on(library, [2.0, 3.0])
    assert_equal(xg.grad(lambda x: xp.sum(w * x + x * w) + w @ x)(w), [6, 9])


def test_host_arrays_and_bad_indices_are_refused(library, maybe_jit):
    x = on(library, [1.0, 2.0])
    with pytest.raises(xg.DeviceMismatchError, match=library):
        maybe_jit(lambda a, b: xp.add(a, b))(x, np.ones(2))
    with pytest.raises(IndexError, match=r"2 .* size 2"):
        maybe_jit(lambda x, i: xp.take(x, i))(x, on(library, [2]))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "bfloat16", ">f8", "complex64"])
@pytest.mark.parametrize("key", [np.s_[::-1, ::2], np.s_[1, 1, ...], np.s_[:0]])
def test_a_round_trip_is_exact_and_shares_nothing(library, dtype, key):
    host = np.arange(6).reshape(2, 3).astype(dtype)[key]
    expected, there = host.copy(), xg.to_device(host, library)
    host[...] = 0
    xg.to_numpy(there)[...] = 0
    assert xg.to_numpy(there).dtype.name == host.dtype.name
    assert_equal(there, expected)


def test_a_model_trains_as_on_the_cpu(library, maybe_jit):
    def trained(device):
        @maybe_jit
        def step(model, opt, x, y):
            opt.update(model, xg.grad(lambda m: nn.cross_entropy(m(x), y))(model))

        xg.seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
        args = model, optim.Optimizer(model, optim.adam(0.1)), random(2, 2), np.array([0, 1])
        args = xg.to_device(args, device)
        for _ in range(3):
            step(*args)
        return args[0]

    assert_state(trained(library), state(trained("cpu")), 1e-5)


#: Where these libraries differ from NumPy, and a little of everything else.
SAMPLE = [
    "xp.floor_divide[int8-extremes]",
    "xp.remainder[int64-extremes]",
    "xp.remainder[float64-extremes]",
    "xp.pow[int32]",
    "xp.max[lone-nan-in-rows]",
    "half-product[bfloat16-matrices]",
    "complex-from-parts[infinite]",
    "indefinite-cholesky[float64]",
    "singular-solve[float64]",
    "repeated-writes[float64]",
]


@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_of_the_conformance_suite(library, name):
    (result,) = runner.run(runner.select(f"/{name}"), [library])
    assert result.status == "passed", result.problems


def test_torch_tensors_that_require_grad_are_accepted(torch, maybe_jit):
    x = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    gradient = maybe_jit(xg.grad(lambda y: squares(y * x)))(x * 1)
    assert x.grad is None
    assert_equal(gradient, [2, 16])
    assert_equal(x, [1, 2])


def test_torch_views_that_conjugate_lazily(torch):
    z = torch.tensor([1 + 2j])
    assert_equal(z.conj(), [1 - 2j])
    assert_equal(z.conj().imag, [-2])
    assert_equal(xg.jit(xp.conj)(z).numpy(), [1 - 2j])


def test_torch_autocast_narrows_nothing(torch):
    x = torch.full((2, 2), 257.0)
    with torch.autocast("cpu"):
        assert_equal(xp.matmul(x, torch.eye(2)), x)


def test_torch_refuses_what_it_cannot_compute_with(torch):
    with pytest.raises(TypeError, match="uint32"):
        on("torch", [1], np.uint32)
    with pytest.raises(TypeError, match="uint64"):
        xp.astype(torch.ones(1), xp.uint64)
    with pytest.raises(TypeError, match="uint16"):
        xp.asarray(torch.ones(1, dtype=torch.uint16))
    with pytest.raises(TypeError, match="to_dense"):
        xp.asarray(torch.eye(2).to_sparse())


def test_jax_without_x64_raises_with_the_way_out(jax, maybe_jit):
    gradient, x = maybe_jit(xg.grad(squares)), on("jax", [1.0])
    gradient(x)
    jax.config.update("jax_enable_x64", False)
    for call in [lambda: on("jax", [1.0]), lambda: gradient(x), lambda: xp.ones(1, device="jax")]:
        with pytest.raises(TypeError, match="jax_enable_x64"):
            call()


def test_jax_transforms_are_refused(jax):
    with pytest.raises(xg.TraceError, match=r"xg\.jit"):
        jax.jit(xg.grad(squares))(jax.numpy.ones(1))


def test_jax_arrays_may_be_deleted_by_their_owner(jax):
    x = on("jax", [1.0])
    cell = nn.State(x)
    x.delete()
    cell.value.delete()
    assert_equal(cell, [1])


def test_a_dtype_of_another_library_is_refused_with_the_way_out():
    with pytest.raises(TypeError, match=r"(?s)got torch\.float32.*xp\.asarray\(x\)\.dtype"):
        xg.xp.zeros(2, dtype=pytest.importorskip("torch").float32)
