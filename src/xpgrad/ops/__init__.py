"""The primitives by family, each with its abstract evaluation, `impl` and rules beside it.

They take operands of matching dtypes and shapes: promotion and broadcasting end in `xp`.
"""

# A backend looks primitives up by name when it opens, and `xp` does not load these.
from xpgrad.ops import (  # noqa: F401
    activations,
    attention,
    convolution,
    effects,
    gaussian,
    likelihoods,
    normalization,
    pooling,
    resampling,
    threefry,
)
