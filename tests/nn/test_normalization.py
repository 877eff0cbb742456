"""The normalisation layers, against PyTorch and at their edges."""

import numpy as np
import pytest
from helpers import assert_close, assert_equal, assert_state, on, random, state
from torch_parity import assert_function_matches, assert_layer_matches, state_of, torch, twins

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.ops.normalization import standardize_p


@pytest.mark.parametrize(
    ("name", "args", "options", "shape"),
    [
        ("LayerNorm", [4], {}, (2, 3, 4)),
        ("LayerNorm", [(3, 4)], {"eps": 0.1, "bias": False}, (2, 3, 4)),
        ("LayerNorm", [4], {"elementwise_affine": False}, (4,)),
        ("RMSNorm", [4], {}, (3, 4)),
        ("RMSNorm", [(3, 4)], {"eps": 0.1, "elementwise_affine": False}, (2, 3, 4)),
        ("GroupNorm", [2, 6], {}, (2, 6, 3, 2)),
        ("GroupNorm", [1, 4], {"affine": False, "eps": 0.1}, (3, 4)),
        ("BatchNorm1d", [3], {}, (5, 3)),
        ("BatchNorm1d", [3], {"momentum": None, "affine": False}, (1, 3, 4)),
        ("BatchNorm2d", [3], {"momentum": 0.3, "eps": 0.1}, (2, 3, 2, 4)),
        ("BatchNorm3d", [2], {"track_running_stats": False}, (2, 2, 3, 1, 2)),
        ("InstanceNorm1d", [3], {"affine": True}, (3, 5)),
        ("InstanceNorm2d", [3], {}, (2, 3, 2, 4)),
        ("InstanceNorm2d", [3], {"affine": True, "track_running_stats": True}, (2, 3, 2, 4)),
        ("InstanceNorm3d", [2], {"track_running_stats": True, "momentum": None}, (2, 3, 1, 2)),
    ],
)
def test_layers_match_pytorch_in_training_and_after(name, args, options, shape, device):
    ours, theirs = twins(name, *args, **options)
    for seed in range(2):
        assert_layer_matches(ours, theirs, 3 * random(*shape, seed=seed) + 1, device=device)
    assert_layer_matches(ours.eval(), theirs.eval(), random(*shape, seed=2), device=device)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_running_statistics_match_pytorch_under_jit(momentum, compiled_device):
    ours, theirs = twins("BatchNorm2d", 3, momentum=momentum)
    ours = xg.to_device(ours, compiled_device)
    step = xg.jit(lambda x: ours(x))
    for seed in range(3):
        x = random(4, 3, 2, 3, seed=seed)
        step(on(compiled_device, x))
        theirs(torch.tensor(x))
    assert_state(ours, state_of(theirs), 1e-12)
    ours.eval()
    assert_close(step(on(compiled_device, x)), theirs.eval()(torch.tensor(x)).detach().numpy())
    assert_state(ours, state_of(theirs), 1e-12)


@pytest.mark.parametrize("options", [{}, {"p": 1, "dim": 0}, {"p": 3, "dim": (0, 1)}, {"eps": 2}])
def test_normalize_matches_pytorch(options):
    assert_function_matches("normalize", random(4, 3), **options)


def test_a_zero_vector_normalizes_as_in_pytorch():
    assert_function_matches("normalize", np.zeros((1, 3)), eps=0.5)


def test_training_on_one_value_a_channel_raises_and_changes_nothing(device, maybe_jit):
    layer = xg.to_device(nn.BatchNorm1d(3), device)
    before, x = state(layer), on(device, [[1, 2, 3]], "float32")
    with pytest.raises(ValueError, match=r"more than one value .* \(1, 3\)"):
        maybe_jit(lambda layer, x: layer(x))(layer, x)
    assert_state(layer, before)
    assert_close(layer.eval()(x), [[1, 2, 3]], 1e-5)


