"""The table of what cuBLASLt and cuDNN are known to get wrong. It needs no card."""

import pytest

from xpgrad import xp
from xpgrad.compiler.program.ir import Routine
from xpgrad_cupy.libraries.faults import FAULTS, Attempt, KnownFaults
from xpgrad_cupy.libraries.plans import dense


def routine(name, *shapes, **params):
    *operands, result = (dense(shape, xp.bfloat16, range(len(shape))) for shape in shapes)
    return Routine(name, tuple(params.items()), tuple(operands), (result,))


def backward(queries, keys, **way):
    q, k = (64, 6, queries, 64), (64, 6, keys, 64)
    return Attempt(routine("attention_backward", q, k, k, q), **way)


def convolution(groups):
    x = (8, 32, 9, 9)
    return Attempt(routine("conv", x, (32, 32 // groups, 1, 1), x, groups=groups))


def product(rows, inner, *, bias=False, **way):
    shapes = (rows, inner), (inner, 384), *[(384,)] * bias, (rows, 384)
    return Attempt(routine("matmul", *shapes), **{"algorithm": 66, **way})


#: For each fault in turn: a version and a card that have it, a call that meets it, a near miss,
#: and the next version without it.
EXAMPLES = [
    (91900, 9, backward(64, 64), backward(64, 64, has_padding_mask=True), None),
    (92301, 8, convolution(32), convolution(4), 92400),
    (130100, 9, product(64, 4097, splits=4), product(64, 4101, splits=4), 130800),
    (120901, 9, product(2, 2**30), product(2, 2**30 - 8), 130300),
    (130100, 10, product(64, 64), product(64, 64, algorithm=21), 130101),
    (130202, 8, product(64, 64, bias=True, broadcasts_c=True), product(64, 64, bias=True), 130300),
    (120803, 8, product(1, 64, bias=True), product(2, 64, bias=True), 120804),
    (130600, 12, product(1, 64, broadcasts_c=True), product(1, 64), 130700),
]


@pytest.mark.parametrize(("fault", "example"), list(zip(FAULTS, EXAMPLES, strict=True)))
def test_each_fault_is_avoided_and_no_more(fault, example):
    version, card, wrong, right, fixed = example
    known = KnownFaults(fault.library, version, card)
    assert known.of(wrong) == fault.reason
    assert known.of(right) is None
    assert fault.reason in known.key
    if fixed:
        assert KnownFaults(fault.library, fixed, card).of(wrong) is None
    if fault.cards:
        assert KnownFaults(fault.library, version, 7).of(wrong) is None


@pytest.mark.parametrize(("queries", "keys"), [(128, 192), (128, 77), (2, 128)])
def test_every_ragged_length_needs_a_padding_mask(queries, keys):
    assert KnownFaults("cuDNN", 92900, 10).of(backward(queries, keys))


def test_the_usual_calls_keep_their_fastest_ways_on_hopper():
    cudnn, cublas = KnownFaults("cuDNN", 91900, 9), KnownFaults("cuBLASLt", 130100, 9)
    assert not any(map(cudnn.of, [backward(256, 256), convolution(1), convolution(32)]))
    for inner in (384, 1152, 1536, 8192, 16384):
        assert not any(cublas.of(product(384, inner, bias=True, splits=n)) for n in range(9))
