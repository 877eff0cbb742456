"""xg.precision: TF32 only when asked for, and mixed precision."""

import threading

import ml_dtypes
import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, optim, xp

HALVES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
PRODUCTS = {
    "matmul": (lambda a, b: a @ b, [(40, 64), (64, 24)]),
    "batched": (lambda a, b: xp.einsum("bij,bkj->bik", a, b), [(3, 160, 96), (3, 128, 96)]),
    "conv": (lambda x, w: nn.conv2d(x, w, padding=1), [(2, 8, 6, 6), (16, 8, 3, 3)]),
    "transposed": (lambda x, w: nn.conv_transpose1d(x, w, stride=2), [(2, 8, 9), (8, 16, 3)]),
    "attention": (nn.scaled_dot_product_attention, [(2, 2, 16, 32)] * 3),
}


def rounded(x, mode):
    return x.astype(HALVES[mode]).astype(np.float32)


def draw(shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize("mode", HALVES)
@pytest.mark.parametrize("name", PRODUCTS)
def test_operands_results_and_gradients_are_rounded(name, mode, compiled_device, maybe_jit):
    f, shapes = PRODUCTS[name]

    def both(mode, cotangent, *operands):
        with xg.precision(mode):
            out, pull = xg.vjp(f, *operands)
        return out, *pull(cotangent)

    operands = draw(shapes)
    operands.insert(0, draw([np.shape(f(*operands))])[0])
    got = xg.to_numpy(maybe_jit(both)(mode, *xg.to_device(operands, compiled_device)))
    exact = both("float32", *(rounded(x, mode).astype(np.float64) for x in operands))
    ulp = float(ml_dtypes.finfo(HALVES[mode]).eps)
    for x, wanted in zip(got, exact, strict=True):
        assert x.dtype == np.float32
        np.testing.assert_array_equal(x, rounded(x, mode))
        np.testing.assert_allclose(x, wanted, rtol=0, atol=ulp * np.abs(wanted).max())


def test_the_mode_is_part_of_what_jit_traces_for(compiled_device):
    a, eye = xg.to_device((np.full((640, 640), 2049, "f"), np.eye(640, dtype="f")), compiled_device)
    product = xg.jit(xp.matmul)
    for mode, wanted in [("float32", 2049), ("float16", 2048), ("float32", 2049)]:
        with xg.precision(mode):
            assert (xg.to_numpy(product(a, eye)) == wanted).all()


def test_tf32_is_good_to_ten_bits(device, maybe_jit):
    def loss(mode, a, b):
        with xg.precision(mode):
            return xp.sum(xg.vmap(lambda row: row @ b)(a) ** 2)

    a, b = draw([(600, 700), (700, 800)])
    got = maybe_jit(xg.grad(loss, argnums=2))("tf32", *xg.to_device((a, b), device))
    wanted = 2 * a.T.astype(float) @ (a.astype(float) @ b)
    np.testing.assert_allclose(xg.to_numpy(got), wanted, atol=2**-9 * np.abs(wanted).max())


def test_other_dtypes_and_other_threads_are_left_alone():
    a, found = np.full((2, 2), 1 + 2**-20), []
    with xg.precision("bfloat16"):
        np.testing.assert_array_equal(xg.to_numpy(xp.matmul(a, np.eye(2))), a)
        operands = a.astype("f"), np.eye(2, dtype="f")
        thread = threading.Thread(target=lambda: found.append(xp.matmul(*operands)))
        thread.start()
        thread.join()
    np.testing.assert_array_equal(xg.to_numpy(found[0]), a)


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match=r'"bfloat16", "float16", got .half.'):
        xg.precision("half")


def through_custom_rule(a, b):
    """A product that only a backward rule computes, after the mode has ended."""
    f = xg.custom_vjp(lambda x: x + 0)
    f.defvjp(lambda x: (x + 0, None), lambda _, g: (g @ b,))
    pull = xg.vjp(f, a)[1]
    with xg.precision("float32"):
        return pull(a)[0]


def attention_weights(a, b):
    layer = nn.MultiheadAttention(4, 1, bias=False)
    layer.in_proj_weight.value = xp.concat([xp.eye(4, dtype=xp.float32)] * 3)
    return layer(a, b, b)[1]


REACHED = {
    "tensordot": lambda a, b: xp.tensordot(a, b, axes=1),
    "GRU": lambda a, b: nn.GRU(4, 3)(a)[0],
    "attention with dropout": lambda a, b: nn.scaled_dot_product_attention(a, b, b, dropout_p=0.2),
    "attention weights": attention_weights,
    "custom rule": through_custom_rule,
}
SPARED = {
    "matrix_power": lambda a, b: xp.linalg.matrix_power(a, 3),
    "solve": lambda a, b: xg.grad(lambda a: xp.sum(xp.linalg.solve(a, b)))(a),
    "svd": lambda a, b: xg.grad(lambda a: xp.sum(xp.linalg.svdvals(a)))(a),
    "pinv": lambda a, b: xp.linalg.pinv(a),
    "vecdot": xp.vecdot,
    "fft": lambda a, b: xp.fft.fftn(a),
    "interpolate": lambda a, b: nn.interpolate(a[None, None], 7, mode="bicubic"),
    "pooling": lambda a, b: nn.adaptive_avg_pool1d(a, 3),
    "muon": lambda a, b: optim.Optimizer(a, optim.muon(1.0)).update(a, b),
    "pure muon": lambda a, b: optim.muon().update(b, optim.muon().init(a), a)[0],
}


@pytest.mark.parametrize("name", [*REACHED, *SPARED])
def test_what_mixed_precision_reaches(name):
    def run(mode):
        xg.seed(0)
        with xg.precision(mode):
            return xg.to_numpy((REACHED | SPARED)[name](*draw([(4, 4)] * 2)))

    exact, mixed = run("float32"), run("bfloat16")
    assert (exact == mixed).all() == (name in SPARED)
    np.testing.assert_allclose(mixed, exact, atol=2**-5 * np.abs(exact).max())


@pytest.mark.parametrize("mode", ["tf32", "float16"])
@pytest.mark.parametrize("p", [0, 0.25])
def test_attention_is_differentiated_in_each_mode(mode, p, compiled_device, maybe_jit):
    def loss(q, mode):
        with xg.precision(mode):
            return xp.sum(nn.scaled_dot_product_attention(q, q, q, dropout_p=p) ** 2)

    (q,), found = xg.to_device(draw([(2, 5, 8)]), compiled_device), []
    for f, each in [(xg.grad(loss), "float32"), (maybe_jit(xg.grad(loss)), mode)]:
        xg.seed(0)
        found.append(xg.to_numpy(f(q, each)))
    np.testing.assert_allclose(*found, atol=2**-7 * np.abs(found[0]).max())
