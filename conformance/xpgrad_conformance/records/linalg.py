"""Linear algebra. The oracles are NumPy's and SciPy's, brought to xpgrad's conventions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import inf, nan
from numpy.linalg import LinAlgError
from numpy.random import RandomState

import xpgrad as xg
from xpgrad import xp
from xpgrad_conformance.cases import Case, Record, case, record
from xpgrad_conformance.inputs import Draw, Host, exact, plane, real, single, whole

# Inputs


def _adjoint(a: Host) -> Any:
    return a.conj().mT


def _noise(rng: RandomState, shape: tuple[int, ...], dtype: str) -> Any:
    parts = rng.normal(size=(2, *shape))
    return parts[0] + 1j * parts[1] if dtype.startswith("complex") else parts[0]


def general(*shape: int, dtype: str = "float64") -> Draw:
    """Singular values well apart and far from zero, so that every factor is well determined."""

    def make(rng: RandomState) -> Any:
        u, _, vh = np.linalg.svd(_noise(rng, shape, dtype), full_matrices=False)
        return (u * np.linspace(3, 1, u.shape[-1]) @ vh).astype(dtype)

    return Draw(make, ordinary=True)


def definite(*shape: int, dtype: str = "float64") -> Draw:
    """Hermitian, with eigenvalues well apart from one to three."""

    def make(rng: RandomState) -> Any:
        q = np.linalg.qr(_noise(rng, shape, dtype)).Q
        return (q * np.linspace(1, 3, shape[-1]) @ _adjoint(q)).astype(dtype)

    return Draw(make, ordinary=True)


def dominant(*shape: int, dtype: str = "float64") -> Draw:
    """A large diagonal keeps the triangles regular and the eigenvalues apart."""

    def make(rng: RandomState) -> Any:
        size = shape[-1]
        return (_noise(rng, shape, dtype) / size + np.diag(np.arange(size) + 3)).astype(dtype)

    return Draw(make, ordinary=True)


def smooth_at(numbers: Any) -> Draw:
    """A chosen matrix at which finite differences can still be trusted."""
    return Draw(lambda rng: np.array(numbers) * 1.0, ordinary=True)


RANK_ONE = [[1.0, 2.0], [2.0, 4.0]]
#: Whether its last pivot is exactly zero depends on the order of the arithmetic.
RANK_TWO = (np.arange(1, 10).reshape(3, 3) / 10).tolist()
HOLED = exact([[[2.0, 0.0], [0.0, 4.0]], [[1.0, 0.0], [0.0, inf]]])
NANS = np.full((2, 2), nan)


def _kinds(draw: Callable[..., Draw], rows: int = 3, columns: int = 3) -> list[Case]:
    """CuPy has other routines for a stack than for one matrix."""
    return [
        case("real", draw(rows, columns)),
        case("complex-stack", draw(2, rows, columns, dtype="complex128")),
        case("complex64", draw(rows, columns, dtype="complex64")),
        case("float32-stack", draw(2, 1, rows, columns, dtype="float32")),
        case("vector", real(3)).raises(ValueError, "matrices"),
    ]


def _square(draw: Callable[..., Draw]) -> list[Case]:
    return [*_kinds(draw), case("not-square", real((2, 3))).raises(ValueError, "square")]


# Oracles


def _turn(v: Host) -> Any:
    """For each column, what makes its first largest element real and positive."""
    first = np.argmax(abs(v) >= 0.999 * abs(v).max(axis=-2, keepdims=True), axis=-2, keepdims=True)
    pivots = np.take_along_axis(v, first, axis=-2)
    return abs(pivots) / pivots


def _completed(q: Host) -> Any:
    m, k = q.shape[-2:]
    mirror = q @ _qr(_adjoint(q[..., :k, :]))[0] + np.eye(m, k)
    reflection = np.eye(m) - mirror @ np.linalg.solve(_adjoint(mirror)[..., :k], _adjoint(mirror))
    return np.concatenate([q, reflection[..., k:]], axis=-1)


def _qr(a: Host, mode: str = "reduced") -> Any:
    found = np.linalg.qr(a)
    pivots = np.linalg.diagonal(found.R)[..., None, :]
    q = found.Q * pivots / abs(pivots)
    q = _completed(q) if mode == "complete" else q
    return found._replace(Q=q, R=np.triu(_adjoint(q) @ a))


def _eigh(a: Host) -> Any:
    found = np.linalg.eigh(a)
    return found._replace(eigenvectors=found.eigenvectors * _turn(found.eigenvectors))


def _eig(a: Host) -> Any:
    found = np.linalg.eig(a)
    w, v = (x.astype(complex) for x in found)
    order = np.lexsort((w.imag, w.real.round(9)))
    w, v = np.take_along_axis(w, order, -1), np.take_along_axis(v, order[..., None, :], -1)
    return found._replace(eigenvalues=w, eigenvectors=v * _turn(v))


def _svd(a: Host, full_matrices: bool = True) -> Any:
    found = np.linalg.svd(a, full_matrices=False)
    u, v = found.U, _adjoint(found.Vh)
    turn = _turn(u if a.shape[-2] < a.shape[-1] else v)
    u, v = (_completed(x * turn) if full_matrices else x * turn for x in (u, v))
    return found._replace(U=u, Vh=_adjoint(v))


def _solve_triangular(a: Host, b: Host, **options: Any) -> Any:
    from scipy.linalg import solve_triangular

    return solve_triangular(a, b, **options)


_ROTATION = [[0.0, -1.0, 0.0], [1.0, 0.0, 0.0], [0.0, 0.0, 0.0]]

FACTORISATIONS = [
    record(
        "xp.linalg.cholesky",
        [
            *_square(definite),
            case("upper", definite(3, 3, dtype="complex128"), upper=True),
            case("large", definite(40, 40)),
            case("empty", real((2, 0, 0))),
            case("not-finite", HOLED).gives(np.stack([np.sqrt(HOLED[0]), NANS])),
            case("indefinite", exact([[1.0, 2.0], [2.0, 1.0]])).raises(LinAlgError, "definite"),
            case("semidefinite", exact([np.eye(2), np.full((2, 2), 0.7)])).raises(LinAlgError),
        ],
        runs="stand_in",
    ),
    record(
        "xp.linalg.qr",
        [
            *_kinds(general, 4, 3),
            case("wide", general(2, 4, dtype="complex128")),
            case("complete", general(5, 2, dtype="complex128"), mode="complete"),
            case("unknown-mode", real((2, 2)), mode="raw").raises(ValueError, "mode"),
        ],
        _qr,
    ),
    record(
        "xp.linalg.eigh",
        [
            *_square(definite),
            case("tied-elements", smooth_at([[2, 1], [1, 2]])),
            case("large-stack", definite(2, 34, 34)).value_only(),
        ],
        _eigh,
    ),
    record(
        "xp.linalg.eigvalsh",
        [
            *_square(definite),
            case("repeated", np.eye(3)).has_gradient(np.eye(3)),
            case("huge", exact(RANK_ONE) * 1e200 + np.eye(2) * 1e200).value_only(),
            case("empty", real((0, 2, 2))),
        ],
    ),
    record(
        "xp.linalg.eig",
        [*_square(dominant), case("conjugate-pair", smooth_at([[1, -3], [2, 1.5]]))],
        _eig,
    ),
    record(
        "xp.linalg.eigvals",
        [
            case("real", dominant(2, 3, 3)),
            case("equal-real-parts", exact(_ROTATION) + np.eye(3)),
            case("repeated", np.eye(2)).has_gradient(np.eye(2)),
        ],
        lambda a: _eig(a).eigenvalues,
    ),
    record(
        "xp.linalg.svd",
        [
            *_kinds(general, 4, 2),
            case("wide", general(2, 4, dtype="complex128")),
            case("wide-reduced", general(2, 2, 3), full_matrices=False),
            case("square", general(3, 3)),
            case("large-stack", general(2, 36, 33), full_matrices=False).value_only(),
        ],
        _svd,
    ),
    record(
        "xp.linalg.svdvals",
        [
            *_kinds(general, 2, 3),
            case("repeated", np.eye(3, 2)).has_gradient(np.eye(3, 2)),
            case("zero", np.zeros((2, 3, 2))).has_gradient(np.zeros((2, 3, 2))),
        ],
    ),
]

SOLVERS = [
    record(
        "xp.linalg.solve",
        [
            case("vector", general(3, 3), real(3)),
            case("complex-stack", general(2, 3, 3, dtype="complex128"), plane((3, 2))),
            case("one-matrix-float32", general(3, 3, dtype="float32"), single((2, 3, 2))),
            case("no-columns", general(2, 2), real((2, 0))),
            case("badly-scaled", exact([[1e-20, 2.0], [3.0, 4e20]]), exact([1.0, 1e20])),
            case("singular", exact(RANK_ONE), real(2)).raises(LinAlgError, "singular"),
            case("one-singular", exact([np.eye(3), RANK_TWO]), real(3)).raises(LinAlgError),
            case("unequal-sizes", real((2, 2)), real(3)).raises(ValueError, "shapes"),
        ],
    ),
    record(
        "xp.linalg.solve_triangular",
        [
            case("upper", dominant(3, 3), real(3)),
            case("unit", dominant(3, 3), real((3, 2)), lower=True, unit_diagonal=True),
            case("adjoint", dominant(2, 3, 3, dtype="complex128"), plane((2, 3, 2)), trans="C"),
            case("large", dominant(12, 12, dtype="complex64"), single((12, 3)), trans=1),
            case("singular", exact([[1.0, 2.0], [3.0, 0.0]]), real(2)).raises(LinAlgError),
        ],
        _solve_triangular,
    ),
    record(
        "xp.linalg.inv",
        [
            *_square(general),
            case("integers", exact([[2, 1], [1, 3]])),
            case("bfloat16", general(2, 2, dtype="bfloat16")).value_only(),
            case("not-finite", HOLED).gives(np.stack([np.diag([0.5, 0.25]), NANS])),
            case("singular", exact(RANK_TWO)).raises(LinAlgError, "singular"),
        ],
    ),
    record(
        "xp.linalg.det",
        [
            *_square(general),
            case("singular", exact(RANK_ONE)).has_gradient([[4, -2], [-2, 1]]),
            case("singular-stack", smooth_at([RANK_TWO, np.ones((3, 3)), np.zeros((3, 3))])),
            case("empty", real((2, 0, 0))),
        ],
        runs="cofactors",
    ),
    record(
        "xp.linalg.slogdet",
        [
            *_square(general),
            case("singular", exact([RANK_TWO, -np.eye(3)]))
            .gives((exact([0.0, -1.0]), exact([-inf, 0.0])))
            .has_gradient([np.full((3, 3), nan), -np.eye(3)]),
        ],
    ),
    record(
        "xp.linalg.pinv",
        [
            *_kinds(general, 2, 4),
            case("truncated", general(4, 3, dtype="complex128"), rtol=0.5),
            case("repeated", smooth_at(np.eye(3, 2))),
            case("rank-one-stack", exact([RANK_ONE, np.zeros((2, 2))])),
        ],
        runs="stein",
    ),
    record(
        "xp.linalg.matrix_rank",
        [
            case("stack", exact([RANK_TWO, np.eye(3), np.zeros((3, 3))])),
            case("tolerance", general(3, 4, dtype="complex128"), rtol=0.5),
            case("not-finite", HOLED).raises(LinAlgError, "finite"),
        ],
    ),
    record(
        "xp.linalg.matrix_power",
        [
            case("fifth", plane((2, 2, 2), -1, 1), 5),
            case("negative", general(3, 3), -2),
            case("zeroth", real((2, 2)), 0),
            case("integers", whole((3, 3)), 3),
            case("singular", exact(RANK_ONE), -1).raises(LinAlgError),
        ],
    ),
]


def _reporting(solver: Callable[..., Any]) -> Callable[..., Any]:
    def oracle(a: Host, *others: Host, **options: Any) -> Any:
        return solver(a, *others, **options), np.zeros(a.shape[:-2], np.int32)

    return oracle


def _as_tuple(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **options: tuple(function(*args, **options))


#: Of these only the first has an inverse or a Cholesky factor.
MIXED = exact([np.diag([4.0, 16.0]), RANK_ONE, [[1.0, 0.0], [inf, 1.0]]])
MIXED_INFO = exact([0, 1, 2], "int32")

REPORTING = [
    record(
        "xp.linalg.cholesky_ex",
        [
            case("complex-upper", definite(2, 2, 2, dtype="complex128"), upper=True),
            case("empty", real((2, 0, 0))),
            case("failures", MIXED)
            .gives((np.stack([np.diag([2.0, 4.0]), NANS, NANS]), MIXED_INFO))
            .value_only(),
        ],
        _reporting(np.linalg.cholesky),
        _as_tuple(xp.linalg.cholesky_ex),
    ),
    record(
        "xp.linalg.solve_ex",
        [
            case("broadcast", general(2, 2, 2, dtype="float32"), single((3, 1, 2, 1))),
            case("failures", MIXED, exact([4.0, 4.0]))
            .gives((np.stack([[1.0, 0.25], *NANS]), MIXED_INFO))
            .value_only(),
        ],
        _reporting(np.linalg.solve),
        _as_tuple(xp.linalg.solve_ex),
    ),
    record(
        "xp.linalg.inv_ex",
        [
            case("real", general(2, 2)),
            case("failures", MIXED)
            .gives((np.stack([np.diag([0.25, 0.0625]), NANS, NANS]), MIXED_INFO))
            .value_only(),
        ],
        _reporting(np.linalg.inv),
        _as_tuple(xp.linalg.inv_ex),
    ),
    record(
        "solvers-in-a-loop",
        [
            case("real", definite(2, 2, 2)),
            case("singular", exact([np.eye(2), RANK_ONE])).raises(LinAlgError),
        ],
        lambda stack: np.linalg.inv(np.linalg.cholesky(stack)),
        lambda stack: xg.scan(
            lambda _, a: (None, xp.linalg.inv(xp.linalg.cholesky(a))), None, stack
        )[1],
        runs="singular indefinite",
    ),
]

NORMS = [
    record(
        "xp.linalg.vector_norm",
        [
            *(case(f"order-{p}", plane((3, 4)), axis=0, ord=p) for p in (0, 1, 2, 3.5, -1, inf)),
            case("least", single((2, 3, 2)), axis=(2, 0), keepdims=True, ord=-inf),
            *(case(f"origin-{p}", np.zeros(2), ord=p).has_gradient([0, 0]) for p in (1, 2, 3, inf)),
            case("huge", exact([3e200, 4e200])).gives(exact(5e200)).has_gradient([0.6, 0.8]),
            case("tiny", exact([3e-200, 4e-200])).gives(exact(5e-200)).has_gradient([0.6, 0.8]),
            case("empty", real((0, 2)), axis=0),
            case("unknown-order", real(2), ord="fro").raises(ValueError, "order"),
        ],
    ),
    record(
        "xp.linalg.matrix_norm",
        [
            *(
                case(f"order-{p}", general(2, 2, 3, dtype="complex128"), ord=p)
                for p in ("fro", "nuc", 1, -1, 2, -2, inf, -inf)
            ),
            *(
                case(f"origin-{p}", np.zeros((2, 2)), ord=p).has_gradient(np.zeros((2, 2)))
                for p in ("fro", "nuc", 2)
            ),
            case("tied", np.eye(2), ord=2, keepdims=True).has_gradient(np.eye(2) / 2),
            case("unknown-order", real((2, 2)), ord=3).raises(ValueError, "order"),
        ],
    ),
]

PRODUCTS = [
    record(
        "xp.linalg.cross",
        [
            case("broadcast", plane((3, 2)), real((3, 1)), axis=-2),
            case("integers", whole(3), whole((2, 3))),
            case("flat", real(2), real(2)).raises(ValueError, "3 elements"),
        ],
    ),
    record(
        "xp.linalg.outer",
        [
            case("vectors", plane(3), real(2)),
            case("matrix", real((2, 2)), real(2)).raises(ValueError, "vectors"),
        ],
    ),
    record(
        "xp.linalg.diagonal",
        [case(f"offset-{k}", real((2, 3, 4)), offset=k) for k in (0, 2, -1, -3, 7)],
    ),
    record(
        "xp.linalg.trace",
        [case("offset", plane((2, 4, 3)), offset=-1), case("int8", whole((3, 3), dtype="int8"))],
    ),
    record("xp.linalg.matmul", [case("stack", plane((2, 2, 3)), real((3, 2)))]),
    record("xp.linalg.matrix_transpose", [case("stack", plane((2, 2, 3)))]),
    record("xp.linalg.tensordot", [case("one-axis", plane((2, 3)), real((3, 2)), axes=1)]),
    record("xp.linalg.vecdot", [case("conjugates", plane((2, 3)), plane(3))]),
]

RECORDS: list[Record] = [*FACTORISATIONS, *SOLVERS, *REPORTING, *NORMS, *PRODUCTS]
