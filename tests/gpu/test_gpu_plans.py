"""The shape of what a GPU is given to run, on which its speed rests. No GPU is needed."""

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, xp
from xpgrad.compiler.kernel.ir import Kernel
from xpgrad.compiler.program.ir import HostCall, LibraryCall, Repeat, leaves


def ones(*shape):
    return np.ones(shape, np.float32)


def loops(steps):
    return [x.loop for step in leaves(steps) if isinstance(step, Kernel) for x in step.launches]


def products(steps):
    calls = [step for step in leaves(steps) if isinstance(step, LibraryCall)]
    return len(calls) + sum(loop.tiled is not None for loop in loops(steps))


@pytest.mark.parametrize(
    "f",
    [
        lambda x, w: nn.softmax(x * w, dim=-1),
        lambda x, w: nn.log_softmax(x + w, dim=-1),
        lambda x, w: nn.layer_norm(x, w.shape, w, w),
    ],
)
def test_whole_rows_take_one_pass(f, gpu_program):
    steps = gpu_program(f, ones(512, 768), ones(768)).steps
    (loop,) = loops(steps)
    assert (len(steps), len(loop.written)) == (1, 1)


def test_a_scan_of_a_stencil_is_one_loop_a_step(gpu_program):
    def f(field):
        return xg.scan(lambda u, _: (u + xp.roll(u, 1, axis=0), None), field, length=100)[0]

    steps = gpu_program(f, ones(64, 64)).steps
    (repeat,) = (step for step in steps if isinstance(step, Repeat))
    assert (repeat.length, len(loops(repeat.steps))) == (100, 1)
    assert not any(isinstance(step, HostCall) for step in leaves(steps))


def test_only_the_recurrent_product_stays_in_a_scan(gpu_program):
    def loss(weights, xs):
        w, u = weights
        last, _ = xg.scan(lambda h, x: (xp.tanh(h @ w + x @ u), None), xp.zeros_like(xs[0]), xs)
        return xp.sum(last)

    steps = gpu_program(xg.grad(loss), [ones(128, 128), ones(128, 128)], ones(20, 64, 128)).steps
    assert [products(step.steps) for step in steps if isinstance(step, Repeat)] == [1, 1]
    assert products(steps) == 5  # And for all steps at once: the inputs', and two gradients.


def test_channels_last_passes_from_one_convolution_to_the_next(gpu_program):
    def f(x, weights):
        x = nn.relu(nn.conv2d(x, weights[0], padding=1))
        for w in weights[1:]:
            x = nn.relu(nn.conv2d(x, w, padding=1)) + x
        return x

    program = gpu_program(f, ones(2, 8, 6, 6), [ones(8, 8, 3, 3)] * 3, cudnn=True)
    calls = [n for n, step in enumerate(program.steps) if isinstance(step, LibraryCall)]
    assert len(calls) == 3
    # A loop that transposes keeps its axes apart. One that reads and writes in order has only one.
    between = loops(program.steps[calls[0] : calls[-1]])
    assert [loop.shape for loop in between] == [(2 * 8 * 6 * 6,)] * 2


def test_no_loop_takes_more_buffers_than_a_launch_can(gpu_program):
    def step(cells, shift):
        for cell in cells:
            cell += xp.sin(shift)
        terms = [xp.asarray(cell) for cell in cells]
        while len(terms) > 1:
            terms = [a + b for a, b in zip(terms[::2], terms[1::2])]
        return terms

    program = gpu_program(step, [nn.State(ones(3)) for _ in range(512)], ones(3))
    assert max(len(loop.buffers) for loop in loops(program.steps)) <= 480


@pytest.mark.parametrize("by_array", [False, True])
def test_a_small_write_to_a_cache_leaves_the_rest_alone(by_array, gpu_program):
    def step(cache, new, positions):
        cache[:, :, positions if by_array else slice(5, 7)] = new

    arguments = nn.State(ones(2, 12, 1024, 64)), ones(2, 12, 2, 64), np.array([5, 6])
    assert (
        max(loop.points for loop in loops(gpu_program(step, *arguments).steps)) == 2 * 12 * 2 * 64
    )
