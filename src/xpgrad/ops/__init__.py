"""The primitives by family, each with its abstract evaluation, `impl` and rules beside it.

They take operands of matching dtypes and shapes: promotion and broadcasting end in `xp`.
"""

# A backend looks primitives up by name when it opens, which may be before `nn` has loaded.
from xpgrad.ops import (  # noqa: F401
    activations,
    attention,
    convolution,
    cumulative,
    elementwise,
    gaussian,
    indexing,
    likelihoods,
    linalg,
    movement,
    normalization,
    pooling,
    prod,
    python_check,
    reduction,
    resampling,
    searching,
    softmax,
    threefry,
)
