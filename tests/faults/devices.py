"""Faults in a backend's kernels and in generated code."""

import numpy as np

from faults.planting import Fault, compiled, entry, kernel
from xpgrad.compiler.fusion.views import VIEWS
from xpgrad.core import dtypes
from xpgrad_numpy.codegen.approximations import EXPANSIONS


def _lost_repeats(x, positions, rows):
    result = np.array(x)
    result[positions] += rows
    return result


def _tf32(a, b, **options):
    if a.dtype == np.float32:
        a, b = ((np.array(x).view("u4") & 0xFFFFE000).view("f4") for x in (a, b))
    return np.matmul(a, b)


def _first_block(x, axes):
    return np.max(x[tuple(slice(256 if n in axes else None) for n in range(x.ndim))], axis=axes)


def _no_tail(x):
    """Of an array beyond one block, what does not fill a vector of four is never written."""
    y = np.array(np.tanh(x), order="C")
    if y.size > 256:
        y.reshape(-1)[y.size // 4 * 4 :] = 0
    return y


def _stride_ignored(node, point):
    return tuple(index + part.start for index, part in zip(point, node.params["window"]))


def _rough_exp(m, x):
    return _EXP(m, x) * 1.002


_EXP = EXPANSIONS["exp", dtypes.float32]

BACKENDS = [
    Fault(
        "x**2 gives x, on one device",
        kernel("pow", lambda x, y: np.where(y == 2, x, x**y), "strict"),
        "xp.pow[",
        "formula",
        "pow",
    ),
    Fault(
        "sin is sinh, on one device", kernel("sin", np.sinh, "strict"), "xp.sin[", "formula", "sin"
    ),
    Fault("TF32", kernel("matmul", _tf32), "xp.matmul[", "dense", "linear"),
    Fault("TF32 on one device", kernel("matmul", _tf32, "strict"), "xp.matmul[", "dense", "linear"),
    Fault(
        "a repeated index is lost",
        kernel("scatter_add", _lost_repeats),
        "__getitem__[",
        "text",
        "embedding",
    ),
    Fault(
        "indices wrap",
        kernel("check", lambda x, bounds: np.where(x > bounds.high, x % (bounds.high + 1), x)),
        "xp.take[",
    ),
    Fault(
        "indices are clamped, on one device",
        kernel("check", lambda x, bounds: np.clip(x, bounds.low, bounds.high), "strict"),
        "nn.embedding[",
    ),
    Fault("a maximum sees one block", kernel("max", _first_block, "strict"), "xp.max["),
    Fault(
        "a kernel leaves its tail unwritten",
        kernel("tanh", _no_tail, "strict"),
        "xp.tanh[",
        "dense",
        "tanh",
    ),
    Fault("a float32 sum drifts", kernel("sum", lambda x, axes: np.sum(x, axis=axes)), "drift"),
    Fault(
        "float64 goes through float32",
        kernel(
            "log", lambda x: np.log(x.astype("c8" if x.dtype.kind == "c" else "f4")).astype(x.dtype)
        ),
        "xp.log[",
    ),
    Fault("expm1 cancels", kernel("expm1", lambda x: np.exp(x) - 1), "xp.expm1["),
    Fault("maximum skips NaN", kernel("maximum", np.fmax, "strict"), "xp.maximum["),
    Fault(
        "a sort is unstable",
        kernel("argsort", lambda x: x.shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True)),
        "xp.argsort[",
    ),
    Fault(
        "a kernel overwrites its input",
        kernel(
            "negative",
            lambda x: np.negative(x, out=x if np.ndim(x) and x.flags.writeable else None),
        ),
        "xp.negative[",
    ),
    Fault(
        "a kernel ignores strides",
        kernel("exp", lambda x: np.exp(np.ravel(x, "K").reshape(np.shape(x)))),
        "xp.exp[",
    ),
    Fault(
        "a remainder has the sign of the dividend",
        kernel("remainder", np.fmod, "strict"),
        "xp.remainder[",
    ),
]
COMPILER = [
    Fault(
        "a fused subtraction is swapped",
        compiled("subtract", lambda apply, a, b: apply("subtract", b, a)),
        "xp.subtract[",
    ),
    Fault(
        "fused after a product, a sum loses its sign",
        compiled(
            "add",
            lambda apply, a, b: apply(
                "subtract" if getattr(a, "op", "") == "multiply" else "add", a, b
            ),
        ),
        "programs/",
    ),
    Fault(
        "a compiled maximum skips NaN",
        compiled("maximum", lambda apply, a, b: apply("where", apply("less", b, a), a, b)),
        "xp.maximum[",
    ),
    Fault(
        "a compiled sin is cos",
        compiled("sin", lambda apply, x: apply("cos", x)),
        "xp.sin[",
        "formula",
        "sin",
    ),
    Fault(
        "a compiled flip does nothing",
        entry(VIEWS, "flip", lambda node, point: point),
        "xp.flip[",
        "formula",
        "flip",
    ),
    Fault(
        "a compiled slice ignores its step",
        entry(VIEWS, "slice", _stride_ignored),
        "__getitem__[",
        "formula",
        "__getitem__",
    ),
    Fault(
        "the compiled float32 exp is rough",
        entry(EXPANSIONS, ("exp", dtypes.float32), _rough_exp),
        "xp.exp[",
        "formula",
        "exp",
    ),
]
