"""What one frame reads: its dataflow graph, evaluated as far as its start decides."""

from __future__ import annotations

import importlib.util
import operator
import os
import sys
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from xpgrad.core.tree.contents import search
from xpgrad.core.tree.objects import TreeObject
from xpgrad.core.tree.references import CONTAINERS, closed_over, instance_dict
from xpgrad.reads import buffers, calls, lookups, read
from xpgrad.reads.bytecode import dataflow
from xpgrad.reads.functions import Functions
from xpgrad.reads.lookups import is_value
from xpgrad.reads.origins import Origin, origin_of
from xpgrad.reads.read import MISSING, UNKNOWN, Read, is_atom
from xpgrad.reads.results import Result, Sink, escaping, result_of
from xpgrad.reads.snapshot import Snapshot
from xpgrad.reads.steps import Step

_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}
_EQUALITIES = {"==": operator.eq, "!=": operator.ne}
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
#: How many helpers deep to look for a call that only logs. Any other call is live.
_MOST_HELPERS = 2


class FrameStart(NamedTuple):
    """A frame's code, and the variables that it starts with."""

    code: CodeType
    globals: dict[str, Any]
    builtins: dict[str, Any]
    locals: Mapping[str, Any]


def _sink(place: Read) -> Sink:
    return id(place.holder), None if place.get is read.sequence_item else place.key


def _is_our_method(member: Any) -> bool:
    return type(member) is FunctionType and origin_of(member) is Origin.OURS


