"""Comparing a layer or a function with PyTorch's, in float64.

Importing it skips the test module if PyTorch is missing. Arguments are NumPy arrays, trees of
them, and anything else; every floating array is differentiated, with random cotangents.

    assert_layer_matches(*twins("LayerNorm", 4, eps=0.1), random(3, 4), device=device)
    assert_function_matches("gelu", random(3), approximate="tanh", wrap=maybe_jit)
"""

import numpy as np
import pytest
from helpers import assert_state, random

import xpgrad as xg
from xpgrad import nn, xp

torch = pytest.importorskip("torch")


def twins(name, *args, **options):
    """Our layer and PyTorch's of that name, in float64, with the same random parameters."""
    theirs = getattr(torch.nn, name)(*args, **options).double()
    for seed, parameter in enumerate(theirs.parameters()):
        parameter.data = torch.tensor(random(*parameter.shape, seed=100 + seed) / 2)
    return loaded(getattr(nn, name)(*args, **options), theirs), theirs


def state_of(theirs):
    return {name: x.numpy().copy() for name, x in theirs.state_dict().items()}


def loaded(ours, theirs):
    """A float64 copy of `ours` with the state of `theirs`, whose names and shapes must fit."""
    ours = xg.astype(ours, xp.float64)
    xg.load_state_dict(ours, state_of(theirs))
    return ours


def assert_function_matches(function, *args, **options):
    """`function` is a name in `nn` and in `torch.nn.functional`, or a pair (ours, theirs)."""
    if isinstance(function, str):
        function = getattr(nn, function), getattr(torch.nn.functional, function)
    assert_layer_matches(*function, *args, **options)


def assert_layer_matches(
    ours, theirs, *args, device="cpu", wrap=lambda f: f, tolerance=1e-10, **options
):
    """One call gives the same outputs, gradients and state. `wrap` may be `xg.jit`.

    Both layers keep the state that the call left, so that calls can follow one another.
    """
    arrays, fill = _arrays_in((args, options))
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    is_module = isinstance(theirs, torch.nn.Module)
    parameters = (
        {n: p for n, p in theirs.named_parameters() if p.requires_grad} if is_module else {}
    )
    given, keywords = fill([x.clone() for x in tensors])  # Some layers work in place.
    expected = _outputs(theirs(*given, **keywords))
    cotangents = [random(*y.shape, seed=200 + n) for n, y in enumerate(expected)]
    total = sum((y * torch.tensor(g)).sum() for y, g in zip(expected, cotangents))
    sources = {**dict(enumerate(tensors)), **parameters}
    sources = {name: x for name, x in sources.items() if x.requires_grad}
    slopes = torch.autograd.grad(total, list(sources.values()), materialize_grads=True)

    def projected(variables, cotangents):
        layer, arrays = variables
        given, keywords = fill(arrays)
        outputs = _outputs((layer or [ours])[0](*given, **keywords))
        return sum(xp.sum(y * g) for y, g in zip(outputs, cotangents, strict=True)), outputs

    layer, arrays, cotangents = xg.to_device(([ours] * is_module, arrays, cotangents), device)
    found = wrap(xg.grad(projected, has_aux=True))((layer, arrays), cotangents)
    (by_layer, by_arrays), outputs = found
    gradients = {**dict(enumerate(by_arrays)), **(xg.state_dict(*by_layer) if is_module else {})}
    for n, (y, wanted) in enumerate(zip(outputs, expected)):
        _assert_close(y, wanted, tolerance, f"output {n}")
    for name, wanted in zip(sources, slopes):
        _assert_close(gradients[name], wanted, tolerance, f"gradient by {name}")
    if is_module and (state := state_of(theirs)):
        assert_state(*layer, state, tolerance)
        xg.load_state_dict(ours, xg.state_dict(*layer))


def _assert_close(actual, tensor, tolerance, what):
    actual, wanted = xg.to_numpy(actual), tensor.detach().numpy()
    np.testing.assert_allclose(actual, wanted, tolerance, tolerance, err_msg=what, strict=True)


def _outputs(tree):
    if isinstance(tree, (tuple, list)):
        return [y for part in tree for y in _outputs(part)]
    return [] if tree is None else [tree]


def _arrays_in(tree):
    """The arrays of `tree`, and a function that puts others in their places."""

    def replaced(x, change):
        if isinstance(x, (tuple, list)):
            return type(x)(replaced(part, change) for part in x)
        if isinstance(x, dict):
            return {key: replaced(part, change) for key, part in x.items()}
        return change(x) if isinstance(x, np.ndarray) else x

    def fill(others):
        supply = iter(others)
        return replaced(tree, lambda _: next(supply))

    arrays = []
    replaced(tree, arrays.append)
    return arrays, fill
