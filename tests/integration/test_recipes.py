"""Whole programs, written as a user would. Each is right, on every device and under jit.

A recipe takes a device and a decorator for its step, and returns what it computed. That must be
the same as eagerly on the CPU, and also pass a test that owes nothing to xpgrad.
"""

import copy
import functools
import itertools

import numpy as np
import pytest
from helpers import assert_close, assert_equal, assert_state, random, state

import xpgrad as xg
from xpgrad import nn, optim, xp


def mlp(*widths, dropout=0.0):
    layers = []
    for before, after in itertools.pairwise(widths):
        layers += [nn.Linear(before, after, dtype=xp.float64), nn.Tanh()]
        layers += [nn.Dropout(dropout)] if dropout else []
    return nn.Sequential(*layers[: -2 if dropout else -1])


def noise_like(x):
    return xg.random.normal(xg.random.next_key(), x.shape, xp.float64, device=x.device)


def gan(device, jit, steps=3):
    """WGAN-GP, on points around (2, -1)."""
    generator, critic = xg.to_device((mlp(2, 2), mlp(2, 16, 1)), device)
    generator_opt = optim.Optimizer(generator, optim.adam(optim.linear_lr(0.03, 1, 0.05, 400)))
    critic_opt = optim.Optimizer(critic, optim.adam(0.02, betas=(0.5, 0.9)))
    real = xg.to_device([2, -1] + 0.5 * random(64, 2), device)

    def critic_loss(critic, real, fake):
        share = xg.random.uniform(xg.random.next_key(), (real.shape[0], 1), xp.float64)
        slopes = xg.grad(lambda x: xp.sum(critic(x)))(share * real + (1 - share) * fake)
        penalty = xp.mean(nn.relu(xp.linalg.vector_norm(slopes, axis=1) - 0.1) ** 2)
        return xp.mean(critic(fake)) - xp.mean(critic(real)) + 10 * penalty

    @jit
    def step(real):
        fake = generator(noise_like(real))
        value, grads = xg.value_and_grad(critic_loss)(critic, real, fake)
        critic_opt.update(critic, grads)
        grads = xg.grad(lambda generator: -xp.mean(critic(generator(noise_like(real)))))(generator)
        generator_opt.update(generator, grads)
        return value

    losses = [step(real) for _ in range(steps)]
    return {
        "losses": losses,
        "generator": generator,
        "critic": critic,
        "opts": (generator_opt, critic_opt),
    }


