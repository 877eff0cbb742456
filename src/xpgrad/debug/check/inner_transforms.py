"""Judging the rules that `vmap`, `grad` and `jvp` used inside the function.

The reference holds only what those rules gave, so it would share their faults.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from xpgrad.core.devices import CPU, NOWHERE
from xpgrad.core.tuples import tuple_item
from xpgrad.core.values import Concrete, Trace, Value, Values
from xpgrad.debug.check.finite_differences import direction, has_wrong_gradient, norm, total
from xpgrad.debug.check.function import generator, one_line
from xpgrad.debug.check.provenance import TransformedOp
from xpgrad.debug.check.recording import AMBIGUOUS, Recording, eval_float64, parts
from xpgrad.debug.check.reference import Reference, on_cpu, recorded, reference_cpu, to_host
from xpgrad.debug.check.rules import PLUMBING, single_op
from xpgrad.debug.check.subgraphs import Subgraph
from xpgrad.graph import Node, replay
from xpgrad.transforms.ad.base import ADValue, primal_of
from xpgrad.transforms.ad.forward import Dual
from xpgrad.transforms.ad.tape import Tape
from xpgrad.transforms.batching import Batched, BatchTrace, layers
from xpgrad.transforms.control_flow.base import ControlFlow
from xpgrad.transforms.custom.primitives import Custom
from xpgrad.transforms.higher_order import (
    HigherOrderPrimitive,
    chosen,
    jvp_flat,
    run,
    vmap_flat,
    with_gaps,
)

#: Both modes run in float64, so only an ill-conditioned rule comes near this.
_BOTH_MODES = 1e-5


def _row(x: Concrete, index: int) -> Concrete:
    return Concrete(x.data[index, ...], x.shape[1:], x.dtype, x.device)


def _numbers(x: Value, kept: Trace | None = None) -> Concrete:
    """The numbers of `x` at index 0 of each batch dimension, except that of `kept`."""
    if isinstance(x, Batched):
        batch = _numbers(x.batch)
        return batch if x.trace is kept else _row(batch, 0)
    return _numbers(x.primal, kept) if isinstance(x, ADValue) else x.concrete("Checking")


def _results(seen: TransformedOp, operands: Sequence[Value]) -> Sequence[Value]:
    return parts(seen.op(*operands, **seen.params))


def _recorded(seen: TransformedOp, operands: Sequence[Concrete]) -> Node:
    """The operation as a node of its own."""
    trace = Recording(at_once=False)
    inputs = [x if x.device is NOWHERE and not x.shape else trace.variable(x) for x in operands]
    with reference_cpu(), trace.run():
        (out,) = trace.graph(_results(seen, inputs)[:1]).outputs
    node = out.args[0] if out.op is tuple_item else out
    node.line = seen.origin
    for x, known in zip(node.args, operands):
        x.known = known
    return node


def _batching_problem(seen: TransformedOp) -> str:
    """Checks the innermost `vmap` against a loop, at both ends of its batch dimension."""
    traces = [x.trace for arg in seen.args for x in layers(arg) if isinstance(x, Batched)]
    if not traces or seen.op.name in AMBIGUOUS:
        return ""
    trace: BatchTrace = max(traces, key=lambda trace: trace.level)
    mapped = [any(x.trace is trace for x in layers(arg)) for arg in seen.args]
    operands = [_numbers(arg, trace) for arg in seen.args]
    try:
        with reference_cpu():
            results = to_host(vmap_flat(partial(_results, seen), trace.size, operands, mapped))
    except Exception as error:
        return f"under vmap it raised {one_line(error)}"
    for index in {0, trace.size - 1}:
        node = _recorded(seen, [_row(x, index) if has else x for x, has in zip(operands, mapped)])
        if node.op is seen.op:
            subgraph = Subgraph([node], [node], {x: x.concrete("Checking") for x in node.args})
            if not subgraph.judge_given([x[index, ...] for x in results]).ok:
                return "its rule for vmap does not match a loop"
    return ""


def _modes_differ(own: Reference) -> bool:
    """Whether forward mode gives another slope than the gradient does."""
    rng = generator(3)
    tangents = [np.asarray(direction(rng, x)) for x in own.point]
    with reference_cpu():
        function = partial(replay, own.graph, rule=eval_float64)
        (value, *_), (slope, *_) = jvp_flat(function, on_cpu(own.point), on_cpu(tangents))
        level, forward = (0.0 if x is None else float(x.host("Checking")) for x in (value, slope))
    terms = [np.conj(g) * t for g, t in zip(own.exact[-len(tangents) :], tangents)]
    return abs(forward - total(*terms)) > _BOTH_MODES * (norm(*terms) + _BOTH_MODES * abs(level))


def _faults(seen: TransformedOp) -> Iterator[tuple[Node, bool, str]]:
    node = _recorded(seen, [_numbers(arg) for arg in seen.args])
    if node.op is not seen.op or node.device is not CPU:
        return
    if problem := _batching_problem(seen):
        yield node, seen.origin.backward, problem
    wrapped = [(x, layer) for x, arg in zip(node.args, seen.args) for layer in layers(arg)]
    varying: set[Value] = {x for x, layer in wrapped if isinstance(layer, ADValue)}
    if varying and seen.op.name != "callback":
        own = single_op(node, varying)
        if has_wrong_gradient(own):
            yield node, True, "the rule is wrong"
        is_forward = any(isinstance(layer, Dual) for _, layer in wrapped)
        if is_forward and not isinstance(seen.op, Custom) and _modes_differ(own):
            yield node, True, "its rule for forward mode is wrong"


def _in_bodies(seen: TransformedOp) -> list[TransformedOp]:
    """The operations of a loop or a branch, under its transforms.

    They had no numbers when they were transformed. So the path that the first batch element took
    is run again as straight code.
    """
    stacks = [layers(arg) for arg in seen.args]
    traces = [x.trace for stack in stacks for x in stack if isinstance(x, Batched)]
    batch = max(traces, key=lambda trace: trace.level, default=None)
    mapped = [batch is not None and any(x.trace is batch for x in stack) for stack in stacks]
    moving = [any(isinstance(x, ADValue) for x in stack) for stack in stacks]
    is_forward = any(isinstance(x, Dual) for stack in stacks for x in stack)
    path = recorded(partial(_results, seen), [_numbers(arg) for arg in seen.args])

    def differentiated(xs: Values) -> Values:
        if is_forward:
            return jvp_flat(partial(run, path), xs, with_gaps(chosen(xs, moving), moving))[0]
        tape = Tape()
        taped = [tape.record(x) if has else x for x, has in zip(xs, moving)]
        with tape.run():
            return [primal_of(x, tape) for x in run(path, taped)]

    trace = Recording(at_once=True)
    inputs = [trace.variable(_numbers(arg, batch)) for arg in seen.args]
    # On that path, the other elements may be out of bounds.
    with contextlib.suppress(IndexError, ValueError), reference_cpu(), trace.run():
        vmap_flat(differentiated, batch.size, inputs, mapped) if batch else differentiated(inputs)
    return trace.tracker.transformed


def _operations(reference: Reference) -> Iterator[TransformedOp]:
    for seen in reference.transformed:
        yield from _in_bodies(seen) if isinstance(seen.op, ControlFlow) else [seen]


def wrong_inner_rule(reference: Reference) -> tuple[Node, bool, str] | None:
    """The first operation with a wrong rule, whether it is in a derivative, and the problem."""
    for seen in _operations(reference):
        op = seen.op
        holds_a_graph = isinstance(op, HigherOrderPrimitive) and not isinstance(op, Custom)
        if not holds_a_graph and op.name not in (*PLUMBING, "stop_gradient"):
            with np.errstate(all="ignore"):
                if found := next(_faults(seen), None):
                    return found
    return None
