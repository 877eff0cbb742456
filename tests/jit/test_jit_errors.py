"""What `jit` refuses, so as never to differ silently, and what a failed call leaves behind."""

import inspect
import random

import numpy as np
import pytest
from jitting import listed, on
from numpy.testing import assert_array_equal

import xpgrad as xg
from xpgrad import nn, optim, xp


def line_of(f):
    return f"test_jit_errors.py:{inspect.getsourcelines(f)[1]}"


@pytest.mark.parametrize(
    "f",
    [
        lambda x, s: x if x.sum() > 0 else -x,
        lambda x, s: x if s > 0 else -x,
        lambda x, s: x[x > 0],
        lambda x, s: float(x[0]),
        lambda x, s: x.tolist(),
        lambda x, s: np.asarray(x),
        lambda x, s: xg.to_numpy(x),
        lambda x, s: xp.zeros(xp.argmax(x)),
        lambda x, s: xp.arange(s),
        lambda x, s: [1, 2][xp.argmax(x)],
        lambda x, s: max(s, 0.0),
    ],
)
def test_needing_traced_numbers_raises_with_the_line_and_the_way_out(device, f):
    with pytest.raises(xg.TraceError, match=r"xp\.where") as caught:
        xg.jit(f)(on(device, [1, -1]), 2.0)
    assert line_of(f) in str(caught.value)


def test_a_branch_on_a_cell_raises(device):
    count = nn.State(on(device, 0))
    with pytest.raises(xg.TraceError, match="branch"):
        xg.jit(lambda: 1 if count > 0 else 0)()


def test_branches_and_masks_on_constants_work(device):
    mask = on(device, [True, False, True], bool)
    f = xg.jit(lambda x: x[mask] if xp.ones(2).sum() > 1 else None)
    assert listed(f(on(device, [1, 2, 3]))) == [1, 3]


def test_printing_a_traced_array_shows_no_numbers():
    assert "traced" in xg.jit(lambda x: f"{x} {x.sum():.2f}")(np.ones(2))


def overwrite(x):
    x[0] = 5


def add_through_view(x):
    view = x[1:]
    view += 1
    return view


@pytest.mark.parametrize("f", [overwrite, add_through_view, lambda x: x.__imul__(2).sum()])
@pytest.mark.parametrize("wrap", [lambda x: x, xp.asarray], ids=["native", "Array"])
def test_a_write_to_an_argument_that_is_not_returned_raises(device, f, wrap):
    x = wrap(on(device, [1, 2]))
    with pytest.raises(xg.TraceError, match=r"nn\.State"):
        xg.jit(f)(x)
    assert listed(x) == [1, 2]


def test_a_lost_write_raises_under_grad_too():
    inner = xg.jit(overwrite)
    with pytest.raises(xg.TraceError, match=r"nn\.State"):
        xg.grad(lambda x: (inner(x), x.sum())[1])(np.ones(2))


def test_a_written_argument_that_is_returned_is_a_copy(device):
    f, x = xg.jit(lambda x, y: (overwrite(x), x, y)), on(device, [1, 2])
    _, written, other = f(x, x)
    assert (listed(written), listed(other), listed(x)) == ([5, 2], [1, 2], [1, 2])


@pytest.mark.parametrize(
    "write",
    [
        lambda d: d.update(new=1),
        lambda d: d["items"].append(0),
        lambda d: d["items"].__setitem__(0, d["items"][0] + 1),
        lambda d: d["items"].reverse(),
    ],
)
def test_a_write_to_a_container_must_be_returned(write):
    def make():
        return {"items": [np.array(1), np.array(2)]}

    given, wanted = make(), make()
    with pytest.raises(xg.TraceError, match="would be lost"):
        xg.jit(write)(given)
    write(wanted)
    assert xg.jit(lambda d: (write(d), d)[1])(given) == wanted
    assert given == make()


def test_a_write_to_an_array_made_outside_raises(device):
    outside = xp.asarray(on(device, [1, 2]))
    with pytest.raises(xg.TraceError, match=r"nn\.State"):
        xg.jit(lambda: overwrite(outside))()
    assert listed(outside) == [1, 2]


def test_a_write_to_a_native_array_made_outside_raises(device):
    calls, names = on(device, [0]), np.array(["not a dtype of ours"])

    @xg.jit
    def f():
        calls[0] += len(names)

    with pytest.raises(xg.TraceError, match=r"nn\.State"):
        f()


def test_a_traced_value_cannot_be_written_to_a_native_array():
    outside = np.zeros(2)
    for write in [outside.__iadd__, lambda x: outside.__setitem__(..., x)]:
        with pytest.raises(xg.TraceError):
            xg.jit(write)(np.ones(2))
    assert listed(outside) == [0, 0]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "calls", 1),
        lambda model: model.eval(),
        lambda model: nn.freeze(model),
        lambda model: model.history.append(1),
        lambda model: model.counts.__setitem__(0, model.counts[0] + 1),
    ],
    ids=["attribute", "eval", "freeze", "list", "bare array"],
)
@pytest.mark.parametrize("closed_over", [False, True])
def test_changing_a_module_inside_raises(change, closed_over):
    model = nn.Linear(1, 1)
    model.history, model.counts = [], np.zeros(1)
    with pytest.raises(xg.TraceError):
        xg.jit(lambda: change(model))() if closed_over else xg.jit(change)(model)


def test_state_made_lazily_inside_raises():
    kept = {}

    @xg.jit
    def accumulate(x):
        total = kept.setdefault("total", nn.State(xp.zeros(2)))
        total += x

    with pytest.raises(xg.TraceError, match="Make it outside"):
        accumulate(np.ones(2))


