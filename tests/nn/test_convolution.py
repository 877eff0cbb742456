"""Convolutions and padding, against PyTorch and at their edges."""

import tracemalloc

import numpy as np
import pytest
from helpers import assert_close, assert_equal, on, random, state
from torch_parity import assert_function_matches, assert_layer_matches, loaded, torch, twins

import xpgrad as xg
from xpgrad import nn, optim, xp
from xpgrad.core.array import Array
from xpgrad.core.devices import resolve
from xpgrad.ops import convolution, convolution_blocks

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize(
    ("name", "args", "options", "shape"),
    [
        ("Conv1d", [2, 3, 4], {"padding": "same", "dilation": 3}, (2, 2, 5)),
        ("Conv1d", [2, 4, 3, 2, 4], {"padding_mode": "replicate", "groups": 2}, (2, 3)),
        ("Conv1d", [2, 3, 1], {"stride": 3, "padding": 2, "bias": False}, (1, 2, 5)),
        ("Conv2d", [3, 2, 3], {"padding": "valid"}, (2, 3, 3, 5)),
        ("Conv2d", [4, 6, (3, 2), (2, 3), (1, 2), (1, 2), 2], {}, (2, 4, 6, 5)),
        ("Conv2d", [3, 6, 3], {"groups": 3, "padding": 2, "padding_mode": "reflect"}, (3, 4, 3)),
        ("Conv2d", [2, 2, (2, 4)], {"padding": "same", "padding_mode": "circular"}, (1, 2, 3, 2)),
        ("Conv2d", [2, 3, 3], {}, (0, 2, 4, 4)),
        ("Conv3d", [2, 2, (2, 1, 3), (1, 2, 2), 1, (2, 1, 1)], {}, (2, 2, 3, 4, 3)),
        ("Conv3d", [2, 4, 2], {"padding": "same", "padding_mode": "reflect"}, (2, 3, 2, 3)),
        ("ConvTranspose1d", [2, 3, 2, 4, 0, 3], {}, (2, 3)),
        ("ConvTranspose1d", [2, 3, 2, 2, 1, 2], {"dilation": 3, "bias": False}, (2, 2, 3)),
        ("ConvTranspose2d", [4, 6, (3, 2), (2, 1), (3, 0), (1, 0), 2], {}, (2, 4, 4, 3)),
        ("ConvTranspose2d", [2, 3, 4, 2, 1], {}, (0, 2, 3, 3)),
        ("ConvTranspose3d", [2, 2, 2, (1, 2, 3)], {"dilation": (2, 1, 1)}, (1, 2, 2, 3, 2)),
    ],
)
def test_layers_match_pytorch(name, args, options, shape, device):
    assert_layer_matches(*twins(name, *args, **options), random(*shape), device=device)


@pytest.mark.parametrize("size", [(7, 9), (8, 11), (2, 3, 8, 10)])
def test_output_size_picks_among_the_sizes_of_a_stride(size):
    layers = twins("ConvTranspose2d", 2, 3, 3, (2, 3))
    assert_layer_matches(*layers, random(2, 2, 3, 3), output_size=size)


@pytest.mark.parametrize("block", [1, 200, 1500])
def test_any_cut_into_blocks_gives_the_same(block, monkeypatch):
    monkeypatch.setattr(convolution_blocks, "BLOCK", block)
    arrays = random(5, 4, 6, 5), random(6, 2, 3, 2)
    assert_function_matches("conv2d", *arrays, stride=(2, 1), padding=1, groups=2, device="strict")


def test_a_library_whose_arrays_cannot_be_written_to(monkeypatch):
    monkeypatch.setattr(convolution_blocks, "is_writeable_array", lambda x: False)
    assert_function_matches("conv1d", random(2, 2, 6), random(3, 2, 3), padding=1, device="strict")


