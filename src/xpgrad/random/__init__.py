"""Counter-based randomness: a key gives the same bits on every device, with or without `jit`."""

from xpgrad.core.public import publish
from xpgrad.random.distributions import (
    bernoulli as bernoulli,
    categorical as categorical,
    integers as integers,
    normal as normal,
    permutation as permutation,
    uniform as uniform,
)
from xpgrad.random.keys import (
    fold_in as fold_in,
    get_state as get_state,
    key as key,
    next_key as next_key,
    seed as seed,
    set_state as set_state,
    split as split,
)

publish(globals())
