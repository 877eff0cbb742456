"""What only a real GPU can show: graphs, streams, its memory, and CuPy's settings."""

import os
import subprocess
import sys

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, optim, xp

pytestmark = pytest.mark.gpu


def training(device):
    xg.seed(0)
    rng = np.random.default_rng(0)
    model = nn.Sequential(nn.Linear(300, 200), nn.Tanh(), nn.Linear(200, 40))
    batch = rng.normal(size=(99, 300)), rng.integers(0, 40, 99)
    return xg.to_device((model, optim.Optimizer(model, optim.adam()), *batch), device)


def step(model, opt, x, y):
    value, grads = xg.value_and_grad(lambda model: nn.cross_entropy(model(x), y))(model)
    opt.update(model, grads)
    return value


def losses(device, steps):
    arguments = training(device)
    return [float(step(*arguments)) for _ in range(steps)]


def test_a_whole_step_is_one_graph(monkeypatch):
    import cupy

    from xpgrad_cupy.device import driver

    launched, replay = [], cupy.cuda.runtime.graphLaunch
    monkeypatch.setattr(cupy.cuda.runtime, "graphLaunch", lambda *x: launched.append(replay(*x)))
    compiled, arguments = xg.jit(step), training("gpu")
    got = [compiled(*arguments) for _ in range(2)]
    launched.clear()
    monkeypatch.delattr(driver.CudaFunction, "launch")
    got += [compiled(*arguments) for _ in range(3)]
    assert len(launched) == 3
    np.testing.assert_allclose(xg.to_numpy(got), losses("cpu", 5), rtol=1e-5)


def test_a_graph_survives_other_uses_of_the_memory_pool():
    import cupy

    compiled, (model, opt, x, y), got = xg.jit(step), training("gpu"), []
    for _ in range(6):
        got.append(compiled(model, opt, x.copy(), y.copy()))
        litter = [cupy.full(2**n, np.nan) for n in range(20) for _ in range(3)]
        del litter
        cupy.get_default_memory_pool().free_all_blocks()
    np.testing.assert_allclose(xg.to_numpy(got), losses("cpu", 6), rtol=1e-5)


def test_steps_on_different_streams_stay_in_order():
    import cupy

    compiled, arguments, got = xg.jit(step), training("gpu"), []
    xg.synchronize()
    for stream in [cupy.cuda.Stream(non_blocking=True) for _ in range(2)] * 4:
        with stream:
            got.append(compiled(*arguments))
    xg.synchronize("gpu")
    np.testing.assert_allclose(xg.to_numpy(got), losses("cpu", 8), rtol=1e-5)


def test_running_out_of_memory_changes_nothing(maybe_jit):
    class Greedy(nn.Module):
        def forward(self, count, x):
            count += 1
            return x[:, None] * x

    greedy = maybe_jit(Greedy())
    count, x = xg.to_device((nn.State(0), np.ones(2**20)), "gpu")
    with pytest.raises(MemoryError, match=r"bytes free.*8,796,093,022,208 bytes"):
        greedy(count, x)
    assert int(count) == 0
    assert float(greedy(count, x[:3]).sum()) == 9 and int(count) == 1


def test_positions_past_32_bits():
    import cupy

    x = cupy.zeros(2**31 + 1000, np.uint8)
    x[-1] = 7
    flipped, total = xg.jit(lambda x: (xp.flip(x) + 1, xp.sum(x)))(x)
    assert (int(flipped[0]), int(flipped[-1]), int(total)) == (8, 1, 7)


def test_cupy_tf32_does_not_reach_our_products():
    script = """if True:
        import numpy as np, xpgrad as xg
        a, b = xg.to_device((np.full((256, 256), 2049, "f"), np.eye(256, dtype="f")), "gpu")
        for matmul in (xg.xp.matmul, xg.jit(xg.xp.matmul)):
            assert (xg.to_numpy(matmul(a, b)) == 2049).all()
    """
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"CUPY_TF32": "1"}, check=True)


def test_a_native_device_object_names_the_gpu():
    import cupy

    moved = xg.to_device(np.ones(2), cupy.cuda.Device(0))
    assert type(moved) is cupy.ndarray and xg.device_of(moved) == "gpu:0"
