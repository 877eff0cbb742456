"""The known ways in which cuBLASLt and cuDNN give wrong numbers on a call that we can make.

Those of cuBLAS are from the release notes of CUDA 12.9 Update 1 and 13.4 Update 1, with NVIDIA's
number for each. Nothing here needs either library, or a card.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from xpgrad.compiler.kernel.tensors import as_matrices
from xpgrad.compiler.program.ir import Routine

#: Versions are written as the libraries give them: 91900 is 9.19.0.
_NOT_FIXED = 10**9
#: cuDNN's attention takes so many keys at a time.
_TILE = 128
#: The fewest terms that a stage of any cuBLASLt kernel holds. The others hold a multiple.
_STAGE = 8


class Attempt(NamedTuple):
    """A routine, and the way in which a library would run it."""

    routine: Routine
    #: cuBLASLt's algorithm, and into how many parts that splits the inner axis.
    algorithm: int | None = None
    splits: int = 1
    #: Whether a bias is added as a matrix C with a leading dimension of zero.
    broadcasts_c: bool = False
    #: Whether attention is told its lengths, and masks what lies beyond them.
    has_padding_mask: bool = False


class Fault(NamedTuple):
    library: str
    versions: tuple[range, ...]
    #: The major compute capabilities that it is known on. None stands for all.
    cards: tuple[int, ...] | None
    applies: Callable[[Attempt], bool]
    reason: str


def _has_unmasked_tile(x: Attempt) -> bool:
    if x.routine.name != "attention_backward" or x.has_padding_mask:
        return False
    return any(operand.shape[2] % _TILE for operand in x.routine.operands[:2])


def _is_depthwise(x: Attempt) -> bool:
    # With several groups, only a weight can have one channel.
    channels = [array.shape[1] for array in x.routine.operands + x.routine.results]
    return dict(x.routine.params).get("groups", 1) > 1 and 1 in channels


def _splits_unevenly(x: Attempt) -> bool:
    piece, rest = divmod(x.routine.operands[0].shape[-1], max(x.splits, 1))
    return rest > 0 and piece % _STAGE == 0


def _has_far_rows(x: Attempt) -> bool:
    arrays = (*x.routine.operands[:2], *x.routine.results)
    return any(lie.leading * a.dtype.itemsize >= 2**31 for a in arrays if (lie := as_matrices(a)))


def _is_thin(x: Attempt) -> bool:
    return 1 in x.routine.results[0].shape[-2:]


FAULTS = (
    # It shows where the keys are 64 more than a multiple of 128 (NVIDIA/cudnn-frontend#628), at
    # other ragged lengths (NVIDIA/cudnn-frontend#160) and for a single query
    # (NVIDIA/cudnn-frontend#1072). Up to cuDNN 9.15 the frontend added the padding mask itself.
    Fault(
        "cuDNN",
        (range(_NOT_FIXED),),
        None,
        _has_unmasked_tile,
        "the zeros that pad a tile get the weight exp(-logsumexp), which overflows and gives NaN",
    ),
    # NVIDIA lists the fix under 9.24. PyTorch met it in 9.23.1, and had not in 9.20.
    Fault(
        "cuDNN",
        (range(92100, 92400),),
        None,
        _is_depthwise,
        "a depthwise convolution can be wrong after one of another size",
    ),
    Fault(
        "cuBLASLt",
        (range(120603, 130800),),
        (9, 10, 11),
        lambda x: x.algorithm == 66 and _splits_unevenly(x),
        "split-K is wrong where whole stages leave a remainder (6580689)",
    ),
    Fault(
        "cuBLASLt",
        (range(120603, 130300),),
        (9, 10, 11),
        lambda x: x.algorithm == 66 and _has_far_rows(x),
        "a leading dimension of 2 GiB overflows (CUB-9572)",
    ),
    # Steps of a CUDA graph run side by side. The patch releases 12.9.2 and 13.1.1 have the fix.
    Fault(
        "cuBLASLt",
        (range(120800, 120902), range(130000, 130101), range(130200, 130300)),
        (10, 11),
        lambda x: x.algorithm == 66,
        "it can be wrong beside another kernel that uses tensor memory (5807900)",
    ),
    Fault(
        "cuBLASLt",
        (range(130300),),
        None,
        lambda x: x.broadcasts_c,
        "a broadcast C can be wrong (5845724)",
    ),
    Fault(
        "cuBLASLt",
        (range(120804),),
        None,
        lambda x: _is_thin(x) and len(x.routine.operands) == 3 and not x.broadcasts_c,
        "the bias epilogue can be wrong for a single row or column (5104822)",
    ),
    Fault(
        "cuBLASLt",
        (range(130600, 130700),),
        (12,),
        lambda x: _is_thin(x) and x.broadcasts_c,
        "a long single row or column can be wrong when C is added (CUB-10445)",
    ),
)


class KnownFaults:
    """Those of one version of a library, on cards of one major compute capability."""

    def __init__(self, library: str, version: int, card: int) -> None:
        self._faults = [
            fault
            for fault in FAULTS
            if fault.library == library
            and any(version in versions for versions in fault.versions)
            and (fault.cards is None or card in fault.cards)
        ]
        #: A plan that was saved before one of them was known is not to be used.
        self.key = f"{library} {version}, avoiding {[fault.reason for fault in self._faults]}"

    def of(self, attempt: Attempt) -> str | None:
        """Why `attempt` would go wrong, or None if it is not known to."""
        return next((fault.reason for fault in self._faults if fault.applies(attempt)), None)
