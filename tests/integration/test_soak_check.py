"""xg.check raises no false alarm on models that are trained, saturated or at an optimum."""

import digits
import gpt2
import lora
import numpy as np
import pytest
import resnet
from published import require_hub

import xpgrad as xg
from xpgrad import nn, xp


def call(model, x):
    return model(x)


def saturated(model):
    return xg.tree.map(lambda weight: 30 * weight, model)


def log_determinant(scale, points):
    kernel = xp.exp(-((points[:, None] - points) ** 2) / (2 * scale**2))
    return xp.sum(xp.log(xp.linalg.eigvalsh(kernel + 1e-4 * xp.eye(60, dtype=points.dtype))))


def least_squares(draw):
    a, b = draw(20, 4), draw(20)
    return lambda w, a, b: nn.mse_loss(a @ w, b), np.linalg.lstsq(a, b)[0], a, b


def bce_of_sigmoid(logits, labels):
    return nn.binary_cross_entropy(nn.sigmoid(logits), labels)


LABELS = np.array([0.0, 1.0, 1.0])
CASES = {
    "confident": lambda draw: (nn.cross_entropy, draw(2, 3) + 15 * np.eye(2, 3), np.arange(2)),
    "certain": lambda draw: (nn.cross_entropy, draw(2, 3) + 90 * np.eye(2, 3), np.arange(2)),
    "logits": lambda draw: (
        nn.binary_cross_entropy_with_logits,
        draw(3) + 40 * LABELS - 20,
        LABELS,
    ),
    "probabilities": lambda draw: (bce_of_sigmoid, draw(3) + 160 * LABELS - 80, LABELS),
    "at the optimum": least_squares,
    "tanh": lambda draw: (xp.tanh, draw(3) / 4 + 16),
    "lstm": lambda draw: (call, saturated(nn.LSTM(2, 2)), draw(1, 2, 2)),
    "attention": lambda draw: (nn.scaled_dot_product_attention, *(5 * draw(3, 1, 1, 3, 4))),
    "flat rows": lambda draw: (lambda x: nn.layer_norm(x, (6,)), 3 + 1e-6 * draw(2, 6)),
    "process": lambda draw: (log_determinant, 0.3 + draw() / 50, np.linspace(0, 1, 60)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_function_at_an_extreme(name, soak):
    every = [(xp.float32, 2), (xp.float64, 2), (xp.bfloat16, 1), (xp.float16, 1)]
    if name == "process":  # Its least eigenvalues repeat, and have no second derivatives.
        every = [(xp.float32, 1), (xp.float64, 1)]
    for seed in range(soak(1, 10)):
        rng = np.random.default_rng(seed)
        f, *args = CASES[name](lambda *shape, rng=rng: np.asarray(rng.normal(size=shape)))
        for dtype, order in soak([(xp.float32, 1)], every):
            options = {"order": order, "devices": soak(["strict"], None)}
            xg.check(f, *xg.astype(args, dtype), **options).raise_if_failed()


def test_a_formula_inside_a_custom_function_may_round():
    @xg.custom_jvp
    def softplus(x):
        return xp.log(1 + xp.exp(x))

    softplus.defjvp(lambda xs, ts: (softplus(xs[0]), ts[0] * nn.sigmoid(xs[0])))
    xg.check(softplus, np.float32([-15, -19]), devices=["strict"]).raise_if_failed()


def test_small_batches_of_the_trained_digits_model(soak):
    (images, labels), _ = digits.load(0)
    model, _ = digits.train((images, labels), soak(5, digits.EPOCHS))
    rng = np.random.default_rng(0)
    for number in range(soak(2, 200)):
        batch = rng.choice(len(labels), 1 + number % 16, replace=False)
        xg.check(digits.loss, model, images[batch], labels[batch]).raise_if_failed()


@pytest.fixture
def only_at_full_size(soak):
    if soak(True, False):
        pytest.skip("It takes a minute, and runs with --soak")


@pytest.mark.usefixtures("only_at_full_size")
def test_gpt2_with_its_published_weights():
    require_hub(gpt2.NAME, "tokenizer.json")
    tokens = np.array(gpt2.load_tokenizer().encode(lora.TEXT).ids[:24]).reshape(2, 12)
    xg.check(gpt2.loss, gpt2.load(), tokens).raise_if_failed()


@pytest.mark.usefixtures("only_at_full_size")
def test_resnet_with_its_published_weights_and_after_fine_tuning():
    require_hub(resnet.NAME)
    model, ((images, labels), held) = resnet.load(), resnet.digits(400)
    xg.check(resnet.loss, model, images[:4], labels[:4]).raise_if_failed()
    resnet.fine_tune(model, (images, labels), held, epochs=3)
    xg.check(resnet.loss, model.eval(), images[:1], labels[:1]).raise_if_failed()
    xg.check(resnet.loss, model.train(), images[:4], labels[:4]).raise_if_failed()
