"""Jitted steps equal eager ones, whatever happens to the model between them."""

import copy
import dataclasses
import types

import numpy as np
import pytest
from jitting import assert_close, batch, listed, make, on, step
from numpy.testing import assert_array_equal

import xpgrad as xg
from xpgrad import nn, optim, xp


@pytest.fixture(params=["passed", "closed over"])
def jit_over(request):
    """Jits `f` with its first arguments fixed, in either way that it can reach them."""

    def jit_over(f, *first):
        if request.param == "closed over":
            return xg.jit(lambda *rest: f(*first, *rest))
        jitted = xg.jit(f)
        return lambda *rest: jitted(*first, *rest)

    return jit_over


def assign(model, opt):
    model.layers[0].bias.value = on(xg.device_of(model), [1, 2, 3])
    model.layers[0].weight[0] = 0.5
    model.mean -= 1


def load(model, opt):
    xg.load_state_dict(model, {name: x * 0.5 for name, x in xg.state_dict(model).items()})


def replace_cell(model, opt):
    model.layers[0].bias = nn.Param(on(xg.device_of(model), [3, 2, 1]))


def replace_layer(model, opt):
    model.layers[0] = xg.tree.map(lambda p: -p, model.layers[0])


def write_bare_array(model, opt):
    model.mask[0] = 0.25


CHANGES = {
    "assign": assign,
    "load": load,
    "lr": lambda model, opt: setattr(opt, "lr", 0.3),
    "eval": lambda model, opt: model.eval(),
    "freeze": lambda model, opt: nn.freeze(model.layers),
    "train": lambda model, opt: model.train(),
    "unfreeze": lambda model, opt: nn.unfreeze(model),
    "eager step": lambda model, opt: step(model, opt, *batch(xg.device_of(model), 99)),
    "attribute": lambda model, opt: setattr(model, "gain", 2.0),
    "nested attribute": lambda model, opt: setattr(model.options, "shift", 0.5),
    "replace cell": replace_cell,
    "replace layer": replace_layer,
    "write bare array": write_bare_array,
    "replace bare array": lambda model, opt: setattr(model, "mask", model.mask + 1),
}


@pytest.mark.parametrize(
    "changes",
    [
        ["assign", "load", "lr", "eager step", "write bare array", "replace bare array"],
        ["eval", "freeze", "train", "unfreeze", "eval", "train"],
        ["attribute", "nested attribute", "replace cell", "replace layer"],
    ],
    ids=["numbers", "modes", "structure"],
)
def test_a_change_takes_effect_in_the_next_step(device, jit_over, changes):
    ours, eager = make(device), make(device)
    jitted = jit_over(step, *ours)
    for number, name in enumerate(["nothing", *changes]):
        for pair in (ours, eager):
            CHANGES.get(name, lambda *_: None)(*pair)
        for _ in range(2):
            data = batch(device, number)
            assert_close({name: jitted(*data)}, {name: step(*eager, *data)})
        assert_close({name: ours}, {name: eager})


def test_many_adam_steps_on_a_schedule_equal_eager_ones(device, jit_over):
    model = make(device)[0]
    ours = model, optim.Optimizer(model, optim.adam(lambda step: 0.1 / (1 + step)))
    eager, jitted = copy.deepcopy(ours), jit_over(step, *ours)
    for number in range(12):
        if number == 8:
            ours[1].lr = eager[1].lr = 0.02
        assert_close(jitted(*batch(device, number)), step(*eager, *batch(device, number)))
        assert ours[1].lr == pytest.approx(eager[1].lr, rel=1e-15)
    assert_close(ours, eager)


