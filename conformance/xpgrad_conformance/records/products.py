"""Products of vectors, matrices and tensors."""

from __future__ import annotations

import numpy as np
from numpy import inf, nan

from xpgrad import xp
from xpgrad_conformance.cases import as_numpy, case, record
from xpgrad_conformance.inputs import HALVES, exact, mask, plane, real, single, whole

# A small product is a generated loop, and a large one a call to BLAS or cuBLAS.
TRANSPOSED = [
    case("small", real((4, 3)), real((2, 4))),
    case("medium", real((65, 70)), real((33, 65))),
    case("large", single((180, 200)), single((150, 180))),
    case("batched", single((3, 65, 70)), single((3, 33, 65))),
]

RECORDS = [
    record(
        "xp.matmul",
        [
            case("small", real((3, 4)), real((4, 2))),
            case("small-float32", single((3, 4)), single((4, 2))),
            case("medium", single((70, 65)), single((65, 33))),
            case("large", single((200, 180)), single((180, 150))),
            case("large-float64", real((200, 180)), real((180, 150))),
            case("deep", single((3, 5000), -1, 2), single((5000, 2), -1, 2)),
            case("outer", single((300, 1)), single((1, 270))),
            case("strided", single((65, 140)), single((33, 130))).strided(),
            case("vectors", real(5), real(5)),
            case("matrix-vector", single((300, 270)), single(270)),
            case("vector-matrix", single(270), single((270, 300))),
            case("vector-batch", real(3), real((2, 3, 4))),
            case("batch-matrix", real((2, 3, 4)), real((4, 2))),
            case("batched", real((2, 3, 4)), real((2, 4, 2))),
            case("batched-medium", single((3, 70, 65)), single((3, 65, 33))),
            case("broadcast", real((2, 1, 2, 3)), real((3, 3, 2))),
            case("broadcast-medium", real((70, 65)), real((2, 65, 33))),
            case("mixed", single((3, 4)), real((4, 2))),
            case("complex", plane((3, 4)), plane((4, 2))),
            case("complex-medium", plane((2, 70, 65), dtype="complex64"), single((65, 33))),
            *(case(d, real((2, 3, 4), dtype=d), real((2, 4, 2), dtype=d)) for d in HALVES),
            case("empty-inside", real((3, 0)), real((0, 2))),
            case("empty-outside", real((0, 3)), real((3, 2))),
            case("non-finite", exact([[inf, 1], [nan, 0], [1, 2]]), exact([[0.0, 1], [1, 1]])),
            case("integers", whole((70, 65)), whole((65, 33))),
            case("overflow", whole((3, 9), -99, 99, "int8"), whole((9, 2), -99, 99, "int8")),
            case("bool", mask((4, 2)), mask((2, 5))),
            case("misfit", real((3, 4)), real((3, 4))).raises(ValueError, r"\(3, 4\)"),
            case("batch-misfit", real((2, 3, 3)), real((4, 3, 3))).raises(ValueError),
            case("0-d", real(()), real(3)).raises(ValueError),
        ],
    ),
    as_numpy("both-transposed", lambda a, b: a.mT @ b.mT, TRANSPOSED),
    as_numpy(
        "by-its-transpose",
        lambda a: (a @ a.mT, a.mT @ a),
        [case("small", real((3, 4))), case("medium", single((70, 65)))],
    ),
    as_numpy(
        "of-slices",
        lambda a, b: a[1:, 2:67] @ b[:65, :-3],
        [case("medium", single((71, 80)), single((70, 36)))],
    ),
    record(
        "xp.tensordot",
        [
            case("default", real((2, 3, 4)), real((3, 4, 2))),
            case("outer", real(3), real((2, 2)), axes=0),
            case("listed", real((2, 3, 4)), real((4, 5, 2)), axes=([0, -1], [2, 0])),
            case("medium", single((65, 7, 10)), single((33, 65)), axes=([0], [1])),
            case("empty", real((2, 0)), real((0, 3)), axes=1),
            case("complex", plane((2, 3)), plane((3, 2)), axes=1),
            case("misfit", real((2, 3)), real((2, 3)), axes=1).raises(ValueError),
        ],
    ),
    record(
        "computed-axes",
        [case("numpy-integer", real((2, 3)), real((3, 2)))],
        lambda a, b: np.tensordot(a, b, axes=1),
        lambda a, b: xp.tensordot(a, b, axes=np.int64(1)),
    ),
    record(
        "xp.vecdot",
        [
            case("broadcast", real((2, 1, 4)), real((3, 4))),
            case("columns", single((300, 3), -1, 2), single((300, 3), -1, 2), axis=-2),
            case("int8", whole(9, -99, 99, "int8"), whole(9, -99, 99, "int8")),
            case("bool", mask((5, 2)), mask(2)),
            case("complex", plane((2, 3)), plane(3)),
            case("bfloat16", real(300, 0, 2, "bfloat16"), real(300, 0, 2, "bfloat16")),
            case("empty", real((2, 0)), real(0)),
            case("misfit", real(3), real(1)).raises(ValueError),
        ],
        np.vecdot,
    ),
    record(
        "xp.einsum",
        [
            case("product", "ij,jk->ik", real((3, 4)), real((4, 2))),
            case("implicit", "kj, Aj", real((3, 4)), real((2, 4))),
            case("attention", "bhqd,bhkd->bhqk", single((2, 3, 17, 9)), single((2, 3, 19, 9))),
            case("transpose", "ijk->kij", real((2, 3, 4))),
            case("trace", "ii", real((3, 3))),
            case("diagonals", "ijiij->ji", real((2, 3, 2, 2, 3))),
            case("chain", "ij,kl,jk,l", real((2, 3)), real((4, 2)), real((3, 4)), real(2)),
            case("shared-by-three", "i,i,ij->j", real(3), real(3), real((3, 2))),
            case("summed-alone", "ij,k->k", real((2, 3)), real(2)),
            case("ellipsis", "...ij,j...->i...", real((2, 1, 2, 3)), real((3, 4))),
            case("broadcast", "ij,ij->i", real((2, 1)), real((2, 3))),
            case("0-d", ",i", real(()), real(3)),
            case("empty", "ij,jk,ll->ik", real((2, 0)), real((0, 3)), real((0, 0))),
            case("complex", "i,ij", plane(3), plane((3, 2))),
            case("float16", "ij,j", real((3, 4), dtype="float16"), real(4, dtype="float16")),
            case("int8", "ij->i", whole((2, 9), -99, 99, "int8")),
            case("bool", "ij,jk", mask((3, 2)), mask((2, 3))),
            case("misfit", "ij,j", real((2, 3)), real(2)).raises(ValueError, "3 and 2"),
            case("not-square", "ii", real((2, 3))).raises(ValueError, "diagonal"),
            case("too-few-labels", "i", real((2, 3))).raises(ValueError, "does not fit"),
            case("too-few-operands", "i,i", real(2)).raises(ValueError, "2 operands"),
            case("unknown-label", "i->j", real(2)).raises(ValueError, "result"),
            case("repeated-in-result", "i->ii", real(2)).raises(ValueError, "result"),
            case("lost-ellipsis", "...i->i", real((2, 3))).raises(ValueError, "ellipsis"),
            case("unreadable", "i..", real(2)).raises(ValueError, "cannot read"),
        ],
    ),
]
