"""The buffers of a scan, laid out so that no iteration has to copy a carry.

Each carry has a buffer of rows: an iteration reads one and writes the next. If the carry is stacked
there is a row for every iteration, and these are the result. Otherwise the rows form a ring.

Some carries are instead updated in place, as cells are, by the last loops of an iteration: those of
which only a part changes, all those of a loop with no length, and the scalars of one that may end
early, among which is its error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from xpgrad.compiler.fusion.in_place import updates_between
from xpgrad.compiler.kernel.buffers import Buffer, Role, Slice
from xpgrad.graph import Graph, Node
from xpgrad.graph.graph import UNBOUNDED, ScanSpec


class _Rows:
    """The values of one carry, from iteration `-lag` on. Iteration 0 reads the initial value."""

    def __init__(self, like: Node, spec: ScanSpec, depth: int, lag: int, is_stacked: bool) -> None:
        self._like, self._spec, self._depth, self._lag = like, spec, depth, lag
        self.is_stacked = is_stacked
        self._count = lag + (spec.length + 1 if is_stacked else 2)
        self._bytes = like.size * like.dtype.itemsize
        self.whole = Buffer(Role.TEMPORARY, (self._count, *like.shape), like.dtype)
        self._rows: list[Buffer] = []

    def _row(self, part: Slice) -> Buffer:
        self._rows.append(Buffer(Role.SLICE, self._like.shape, self._like.dtype, slice=part))
        return self._rows[-1]

    def _offset(self, time: int) -> int:
        row = (time + self._lag) % self._count
        return self._bytes * (self._count - 1 - row if self._spec.reverse else row)

    def at(self, time: int) -> Buffer:
        return self._row(Slice(self.whole, self._offset(time)))

    def moving(self, ahead: int) -> Buffer:
        """The row that is `ahead` iterations after the current one."""
        stride = -self._bytes if self._spec.reverse else self._bytes
        period, first = 0 if self.is_stacked else self._count, self._offset(-self._lag)
        return self._row(Slice(self.whole, first, stride, self._depth, period, ahead + self._lag))

    def stack(self, ahead: int) -> Buffer:
        """The rows that `moving(ahead)` goes through, as one array."""
        first = self._offset(ahead + (self._spec.length - 1) * self._spec.reverse)
        shape = self._spec.length, *self._like.shape
        return Buffer(Role.SLICE, shape, self._like.dtype, slice=Slice(self.whole, first))

    def collapse(self) -> None:
        """Puts all the rows at one address."""
        self.whole.shape = self._like.shape
        for row in self._rows:
            row.slice = Slice(self.whole, 0)


def _changes_in_part(body: Graph, old: Node, new: Node) -> bool:
    """Whether a carry keeps most of its elements."""
    is_patched = (
        new.name == "update_slice" and new.args[0] is old and 8 * new.args[1].size <= old.size
    )
    return is_patched or bool(updates_between(body, old, new))


class CarryBuffers:
    """The buffers of one loop. The outputs of `body` go to `destinations`, and then to `cells`."""

    def __init__(
        self, body: Graph, spec: ScanSpec, depth: int, given: Mapping[int, Buffer]
    ) -> None:
        """The carries with the positions in `given` are in those buffers, and stay there."""
        self._spec, self._depth = spec, depth
        carried = list(zip(body.inputs[: spec.num_carry], body.outputs))
        cells = {
            x: given.get(n) or Buffer(Role.TEMPORARY, x.shape, x.dtype)
            for n, (x, y) in enumerate(carried)
            if n in given
            or spec.length == UNBOUNDED
            or (spec.has_flag and not x.shape)
            or _changes_in_part(body, x, y)
        }
        #: The input that each holds.
        self.cells = {buffer: x for x, buffer in cells.items()}
        old, new = ([pair[n] for pair in carried if pair[0] not in cells] for n in range(2))
        stacked = body.outputs[spec.num_carry :]
        # A carry that takes over the old value of another shares its rows, one behind.
        behind: dict[int, int] = {}
        for n, x in enumerate(new):
            if x in old and new[old.index(x)] not in old and old.index(x) not in behind.values():
                behind[n] = old.index(x)
        # For each value of the body that is in a row: the carry's number, and how far ahead.
        places = {x: (behind.get(n, n), -(n in behind)) for n, x in enumerate(old)}
        places = {x: (n, 1) for n, x in enumerate(new) if n not in behind} | places
        kept = {places[x][0] for x in stacked if x in places}
        self._rows = rows = {
            n: _Rows(x, spec, depth, n in behind.values(), n in kept)
            for n, x in enumerate(old)
            if n not in behind
        }
        self._old, self._leaders = old, set(behind.values())
        starts = {x: (rows[places[x][0]], places[x][1]) for x in old}

        def buffers(row: Callable[[_Rows, int], Buffer]) -> list[Buffer]:
            return [cells.get(x) or row(*starts[x]) for x, _ in carried]

        self.firsts, self.inputs = buffers(_Rows.at), buffers(_Rows.moving)
        self.results = buffers(lambda carry, ahead: carry.at(ahead + spec.length))
        self.destinations = [carry.moving(1) for carry in rows.values()]
        self.wholes = [*(carry.whole for carry in rows.values()), *cells.values()]
        outputs = [new[n] for n in rows]
        for x, stacked_type in zip(stacked, spec.result_types(body)[spec.num_carry :]):
            if x in places:
                self.results.append(rows[places[x][0]].stack(places[x][1]))
            else:
                self.results.append(stack := Buffer(Role.TEMPORARY, *stacked_type))
                self.wholes.append(stack)
                self.destinations.append(self.slices(stack, x))
                outputs.append(x)
        outputs += [y for x, y in carried if x in cells]
        self.body = Graph(body.inputs, tuple(outputs), body.checks)

    def slices(self, stack: Buffer, like: Node) -> Buffer:
        """The row of `stack` for the current iteration."""
        size, length = stack.nbytes // self._spec.length, self._spec.length
        first, stride = ((length - 1) * size, -size) if self._spec.reverse else (0, size)
        part = Slice(stack, first, stride, self._depth)
        return Buffer(Role.SLICE, like.shape, like.dtype, slice=part)

    def replaceable(self) -> Iterator[tuple[int, Node]]:
        """The output position and the input of each carry whose old value is not needed later."""
        for position, (n, carry) in enumerate(self._rows.items()):
            if not carry.is_stacked and n not in self._leaders:
                yield position, self._old[n]

    def update_in_place(self, old: Node) -> None:
        """Gives a carry a single row, which keeps more of the loop in the cache."""
        self._rows[self._old.index(old)].collapse()