def waves(seed, tasks=8):
    """For each of some sine waves, points to adapt to, and points to be judged on."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (2, tasks, 10, 1))
    y = rng.uniform(-2, 2, (tasks, 1, 1)) * np.sin(x)
    return x[0], y[0], x[1], y[1]


def squared_error(model, x, y):
    return nn.mse_loss(model(x), y)


def error_after_adapting(model, *tasks):
    def one(x, y, x_new, y_new):
        grads = xg.grad(squared_error)(model, x, y)
        return squared_error(xg.tree.map(lambda p, g: p - 0.1 * g, model, grads), x_new, y_new)

    return xp.mean(xg.vmap(one)(*tasks))


def maml(device, jit, steps=3):
    model = xg.to_device(mlp(1, 16, 1), device)
    opt = optim.Optimizer(model, optim.adam(0.01))

    @jit
    def step(model, opt, *tasks):
        value, grads = xg.value_and_grad(error_after_adapting)(model, *tasks)
        opt.update(model, grads)
        return value

    losses = [step(model, opt, *xg.to_device(waves(n), device)) for n in range(steps)]
    return {"losses": losses, "model": model, "opt": opt}


#: Points near a line through four dimensions, with noise of variance 1.
NEAR_A_LINE = random(200, 1) * [3, -2, 1, 0] + random(200, 4, seed=1)


class VAE(nn.Module):
    def __init__(self):
        self.encoder, self.decoder = mlp(4, 2), mlp(1, 4)

    def forward(self, x):
        """Minus the evidence lower bound, less its constant."""
        mean, log_variance = xp.unstack(self.encoder(x)[:, None], axis=-1)
        z = mean + xp.exp(log_variance / 2) * noise_like(mean)
        divergence = xp.sum(mean**2 + xp.exp(log_variance) - log_variance - 1)
        return (nn.mse_loss(self.decoder(z), x, reduction="sum") + divergence) / (2 * x.shape[0])


def vae(device, jit, steps=3):
    model, x = xg.to_device((VAE(), NEAR_A_LINE), device)
    opt = optim.Optimizer(model, optim.adam(optim.cosine_annealing_lr(0.1, 600)))

    @jit
    def step(model, opt, x):
        value, grads = xg.value_and_grad(VAE.__call__)(model, x)
        opt.update(model, grads)
        return value

    return {"losses": [step(model, opt, x) for _ in range(steps)], "model": model, "opt": opt}


PICTURES, CLASSES = random(5, 1, 6, 6), np.array([0, 2, 1, 1, 0])


def cross_entropy(model, x, y):
    return nn.cross_entropy(model(x), y)


def per_example_gradients(device, jit):
    """And their mean after each is clipped, as in private training."""
    layers = [nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    model = xg.astype(nn.Sequential(*layers, nn.Linear(16, 3)), xp.float64)
    model, x, y = xg.to_device((model, PICTURES[:, None], CLASSES[:, None]), device)

    @jit
    def step(model, x, y):
        each = xg.vmap(xg.grad(cross_entropy), in_axes=(None, 0, 0))(model, x, y)
        norms = xg.vmap(lambda grads: xp.linalg.vector_norm(xg.tree.ravel(grads)[0]))(each)
        shares = xp.clip(5 / norms, max=1.0) / x.shape[0]
        return each, xg.tree.map(lambda g: xp.tensordot(shares, g, axes=1), each)

    each, clipped = step(model, x, y)
    return {"model": model, "each": each, "clipped": clipped}


def stacked(models):
    return xg.tree.map(lambda *leaves: xp.stack(leaves), *models)


def member(dropout):
    return nn.Sequential(nn.BatchNorm1d(3, dtype=xp.float64), *mlp(3, 16, 1, dropout=dropout))


FEATURES = random(32, 3)
TARGETS = np.sin(FEATURES[:, :1]) + FEATURES[:, 1:2]


def train_together(models, x, y, jit, steps):
    opt = optim.Optimizer(models, optim.adam(0.02))

    @jit
    def step(models, opt, x, y):
        each = xg.vmap(xg.value_and_grad(squared_error), in_axes=(0, None, None))
        values, grads = each(models, x, y)
        opt.update(models, grads)
        return values

    return {"losses": [step(models, opt, x, y) for _ in range(steps)], "models": models, "opt": opt}


def ensemble(device, jit, steps=3):
    """Four models that start alike, so that only their dropout tells them apart."""
    models, x, y = xg.to_device((stacked([member(0.25)] * 4), FEATURES, TARGETS), device)
    return train_together(models, x, y, jit, steps)


class GraphLayer(nn.Module):
    """Each node takes the mean of the messages that it is sent."""

    def __init__(self, before, after):
        self.own, self.message = mlp(before, after), mlp(before, after)

    def forward(self, x, senders, receivers):
        own = self.own(x)
        total = xp.scatter_add(xp.zeros_like(own), receivers, self.message(x)[senders])
        degree = xp.scatter_add(xp.zeros_like(own[:, 0]), receivers, 1.0)
        return own + total / xp.maximum(degree, 1.0)[:, None]


class GraphNetwork(nn.Module):
    def __init__(self):
        self.first, self.second = GraphLayer(2, 8), GraphLayer(8, 2)

    def forward(self, x, *edges):
        return self.second(xp.tanh(self.first(x, *edges)), *edges)


def communities(seed, nodes=60):
    """Two groups whose features say little of which is which, and whose edges stay inside."""
    rng = np.random.default_rng(seed)
    group = np.arange(nodes) % 2
    # Some edges come twice, and the last node is sent nothing.
    receivers = rng.integers(0, nodes - 1, 8 * nodes)
    senders = 2 * rng.integers(0, nodes // 2, 8 * nodes) + group[receivers]
    return (np.eye(2)[group] + rng.normal(size=(nodes, 2)), senders, receivers), group


def graph_network(device, jit, steps=3):
    model, (graph, group) = xg.to_device((GraphNetwork(), communities(0)), device)
    opt = optim.Optimizer(model, optim.adam(0.02))

    @jit
    def step(model, opt, graph, group):
        value, grads = xg.value_and_grad(lambda m: nn.cross_entropy(m(*graph), group))(model)
        opt.update(model, grads)
        return value

    return {
        "losses": [step(model, opt, graph, group) for _ in range(steps)],
        "model": model,
        "opt": opt,
    }


def outcome(recipe, device, jit):
    xg.seed(0)
    results = recipe(device, jit)
    assert xg.device_of(results) == device
    return results, xg.random.get_state()


@functools.cache
def eagerly_on_the_cpu(recipe):
    return state(outcome(recipe, "cpu", lambda f: f))


@pytest.mark.parametrize("recipe", [gan, maml, vae, per_example_gradients, ensemble, graph_network])
def test_the_same_everywhere(recipe, device, maybe_jit):
    assert_state(outcome(recipe, device, maybe_jit), eagerly_on_the_cpu(recipe), 1e-8)


def test_the_gan_learns_where_the_points_are(compiled_device):
    generator = xg.to_device(gan(compiled_device, xg.jit, 400)["generator"], "cpu")
    made = generator(random(1000, 2))
    assert_close(made.mean(0), [2, -1], 0.15)
    assert np.all(made.std(0) < 1)


def test_the_gradient_of_a_penalty_is_that_of_its_formula(device, maybe_jit):
    def penalty(critic, x):
        slopes = xg.grad(lambda x: xp.sum(critic(x)))(x)
        return xp.mean((xp.linalg.vector_norm(slopes, axis=1) - 1) ** 2)

    critic, x = xg.to_device((mlp(3, 1), FEATURES), device)
    grads, w = maybe_jit(xg.grad(penalty))(critic, x), xg.to_numpy(critic[0].weight)
    assert_close(grads[0].weight, 2 * w * (1 - 1 / np.linalg.norm(w)))
    assert_equal(grads[0].bias, [0])


def test_maml_learns_to_adapt(compiled_device):
    untrained, trained = (maml(compiled_device, xg.jit, steps)["model"] for steps in (0, 300))
    new = xg.to_device(waves(1000, tasks=50), compiled_device)
    assert error_after_adapting(trained, *new) < 0.3 * error_after_adapting(untrained, *new)


def test_the_gradient_of_maml_has_its_second_order_term(device, maybe_jit):
    model = nn.Linear(1, 1, bias=False, dtype=xp.float64)
    w, (x, y, x_new, y_new) = model.weight.value.item(), waves(0)
    mean = functools.partial(np.mean, axis=1, keepdims=True)
    adapted = w - 0.2 * mean(x * (w * x - y))
    expected = 2 * mean(x_new * (adapted * x_new - y_new)) * (1 - 0.2 * mean(x * x))
    grads = maybe_jit(xg.grad(error_after_adapting))(*xg.to_device((model, *waves(0)), device))
    assert_close(grads.weight, expected.mean(0))


def test_the_vae_reaches_the_likelihood_of_probabilistic_pca(compiled_device):
    last = xg.to_numpy(vae(compiled_device, xg.jit, 600)["losses"][-50:])
    *rest, greatest = np.linalg.eigvalsh(np.cov(NEAR_A_LINE.T, bias=True))
    assert np.mean(last) == pytest.approx((np.log(greatest) + 1 + sum(rest)) / 2, abs=0.03)
    # The rate has fallen to nothing, so what still moves the loss is fresh noise in each step.
    assert np.std(last) > 0.02


def test_per_example_gradients_are_those_of_a_loop():
    found = per_example_gradients("cpu", xg.jit)
    loop = [
        xg.grad(cross_entropy)(found["model"], x[None], np.array([y]))
        for x, y in zip(PICTURES, CLASSES)
    ]
    assert_state(found["each"], state(stacked(loop)), 1e-12)
    vectors = np.array([xg.tree.ravel(grads)[0] for grads in loop])
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    assert norms.min() < 5 < norms.max()
    assert_close(xg.tree.ravel(found["clipped"])[0], (vectors * np.minimum(1, 5 / norms)).mean(0))


def test_each_model_of_an_ensemble_has_its_own_dropout_and_learns(compiled_device):
    found = xg.to_device(ensemble(compiled_device, xg.jit, 150), "cpu")
    assert len(set(found["losses"][0])) == 4
    predicted = xg.vmap(lambda model: model(FEATURES))(found["models"].eval())
    assert np.all(np.mean((predicted - TARGETS) ** 2, axis=(1, 2)) < 0.05 * TARGETS.var())


def test_an_ensemble_without_dropout_trains_as_its_models_do_alone(maybe_jit):
    models = [member(0.0) for _ in range(3)]
    together = train_together(stacked(copy.deepcopy(models)), FEATURES, TARGETS, maybe_jit, 3)
    for model in models:
        opt = optim.Optimizer(model, optim.adam(0.02))
        for _ in range(3):
            opt.update(model, xg.grad(squared_error)(model, FEATURES, TARGETS))
    assert_state(together["models"], state(stacked(models)), 1e-9)


def test_a_graph_layer_is_a_product_with_the_adjacency_matrix(device, maybe_jit):
    layer, (graph, _), cotangent = GraphLayer(2, 3), communities(0), random(60, 3)
    x, senders, receivers = graph
    adjacency = np.zeros((60, 60))
    np.add.at(adjacency, (receivers, senders), 1)
    adjacency /= np.maximum(adjacency.sum(1, keepdims=True), 1)

    @maybe_jit
    def both_ways(layer, graph, cotangent):
        result, pullback = xg.vjp(lambda layer: layer(*graph), layer)
        return result, *pullback(cotangent)

    result, grads = both_ways(*xg.to_device((layer, graph, cotangent), device))
    assert_close(result, layer.own(x) + adjacency @ layer.message(x))
    assert_close(grads.message[0].weight, cotangent.T @ adjacency @ x)


def test_the_graph_network_sorts_the_nodes_of_a_new_graph(compiled_device):
    model = xg.to_device(graph_network(compiled_device, xg.jit, 40)["model"], "cpu")
    graph, group = communities(1)
    by_features_alone = np.mean(graph[0].argmax(1) == group)
    assert by_features_alone < 0.85 and np.mean(model(*graph).argmax(1) == group) > 0.95