def test_an_empty_batch_leaves_the_statistics_alone(device):
    layer = xg.to_device(nn.BatchNorm1d(2), device)
    grads = xg.grad(lambda layer, x: xp.sum(layer(x)))(layer, on(device, np.zeros((0, 2))))
    assert_equal(grads.weight.value, [0, 0])
    assert_equal(layer.running_mean.value, [0, 0])
    assert_equal(layer.running_var.value, [1, 1])


def test_statistics_are_updated_once_under_checkpoint_and_can_be_reset():
    layer, x = nn.BatchNorm1d(1), np.array([[1.0], [3.0]])
    xg.grad(lambda layer: xp.sum(xg.checkpoint(layer)(x) ** 2))(layer)
    assert_close(layer.running_mean.value, [0.2], 1e-6)
    assert layer.num_batches_tracked.value == 1
    layer.reset_running_stats()
    assert_state(layer, state(nn.BatchNorm1d(1)))


def test_running_statistics_in_plain_arrays_are_refused_in_training():
    with pytest.raises(TypeError, match=r"nn\.State"):
        nn.batch_norm(random(4, 2), np.zeros(2), np.ones(2), training=True)


def test_a_large_offset_costs_no_digits(device, maybe_jit):
    x = (1e4 + random(2, 64) / 100).astype("float32")
    wide = x.astype("float64")
    expected = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    assert_close(maybe_jit(lambda x: nn.layer_norm(x, 64))(on(device, x)), expected, 1e-5)


def test_no_spread_gives_exact_zeros(device, maybe_jit):
    x = on(device, np.full((3, 37), [[0.1], [-7e9], [1e15]]), "float32")
    assert_equal(maybe_jit(lambda x: nn.layer_norm(x, 37))(x), np.zeros((3, 37)))


def test_half_precision_has_statistics_in_float32(compiled_device, maybe_jit):
    x = on(compiled_device, [[300, -300]], "float16")  # Its square overflows.
    for y in maybe_jit(lambda x: (nn.layer_norm(x, 2), nn.rms_norm(x, 2)))(x):
        assert y.dtype == np.float16
        assert_equal(y, [[1, -1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.LayerNorm(3)(random(3, 4)), r"ends in \(3,\), got \(3, 4\)"),
        (lambda: nn.BatchNorm2d(3)(random(2, 3, 4)), r"BatchNorm2d needs 4 axes"),
        (lambda: nn.BatchNorm1d(1)(random(2, 3)), r"shape \(3,\), got \(1,\)"),
        (lambda: nn.GroupNorm(4, 6), "6 channels do not divide into 4"),
        (lambda: nn.InstanceNorm2d(3)(random(2, 3, 1, 1)), "more than one value"),
        (lambda: nn.batch_norm(random(2, 3), None, None), "needs running_mean"),
    ],
)
def test_misfits_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_weight_on_another_device_is_named(other_device):
    with pytest.raises(xg.DeviceMismatchError, match=r"'0\.weight' is on cpu"):
        nn.Sequential(nn.LayerNorm(2))(on(other_device, [1.0, 2.0]))


def test_eps_may_be_traced_and_differentiated(device):
    x = on(device, [-1.0, 1.0])
    value, slope = xg.jit(xg.value_and_grad(lambda eps, x: nn.layer_norm(x, 2, eps=eps)[1]))(3.0, x)
    assert_close(value, 1 / 2)
    assert_close(slope, -1 / 16)


def test_a_row_of_nan_that_is_not_used_leaves_gradients_finite(device, maybe_jit):
    x = on(device, [[0.0, 1.0, 3.0], [np.nan, 0.0, 0.0]])
    slope = maybe_jit(xg.grad(lambda x: nn.layer_norm(x, 3)[0, 0]))
    assert_close(slope(x), [xg.to_numpy(slope(x[:1, :]))[0], np.zeros(3)])


@pytest.mark.parametrize("centered", [True, False])
def test_every_result_of_the_composite_has_its_derivative(centered):
    def results(x):
        parts = standardize_p.results(x._read(), axes=(1,), eps=0.1, centered=centered)
        return [xg.Array(part) for part in parts]

    for backward, forward in zip(
        xg.jacrev(results)(random(2, 3)), xg.jacfwd(results)(random(2, 3))
    ):
        assert_close(backward, forward)
