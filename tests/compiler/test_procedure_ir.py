"""The structured kernel IR: its builder, its text, its verifier, and both renderers."""

# ruff: noqa: E501

import textwrap
from dataclasses import replace

import numpy as np
import pytest

from xpgrad.compiler.kernel.ir import Store
from xpgrad.compiler.procedure.builder import ProcedureBuilder
from xpgrad.compiler.procedure.calls import call
from xpgrad.compiler.procedure.ir import Place, Region, While
from xpgrad.compiler.procedure.printer import format_procedure
from xpgrad.compiler.procedure.verifier import verify_procedure
from xpgrad.core.dtypes import float32, int64
from xpgrad.graph.rewrite import make_graph
from xpgrad.graph.task import Task, compile_task
from xpgrad.graph.verifier import VerificationError
from xpgrad.placement import device_of, to_device, to_numpy


def row_sums():
    b = ProcedureBuilder("row sums", 4, {})
    x, scale = b.operand((4, 30), float32), b.operand((), float32, in_bounds=True)
    out, unread = b.result((4,), float32), b.local((30,), float32)

    def step(k, total, unused):
        unread[k] = total
        return [total + x[b.lane, k] * (scale[()] + 1), unused * 2]

    zero = b.math.constant(0, float32)
    total, _ = b.count(30, step, zero, zero)
    b.branch(total > 0, lambda: out.__setitem__(b.lane, total))
    return b.finish()


def test_invariants_leave_their_loop_and_dead_code_goes():
    assert (
        format_procedure(row_sums())
        == textwrap.dedent(
            """
        procedure row_sums(a0: float32[4, 30], a1: float32[], a2: result float32[4], a3: local float32[0]) for lane < 4:
          v0: bool = less 0 30
          v1: float32 = a1[0]
          v2: float32 = add v1 1.0
          v3, v4, v5 = while v6 = v0, v7 = 0, v8 = 0.0:
            v9: int64 = add v7 1
            v10: float32 = a0[30*lane + v7]
            v11: float32 = multiply v10 v2
            v12: float32 = add v8 v11
            v13: bool = less v9 30
            yield v13 v9 v12
          v14: bool = less 0.0 v5
          if v14:
            a2[lane] = v5
        """
        ).strip()
    )


def edited(change):
    procedure = row_sums()
    return replace(procedure, body=Region(tuple(change(list(procedure.body.statements)))))


def with_loop(change):
    return edited(lambda statements: (change(x) if isinstance(x, While) else x for x in statements))


@pytest.mark.parametrize(
    ("procedure", "message"),
    [
        (edited(reversed), "is used outside its scope"),
        (
            edited(lambda xs: [*xs, *(x.body.statements[-1] for x in xs if isinstance(x, While))]),
            "scope",
        ),
        (with_loop(lambda x: x._replace(initial=x.initial[::-1])), "keep its types"),
        (edited(lambda xs: [*xs, Store(1, xs[1], xs[2])]), "a1 is an operand, and is stored to"),
        (edited(lambda xs: [*xs, Store(2, xs[2], xs[2])]), "not affine"),
        (
            edited(lambda xs: [*xs, Store(2, xs[1], xs[1])]),
            "which is float32, is accessed as int64",
        ),
    ],
)
def test_a_malformed_procedure_is_rejected(procedure, message):
    verify_procedure(row_sums())
    with pytest.raises(VerificationError, match=message):
        verify_procedure(procedure)


def collatz(lanes, size, is_coherent):
    """For each start: its steps to one, and how often it met the last digit of that count."""
    b = ProcedureBuilder("collatz", lanes, {}, is_coherent)
    starts, out, seen = (
        b.operand((lanes,), int64),
        b.result((lanes, 2), int64),
        b.local((size,), int64),
    )
    b.count(size, lambda k: seen.__setitem__(k, b.integer(0)))

    def step(n, steps):
        digit = b.math.remainder(n, 10)
        seen[digit] = seen[digit] + 1
        return [*b.branch(n & 1 == 0, lambda: [n >> 1], lambda: [3 * n + 1]), steps + 1]

    _, steps = b.loop(lambda n, steps: n != 1, step, starts[b.lane], b.integer(0))
    out[b.lane, 0], out[b.lane, 1] = steps, seen[b.math.remainder(steps, 10)]
    return b.finish()


@pytest.mark.parametrize(
    ("lanes", "size", "is_coherent"),
    [(1, 10, True), (3, 10, True), (300, 999, True), (21, 10, False)],
)
def test_lanes_that_part_ways(lanes, size, is_coherent, generating_device):
    def by_python(n):
        path = [n]
        while path[-1] != 1:
            path.append(3 * path[-1] + 1 if path[-1] % 2 else path[-1] // 2)
        return len(path) - 1, sum(x % 10 == (len(path) - 1) % 10 for x in path[:-1])

    procedure, starts = (
        collatz(lanes, size, is_coherent),
        np.arange(lanes)[::-1] * 3 + 1 + (lanes == 1) * 26,
    )
    assert procedure.arrays[2].place is (Place.SCRATCH if size > 10 else Place.LOCAL)
    device = device_of(given := to_device(starts, generating_device))
    graph = make_graph(lambda xs: call(procedure, xs), [((lanes,), int64, device)])
    (found,) = compile_task(Task(graph, device)).bind([])([given])
    np.testing.assert_array_equal(to_numpy(found), list(map(by_python, starts.tolist())))
