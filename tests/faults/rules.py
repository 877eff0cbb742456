"""Wrong derivatives and batching rules, which are wrong on every device alike."""

from faults.planting import Fault, edit, rule
from xpgrad.core.values import PRIMITIVES
from xpgrad.ops.elementwise import cos, select, sin
from xpgrad.ops.linalg import matmul, transposed


def _no_conjugate(index, a, b, **params):
    return lambda g: matmul(*([transposed(a), g] if index else [g, transposed(b)]), **params)


RULES = [
    Fault(
        "a wrong sign", rule("cos", partials=(lambda x, y: sin(x),)), "xp.cos[", "formula", "cos"
    ),
    Fault(
        "tanh's slope adds",
        rule("tanh", partials=(lambda x, y: 1 + y * y,)),
        "xp.tanh[",
        "dense",
        "tanh",
    ),
    Fault(
        "sigmoid's slope is taken at its input",
        rule("sigmoid", partials=(lambda x, y: x * (1 - x),)),
        "nn.sigmoid[",
        "dense",
        "sigmoid",
    ),
    Fault(
        "a slope is a hundredth too steep",
        rule("sqrt", partials=(lambda x, y: 0.505 / y,)),
        "xp.sqrt[",
        "formula",
        "sqrt",
    ),
    Fault(
        "a slope is wrong only for large inputs",
        rule("sin", partials=(lambda x, y: select(x > 5, 0, cos(x)),)),
        "xp.sin[",
    ),
    Fault(
        "subtract's second slope is 1",
        rule("subtract", partials=(1, 1)),
        "xp.subtract[",
        "formula",
        "subtract",
    ),
    Fault(
        "a broadcast is not summed",
        edit(
            "ops.movement:_sum_transpose",
            'PRIMITIVES["sum"](g, axes=axes)',
            'PRIMITIVES["max"](g, axes=axes)',
        ),
        "xp.add[",
        "formula",
        "multiply",
    ),
    Fault(
        "a scalar's gradient is a mean",
        edit(
            "ops.elementwise:Elementwise.vjp",
            "(pull(g), axes=axes)",
            "(pull(g), axes=axes) / g.size",
        ),
        "xp.multiply[",
    ),
    Fault(
        "a transpose is not undone",
        rule("flip", transpose=lambda index, x, axes: lambda g: g),
        "xp.flip[",
        "formula",
        "flip",
    ),
    Fault(
        "a running sum is transposed forwards",
        edit("ops.cumulative:_sum_from_the_end", "flip(g, (axis,))", "g"),
        "cumulative_sum[",
        "formula",
        "cumulative_sum",
    ),
    Fault(
        "a product's pullback does not conjugate",
        rule("matmul", transpose=_no_conjugate),
        "xp.matmul[",
    ),
    Fault(
        "tied maxima each get it all",
        edit(
            "ops.reduction:_ties_share_equally",
            "chosen / spread(sum_p(chosen, axes=axes), x.shape, axes)",
            "chosen",
        ),
        "tied-max",
    ),
    Fault("relu has a slope at 0", rule("relu", partials=(lambda x, y: x >= 0,)), "relu-at"),
    Fault(
        "the unused branch poisons a gradient",
        edit(
            "ops.elementwise:_times",
            "return mul_no_nan(tangent, partial)",
            "return multiply(tangent, partial)",
        ),
        "unused-branch",
    ),
    Fault(
        "overwritten elements keep their gradient",
        edit(
            "ops.movement:_update_slice_transpose",
            "update_slice(g, full(shape, 0, g.dtype, g.device), window)",
            "g",
        ),
        "__setitem__",
    ),
    Fault(
        "a value that is used twice keeps one gradient",
        edit("transforms.ad.accumulation:added", "or total + ", "or "),
        "xp.var[",
    ),
    Fault(
        "forward mode drops a term of a product",
        edit("ops.linear:add_tangents", "reduce(add, terms)", "terms[0]"),
        "xp.matmul[",
    ),
    Fault(
        "softmax's backward pass forgets its sum",
        edit("ops.softmax:_times_jacobian", "mul_no_nan(relative, y)", "0 * y"),
        "nn.softmax[",
        "text",
        "softmax",
    ),
    Fault(
        "a norm's backward pass forgets the mean",
        edit("ops.normalization:_standardize_vjp", "if centered:", "if False:"),
        "nn.layer_norm[",
        "text",
        "layer_norm",
    ),
    Fault(
        "gelu's slope lacks a term",
        rule("gelu", partials=(lambda x, y: y / x,)),
        "nn.gelu[",
        "text",
        "gelu",
    ),
    Fault(
        "the label's gradient has the wrong sign",
        edit("ops.likelihoods:_pick_vjp", "spread(g,", "spread(-g,"),
        "nn.cross_entropy[",
        "text",
        "cross_entropy",
    ),
    Fault(
        "every element of a pool's window gets the gradient",
        edit(
            "ops.pooling:_max_pool_vjp", "index.eq(broadcast(numbers, index.shape))", "index >= 0"
        ),
        "nn.max_pool2d[",
        "image",
        "MaxPool2d",
    ),
    Fault(
        "exp is wrong at second order only",
        rule("exp", partials=(lambda x, y: y.detach(),)),
        "xp.exp[",
        "formula",
        "exp",
        order=2,
    ),
    Fault(
        "a norm is wrong at second order only",
        edit("ops.normalization:_standardize_vjp", "if of_factor is not None:", "if False:"),
        "nn.layer_norm[",
        "text",
        "layer_norm",
        order=2,
    ),
]
BATCHING = [
    Fault(
        "vmap flips the lanes too",
        rule("flip", batch=lambda x, axes: PRIMITIVES["flip"](x, axes=tuple(range(x.ndim)))),
        "xp.flip[",
    ),
    Fault(
        "vmap rolls the wrong axis",
        rule("roll", batch=lambda x, **params: PRIMITIVES["roll"](x, **params)),
        "xp.roll[",
    ),
    Fault(
        "every lane gathers from the first",
        edit("ops.indexing:_one_table", "* count\n", "* 0\n"),
        "xp.take[",
    ),
]
