"""Runs a function on each device, and compares each run with the reference."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from xpgrad.core.backend import MissingDType
from xpgrad.core.devices import CPU, Device
from xpgrad.core.errors import DeviceMismatchError, TraceError
from xpgrad.debug.check.finite_differences import FiniteDifferences
from xpgrad.debug.check.function import CheckedFunction, Results, are_alike, one_line
from xpgrad.debug.check.inner_transforms import wrong_inner_rule
from xpgrad.debug.check.recording import Recording
from xpgrad.debug.check.reference import Reference
from xpgrad.debug.check.report import FINITE_DIFFERENCES, OPERATIONS, Comparison, listed
from xpgrad.debug.check.rounding import Comparator, Finding, Tolerance, narrowest
from xpgrad.debug.check.rules import (
    is_linear,
    nonlinear_rule,
    overflowing_rule,
    wrong_rule,
    wrong_value_rule,
)
from xpgrad.debug.check.subgraphs import Sampler, Subgraph, is_operation, walk
from xpgrad.debug.check.tails import wrong_tail
from xpgrad.graph import Node

#: Above this error, a result that rounding explains is still too noisy to trust.
_TOO_NOISY = 0.1


class Run(NamedTuple):
    device: Device
    compiled: bool

    @property
    def mode(self) -> str:
        return "jit" if self.compiled else "eager"


class CrossCheck:
    def __init__(
        self,
        checked: CheckedFunction,
        devices: Sequence[Device],
        tolerance: Tolerance,
        optional: Collection[Device] = (),
    ) -> None:
        """`optional` are the devices that the user did not name, which may lack a dtype."""
        self.checked = checked
        self.comparisons: list[Comparison] = []
        self.skipped: dict[str, str] = {}
        #: The runs that went wrong, each with an operation that is wrong alone, if one was seen.
        self.failed: dict[Run, Node | None] = {}
        #: The first operation whose derivative finite differences refute.
        self.wrong_rule: Node | None = None
        #: The pass that is wrong. A batching rule can make the forward pass wrong.
        self.rule_phase = "backward"
        self.reference: Reference | None = None
        #: An operation that has to raise, and the first run in which it did not.
        self.missed_error: tuple[Node, Run] | None = None
        self._explained: set[Run] = set()
        #: The results that are finite in float64, and that rounding sends out of range.
        self._overflowed: dict[str, None] = {}
        #: What the calls after the first gave.
        self._later: dict[Run, list[Results]] = {}
        self._runs = self._run_everywhere(devices, optional)
        self.devices = list(dict.fromkeys(run.device for run in self._runs))
        trace = Recording(at_once=True)
        try:
            self.reference = Reference(checked, trace)
        except Exception as error:
            others = [run for run, x in self._runs.items() if not isinstance(x, type(error))]
            if not others:
                raise  # The same error everywhere is the function's own.
            if trace.refused is not None and trace.refused[1] is error:
                self.missed_error = trace.refused[0], others[0]
                note = f"it did not raise {type(error).__name__}, as {trace.refused[0].name} must"
                for run in others:
                    self._note(run, "the call", Finding(False, note=note))
            self.skipped[FINITE_DIFFERENCES] = f"in float64 on the CPU it raised {one_line(error)}"
        for run, outcome in self._runs.items():
            if isinstance(outcome, Exception):
                self._note(run, "the call", Finding(False, note=f"raised {one_line(outcome)}"))
        if self.reference is not None:
            self._compare(self.reference, tolerance)
            if not tolerance.is_given:
                self._check_single_ops(self.reference)
            self._check_gradient(self.reference)
            if self.wrong_rule is None:
                self._check_rules(self.reference)

    def _run_everywhere(
        self, devices: Sequence[Device], optional: Collection[Device]
    ) -> dict[Run, Results | Exception]:
        runs: dict[Run, Results | Exception] = {}
        for device in devices:
            for run in Run(device, False), Run(device, True):
                try:
                    runs[run], *self._later[run] = self.checked.calls(*run)
                except Exception as error:
                    if isinstance(error, MissingDType) and device in optional:
                        self.skipped[str(device)] = f"it has no {error.dtype}"
                    else:
                        runs[run] = error
        # The reference would not notice a derivative that is refused only once the function ends.
        errors = [x for x in runs.values() if isinstance(x, TraceError)]
        if errors and len(errors) == len(runs):
            raise errors[0]
        # Whether a function can be traced is not up to the device.
        compiled = {run: outcome for run, outcome in runs.items() if run.compiled}
        refusals = {run: x for run, x in compiled.items() if isinstance(x, TraceError)}
        if all(isinstance(x, Exception) for x in compiled.values()):
            for run, refusal in refusals.items():
                self.skipped["jit"] = one_line(refusal)
                del runs[run]
        return runs

    @property
    def placeable(self) -> list[Device]:
        """The devices on which the eager run succeeded, or failed only by a device mismatch."""
        eager = {run.device: x for run, x in self._runs.items() if not run.compiled}
        return [device for device, x in eager.items() if isinstance(x, (dict, DeviceMismatchError))]

    def is_repeatable(self, run: Run) -> bool:
        """Whether one more such run ends as the first did, to rounding."""
        first = self._runs[run]
        try:
            second = self.checked.run(*run)
        except Exception:
            return isinstance(first, Exception)
        return not isinstance(first, Exception) and are_alike(first, second)

    def _note(self, run: Run, quantity: str, finding: Finding) -> None:
        self.comparisons.append(Comparison(str(run.device), run.mode, quantity, *finding[:3]))
        if not finding.ok:
            self.failed.setdefault(run)

    def _compare(self, reference: Reference, tolerance: Tolerance) -> None:
        dtype = narrowest(reference.graph.nodes, reference.graph.inputs)
        comparator = Comparator(reference.exact, dtype, reference.simulated, tolerance)
        positions = {name: n for n, name in enumerate(reference.quantities)}
        noisy: dict[str, float] = {}
        for run, outcome in self._runs.items():
            if isinstance(outcome, Exception):
                continue
            for name in positions | outcome:
                if name not in outcome or name not in positions:
                    self._note(run, name, Finding(False, note="only some runs give it"))
                    continue
                finding = comparator.judge(positions[name], outcome[name])
                for later in (x[name] for x in self._later[run] if name in x):
                    is_new = finding.ok and not np.array_equal(later, outcome[name])
                    if is_new and not (again := comparator.judge(positions[name], later)).ok:
                        finding = again._replace(note=again.note or "the first call was right")
                if finding.explained:
                    self._explained.add(run)
                    finding = finding._replace(note="rounding explains it")
                    if math.isinf(finding.error):
                        self._overflowed[name] = None
                    elif finding.error > _TOO_NOISY:
                        noisy[name] = finding.error
                self._note(run, name, finding)
        if self._overflowed:
            why = f"in {dtype} it has NaNs or infinities where float64 has other values"
            self.skipped[f"a whole comparison of the {listed(list(self._overflowed))}"] = why
        if noisy:
            why = f"rounding in {dtype} can move it by over a tenth, which hides smaller faults"
            self.skipped[f"a close comparison of the {listed(list(noisy))}"] = why

    def _check_single_ops(self, reference: Reference) -> None:
        """Checks a sample of operations alone, since the whole function may mask a fault."""
        worst, sample = dict.fromkeys(self._runs, Finding(True, 0)), Sampler()
        for node, values in walk(reference.joint):
            if not is_operation(node):
                continue
            is_further = sample.further(node, values)
            if not (sample.eager(node) or is_further):
                continue
            subgraph = Subgraph([node], [node], values, sample.guarded(node))
            is_function, is_matmul = sample.compiled(node) or is_further, sample.matmul(node)
            for run in self._runs:
                compiles = is_function or (is_matmul and run in self._explained)
                if worst[run].ok and (compiles or not run.compiled):
                    finding = subgraph.judge(*run)
                    if not finding.ok:
                        self.failed[run] = node
                        note = finding.note or f"it is off by {finding.error:.1e}"
                        worst[run] = finding._replace(note=f"at {node.name} ({node.line}) {note}")
                    elif finding.error > worst[run].error and not finding.explained:
                        worst[run] = finding
        for run, finding in worst.items():
            self._note(run, OPERATIONS, finding)

    def _check_gradient(self, reference: Reference) -> None:
        caveats: dict[str, list[str]] = {}
        for group, (ok, error, _, caveat, note) in FiniteDifferences(reference).judgements():
            names = [reference.names[n] for n in group]
            if caveat:
                caveats.setdefault(caveat, []).extend(names)
            if ok is not None:
                self.comparisons += [
                    Comparison(str(CPU), FINITE_DIFFERENCES, name, ok, error, note)
                    for name in (names if ok else [listed(names, "or")])
                ]
        for caveat, names in caveats.items():
            if names:
                self.skipped[f"{FINITE_DIFFERENCES} for the {listed(names)}"] = caveat
        if self.has_wrong_rule:
            self.wrong_rule = wrong_rule(reference, thorough=True) or nonlinear_rule(reference)
        # A gradient that is lost in rounding, as a vanishing one is, can be checked op by op.
        elif caveats and (node := wrong_rule(reference, thorough=False)):
            self._note_rule(node, "the rule is wrong")

    def _check_rules(self, reference: Reference) -> None:
        """Looks for the faults in rules that finite differences of the whole cannot see."""
        if node := wrong_value_rule(reference):
            self._note_rule(node, "the rule gives another value than the function does")
        elif not is_linear(reference) and (node := nonlinear_rule(reference)):
            self._note_rule(node, "the rule is not linear in the cotangent")
        elif self._overflowed and (node := overflowing_rule(reference)):
            self._note_rule(node, "in its own dtype the rule gives NaNs or infinities")
        elif not self.failed and (node := wrong_tail(reference)):
            self._note_rule(node, "the rule is wrong for some elements, which the others drown")
        elif not self.failed and (found := wrong_inner_rule(reference)):
            node, is_backward, problem = found
            self.rule_phase = "backward" if is_backward else "forward"
            self._note_rule(node, problem)

    def _note_rule(self, node: Node, problem: str) -> None:
        self.wrong_rule = node
        note = f"at {node.params.get('name', node.name)} ({node.line}) {problem}"
        self.comparisons.append(
            Comparison(str(CPU), FINITE_DIFFERENCES, OPERATIONS, False, note=note)
        )

    @property
    def has_wrong_rule(self) -> bool:
        return any(c.mode == FINITE_DIFFERENCES and not c.ok for c in self.comparisons)