def test_changing_numbers_or_returning_to_a_mode_does_not_retrace(device, jit_over):
    traces = []
    model, opt = make(device)
    jitted = jit_over(lambda *args: (traces.append(None), step(*args)), model, opt)
    for name in ["assign", "lr", "eager step", "eval", "train", "eval", "train"]:
        CHANGES[name](model, opt)
        jitted(*batch(device))
    xg.load_state_dict(model.layers, xg.state_dict(make(device, 1)[0].layers))
    jitted(*batch(device))
    assert len(traces) == 4


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.layers.append(copy.deepcopy(model.layers[0])),
        lambda model: model.layers.clear(),
        lambda model: model.heads.update(other=model.heads["main"]),
        lambda model: model.heads.update(main=xg.tree.map(lambda p: -p, model.heads["main"])),
    ],
    ids=["append", "clear", "add key", "replace value"],
)
def test_lists_and_dicts_changed_in_place(device, jit_over, change):
    model, x = make(device)[0].eval(), batch(device)[0]
    jitted = jit_over(lambda model, x: model(x), model)
    jitted(x), jitted(x)
    change(model)
    assert_close(jitted(x), model(x))


def test_a_sequential_changed_in_place(device, jit_over):
    model, x = nn.Sequential(nn.ReLU()), on(device, [-1, 1])
    jitted = jit_over(lambda model, x: model(x), model)
    assert listed(jitted(x)) == [0, 1]
    model.append(xp.negative)
    assert listed(jitted(x)) == [0, -1]
    model[0] = xp.abs
    assert listed(jitted(x)) == [-1, -1]


def test_a_dataclass_in_a_module_changed_in_place(jit_over):
    model = nn.Module()
    model.config = dataclasses.make_dataclass("Config", ["factor"])(2)
    jitted = jit_over(lambda model, x: x * model.config.factor, model)
    for model.config.factor in [2, 3, 0.0, -0.0]:
        assert repr(jitted(np.array(1.0)).item()) == repr(float(model.config.factor))


@pytest.mark.parametrize("wrap", [lambda x: x, xp.asarray], ids=["native", "Array"])
def test_a_bare_array_with_nan_is_tracked_without_needless_traces(device, jit_over, wrap):
    model, traces = nn.Module(), []
    model.table = wrap(on(device, [1, np.nan]))
    jitted = jit_over(lambda model: (traces.append(None), xp.add(model.table, 1))[1], model)
    for _ in range(3):
        assert_array_equal(xg.to_numpy(jitted()), [2, np.nan])
    assert len(traces) == 2
    model.table[0] = 5
    assert_array_equal(xg.to_numpy(jitted()), [6, np.nan])


def test_a_bare_array_reshaped_in_place(jit_over):
    model = nn.Module()
    model.table = np.arange(4.0)
    jitted = jit_over(lambda model: xp.add(model.table, 1), model)
    jitted(), jitted()
    model.table.resize((2, 2), refcheck=False)
    assert listed(jitted()) == [[1, 2], [3, 4]]


def test_models_of_one_structure_share_a_trace_and_nothing_else(device):
    traces = []
    jitted = xg.jit(lambda *args: (traces.append(None), step(*args))[1])
    options = types.SimpleNamespace(shift=0.5)
    ours, eager = ([make(device, seed, options) for seed in range(3)] for _ in range(2))
    for number, which in enumerate([0, 1, 0, 2, 1, 1, 0]):
        data = batch(device, number)
        assert_close(jitted(*ours[which], *data), step(*eager[which], *data))
    assert_close(ours, eager)
    assert len(traces) == 2


def test_a_new_model_at_the_address_of_a_dead_one(device):
    read = xg.jit(lambda model: model.weight * 1)
    for n in range(20):
        model = nn.Module()
        model.weight = nn.Param(on(device, n))
        assert listed(read(model)) == n
        del model


def test_several_jitted_functions_over_the_same_cells(device):
    state = nn.State(on(device, 1))

    def add(cell, n):
        cell += n

    def triple():
        state.value = state * 3

    add, triple, read = xg.jit(add), xg.jit(triple), xg.jit(lambda: state + 0)
    wanted = 1
    for n in [1.0, 2.0, 3.0]:
        add(state, n), triple()
        state.value = state.value - 1
        wanted = (wanted + n) * 3 - 1
        assert listed(read()) == listed(state) == wanted


def test_cells_swap_and_reads_see_earlier_writes(device, jit_over):
    def swap(a, b):
        before = a.value
        a.value, b.value = b.value, a.value
        b[0] = 0
        return before, a + b

    a, b = nn.State(on(device, [1, 2])), nn.State(on(device, [30, 40]))
    jitted = jit_over(swap, a, b)
    assert [listed(x) for x in jitted()] == [[1, 2], [30, 42]]
    assert [listed(x) for x in jitted()] == [[30, 40], [0, 42]]
    assert (listed(a), listed(b)) == ([0, 2], [0, 40])


