"""Functions that rearrange arrays."""

from __future__ import annotations

import numpy as np

from xpgrad import xp
from xpgrad_conformance.cases import Function, case, record
from xpgrad_conformance.inputs import mask, plane, real, single, whole

MATRIX, BLOCK, LARGE, EMPTY = real((3, 4)), real((2, 3, 4)), single((5, 33, 17)), real((0, 3))


def _joining(function: Function) -> Function:
    return lambda *arrays, **options: function(arrays, **options)


RECORDS = [
    record(
        "xp.reshape",
        [
            case("inferred", BLOCK, (4, -1)),
            case("strided", real((4, 6)), (2, 6)).strided(),
            case("large-strided", single((33, 40)), (11, -1)).strided(),
            case("complex", plane((2, 3)), (3, 2)),
            case("to-0-d", real((1, 1)), ()),
            case("empty", EMPTY, (3, 0, 5)),
            case("misfit", MATRIX, (5, -1)).raises(ValueError),
            case("two-unknowns", MATRIX, (-1, -1)).raises(ValueError),
        ],
    ),
    record(
        "xp.permute_dims",
        [
            case("complex", plane((2, 3), dtype="complex64"), (1, 0)),
            case("bfloat16", real((2, 3), dtype="bfloat16"), (1, 0)),
            case("cycle", BLOCK, (1, 2, 0)),
            case("large", LARGE, (2, 0, 1)),
            case("bool", mask((3, 5)), (1, 0)),
            case("0-d", real(()), ()),
            case("empty", EMPTY, (1, 0)),
            case("too-few", BLOCK, (1, 0)).raises(ValueError),
            case("repeated", MATRIX, (0, 0)).raises(ValueError),
        ],
        runs="permute",
    ),
    record("xp.matrix_transpose", [case("3-d", BLOCK), case("1-d", real(3)).raises(ValueError)]),
    record(
        "xp.moveaxis",
        [
            case("one", BLOCK, 0, -1),
            case("two", BLOCK, (0, 1), (2, 0)),
            case("uneven", BLOCK, (0, 1), 2).raises(ValueError),
        ],
    ),
    record(
        "xp.expand_dims",
        [
            case("last", MATRIX, -1),
            case("two", real(()), (0, 1)),
            case("bad-axis", MATRIX, 3).raises(IndexError),
        ],
    ),
    record(
        "xp.squeeze",
        [
            case("one", real((1, 3, 1)), -1),
            case("all", real((1, 3, 1))),
            case("too-long", MATRIX, 0).raises(ValueError),
        ],
    ),
    record(
        "xp.flip",
        [
            case("all", BLOCK),
            case("large", LARGE, axis=(0, -1)),
            case("strided", MATRIX, axis=1).strided(),
            case("0-d", real(())),
            case("empty", EMPTY, axis=0),
        ],
    ),
    record(
        "xp.broadcast_to",
        [
            case("inside", real((3, 1)), (2, 3, 4)),
            case("large", single((1, 17)), (300, 17)),
            case("0-d", real(()), (2, 3)),
            case("to-empty", real((1, 3)), (0, 3)),
            case("misfit", MATRIX, (3, 1)).raises(ValueError),
        ],
        runs="broadcast",
    ),
    record(
        "xp.broadcast_arrays",
        [
            case("three", real((3, 1)), real(4), whole(())),
            case("misfit", real(2), real(3)).raises(ValueError),
        ],
    ),
    record(
        "xp.broadcast_shapes",
        [case("three", (3, 1), (0,), (2, 1, 1)), case("misfit", (2,), (3,)).raises(ValueError)],
        lambda *shapes: np.asarray(np.broadcast_shapes(*shapes)),
        lambda *shapes: xp.asarray(xp.broadcast_shapes(*shapes)),
    ),
    record(
        "xp.concat",
        [
            case("rows", MATRIX, real((1, 4)), real((2, 4))),
            case("large", LARGE, single((5, 33, 2)), axis=-1),
            case("flattened", MATRIX, real(()), axis=None),
            case("strided", MATRIX, real((2, 4)), axis=1).strided(),
            case("with-empty", EMPTY, real((2, 3)), EMPTY),
            case("all-empty", EMPTY, EMPTY),
            case("many", *(single(n % 3 + 1) for n in range(14))),
            case("mixed", single(2), real(3), whole(2)),
            case("bool", mask(3), mask(2)),
            case("misfit", MATRIX, real((3, 3))).raises(ValueError),
            case("0-d", real(()), real(())).raises(ValueError),
            case("nothing").raises(ValueError),
        ],
        _joining(np.concat),
        _joining(xp.concat),
    ),
    record(
        "xp.stack",
        [
            case("last", MATRIX, MATRIX, axis=-1),
            case("0-d", real(()), real(()), real(())),
            case("misfit", real(2), real(3)).raises(ValueError),
        ],
        _joining(np.stack),
        _joining(xp.stack),
    ),
    record(
        "xp.unstack",
        [
            case("middle", BLOCK, axis=1),
            case("to-0-d", real(3)),
            case("0-d", real(())).raises(ValueError),
        ],
    ),
    record(
        "xp.roll",
        [
            case("flat", MATRIX, 5),
            case("two-axes", LARGE, (-1, 40), axis=(0, 2)),
            case("one-shift", MATRIX, 1, axis=(0, 1)),
            case("empty", EMPTY, 1, axis=0),
            case("uneven", MATRIX, (1, 2, 3), axis=(0, 1)).raises(ValueError),
        ],
        runs="roll",
    ),
    record(
        "xp.tile",
        [
            case("more-axes", real(3), (2, 2)),
            case("fewer-axes", single((3, 17)), (9,)),
            case("never", MATRIX, (0, 2)),
            case("negative", MATRIX, (-1,)).raises(ValueError),
        ],
    ),
]
