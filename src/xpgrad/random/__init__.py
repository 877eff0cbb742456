"""Counter-based randomness: a key gives the same bits on every device, with or without `jit`."""

from xpgrad.core.public import publish
from xpgrad.random.distributions import (
    bernoulli,
    categorical,
    integers,
    normal,
    permutation,
    uniform,
)
from xpgrad.random.keys import fold_in, get_state, key, next_key, seed, set_state, split

__all__ = [
    "bernoulli",
    "categorical",
    "fold_in",
    "get_state",
    "integers",
    "key",
    "next_key",
    "normal",
    "permutation",
    "seed",
    "set_state",
    "split",
    "uniform",
]

publish(globals())
