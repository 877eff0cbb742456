"""What a rank is about to do with the others, and the error if they mean to do something else."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from xpgrad.core.errors import located
from xpgrad.core.forks import cached_property

ENDED, FAILED = "has ended", "has failed"


@dataclass(frozen=True)
class Request:
    #: It completes the sentence "Rank 1 ...".
    doing: str
    #: All else that has to be the same on each rank, in words.
    terms: tuple[str, ...] = ()
    #: For the other ranks to show, should they have a different request.
    note: str = field(default="", compare=False)

    @cached_property
    def digest(self) -> int:
        text = ascii((self.doing, self.terms)).encode()
        return int.from_bytes(hashlib.blake2b(text, digest_size=7).digest())


def disagreement(requests: Sequence[Request]) -> Exception:
    """The error for the requests of all ranks, which are not all the same."""
    for rank, request in enumerate(requests):
        if request.doing == FAILED:
            return RuntimeError(f"Rank {rank} {FAILED} with {request.note}")
    first = requests[0]
    if all(request.doing == first.doing for request in requests):
        rank, other = next((n, x) for n, x in enumerate(requests) if x != first)
        pairs = itertools.zip_longest(first.terms, other.terms, fillvalue="nothing more")
        ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
        problem = f"Each rank {first.doing}, but rank 0 has {ours} where rank {rank} has {theirs}"
        return ValueError(located(problem, "They have to be the same on every rank."))
    ranks: dict[str, int] = {}
    for rank, request in enumerate(requests):
        ranks.setdefault(request.doing, rank)
    listed = ", while ".join(f"rank {rank} {doing}" for doing, rank in ranks.items())
    repair = "Every rank has to make the same calls, in the same order and equally often."
    return RuntimeError(located(f"The ranks are out of step: {listed}", repair))