@pytest.mark.parametrize(
    "use",
    [lambda x: x + 1, xg.to_numpy, xg.jit(lambda x: x * 2), lambda x: xg.jit(lambda: x * 2)()],
)
@pytest.mark.parametrize(
    "leak", [lambda x, cell: x * 2, lambda x, cell: cell], ids=["array", "cell"]
)
def test_what_escapes_a_trace_cannot_be_used(device, use, leak):
    leaked = []
    xg.jit(lambda *args: leaked.append(leak(*args)))(on(device, 1), nn.State(on(device, 1)))
    with pytest.raises(xg.TraceError, match="outlived"):
        use(leaked[0])


@pytest.mark.parametrize("draw", [lambda: np.random.rand(), np.random.normal, random.random])
def test_drawing_from_a_global_generator_raises(draw):
    f = xg.jit(lambda x: x + draw())
    for _ in range(2):
        with pytest.raises(xg.TraceError, match="next_key"):
            f(np.ones(2))


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_drawing_from_a_generator_of_ones_own_raises(make):
    rng, model = make(0), nn.Module()
    model.rng = rng
    for f, *args in [
        (lambda: rng.random(),),
        (lambda rng: rng.random(), rng),
        (lambda: model.rng.random(),),
        (lambda model: model.rng.random(), model),
    ]:
        with pytest.raises(xg.TraceError, match="next_key"):
            xg.jit(f)(*args)


def test_drawing_in_a_forward_from_a_generator_it_closes_over_raises():
    rng = np.random.default_rng(0)

    class Noisy(nn.Module):
        def forward(self, x):
            return x + rng.random()

    model = nn.Sequential(Noisy())
    for f, *args in [(model,), (lambda model, x: model(x), model)]:
        with pytest.raises(xg.TraceError, match="next_key"):
            xg.jit(f)(*args, np.ones(2))


def test_a_generator_made_inside_gives_a_constant_as_it_does_eagerly():
    def f(x):
        return x + np.random.default_rng(0).random(2)

    assert_array_equal(xg.jit(f)(np.zeros(2)), f(np.zeros(2)))


def test_iterating_a_loader_raises():
    loader = xg.DataLoader(np.arange(4.0), batch_size=2)
    batches = iter(loader)
    for f, *args in [(lambda: sum(loader),), (sum, loader), (lambda: next(batches),)]:
        with pytest.raises(xg.TraceError, match="loader"):
            xg.jit(f)(*args)


def test_a_failed_check_commits_nothing(device, maybe_jit):
    model = xg.to_device(nn.Linear(2, 3), device)
    opt = optim.Optimizer(model, optim.adam(0.1))

    def loss(model, x, labels):
        noise = xg.random.uniform(xg.random.next_key(), x.shape)
        return nn.cross_entropy(model(x + noise), labels)

    @maybe_jit
    def step(model, opt, x, labels):
        opt.update(model, xg.grad(loss)(model, x, labels))

    def state():
        return xg.to_numpy(xg.state_dict((model, opt))), repr(xg.random.get_state())

    x, good = on(device, [[1, 2]], np.float32), on(device, [2], np.int64)
    for _ in range(2):
        before = state()
        with pytest.raises(IndexError, match="7"):
            step(model, opt, x, on(device, [7], np.int64))
        np.testing.assert_equal(state(), before)
        step(model, opt, x, good)
        assert state()[1] != before[1]
        assert not np.array_equal(state()[0]["0.weight"], before[0]["0.weight"])


def test_a_check_runs_though_nothing_uses_it_and_undoes_earlier_writes(device):
    count = nn.State(on(device, 0))

    @xg.jit
    def f(x, index):
        count.value = count + 1
        x[index]

    f(on(device, [1, 2]), np.int64(1))
    with pytest.raises(IndexError, match=r"test_jit_errors\.py"):
        f(on(device, [1, 2]), np.int64(2))
    assert listed(count) == 1


def test_an_error_while_tracing_commits_nothing_and_is_not_remembered(device):
    count, broken = nn.State(on(device, 0)), [True]

    @xg.jit
    def f():
        count.value = count + 1
        xg.random.next_key()
        if broken:
            raise KeyError("mine")

    stream = repr(xg.random.get_state())
    for _ in range(12):
        with pytest.raises(KeyError, match="mine"):
            f()
    assert (listed(count), repr(xg.random.get_state())) == (0, stream)
    broken.clear()
    f()
    assert listed(count) == 1


def test_a_host_array_for_a_model_elsewhere_names_the_parameter(other_device, maybe_jit):
    model = xg.to_device(nn.Sequential(nn.Linear(2, 2)), other_device)
    x, f = np.ones((1, 2), np.float32), maybe_jit(lambda model, x: model(x))
    f(model, xg.to_device(x, other_device))
    for call in [lambda: f(model, x), lambda: maybe_jit(model)(x)]:
        with pytest.raises(xg.DeviceMismatchError, match=r"(?s)cpu.*'0\.weight'.*to_device"):
            call()


@pytest.mark.parametrize("f", [lambda a, b: (a + 1, b + 1), lambda a, b: xg.to_device(a, b.device)])
def test_a_jitted_function_uses_one_device(other_device, f):
    with pytest.raises(xg.TraceError, match="one device"):
        xg.jit(f)(on("cpu", 1), on(other_device, 1))


def test_a_constant_may_be_moved_inside(other_device):
    table = np.array([1.0, 2.0])
    f = xg.jit(lambda x: x + xp.asarray(table, device=x.device))
    assert listed(f(on(other_device, 1))) == [2, 3]
