"""Values that several phases of a loop need, such as the exponentials of a softmax."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from xpgrad.compiler.kernel.ir import Instruction, Phase, cost

#: An instruction, by the number of its phase and its position there.
Place: TypeAlias = tuple[int, int]

#: Fewer instructions than this cost no more than storing and loading their result.
_EXPENSIVE = 24


def repeated(phases: Sequence[Phase], room: int) -> dict[Place, Place]:
    """The expensive values that an earlier inner phase computes too, and where it does.

    One of each fits in `room` bytes. Others are left out, and so are computed again.
    """
    first: dict[tuple[Instruction, tuple[Place, ...]], Place] = {}
    found: dict[Place, Place] = {}
    for number, phase in ((n, x) for n, x in enumerate(phases) if x.inner):
        origins: list[Place] = []
        for n, x in enumerate(phase.body):
            key = x._replace(operands=()), tuple(origins[operand] for operand in x.operands)
            origins.append(first.setdefault(key, (number, n)))
        new = [x for x, (owner, _) in zip(phase.body, origins) if owner == number]
        used = {n for x in new for n in x.operands}
        used.update([x.value for x in phase.stores], [x.value for x in phase.reduces])
        for n in sorted(used):
            is_old = origins[n][0] < number and phase.body[n].dtype.kind == "f"
            if is_old and cost(phase.body[x] for x in phase.needed([n])) >= _EXPENSIVE:
                size = 0 if origins[n] in found.values() else phase.body[n].dtype.itemsize
                if size <= room:
                    found[number, n], room = origins[n], room - size
    return found
