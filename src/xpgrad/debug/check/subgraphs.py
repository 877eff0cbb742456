"""Running part of a graph on a device, from operands that are known to be right.

No error is carried in from elsewhere, so however a model magnifies rounding, a fault stands out.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.array import Array
from xpgrad.core.backend import Native
from xpgrad.core.devices import CPU, NOWHERE, Device
from xpgrad.core.forks import cached_property
from xpgrad.core.tuples import TupleValue, tuple_item
from xpgrad.core.values import Value
from xpgrad.debug.check.function import one_line, sandboxed
from xpgrad.debug.check.recording import (
    AMBIGUOUS,
    MATMULS,
    cost,
    eval_float64,
    kind_of,
    moved,
    on_device,
    parts,
    unambiguous,
    widest,
)
from xpgrad.debug.check.reference import reference_cpu, to_host
from xpgrad.debug.check.rounding import (
    Comparator,
    Finding,
    Perturbation,
    may_round,
    narrowest,
    outliers,
    rounding_noise,
    underflow,
)
from xpgrad.graph.graph import Graph, Node, NodeRule
from xpgrad.jit import jit
from xpgrad.ops.elementwise import Elementwise
from xpgrad.ops.movement import cast
from xpgrad.transforms.higher_order import HigherOrderPrimitive

#: Operations that cost more than this are sampled sparingly.
_COSTLY = 1e5
#: How often an operation is run, when it may be wrong only now and then.
_TRIES = 4
#: These compile to one instruction. A backend approximates the other functions itself.
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "mul_no_nan", "where")
_OPAQUE = ("callback", "stop_gradient")


class _KernelFault(Exception):
    """A kernel overwrote its operand, or returned the wrong dtype."""


def _watched(compute: Callable[[], list[Value]], operands: Iterable[Value]) -> list[Native]:
    """The results of `compute`. Raises if it changes `operands` or returns a wrong dtype."""
    given = [part for x in operands for part in parts(x)]
    before, values = to_host(given), compute()
    results = to_host(values)
    for x, old, new in zip(given, before, to_host(given)):
        if np.asarray(old).tobytes() != np.asarray(new).tobytes():
            if x.device is CPU:  # These are the reference's own numbers.
                CPU.backend.assign(x.concrete("Checking").data, old)
            raise _KernelFault("it overwrote its operand")
    for value, result in zip(values, results):
        if dtypes.canonical(result.dtype) is not value.dtype:
            raise _KernelFault(f"its dtype is {result.dtype}, not {value.dtype}")
    return results


class Subgraph:
    """Some `nodes` in order, as a function from what they use to `outputs`."""

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Node],
        values: Mapping[Node, Value],
        guarded: bool = True,
    ) -> None:
        """If `guarded`, an eager run must leave its operands alone, at the cost of copying them."""
        self.nodes, self.outputs, self._guarded = nodes, outputs, guarded
        own = set(nodes)
        self._operands = {x: values[x] for node in nodes for x in node.args if x not in own}

    def _computed(self, rule: NodeRule, operands: Mapping[Node, Value]) -> list[Value]:
        values = dict(operands)
        for node in self.nodes:
            values[node] = rule(node, [values[x] for x in node.args])
        return [part for node in self.outputs for part in unambiguous(node, values[node])]

    def _each_operand(self, change: Callable[[Value], Value]) -> dict[Node, Value]:
        return {
            node: TupleValue([*map(change, x.parts)]) if isinstance(x, TupleValue) else change(x)
            for node, x in self._operands.items()
        }

    def _in_float64(self, perturbation: Perturbation | None = None) -> list[Native]:
        if not any(map(may_round, self.nodes)):
            perturbation = None

        def entering(x: Value) -> Value:
            wide = cast(x, widest(x.dtype))
            return wide if perturbation is None else perturbation(wide, x.dtype)

        rule = eval_float64 if perturbation is None else perturbation.rule(wide=True)
        with reference_cpu():
            return to_host(self._computed(rule, self._each_operand(entering)))

    @cached_property
    def _exact(self) -> list[Native]:
        return self._in_float64()

    @cached_property
    def _comparator(self) -> Comparator:
        return Comparator(self._exact, narrowest(self.nodes), self._in_float64)

    def _calls(self, device: Device, compiled: bool) -> list[list[Native]]:
        """The results of one eager call, or of two compiled ones."""
        with sandboxed(device):
            operands = self._each_operand(partial(moved, device=device))
            if not compiled:
                compute = partial(self._computed, partial(on_device, device), operands)
                return [_watched(compute, operands.values() if self._guarded else ())]
            # What belongs to no device stays a constant, as it was when the whole was compiled.
            traced = [node for node, x in operands.items() if x.device is not NOWHERE]

            @jit
            def function(*arrays: Array) -> list[Array]:
                given = operands | {node: x._read() for node, x in zip(traced, arrays)}
                return [Array(x) for x in self._computed(partial(on_device, device), given)]

            arrays = [Array(operands[node]) for node in traced]
            return [to_host([x._read() for x in function(*arrays)]) for _ in range(2)]

    def judge(self, device: Device, compiled: bool) -> Finding:
        """Runs it, and judges its first wrong result, or else its least accurate."""
        try:
            calls = self._calls(device, compiled)
        except _KernelFault as error:
            return Finding(False, note=str(error))
        except Exception as error:
            return Finding(False, note=f"it raised {one_line(error)}")
        return min(map(self.judge_given, calls), key=lambda finding: finding.ok)

    def judge_given(self, results: Sequence[Native]) -> Finding:
        """Judges results that were computed elsewhere."""
        findings = [Finding(True, 0)]
        for index, x in enumerate(results):
            findings.append(self._comparator.judge(index, x))
            if not findings[-1].ok:
                return findings[-1]
        is_function = len(self.nodes) == len(results) == 1 and _is_function(self.nodes[0])
        if is_function and not (finding := self._small_elements(results[0])).ok:
            return finding
        return max(findings, key=lambda finding: finding.error)

    def is_ever_wrong(self, device: Device) -> bool:
        """Whether any of a few eager runs is wrong."""
        return not all(self.judge(device, compiled=False).ok for _ in range(_TRIES))

    def _small_elements(self, got: Native) -> Finding:
        """Judges each element of an elementwise result relative to its own size."""
        (node,), (exact,) = self.nodes, self._exact
        # A formula may cancel, but a library's own function is good to its last few digits.
        is_formula = type(node.op) is not Elementwise or node.op.definition is not None
        gaps = outliers(got, exact, 1e-3 if is_formula else 0)
        if gaps.any():
            for noise in rounding_noise(self._in_float64, 32):
                gaps = np.where(gaps > 4 * noise, gaps, 0)
            for x in self._operands.values():
                if dtypes.is_inexact(x.dtype):
                    size = np.abs(x.host("Checking").astype(widest(x.dtype)))
                    gaps = np.where((size > 0) & (size < underflow(x.dtype)), 0, gaps)
        if not gaps.any():
            return Finding(True, 0)
        at = np.argmax(gaps)
        note = f"it gives {got.flat[at].item():.3g} for {exact.flat[at].item():.3g}"
        return Finding(False, float(gaps.flat[at] / (abs(exact.flat[at]) or 1)), note)


def is_operation(node: Node) -> bool:
    """Whether a backend computes the node."""
    is_opaque = isinstance(node.op, HigherOrderPrimitive) or node.name in _OPAQUE
    return node.op not in (None, tuple_item) and node.device is not NOWHERE and not is_opaque


def _is_function(node: Node) -> bool:
    """Whether it is an elementwise function, which a backend has to approximate."""
    return isinstance(node.op, Elementwise) and node.name not in _ARITHMETIC and may_round(node)


def walk(graph: Graph, keep: bool = False) -> Iterator[tuple[Node, dict[Node, Value]]]:
    """Each node with the values so far, as the CPU computes them in their own dtypes."""
    values: dict[Node, Value] = {}
    for node in graph.nodes:
        with reference_cpu():
            values[node] = on_device(CPU, node, [values[x] for x in node.args])
        yield node, values
        for x in () if keep else graph.last_uses.get(node, ()):
            del values[x]


class Sampler:
    """Picks a few operations of each kind, since the rest run the same code."""

    def __init__(self) -> None:
        self._counts: Counter[object] = Counter()
        #: For each function, how far its operands have reached above and below zero.
        self._ends: dict[object, Native] = {}

    def _has_room(self, key: object, most: int) -> bool:
        self._counts[key] += 1
        return self._counts[key] <= most

    def eager(self, node: Node) -> bool:
        if node.name in AMBIGUOUS:  # Their vectors are not unique for a degenerate matrix.
            return False
        if cost(node) < _COSTLY:
            return self._has_room(kind_of(node), 4)
        return self._has_room(kind_of(node), 1) and self._has_room((node.op, node.dtype), 4)

    def guarded(self, node: Node) -> bool:
        return self._has_room(("guarded", node.op, node.dtype), 4)

    def compiled(self, node: Node) -> bool:
        """Whether it is a function that a compiler approximates, and the first in its dtype."""
        return _is_function(node) and self._has_room((node.name, node.dtype), 1)

    def further(self, node: Node, values: Mapping[Node, Value]) -> bool:
        """Whether it takes a function twice as far into one of its tails as any before."""
        if not _is_function(node) or not node.size:
            return False
        x = np.real(values[node.args[0]].host("Checking")).astype(float)
        ends = np.array([np.max(y, initial=0, where=np.isfinite(y)) for y in (x, -x)])
        known = self._ends.get((node.op, node.dtype), np.full(2, 2.0))
        if is_further := bool(np.any(ends > 2 * known)):
            self._ends[node.op, node.dtype] = np.maximum(known, ends)
        return is_further

    def matmul(self, node: Node) -> bool:
        """Whether it is one of the first matmuls: kinks would hide a library's lower precision."""
        return node.name in MATMULS and self._has_room(node.name, 3)
