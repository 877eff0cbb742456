"""What `jit` keeps, in memory and on disk, and what it says about itself."""

import gc
import os
import re
import subprocess
import sys
import warnings
import weakref

import numpy as np
import pytest
from jitting import listed, on

import xpgrad as xg
from xpgrad import nn, optim, xp
from xpgrad.graph import Node


def step(model, opt, x):
    opt.update(model, xg.grad(lambda model: model(x).sum())(model))


def make(device, layers=1):
    model = xg.to_device(nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))), device)
    return model, optim.Optimizer(model, optim.sgd(0.1)), on(device, [[1, 2]], np.float32)


def with_attribute(n):
    model = nn.Module()
    model.epoch = n
    return model


@pytest.mark.parametrize(
    ("call", "culprit"),
    [
        (lambda f, n: f(np.ones(1), n), "second"),
        (lambda f, n: f(np.ones(n), 0), "first"),
        (lambda f, n: f(0, second={"size": n}), "second.size"),
        (lambda f, n: f(with_attribute(n), 0), "first.epoch"),
    ],
)
def test_repeated_retracing_warns_once_and_names_the_argument(call, culprit):
    f = xg.jit(lambda first, second: None)
    with pytest.warns(UserWarning, match=f"the argument '{culprit}' changed") as caught:
        for n in range(25):
            call(f, n)
    assert [warning.filename for warning in caught] == [__file__]


def test_retracing_for_a_closed_over_module_warns():
    model = nn.Module()
    f = xg.jit(lambda: model.epoch)
    with pytest.warns(UserWarning, match=r"model\.epoch changed"):
        for model.epoch in range(12):
            assert f() == model.epoch


def test_memory_stays_flat_over_many_shapes():
    f = xg.jit(lambda x: x + 1)

    def nodes_after(sizes):
        for size in sizes:
            assert listed(f(on("strict", np.zeros(size)))) == [1] * size
        gc.collect()
        return sum(type(x) is Node for x in gc.get_objects())

    with warnings.catch_warnings(action="ignore"):
        assert nodes_after(range(200)) >= nodes_after(range(200, 400))


def test_memory_stays_flat_over_many_models(compiled_device):
    jitted = xg.jit(step)

    def objects_after(count):
        for _ in range(count):
            jitted(*make(compiled_device))
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(5)
    assert objects_after(60) - before < 60


def test_a_dropped_model_and_its_arguments_are_freed(device):
    jitted = xg.jit(lambda model, opt, x: (step(model, opt, x), model))
    for _ in range(2):
        model, opt, x = make(device)
        jitted(model, opt, x), jitted(model, opt, x)
        things = [model, opt, model[0], model[0].weight, model[0].weight._value.data, x]
        alive = [weakref.ref(thing) for thing in things]
        del model, opt, x, things
        gc.collect()
        assert [ref() for ref in alive] == [None] * len(alive)


def test_a_closed_over_model_is_freed_once_another_takes_its_name(device):
    model, _, x = make(device)
    f = xg.jit(lambda x: model(x))
    f(x)
    alive = weakref.ref(model[0].weight)
    model = make(device)[0]
    f(x)
    gc.collect()
    assert alive() is None


def python_calls(f):
    events = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        f()
    finally:
        sys.setprofile(None)
    return events.count("call")


@pytest.mark.parametrize("closed_over", [False, True])
def test_the_cost_of_a_repeated_call_does_not_grow_with_the_model(closed_over):
    def cost(layers):
        model, opt, x = make("cpu", layers)
        f = xg.jit(lambda x: step(model, opt, x)) if closed_over else xg.jit(step)
        arguments = (x,) if closed_over else (model, opt, x)
        f(*arguments), f(*arguments)
        gc.collect()
        return python_calls(lambda: f(*arguments))

    assert cost(6) == cost(1) < 40


def test_explain_tells_what_would_run_and_runs_nothing(compiled_device):
    traces, count = [], nn.State(on(compiled_device, 0))

    @xg.jit
    def f(x, scale):
        traces.append(None)
        count.value = count + 1
        return xp.sqrt(x @ x) * scale

    x, scale = on(compiled_device, np.ones((256, 256)), np.float32), on(compiled_device, [2])
    text = f.explain(x, scale=scale)
    for pattern in [
        r"\d+ kernels",
        "sqrt",
        "matmul over|library call: matmul",
        r"[\d,]+ bytes planned",
        r"1 promotions from float32 to float64\n  \[256, 256\] at test_jit_caches\.py:\d+",
    ]:
        assert re.search(pattern, text), text
    assert listed(count) == 0
    f(x, scale=scale)
    assert (listed(count), len(traces)) == (1, 2)


def test_dead_and_repeated_work_is_removed():
    f = xg.jit(lambda x: (xp.cos(x), xp.sin(x) + xp.sin(x))[1])
    assert f.explain(on("strict", [1])).count("sin") == 1
    assert "cos" not in f.explain(on("strict", [1]))


def test_an_override_holds_while_it_lasts(device):
    state, x = nn.State(on(device, [0])), on(device, [3])

    @xg.jit
    def f(x):
        state.value = state + xp.exp(x - 3)
        return xp.exp(x - 3) + 1, float(xp.exp(xp.zeros(())))

    def results():
        array, constant = f(x)
        return listed(array), constant, listed(state)

    assert results() == ([2], 1, [1])
    with xg.device_of(x).backend.override("exp", lambda x: x + 10):
        assert results() == ([11], 10, [11])
        assert results() == ([11], 10, [21])
    assert results() == ([2], 1, [22])


def test_an_override_that_raises_commits_nothing(device):
    def broken(x):
        raise ArithmeticError("mine")

    state, x = nn.State(on(device, [0])), on(device, [3])

    @xg.jit
    def f(x):
        state.value = state + 1
        return xp.exp(x)

    with xg.device_of(x).backend.override("exp", broken), pytest.raises(ArithmeticError):
        f(x)
    assert listed(state) == [0]


def run_script(script, cache):
    environment = os.environ | {"XPGRAD_CACHE_DIR": str(cache)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done


def cubic(device):
    """A script, since a process keeps the code that it has loaded once."""
    return (
        "import numpy as np, xpgrad as xg\n"
        f"x = xg.to_device(np.arange(3.0), {device!r})\n"
        "assert xg.to_numpy(xg.jit(lambda x: x * x * x + 1)(x)).tolist() == [1, 2, 9]"
    )


def test_kernels_on_disk_are_reused_and_mended_when_damaged(compiled_device, tmp_path):
    def files():
        return {path: (path.stat().st_ino, path.stat().st_size) for path in tmp_path.iterdir()}

    run_script(cubic(compiled_device), tmp_path)
    first = files()
    assert first
    run_script(cubic(compiled_device), tmp_path)
    assert files() == first
    for path, (_, size) in first.items():
        os.truncate(path, size // 2)
    run_script(cubic(compiled_device), tmp_path)
    assert all(files()[path][1] > size // 2 for path, (_, size) in first.items())


def test_a_cache_that_cannot_be_written_does_no_harm(compiled_device, tmp_path):
    # Permissions would not stop root, but a file in the way stops anyone.
    (tmp_path / "file").touch()
    assert not run_script(cubic(compiled_device), tmp_path / "file" / "cache").stderr


def test_where_llvmlite_has_no_wheel_it_gives_the_same_answer(tmp_path):
    script = f"import sys; sys.modules['llvmlite'] = None\n{cubic('cpu')}"
    assert not run_script(script, tmp_path).stderr