class FrameReads:
    """The result of each step, for one set of globals and arguments.

    Each kind of step has a method of its name, which takes the results of its operands.
    """

    def __init__(
        self, scope: FrameStart, snapshot: Snapshot, functions: Functions, depth: int = 0
    ) -> None:
        code, self.globals, self._builtins, self._locals = scope
        self.flow, self.snapshot, self._functions = dataflow(code), snapshot, functions
        self._code, self._depth = code, depth
        self.file = os.path.basename(code.co_filename)
        self.results: dict[Step, Result] = {}
        #: The steps that spell the place of a store. Their `members` are the reads of it.
        self.places = {step.operands[0] for step in self.flow.steps if step.kind == "store"}
        #: Each container that is indexed by a variable, with the step that gives the index.
        self.indexed: list[tuple[Any, Step]] = []
        #: The offsets of the calls of `getattr` and its kin that have been followed.
        self.reflections: set[int] = set()
        for step in self.flow.steps:
            snapshot.line = f"{self.file}:{step.line}"
            operands = [self.results.get(x) or Result() for x in step.operands]
            evaluate = self._place if step in self.places else getattr(self, f"_{step.kind}")
            self.results[step] = evaluate(step, *operands)
        del self._locals

    def reads_behind(self, step: Step) -> list[Read]:
        steps = search(step, lambda x: x.operands)
        return [each for x in steps if x in self.results for each in self.results[x].reads]

    def effect_of(self, call: Step, f: Any) -> set[Sink] | None:
        """The places that a user's function writes, if it does nothing else and returns nothing."""
        if call not in self.flow.unused or self._depth == _MOST_HELPERS:
            return None
        function: Any = f.__func__ if type(f) is MethodType else f
        code = function.__code__
        start = dict(closed_over(function))
        if type(f) is MethodType and code.co_argcount:
            start[code.co_varnames[0]] = f.__self__
        self._functions.enter(code, is_users=False)
        scope = FrameStart(code, function.__globals__, function.__builtins__, start)
        helper = FrameReads(scope, self.snapshot, self._functions, self._depth + 1)
        effects = [x.effect for step, x in helper.results.items() if step.kind != "return"]
        return None if None in effects else set().union(*filter(None, effects))

    def _constant(self, step: Step) -> Result:
        is_known = is_atom(step.detail) or step.detail is AssertionError
        return Result(step.detail if is_known else UNKNOWN)

    def _argument(self, step: Step) -> Result:
        value = self._locals.get(step.detail, UNKNOWN)
        if self.snapshot.knows(value) or self.flow.keeps(step.detail, value):
            return Result(value)
        if step.detail in self.flow.starred and type(value) in (tuple, dict):
            held = value.values() if type(value) is dict else value
            return Result(members=tuple(filter(self.snapshot.knows, held)))
        return Result(module=value if issubclass(type(value), TreeObject) else None)

    def _free(self, step: Step) -> Result:
        value = self._locals.get(step.detail, MISSING)
        if not (found := self._functions.variables(step.detail, value)):
            # The function has made the variable, and may change it before it is read.
            return Result() if is_atom(value) else self._argument(step)
        result = Result()
        for variable in found:
            variable.line = variable.line or self.snapshot.line
            result.value = result.take(variable)
        return result

    def _global(self, step: Step) -> Result:
        result, name = result_of(self._global_place(step.detail)), step.detail
        if result.value is MISSING:
            result.value = result.take(self.snapshot.record(dict.get, self._builtins, name, name))
        if step.detail in self._locals and self._locals is not self.globals:  # As in a class body.
            return Result(reads=result.reads, members=result.objects())
        return result

    def _global_place(self, name: str) -> Read:
        return self.snapshot.record(dict.get, self.globals, name, name)

    def _import(self, step: Step, *_: Result) -> Result:
        level, names = (x.detail for x in step.operands)
        name = step.detail if names else step.detail.partition(".")[0]
        if level and (package := self.globals.get("__package__")):
            name = importlib.util.resolve_name("." * level + name, package)
        return result_of(self.snapshot.record(dict.get, sys.modules, name, name))

    def _attribute(self, step: Step, base: Result) -> Result:
        result = self.attribute_of(base, step.detail)
        # Nothing can have taken the place of an argument, and nothing will take a Python module's.
        is_certain = step.operands[0].kind == "argument" or type(base.value) is ModuleType
        if is_certain and not (is_atom(base.value) or result.escaping):
            result.wanted = None
        return result

    def attribute_of(self, base: Result, name: str) -> Result:
        if type(base.value) is str and hasattr(str, name):
            return Result(getattr(base.value, name))
        if base.module is not None:
            return self._module_attribute(base.module, name)
        if is_atom(base.value):
            result = escaping([base])
        else:
            result = lookups.attribute(self.snapshot, base.value, name)
        # The function may have changed what the base means by the time that it is read.
        if name != "__dict__" or result.value is UNKNOWN:
            result.wanted = name
        return result

    def _module_attribute(self, module: TreeObject, name: str) -> Result:
        """What a module of the function's own holds is part of the key, or has escaped."""
        held = (instance_dict(module) or {}).get(name, MISSING)
        if issubclass(type(held), TreeObject) and not self.snapshot.knows(held):
            return Result(module=held)
        if held is not MISSING:
            is_known = self.snapshot.knows(held) and not buffers.is_array(held)
            return Result(held if is_known else UNKNOWN)
        member = read.class_attribute(type(module), name, MISSING)
        return Result(wanted=None if name == "__dict__" or _is_our_method(member) else name)

    def _key(self, step: Step) -> Any:
        """The value of a step as an index, which may be a tuple or a slice of other steps."""
        if step.kind == "constant":
            return step.detail
        if step.kind == "build" and step.detail == "BUILD_TUPLE":
            parts = tuple(map(self._key, step.operands))
            return UNKNOWN if any(part is UNKNOWN for part in parts) else parts
        if step.kind == "operator" and step.detail == ":":
            parts = tuple(map(self._key, step.operands))
            is_plain = all(part is None or type(part) is int for part in parts)
            return slice(*parts) if is_plain else UNKNOWN
        value = self.results[step].value if step in self.results else UNKNOWN
        return value if is_value(value) or type(value) is type else UNKNOWN

    def item_of(self, base: Result, key: Step, method: str) -> Result | None:
        if is_atom(base.value):
            return None
        found = lookups.item(self.snapshot, base.value, self._key(key), method)
        if found is not None and key.kind != "constant":
            self.indexed.append((base.value, key))
        return found

    def _item(self, step: Step, base: Result, key: Result) -> Result:
        found = self.item_of(base, step.operands[1], "__getitem__")
        return found or escaping([base, key], not step.in_loop)

    def _contains(self, step: Step, key: Result, base: Result) -> Result:
        found = self.item_of(base, step.operands[0], "__contains__")
        # What is there may be replaced by its like, unless something else reads it.
        return Result(reads=found.reads) if found else escaping([key, base])

    def _unpack(self, step: Step, whole: Result) -> Result:
        cls = type(whole.value)
        if not issubclass(cls, (tuple, list)) or read.is_in_python(cls, "__iter__"):
            return escaping([whole], pure=False)
        length = self.snapshot.record(read.length, whole.value)
        if found := lookups.item(self.snapshot, whole.value, step.detail):
            return Result(found.value, [length, *found.reads])
        return escaping([whole], pure=False)

    def _identical(self, step: Step, *operands: Result) -> Result:
        if not any(is_value(x.value) for x in operands):
            self.snapshot.fixed.update(id(x) for operand in operands for x in operand.objects())
        return Result()

    def _operator(self, step: Step, *operands: Result) -> Result:
        if step.detail in ("TO_BOOL", "UNARY_NOT"):
            return self._truth(operands[0], step.detail == "TO_BOOL")
        if (value := _computed(step.detail, [x.value for x in operands])) is not UNKNOWN:
            return Result(value)
        result = escaping(operands, not step.in_loop)
        # It is compared and printed by code in C.
        result.opened = tuple(x for x in result.escaping if type(x) is SimpleNamespace)
        return result

    def _truth(self, operand: Result, wanted: bool) -> Result:
        """Whether the truth of `operand` is as `wanted`."""
        if type(operand.value) in CONTAINERS:
            result = result_of(self.snapshot.record(read.is_filled, operand.value))
        else:
            result = Result(operand.value) if is_value(operand.value) else escaping([operand])
        if result.value is not UNKNOWN:
            result.value = bool(result.value) == wanted
        return result

    def _branch(self, step: Step, operand: Result) -> Result:
        if not step.detail.endswith("NONE"):
            return self._truth(operand, step.detail == "TRUE")
        if operand.value is UNKNOWN or operand.value is MISSING:
            return Result()
        return Result((operand.value is None) == (step.detail == "NONE"))

    def _augment(self, step: Step, left: Result, right: Result) -> Result:
        if is_value(left.value):
            return self._operator(step, left, right)
        if type(left.value) is list:
            result = calls.adding(self.snapshot, left.value, [right])
            result.value = left.value
            return result
        return escaping([left, right], not step.in_loop, pure=False)

    def _build(self, step: Step, *operands: Result) -> Result:
        members = {id(x): x for operand in operands for x in operand.objects()}
        return Result(members=tuple(members.values()))

    _merge = _build

    def _capture(self, step: Step, operand: Result) -> Result:
        return calls.handed_on(self.snapshot, [operand])

    def _use(self, step: Step, *operands: Result) -> Result:
        return escaping(operands, pure=False)

    _return = _use

    def _raise(self, step: Step, *operands: Result) -> Result:
        """The message of an error matters only if the error is raised."""
        result = escaping(operands)
        result.effect = {(id(self._code), None)}
        return result

    def _place(self, step: Step, *operands: Result) -> Result:
        snapshot, result, name = self.snapshot, Result(is_kept=True), step.detail
        base = operands[0].value if operands else UNKNOWN
        found: list[Read | None] = []
        if step.kind == "global":
            found = [self._global_place(name)]
        elif step.kind == "free":
            found = [*self._functions.variables(name, self._locals.get(name, MISSING))]
        elif step.kind == "item" and not is_atom(base):
            found = [lookups.item_place(snapshot, base, self._key(step.operands[1]), "__setitem__")]
        elif not is_atom(base):
            found = [lookups.attribute_place(snapshot, result, base, name)]
        result.members = tuple(filter(None, found))
        if not result.members:
            result.escaping = escaping(operands).escaping
        return result

    def _store(self, step: Step, place: Result, value: Result) -> Result:
        result = escaping([value])
        result.effect = set(map(_sink, place.members)) or None
        return result

    def _call(self, step: Step, callee: Result, *arguments: Result) -> Result:
        return calls.call(self, step, callee, arguments)


def _computed(symbol: str, values: list[Any]) -> Any:
    """The result of an operator, as far as indices and conditions need it."""
    kinds = set(map(type, values))
    if symbol in _EQUALITIES and kinds <= {bool, float, int, str, type(None)}:
        return _EQUALITIES[symbol](*values)
    if symbol in _ORDERS and kinds <= {float, int}:
        return _ORDERS[symbol](*values)
    compute = _ARITHMETIC.get(symbol.rstrip("="))
    if compute and kinds == {int} and (values[1] or symbol[0] in "+-*"):
        return compute(*values)
    return UNKNOWN
