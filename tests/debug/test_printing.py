"""`xg.debug.print` and `xg.debug.callback`: once each time they are reached, and in order."""

from types import SimpleNamespace

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, xp


@pytest.fixture
def log():
    seen = []

    def note(label, x=None):
        xg.debug.callback(lambda x: seen.append((label, None if x is None else x.tolist())), x)

    note.seen = seen
    return note


def test_print_formats_arrays_numbers_and_trees(maybe_jit, device, capsys):
    def f(x, rate):
        xg.debug.print("{} {rate:.2f} {!r} {n} {[a]}", x, "text", {"a": x[0]}, rate=rate, n=3)

    g = maybe_jit(f)
    for _ in range(3):
        g(xg.to_device(np.arange(2.0), device), 0.5)
    assert capsys.readouterr().out == "[0. 1.] 0.50 'text' 3 0.0\n" * 3


def test_calls_keep_the_order_of_the_program(log, looping, compiled_device):
    def step(x):
        log("step", x)
        return xg.cond(x > 2, lambda: log("large") or x + 4, lambda: 2 * x)

    def f(x):
        log("slow", xp.sum(xp.ones(10_000) * x))
        log("same")
        log("same")
        log("end", xg.while_loop(lambda x: x < 5, step, x))
        log("quick", x)

    looping(f)(xg.to_device(np.asarray(2.0), compiled_device))
    assert log.seen == [
        *[("slow", 20_000), ("same", None), ("same", None)],
        *[("step", 2), ("step", 4), ("large", None), ("end", 8), ("quick", 2)],
    ]


WRAPPERS = {
    "scan": lambda f, x: xg.scan(lambda x, _: (f(x), None), x, length=2)[0],
    "while_loop": lambda f, x: xg.while_loop(lambda x: x < 10, f, x),
    "cond": lambda f, x: f(xg.cond(x > 0, f, xp.sin, x)),
    "checkpoint": lambda f, x: xg.checkpoint(lambda x: xg.fori_loop(0, 2, lambda i, x: f(x), x))(x),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_backward_pass_has_its_own_calls_and_repeats_none(name, log, looping):
    @xg.custom_vjp
    def watched(x):
        return x

    watched.defvjp(lambda x: (x, None), lambda _, g: (log("back", g) or g,))

    def f(x):
        log("forth", x)
        return watched(x) ** 2

    assert looping(xg.grad(lambda x: WRAPPERS[name](f, x)))(np.asarray(2.0)) == 32
    assert log.seen == [("forth", 2), ("forth", 4), ("back", 8), ("back", 32)]


def test_under_vmap_only_the_active_elements_call(log, looping):
    def f(x):
        log("once")
        x = xg.while_loop(lambda x: x < 3, lambda x: log("step", x) or x + 1, x)
        xg.cond(x > 3, lambda: log("past", x), lambda: None)
        log("end", x)

    looping(xg.vmap(f))(np.array([1, 7, 2]))
    assert log.seen == [
        *[("once", None), ("step", 1), ("step", 2), ("step", 2), ("past", 7)],
        *[("end", 3), ("end", 7), ("end", 3)],
    ]


def test_nothing_is_called_after_an_error(log, looping):
    def f(table):
        log("start")
        log("end", xg.fori_loop(0, 9, lambda i, x: log("step", x) or table[x], xp.asarray(0)))

    with pytest.raises(IndexError, match="Index 5"):
        looping(f)(xp.asarray([1, 5]))
    assert log.seen == [("start", None), ("step", 0), ("step", 1), ("step", 5)]


class Recorder:
    def __init__(self):
        self.seen = []

    def note(self, x):
        self.seen.append(x)


@pytest.mark.parametrize("is_builtin", [True, False])
def test_what_a_callback_changes_is_no_reason_to_trace_again(is_builtin):
    box, traces = SimpleNamespace(recorder=Recorder()), []

    def step(i, x):
        if is_builtin:
            xg.debug.callback(box.recorder.seen.append, x)
        else:
            xg.debug.callback(box.recorder.note, x)
        return x

    f = xg.jit(lambda x: traces.append(None) or xg.fori_loop(0, 2, step, x))
    for _ in range(6):
        f(np.ones(()))
    first, box.recorder = box.recorder, Recorder()
    assert (len(first.seen), len(traces)) == (12, 2)
    f(np.ones(()))
    assert (len(first.seen), len(box.recorder.seen)) == (12, 2)


def test_a_callback_that_raises_changes_no_cell(looping):
    def step(i, cell):
        cell.value += 1
        xg.debug.callback(lambda x: 1 / int(x - 2), cell)
        return cell

    cell = nn.State(np.zeros(()))
    with pytest.raises(ZeroDivisionError):
        looping(lambda cell: xg.fori_loop(0, 3, step, cell))(cell)
    assert cell.value == 0


@pytest.mark.parametrize(
    ("error", "arguments"), [(TypeError, [np.ones(2)]), (ValueError, ["x is", np.ones(2)])]
)
def test_print_refuses_to_be_used_as_the_builtin_is(error, arguments):
    with pytest.raises(error, match=r"Write xg\.debug\.print"):
        xg.debug.print(*arguments)


def test_explain_names_the_host_call_and_its_line():
    text = xg.jit(lambda x: xg.debug.print("{}", x)).explain(np.ones(2))
    assert "host call: effect, since it prints, or is a callback (test_printing.py:" in text
