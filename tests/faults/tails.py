"""Faults that show only far out, near a pole, or at a tiny or a huge scale."""

from faults.planting import edited

TAILS = [
    edited(
        "compiled float32 sine, cosine and tangent reduce huge angles with too few digits of pi",
        "accuracy/xp.sin[float32]",
        "xpgrad_numpy.codegen.approximations.trigonometry:_turns",
        "_PIECES[1:]",
        "_PIECES[1:3]",
    ),
    edited(
        "the compiled logarithm of a subnormal float64 takes off the shift of float32",
        "accuracy/xp.log[float64]",
        "xpgrad_numpy.codegen.approximations.logarithms:reduced",
        "n - fraction, n)",
        "n - 23, n)",
    ),
    edited(
        "the slope of i1e has the wrong sign far out on the left",
        "special/xp.special.i1e[float32]",
        "ops.special.bessel:_ive_slope",
        "select(remainder(n, literal(2, n.dtype)).eq(0), -sign(x), -1)",
        "-sign(x)",
    ),
    edited(
        "the slope of betaln by a huge argument cancels when the other one is moderate",
        "slope of betaln",
        "ops.special.zeta:digamma_rise",
        "(absolute(step) < x / 8) | ((x > 100) & (step > 0) & (step < math.inf))",
        "(absolute(step) < x / 8) & (absolute(step) < 1)",
    ),
    edited(
        "clipping by global norm gives zeros when its float32 factor underflows",
        "extreme-clipping",
        "optim.clipping:ClipByGlobalNorm.advance",
        "g * roots[g.dtype] * roots[g.dtype]",
        "g * (roots[g.dtype] * roots[g.dtype])",
    ),
    edited(
        "the slope of binary cross-entropy fades for a tiny probability that is right",
        "binary_cross_entropy of a sure no",
        "ops.likelihoods:_by_probability",
        "(variance < _LEAST_VARIANCE) & ~is_right",
        "variance < _LEAST_VARIANCE",
    ),
    edited(
        "the second derivative of mish is cut to zero too early on the left",
        "accuracy/nn.mish[float32]",
        "ops.activations:_mish_curvature",
        "absolute(x) > -_SHUT",
        "absolute(x) > _OPEN",
    ),
    edited(
        "a compiled float64 power treats every exponent beyond 2**31 as that one",
        "xp.pow:vast",
        "xpgrad_numpy.codegen.approximations.powers:_of_size",
        "-(2.0**70), 2.0**70",
        "-(2.0**31), 2.0**31",
    ),
]