def test_a_cell_does_not_alias_the_argument_or_result_that_it_took(device):
    @xg.jit
    def keep(cell, x):
        cell.value = x
        return cell.value

    cell, x = nn.State(on(device, [0])), on(device, [1])
    result = keep(cell, x)
    x[0] = result[0] = 9
    assert listed(cell) == [1]


def test_what_was_read_from_a_cell_is_never_overwritten(device, jit_over):
    model, opt = make(device)
    jitted, weight = jit_over(step, model, opt), model.layers[0].weight
    jitted(*batch(device))
    before = np.array(xg.to_numpy(weight))
    _, pullback = xg.vjp(lambda x: x * weight, on(device, np.ones((3, 3))))
    snapshots = [
        weight.value,
        xp.asarray(weight),
        weight[:],
        xg.state_dict(model)["layers.0.weight"],
        copy.deepcopy(weight),
        xg.to_device(weight, device),
        xg.stop_gradient(weight),
        nn.State(weight),
    ]
    jitted(*batch(device))
    assert not np.array_equal(xg.to_numpy(weight), before)
    for snapshot in [*snapshots, *pullback(on(device, np.ones((3, 3))))]:
        assert_array_equal(xg.to_numpy(snapshot), before)


def test_a_copy_made_before_the_first_step_is_left_alone(device):
    model, opt = make(device)
    clone = copy.deepcopy(model)
    xg.jit(step)(model, opt, *batch(device))
    assert_close(clone, make(device)[0])


def test_a_tie_is_one_variable(device, jit_over):
    def descend(model, opt):
        opt.update(model, xg.grad(lambda m: 2 * m.first + 3 * m.second)(model))

    model = nn.Module()
    model.first = model.second = nn.Param(on(device, 1))
    jitted = jit_over(descend, model, optim.Optimizer(model, optim.sgd(0.1)))
    jitted(), jitted()
    assert model.first is model.second
    assert listed(model.first) == pytest.approx(0, abs=1e-15)


def test_tied_and_untied_arguments_do_not_share_a_trace(device):
    @xg.jit
    def f(a, b):
        a += 1
        return b * 1

    a, b = nn.State(on(device, 0)), nn.State(on(device, 10))
    calls = [(a, b), (a, a), (b, a), (a, a), (a, b)]
    assert [listed(f(*cells)) for cells in calls] == [10, 2, 2, 3, 11]


def test_a_model_beside_its_own_parts(device):
    f = xg.jit(lambda layer, model, bias, x, again: model.mean + bias + again(layer(x)))
    for seed in [0, 1, 0]:
        model, x = make(device, seed)[0], batch(device, seed)[0]
        arguments = model.layers[0], model, model.layers[0].bias, x, model.layers[0]
        assert_close(f(*arguments), f.__wrapped__(*arguments))


@pytest.mark.parametrize("order", [[0, 1, 0, 1], [1, 0, 1, 0]])
def test_a_model_that_is_both_argument_and_closure(device, order):
    def run(transform):
        pairs = [make(device, seed) for seed in range(2)]
        teacher = pairs[0][0]

        @transform
        def distil(model, opt, x):
            opt.update(model, xg.grad(lambda m: (m(x) * teacher(2 * x)).sum())(model))
            return teacher(x)

        return pairs, [distil(*pairs[which], batch(device)[0]) for which in order]

    assert_close(run(xg.jit), run(lambda f: f))


def test_a_frozen_bare_cell_has_no_gradient(device, jit_over):
    weight = nn.Param(on(device, 3))
    gradient = jit_over(xg.grad(lambda w: w * w), weight)
    assert listed(gradient()) == 6
    nn.freeze(weight)
    assert gradient() is None


def test_the_rate_may_be_set_inside(device):
    @xg.jit
    def decay(opt, factor):
        opt.lr = opt.lr * factor

    opt = make(device)[1]
    decay(opt, 0.5), decay(opt, 0.25)
    assert opt.lr == 0.1 * 0.125