def test_no_whole_matrix_of_patches_is_made():
    x, w = on("strict", random(4, 8, 128, 128), "f"), on("strict", random(8, 8, 7, 7), "f")
    tracemalloc.start()
    try:
        xg.grad(lambda x, w: xp.sum(nn.conv2d(x, w, padding=3)), (0, 1))(x, w)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 7 * 7 * x.size * 4 / 3


@pytest.mark.parametrize("kind", ["Conv2d", "ConvTranspose2d"])
def test_initialisation_is_that_of_pytorch(kind):
    torch.manual_seed(0)
    ours, theirs = (getattr(package, kind)(64, 256, 3, groups=2) for package in (nn, torch.nn))
    for name, array in state(ours).items():
        assert array.dtype == np.float32
        bound = float(theirs.state_dict()[name].abs().max())
        assert (array.min(), array.max()) == pytest.approx((-bound, bound), rel=0.1)


@pytest.mark.parametrize("in_axes", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize("batch", [0, 3])
def test_gradients_by_sample(in_axes, batch, device):
    def loss(x, w):
        return xp.sum(xp.sin(nn.conv1d(x, w, stride=2, padding=1, groups=2)))

    gradient, shapes = xg.grad(loss, (0, 1)), [(2, 4, 5), (6, 2, 3)]
    args = [random(*[batch] * (axis == 0), *shape) for shape, axis in zip(shapes, in_axes)]
    found = xg.vmap(gradient, in_axes)(*xg.to_device(args, device))
    assert [x.shape for x in found] == [(batch, *shape) for shape in shapes]
    for sample in range(batch):
        alone = gradient(*(x[sample] if axis == 0 else x for x, axis in zip(args, in_axes)))
        for together, wanted in zip(xg.to_numpy(found), alone):
            assert_close(together[sample], wanted)


def test_every_rule_hands_on_what_a_backend_is_told():
    backend, seen = resolve("cpu").backend, []

    def spying(op):
        def spy(*operands, hint, **params):
            seen.append((op.name, hint))
            return op.impl(backend, *operands, **params)

        return backend.override(op.name, spy)

    def loss(x, w):
        geometry = {"stride": (1,), "padding": ((0, 1),), "dilation": (1,), "groups": 1}
        return xp.sum(Array(convolution.conv(x._read(), w._read(), hint=7, **geometry)) ** 2)

    with spying(convolution.conv), spying(convolution.conv_input), spying(convolution.conv_weight):
        xg.hessian(loss, (0, 1))(random(1, 1, 3), random(1, 1, 2))
    assert set(seen) == {("conv", 7), ("conv_input", 7), ("conv_weight", 7)}


def test_dtypes(device):
    pixels = on(device, np.arange(8).reshape(2, 4), "uint8")
    assert xg.to_numpy(xg.to_device(nn.Conv1d(2, 1, 2), device)(pixels)).dtype == np.float32
    found = xg.to_numpy(nn.conv1d(pixels, on(device, [[[100], [100]]], "uint8")))
    assert found.dtype == np.float64
    assert_equal(found, [[400, 600, 800, 1000]])


def test_numpy_integers_are_sizes():
    two, x = np.int64(2), random(2, 2, 5)
    layer = nn.Conv1d(two, two, two, np.array([2]), groups=two, bias=False, dtype=xp.float64)
    assert_close(nn.conv1d(x, layer.weight, stride=two, groups=two), layer(x))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("widths", [(3, 1, 0, 2), (-1, 2, 2, -1)])
def test_pad_matches_pytorch(mode, widths, device):
    value = -1.5 if mode == "constant" else None
    assert_function_matches("pad", random(2, 3, 4), widths, mode, value, device=device)


def test_the_value_of_a_border_has_a_gradient(maybe_jit):
    slope = maybe_jit(xg.grad(lambda value, x: xp.sum(nn.pad(x, (1, 2), value=value))))
    assert_equal(slope(0.5, random(2, 3)), 6)


X, W = np.ones((1, 4, 5, 5)), np.ones((6, 4, 3, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.conv2d(X[0, 0], W), ValueError, r"\(N, C, H, W\) or \(C, H, W\), got \(5, 5\)"),
        (lambda: nn.conv2d(X, W[0]), ValueError, "weight of shape"),
        (lambda: nn.conv2d(X, W[:, :1], groups=4), ValueError, "groups=4"),
        (lambda: nn.conv2d(X, W, groups=0), ValueError, "groups must be at least 1"),
        (lambda: nn.conv2d(X[..., :0], W, padding=2), ValueError, "empty spatial axis"),
        (lambda: nn.conv2d(X, W, stride=0), ValueError, "stride must be at least 1"),
        (lambda: nn.conv2d(X, W, stride=1.5), TypeError, "stride must be made of integers"),
        (lambda: nn.conv2d(X, W, stride=(1, 1, 1)), ValueError, "each of 2 spatial axes"),
        (lambda: nn.conv2d(X, W, padding=-1), ValueError, "padding must be at least 0"),
        (lambda: nn.conv2d(X, W, padding="full"), ValueError, '"same" or "valid"'),
        (lambda: nn.conv_transpose2d(X, W), ValueError, "needs 6 input channels"),
        (lambda: nn.conv_transpose2d(X, W[:4], padding=4), ValueError, "less padding"),
        (lambda: nn.Conv2d(4, 6, 3, groups=4), ValueError, "groups must divide"),
        (lambda: nn.Conv2d(4, 6, 3, 2, "same"), ValueError, "stride of 1"),
        (lambda: nn.Conv2d(4, 6, 3, padding_mode="edge"), ValueError, "padding_mode"),
        (lambda: nn.ConvTranspose2d(4, 6, 3, padding_mode="reflect"), ValueError, "zeros"),
        (lambda: nn.ConvTranspose2d(4, 6, 3, 2)(X, (13, 11)), ValueError, r"to \(12, 12\)"),
        (lambda: nn.pad(X, (1, 1, 1)), ValueError, "two widths"),
        (lambda: nn.pad(X, (-3, -3)), ValueError, "cut more"),
        (lambda: nn.pad(X, (6, 0), "circular"), ValueError, "size 5"),
        (lambda: nn.pad(X, (1, 1), "reflect", 1.0), ValueError, "takes a value"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_input_on_another_device_names_the_parameter(other_device):
    model = xg.to_device(nn.Sequential(nn.Conv2d(4, 2, 3)), other_device)
    with pytest.raises(xg.DeviceMismatchError, match=r"0\.weight"):
        model(X)


def test_images_one_at_a_time_from_a_moved_loader(device, maybe_jit):
    """Adam on the mean absolute error of one wide layer follows PyTorch step by step."""
    images, targets = random(4, 3, 8, 8), abs(random(4, 16, 8, 8, seed=1))
    torch.manual_seed(0)
    theirs = torch.nn.Sequential(
        torch.nn.Conv2d(3, 16, 3, padding="same"), torch.nn.ReLU()
    ).double()
    model = loaded(nn.Sequential(nn.Conv2d(3, 16, 3, padding="same"), nn.ReLU()), theirs)
    parts = (
        model,
        optim.Optimizer(model, optim.adam(0.01)),
        xg.DataLoader((images, targets), batch_size=1),
    )
    model, opt, loader = xg.to_device(parts, device)

    @maybe_jit
    def step(model, opt, x, y):
        value, grads = xg.value_and_grad(lambda model: nn.l1_loss(model(x), y))(model)
        opt.update(model, grads)
        return value

    curve = [float(step(model, opt, x, y)) for _ in range(3) for x, y in loader]
    wanted, adam = [], torch.optim.Adam(theirs.parameters(), 0.01)
    for x, y in list(zip(torch.tensor(images), torch.tensor(targets))) * 3:
        adam.zero_grad()
        (loss := (theirs(x) - y).abs().mean()).backward()
        adam.step()
        wanted.append(loss.item())
    assert_close(np.array(curve), wanted, 1e-9)
    assert sum(curve[-4:]) < sum(curve[:4])
