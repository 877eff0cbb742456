"""A thread that works for a transform gives the derivative or an error. Others are left alone."""

import asyncio
import copy
import multiprocessing
import queue
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import numpy as np
import pytest
from helpers import assert_close, assert_equal, is_native, on, random

import xpgrad as xg
from xpgrad import nn, optim, xp


@pytest.fixture
def pool():
    """A pool whose thread is older than the transform."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield pool


def in_a_new_pool(f, *args):
    with ThreadPoolExecutor(2) as pool:
        return pool.submit(f, *args).result()


def in_a_thread(f, *args):
    results = []

    def work():
        try:
            results.append(f(*args))
        except xg.TraceError:  # The caller of a plain thread would not see it either.
            results.append(0.0)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    return results[0]


@pytest.fixture
def behind_a_queue():
    """Calls a function in a pool made by hand, whose thread is older than the transform."""
    tasks, results = queue.Queue(), queue.Queue()

    def serve():
        for f, args in iter(tasks.get, None):
            try:
                results.put(f(*args))
            except xg.TraceError:
                results.put(0.0)

    def call(f, *args):
        tasks.put((f, args))
        return results.get(timeout=60)

    thread = threading.Thread(target=serve)
    thread.start()
    yield call
    tasks.put(None)
    thread.join()


@pytest.fixture(
    params=["old pool", "new pool", "thread", "nested", "ThreadPool", "asyncio", "queue"]
)
def elsewhere(request, pool, behind_a_queue):
    """Calls a function in another thread."""
    with ThreadPool(1) as other:
        yield {
            "old pool": lambda f, *args: pool.submit(f, *args).result(),
            "new pool": in_a_new_pool,
            "thread": in_a_thread,
            "nested": lambda f, *args: pool.submit(in_a_thread, f, *args).result(),
            "ThreadPool": lambda f, *args: other.starmap(f, [args])[0],
            "asyncio": lambda f, *args: asyncio.run(asyncio.to_thread(f, *args)),
            "queue": behind_a_queue,
        }[request.param]


def here(f, *args):
    return f(*args)


def refused():
    return pytest.raises(xg.TraceError, match="thread")


def model_and_input(device="cpu"):
    return xg.to_device((nn.Linear(2, 1, dtype=xp.float64), random(3, 2)), device)


def assert_trees_close(actual, expected):
    for a, b in zip(xg.tree.leaves(actual), xg.tree.leaves(expected), strict=True):
        assert_close(a, b)


def test_a_worker_calls_the_model(device, elsewhere):
    def gradient(run):
        return xg.grad(lambda m: xp.sum(run(model, x) ** 2) + xp.sum(m.weight**2))(model)

    model, x = model_and_input(device)
    assert_trees_close(gradient(elsewhere), gradient(here))
    assert is_native(elsewhere(model, x), device)


TRANSFORMS = {
    "jvp": lambda f: lambda m, x: xg.jvp(f, (m, x), (m, x)),
    "vjp": lambda f: lambda m, x: xg.vjp(f, m, x)[1](1.0),
    "jacrev": xg.jacrev,
    "jacfwd": xg.jacfwd,
    "hessian": xg.hessian,
    "vmap": lambda f: xg.vmap(f, (None, 0)),
    "vmap of grad": lambda f: xg.vmap(xg.grad(f), (None, 0)),
    "checkpoint": lambda f: xg.grad(xg.checkpoint(f)),
}
TASKS = {
    "layer": lambda m, x: m(x),
    "expression": lambda m, x: x @ m.weight.T + m.bias.value,
    "gradient": lambda m, x: xg.grad(lambda y: xp.sum(m(x * y) ** 2))(1.0),
    "copy": lambda m, x: xg.tree.map(lambda p: p * p, m)(np.ones(2)),
    "deepcopy": lambda m, x: copy.deepcopy(m)(x),
    "jit": xg.jit(lambda m, x: m(x)),
}


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_every_transform_follows_a_worker(pool, transform, task):
    def outcome(run):
        return transform(lambda m, x: xp.sum(xp.sin(run(task, m, x))))(*arguments)

    arguments = model_and_input()
    assert_trees_close(outcome(lambda *args: pool.submit(*args).result()), outcome(here))


def test_what_a_worker_reads_from_python_is_not_frozen_either(pool):
    scale, shift = np.ones(2), [0.0]
    f = xg.jit(lambda x: pool.submit(lambda: x * scale + shift[0]).result())
    for n in 0, 0, 1:
        scale[:] = shift[0] = n
        assert_equal(f(np.ones(2)), [2 * n, 2 * n])


def test_check_follows_a_worker(pool):
    model, x = model_and_input()
    report = xg.check(lambda model, x: pool.submit(model, x).result(), model, x)
    assert report
    assert "thread" in report.skipped["jit"]


def test_traced_arrays_may_go_to_a_worker(device, maybe_jit, elsewhere):
    f = maybe_jit(xg.vmap(xg.grad(lambda x: elsewhere(lambda y: x * y, x))))
    assert_equal(f(on(device, [1.0, 2.0])), [2, 4])
    assert_equal(f(on(device, [3.0, 4.0])), [6, 8])


@pytest.mark.parametrize(
    "around",
    [
        xg.jit,
        lambda f: xg.jit(xg.grad(f)),
        lambda f: xg.jit(xg.checkpoint(f)),
        lambda f: lambda m: xg.scan(lambda c, _: (c, f(m)), None, length=2),
    ],
)
def test_a_cell_is_not_frozen_into_a_graph(device, elsewhere, around):
    model, x = model_and_input(device)
    with refused():
        around(lambda m: xp.sum(elsewhere(model, x)))(model)


@pytest.mark.parametrize("task", [float, bool, xg.jit(xp.sin), lambda cell: cell.value])
def test_nor_does_it_get_there_in_another_way(pool, task):
    cell = nn.State(1.0)
    task(cell)
    with refused():
        xg.jit(lambda: pool.submit(task, cell).result())()


def test_a_jitted_function_in_a_worker_keeps_derivatives(device, elsewhere):
    def gradient(task, run):
        return xg.grad(lambda m, y: xp.sum(run(task, y)), (0, 1))(model, x)

    model, x = model_and_input(device)
    compiled = xg.jit(model)
    for _ in range(3):
        compiled(x)
    for task in [lambda y: compiled(x), xg.jit(xp.sin), lambda y: xg.jit(lambda: y * 2)()]:
        assert_trees_close(gradient(task, elsewhere), gradient(task, here))
    assert is_native(elsewhere(compiled, x), device)


def test_compiled_code_drops_no_derivative_in_a_worker_known_only_by_its_argument():
    def serve():
        with pytest.raises(xg.TraceError):
            compiled(tasks.get(timeout=60))

    def loss(model, x):
        tasks.put(x)
        server.result()
        return 0.0

    model, x = model_and_input()
    compiled, tasks = xg.jit(model), queue.SimpleQueue()
    for _ in range(3):
        compiled(xp.asarray(x))
    with ThreadPoolExecutor(1) as pool, refused():
        server = pool.submit(serve)
        xg.grad(loss)(model, x)


@pytest.mark.parametrize("kind", ["Pool", "executor"])
def test_a_process_pool_takes_no_model_that_is_being_differentiated(kind):
    def loss(model, sent):
        return xp.sum(model(x) * call(sent, x))

    (model, x), teacher = model_and_input(), nn.Linear(2, 1, dtype=xp.float64)
    spawn = multiprocessing.get_context("spawn")
    with spawn.Pool(1) if kind == "Pool" else ProcessPoolExecutor(1, spawn) as pool:
        call = {
            "Pool": lambda f, x: pool.apply(f, [x]),
            "executor": lambda f, x: pool.submit(f, x).result(),
        }[kind]
        expected = call(teacher, x).sum(0)
        assert_close(xg.grad(loss)(model, teacher).bias, expected)
        with pytest.raises(xg.TraceError, match="Pickling would drop"):
            xg.grad(loss)(model, model)
        assert_close(call(model, x), model(x))


def test_a_worker_may_train_a_model_of_its_own(pool):
    def fitted():
        w = nn.Param(0.0)
        opt = optim.Optimizer(w, optim.sgd(0.25, momentum=0.5))
        for _ in range(2):
            opt.update(w, xg.grad(lambda w: (w - 4) ** 2)(w))
        return float(w)

    assert xg.grad(lambda x: x * pool.submit(fitted).result())(1.0) == fitted() == 4


@pytest.mark.parametrize("inner", [lambda f: f, xg.jit])
def test_a_worker_writes_no_cell_from_outside(maybe_jit, elsewhere, inner):
    @inner
    def count():
        calls.value += 1

    def f(x):
        elsewhere(count)
        return x * calls

    calls = nn.State(0.0)
    count()
    with refused():
        maybe_jit(xg.grad(f))(1.0)
    assert_equal(calls, 1)


def test_a_layer_in_a_worker_sees_what_the_function_wrote(pool):
    def f(x, layer):
        model.bias.value = model.bias + 1
        return x * pool.submit(layer, np.zeros(2)).result()[0]

    model, _ = model_and_input()
    for layer in model, xg.jit(model):
        assert_close(xg.grad(f)(1.0, layer), model.bias[0])


def test_a_worker_may_not_read_back_a_dropped_derivative(pool):
    def f(x):
        cache.value = 3 * x
        return pool.submit(xp.sum, cache).result()

    cache = nn.State(0.0)
    with pytest.raises(xg.TraceError, match="stop_gradient"):
        xg.grad(f)(1.0)


def test_a_worker_draws_keys_only_where_each_is_used_once(elsewhere):
    def f(x):
        return x * elsewhere(lambda: xg.random.uniform(xg.random.next_key()))

    assert xg.grad(f)(1.0) != xg.grad(f)(1.0)
    for transformed in xg.jit(f), xg.vmap(f), lambda x: xg.scan(lambda c, y: (c, f(y)), None, x):
        with refused():
            transformed(np.ones(2))


def test_any_other_worker_is_known_by_its_arrays():
    model, x = model_and_input()
    tasks, results = queue.SimpleQueue(), queue.SimpleQueue()
    worker = threading.Thread(target=lambda: results.put(model(tasks.get(timeout=60))))
    worker.start()

    def loss(model, x):
        tasks.put(x)
        return xp.sum(results.get(timeout=60))

    assert_close(xg.grad(loss)(model, x).weight, x.sum(0, keepdims=True))
    worker.join()


@pytest.mark.parametrize("serving", [lambda f: f, xg.jit])
def test_an_independent_thread_serves_the_model_meanwhile(device, maybe_jit, pool, serving):
    model, x = model_and_input(device)
    requests, inside, served = nn.State(0), threading.Event(), threading.Event()

    def serve():
        assert inside.wait(60)
        try:
            requests.value += 1
            xg.random.next_key()
            return serving(model)(x), xg.grad(lambda m: xp.sum(m(x)))(model).bias.value
        finally:
            served.set()

    def loss(model):
        inside.set()
        assert served.wait(60)
        return 2 * xp.sum(model(x))

    server = pool.submit(serve)
    assert_close(maybe_jit(xg.grad(loss))(model).bias, [6])
    assert all(is_native(result, device) for result in server.result())
    assert_trees_close(server.result(), (model(x), np.array([3])))


def test_a_thread_is_free_again_once_the_transform_has_ended():
    model, x = model_and_input()
    ended, futures = threading.Event(), []

    def later():
        assert ended.wait(60)
        model.bias += 1
        return xg.jit(model)(x)

    def loss(model):
        futures.append(pool.submit(later))
        return xp.sum(model(x))

    with ThreadPoolExecutor(1) as pool:
        xg.grad(loss)(model)
        ended.set()
    assert is_native(futures[0].result(), "cpu")
    assert_close(futures[0].result(), model(x))
