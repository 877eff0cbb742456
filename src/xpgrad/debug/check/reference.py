"""The reference: one recorded run of the function, replayed in float64 on the CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.backend import Native
from xpgrad.core.devices import CPU
from xpgrad.core.forks import cached_property
from xpgrad.core.interrupts import block
from xpgrad.core.values import Concrete, Value
from xpgrad.debug.check.function import CheckedFunction, sandboxed
from xpgrad.debug.check.paths import PerturbedRecording, changes_path
from xpgrad.debug.check.recording import (
    Recording,
    cost,
    eval_float64,
    is_user_stop,
    widest,
    without_overrides,
)
from xpgrad.debug.check.rounding import Perturbation, rounding_noise
from xpgrad.graph import Graph, Node, replay
from xpgrad.graph.graph import NodeRule
from xpgrad.ops.linear import full, zeros_like
from xpgrad.transforms.ad.base import Variables, primal_of
from xpgrad.transforms.ad.reverse import function_of
from xpgrad.transforms.ad.tape import Tape
from xpgrad.transforms.higher_order import at_its_line, reached


@block
def reference_cpu() -> Iterator[None]:
    """Computes on the CPU without its overrides, and discards all writes."""
    with without_overrides(), sandboxed(CPU):
        yield


def on_cpu(point: Sequence[Native]) -> list[Value]:
    return [Concrete(x, x.shape, dtypes.canonical(x.dtype), CPU) for x in point]


def to_host(values: Sequence[Value]) -> list[Native]:
    return [x.host("Checking") for x in values]


def evaluated(f: Callable[[list[Value]], Sequence[Value]], point: Sequence[Native]) -> list[Native]:
    with reference_cpu():
        return to_host(f(on_cpu(point)))


def replayed(graph: Graph, point: Sequence[Native], rule: NodeRule = eval_float64) -> list[Native]:
    return evaluated(lambda inputs: replay(graph, inputs, rule), point)


def recorded(f: Callable[[Sequence[Value]], Sequence[Value]], values: Sequence[Value]) -> Graph:
    trace = Recording(at_once=False)
    inputs = [trace.variable(x) for x in values]
    with reference_cpu(), trace.run():
        return trace.graph(f(inputs))


def _differentiated(
    graph: Graph, inputs: Sequence[Value], rule: NodeRule, weight: float = 1
) -> list[Value]:
    """All outputs of `graph` but the first, and then the gradients of the first."""
    tape = Tape()
    taped = [tape.record(x) for x in inputs]
    with tape.run():
        scalar, *results = replay(graph, taped, rule)
    seed = full((), weight, scalar.dtype, CPU)
    gradients = tape.pull_back([(scalar, seed)], taped, keep=False)
    results = [primal_of(x, tape) for x in results]
    return [*results, *(g or zeros_like(x) for g, x in zip(gradients, inputs))]


class Reference:
    def __init__(self, checked: CheckedFunction, trace: Recording | None = None) -> None:
        """Pass a `trace` to see what was recorded even if the function raises."""
        self.checked, trace = checked, trace or Recording(at_once=True)
        with without_overrides(), checked.on(CPU) as args:
            variables = Variables([args[position] for position in checked.chosen])
            inputs = {n: trace.variable(value) for n, value in variables.primals.items()}
            with variables.traced(trace, dict(inputs)) as chosen:
                scalar, results = function_of(checked.scalar, checked.chosen, args, {})(*chosen)
                results |= checked.written()
                #: From the variables to the scalar and the results. Each node has its numbers.
                self.graph = trace.graph(x._read() for x in (scalar, *results.values()))
        self.transformed = trace.tracker.transformed
        self.varying = trace.varying
        #: From the variables to the values that decided branches, masks and the ends of loops.
        self.decisions = Graph(self.graph.inputs, tuple(trace.decisions))
        #: The name of the gradient by each variable.
        self.names = checked.gradient_names([variables.flat.paths[n] for n in inputs])
        #: The names of the results, and then of the gradients.
        self.quantities = [*results, *self.names]
        self._inputs = list(variables.primals.values())
        #: The variables' numbers, widened.
        self.point = [x.astype(widest(x.dtype)) for x in to_host(self._inputs)]
        #: What one run of the function costs.
        self.cost = sum(map(cost, self.graph.nodes))
        self.exact = self.outcome(self.point)
        #: The floating results that are differentiated.
        self.values = [
            x
            for name, x in zip(results, self.exact)
            if name.startswith("value") and x.dtype.kind in "fc"
        ]

    @property
    def is_partly_infinite(self) -> bool:
        """Whether some elements of the result are infinite and some are finite."""
        return all(any(test(x).any() for x in self.values) for test in (np.isinf, np.isfinite))

    def outcome(self, point: Sequence[Native], weight: float = 1) -> list[Native]:
        """The `quantities`, with the variables at `point` and `weight` as the first cotangent."""
        return evaluated(lambda xs: _differentiated(self.graph, xs, eval_float64, weight), point)

    def near(self, point: Sequence[Native]) -> tuple[float, Callable[..., float]]:
        """The scalar at `point`, and as a function with each `stop_gradient` fixed at that point.

        That function takes another point, and perhaps another rule to compute nodes by.
        """
        moving = reached(self.graph, [True] * len(point))
        held: dict[Node, Value] = {}

        def rule(compute: NodeRule, node: Node, args: list[Value]) -> Value:
            if node in moving and not is_user_stop(node):
                return compute(node, args)
            if node not in held:
                held[node] = eval_float64(node, args)
            return held[node]

        def scalar(other: Sequence[Native], compute: NodeRule = eval_float64) -> float:
            with reference_cpu():
                value, *_ = replay(self.graph, on_cpu(other), partial(rule, compute))
                return float(value.host("Checking"))

        return scalar(point), scalar

    @cached_property
    def joint(self) -> Graph:
        """Both passes in their own dtypes, from the variables to the `quantities`."""
        return recorded(lambda xs: _differentiated(self.graph, xs, at_its_line), self._inputs)

    def rounding_noise(self, point: Sequence[Native]) -> list[Native]:
        """How far float64 rounding can move the gradients at `point`, if a rule cancels."""
        first = len(self.joint.outputs) - len(point)
        noise = rounding_noise(lambda p: replayed(self.joint, point, p.in_float64)[first:], 2)
        return noise or [np.zeros(x.shape) for x in point]

    def _path_under(self, perturbation: Perturbation) -> Reference:
        """The run with the branches and the numbers of steps that such errors lead to."""
        # On another path, the function may raise anything.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            with reference_cpu():
                if not changes_path(self.decisions, self._inputs, perturbation):
                    return self
            trace = PerturbedRecording(perturbation, len(self.decisions.outputs))
            other = Reference(self.checked, trace)
            shapes = [[x.shape for x in each.exact] for each in (self, other)]
            if other.quantities == self.quantities and shapes[0] == shapes[1]:
                return other
        return self

    def simulated(self, perturbation: Perturbation) -> list[Native]:
        """The `quantities` with rounding errors.

        With 0 ulps, it rounds float64 results to their own dtypes, to show overflow and underflow.
        Only the change that this makes is used, so that a fault in a narrow dtype's rule cannot
        excuse itself.
        """
        is_everywhere = perturbation.ulps and not perturbation.of_variables
        path = self._path_under(perturbation) if is_everywhere else self
        with reference_cpu(), np.errstate(all="ignore"):
            if perturbation.of_variables:
                pairs = zip(on_cpu(self.point), self._inputs)
                return self.outcome(to_host([perturbation(x, own.dtype) for x, own in pairs]))
            if perturbation.ulps:
                inputs = [perturbation(x, x.dtype) for x in self._inputs]
                return to_host(replay(path.joint, inputs, perturbation.rule(wide=False)))
            rules = perturbation.rule(wide=True), eval_float64
            rounded, plain = (replayed(self.joint, self.point, x) for x in rules)
            return [
                np.where(np.isfinite(b), a - b + x, a) if x.dtype.kind in "fc" else a
                for a, b, x in zip(rounded, plain, self.exact)
            ]
