"""PyTorch and JAX cannot differentiate through xpgrad, and must not take that for zero."""

import pytest
from helpers import assert_equal

import xpgrad as xg
from xpgrad import nn, optim, xp


def square(x):
    return x * x


def by_xp(x):
    y = xp.sin(x)
    return xg.vmap(lambda _: y)(x)[0]


ENTRIES = {
    "jit": xg.jit(square),
    "jit of nothing": xg.jit(lambda x: x),
    "closure": lambda x: xg.jit(lambda: xp.sin(x))(),
    "grad": xg.grad(lambda x: xp.sum(x**3)),
    "jvp": lambda x: xg.jvp(square, (x,), (x,))[1],
    "vmap": xg.vmap(square),
    "scan": lambda x: xg.scan(lambda c, y: (c + y, c * y), 0.0, x)[1],
    "checkpoint": xg.checkpoint(square),
    "callback": lambda x: xg.callback(square, x, x),
    "layer": nn.Tanh(),
    "function": lambda x: nn.softmax(x, 0),
    "xp": by_xp,
    "astype": lambda x: xg.astype(x, xp.float64),
}
every_entry = pytest.mark.parametrize("f", ENTRIES.values(), ids=ENTRIES)


@every_entry
def test_backward_raises(torch, f):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with torch.no_grad():
        expected = f(x)
    assert not expected.requires_grad
    for backward in torch.Tensor.backward, lambda loss: torch.autograd.grad(loss, x):
        assert_equal(y := f(x * 1), expected)
        with pytest.raises(xg.TraceError, match="no_grad"):
            backward((y + x).sum())
    x.grad = None
    (f(x.detach()) + x).sum().backward()
    assert_equal(x.grad, [1, 1])


@every_entry
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_transforms_of_torch_raise(torch, f):
    func, x = torch.func, torch.tensor([1.0, 2.0])
    f(x)

    def dual():
        with torch.autograd.forward_ad.dual_level():
            return f(torch.autograd.forward_ad.make_dual(x, x))

    for call in [
        lambda: func.grad(lambda x: f(x).sum())(x),
        lambda: func.grad(lambda x: func.vmap(f)(x).sum())(x[None]),
        lambda: func.vmap(f)(x[None].requires_grad_()),
        lambda: func.jvp(f, (x,), (x,)),
        lambda: func.jvp(func.vmap(f), (x[None],), (x[None],)),
        lambda: func.jacfwd(f)(x),
        dual,
    ]:
        with pytest.raises(xg.TraceError, match=r"xg\.grad"):
            call()


def test_what_is_stopped_is_a_constant_to_torch(torch, maybe_jit):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    (x * maybe_jit(nn.Sequential(xg.stop_gradient, square))(x)).sum().backward()
    assert_equal(x.grad, [1, 4])
    gradient = torch.func.grad(lambda x: (x * maybe_jit(square)(x.detach())).sum())(x.detach())
    assert_equal(gradient, [1, 4])


def test_cells_take_the_numbers_alone(torch, maybe_jit):
    theirs, ours = torch.nn.Linear(2, 1), xg.to_device(nn.Linear(2, 1), "torch")
    xg.load_state_dict(ours, dict(theirs.named_parameters()))
    assert_equal(ours.weight, theirs.weight)
    opt = optim.Optimizer(ours, optim.adam(0.1))
    step = maybe_jit(lambda x: opt.update(ours, xg.grad(lambda m: xp.sum(m(x)))(ours)))
    step(theirs.weight * 2)
    kept = xg.tree.leaves((ours, opt, nn.Param(theirs.weight)))
    assert not any(x.requires_grad for x in kept)


@every_entry
def test_the_transforms_of_jax_raise(jax, f):
    x = jax.numpy.ones(2)
    f(x)
    for transform in jax.jit, jax.jacrev, jax.jacfwd:
        with pytest.raises(xg.TraceError, match=r"xg\.grad"):
            transform(f)(x)
