"""Making the dataflow graph of a code object, by running its bytecode on symbolic values.

An instruction that is not known here uses its operands in some unknown way. So a new version of
Python can make the graph less precise, but hides no read.
"""

from __future__ import annotations

import dis
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from xpgrad.reads.steps import ALWAYS, Dataflow, Kind, Path, Step

#: The second is what Python pushes beside a callee.
OPAQUE, _NULL = Step("opaque"), Step("opaque")

_ALWAYS_JUMPING = {"JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_FORWARD"}
_IGNORED = {"COPY_FREE_VARS", "DELETE_FAST", "EXTENDED_ARG", "KW_NAMES", "MAKE_CELL", "NOP"}
_IGNORED |= {"NOT_TAKEN", "PRECALL", "RESUME"}
_ENDS = {*_ALWAYS_JUMPING, "RAISE_VARARGS", "RERAISE", "RETURN_CONST", "RETURN_VALUE"}
_OPERATORS = {"BUILD_STRING", "CONVERT_VALUE", "FORMAT_SIMPLE", "FORMAT_VALUE", "FORMAT_WITH_SPEC"}
_OPERATORS |= {"TO_BOOL", "UNARY_INVERT", "UNARY_NEGATIVE", "UNARY_NOT", "UNARY_POSITIVE"}
_BUILDERS = {"BUILD_CONST_KEY_MAP", "BUILD_LIST", "BUILD_MAP", "BUILD_SET", "BUILD_TUPLE"}
_BUILDERS |= {"LIST_TO_TUPLE", "MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"}
_EXTENDERS = {"DICT_MERGE", "DICT_UPDATE", "LIST_APPEND", "LIST_EXTEND", "MAP_ADD", "SET_ADD"}
_CONTROLLED = {"augment", "call", "capture", "merge", "return", "store", "use"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class _State(NamedTuple):
    stack: list[Step]
    variables: dict[str, Step]
    path: Path = ALWAYS

    def copy(self, path: Path | None = None) -> _State:
        return _State(list(self.stack), dict(self.variables), path or self.path)


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    """Some instructions load or store two variables at once."""
    names = instruction.argval
    return names if isinstance(names, tuple) else (names,)


def _rebound_inside(code: CodeType) -> Iterator[str]:
    """The variables that inner functions assign to."""
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and inner.co_freevars:
            yield from (i.argval for i in dis.get_instructions(inner) if i.opname == "STORE_DEREF")
            yield from _rebound_inside(inner)


def _strings(constants: tuple[Any, ...]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple):
            yield from _strings(constant)
        elif isinstance(constant, str):
            yield from re.findall(r"\w+", constant)


class _Interpreter:
    """Goes through the instructions once, in order."""

    def __init__(self, code: CodeType) -> None:
        self.steps: list[Step] = []
        self.paths: list[Path] = []
        self.instructions = list(dis.get_instructions(code))
        self._code, self._now = code, self.instructions[0]
        self._rebound = set(_rebound_inside(code)) if code.co_cellvars else set()
        self._shows_locals = not {"eval", "exec", "locals"}.isdisjoint(code.co_names)
        self._catches = any(i.opname == "CHECK_EXC_MATCH" for i in self.instructions)
        #: From the start of each loop to its end.
        self._loops = {
            i.argval: i.offset
            for i in self.instructions
            if i.opcode in _JUMPS and i.argval <= i.offset
        }
        self._looping_until = -1
        #: The branches whose paths have yet to join, and the offset at which they all will have.
        self._branches: tuple[Step, ...] = ()
        self._join = -1
        #: The state that jumps bring to each offset.
        self._arriving: dict[int, _State] = {}
        #: What each variable may be in an exception handler: anything that it has been so far.
        self._ever: dict[str, Step] = {}
        self._state = _State([], {})
        arguments = inspect.getargs(code)
        self.starred = frozenset(filter(None, [arguments.varargs, arguments.varkw]))
        for name in [*arguments.args, *sorted(self.starred)]:
            self._bind(name, self._add("argument", name))

    def run(self) -> None:
        falls_through = True
        for instruction in self.instructions:
            self._now, offset, name = instruction, instruction.offset, instruction.opname
            arriving = self._arriving.pop(offset, None)
            if not falls_through:
                self._state = arriving or _State([], dict(self._ever))
            elif arriving:
                self._state = self._merged(self._state, arriving)
            if offset >= self._join:
                self._branches = ()
            if offset in self._loops:
                self._enter_loop(offset)
            if self._now.opcode in _JUMPS:
                self._branch()
            elif name.startswith(("LOAD_FAST", "STORE_FAST")):
                self._access_variables(name)
            elif name not in _IGNORED:
                self._execute(name, instruction.argval, self._effect())
            falls_through = name not in _ENDS

    def _effect(self, jump: bool = False) -> int:
        return dis.stack_effect(self._now.opcode, self._now.arg, jump=jump)

    def _add(self, kind: Kind, detail: Any = None, *operands: Step) -> Step:
        offset, where = self._now.offset, self._now.positions
        line = (where and where.lineno) or self._code.co_firstlineno
        in_loop, controls = offset <= self._looping_until, self._branches * (kind in _CONTROLLED)
        path = ALWAYS if kind == "merge" else self._state.path
        self.steps.append(Step(kind, detail, operands, offset, line, in_loop, controls, path))
        return self.steps[-1]

    def _pop(self, count: int) -> list[Step]:
        """What lies on the stack when an exception handler starts is not known."""
        stack = self._state.stack
        return [stack.pop() if stack else OPAQUE for _ in range(count)][::-1]

    def _push(self, *steps: Step) -> None:
        self._state.stack.extend(steps)

    def _apply(self, kind: Kind, detail: Any, count: int) -> None:
        self._push(self._add(kind, detail, *self._pop(count)))

    def _use(self, count: int, effect: int) -> None:
        self._add("use", None, *self._pop(count))
        self._push(*[OPAQUE] * (count + effect))

    def _either(self, first: Step, second: Step) -> Step:
        return first if first is second else self._add("merge", None, first, second)

    def _merged(self, first: _State, second: _State) -> _State:
        depth = max(len(first.stack), len(second.stack))
        stacks = [[OPAQUE] * (depth - len(x.stack)) + x.stack for x in (first, second)]
        variables = first.variables | second.variables
        for name in first.variables:
            variables[name] = self._either(first.variables[name], variables[name])
        path = self._add_path(Path((first.path, second.path)))
        return _State(list(map(self._either, *stacks)), variables, path)

    def _add_path(self, path: Path) -> Path:
        self.paths.append(path)
        return path

    def _assigned_in_loop(self, start: int) -> list[str]:
        return [
            _names(i)[n]
            for i in self.instructions
            if start <= i.offset <= self._loops[start] and i.opname.startswith("STORE_")
            for n in range(i.opname.count("STORE_FAST") + (i.opname == "STORE_DEREF"))
        ]

    def _enter_loop(self, start: int) -> None:
        self._looping_until = max(self._looping_until, self._loops[start])
        for name in self._assigned_in_loop(start):
            self._bind(name, self._either(self._state.variables.get(name, OPAQUE), OPAQUE))

    def _branch(self) -> None:
        name, target, before = self._now.opname, self._now.argval, self._state
        if name.startswith("POP_JUMP"):
            branch = self._add("branch", name.partition("_IF_")[2], *self._pop(1))
            self._branches += (branch,)
            after, self._state = (
                before.copy(self._add_path(Path((before.path,), branch, x))) for x in (True, False)
            )
        elif name in _ALWAYS_JUMPING:
            after = self._state.copy()
        else:
            self._state = after = before.copy()
            self._use(1, self._effect(jump=True))
            self._state = before
            self._use(1, self._effect())
        if target > self._now.offset:
            self._join = max(self._join, target) if self._branches else self._join
            earlier = self._arriving.get(target)
            self._arriving[target] = self._merged(earlier, after) if earlier else after
        else:  # The next round takes these as opaque.
            names = self._assigned_in_loop(target)
            built = [x for x in after.stack if x.offset >= target]
            self._add("use", None, *built, *(after.variables.get(n, OPAQUE) for n in names))

    def _bind(self, name: str, value: Step) -> None:
        self._state.variables[name] = value
        self._ever[name] = self._either(self._ever.get(name, value), value)
        if self._shows_locals:
            self._add("use", None, value)
        elif name in self._code.co_cellvars:
            self._add("capture", None, value)

    def _variable(self, name: str) -> Step:
        if name in self._code.co_freevars:
            return self._add("free", name)
        value = self._state.variables.get(name, OPAQUE)
        return self._either(value, OPAQUE) if name in self._rebound else value

    def _access_variables(self, name: str) -> None:
        shared = (*self._code.co_cellvars, *self._code.co_freevars)
        for position, variable in enumerate(_names(self._now)):
            stores = position < name.count("STORE_FAST")
            if variable in shared:  # It is the cell itself, and not what is in it.
                self._use(int(stores), -1 if stores else 1)
            elif stores:
                self._bind(variable, *self._pop(1))
            else:
                self._push(self._variable(variable))

    def _store(self, place: Step) -> None:
        self._add("store", None, place, *self._pop(1))

    def _execute(self, name: str, argument: Any, effect: int) -> None:
        symbol = self._now.argrepr
        match name:
            case "LOAD_CONST" | "LOAD_SMALL_INT" | "LOAD_COMMON_CONSTANT":
                self._apply("constant", argument, 0)
            case "LOAD_ASSERTION_ERROR":
                self._apply("constant", AssertionError, 0)
            case "LOAD_GLOBAL" | "LOAD_NAME":
                self._push(*[_NULL] * (effect - 1), self._add("global", argument))
            case "LOAD_DEREF" | "LOAD_CLASSDEREF":
                self._push(self._variable(argument))
            case "LOAD_ATTR" | "LOAD_METHOD":
                self._push(self._add("attribute", argument, *self._pop(1)), *[_NULL] * effect)
            case "LOAD_SUPER_ATTR":
                self._push(self._add("attribute", argument, self._add("use", None, *self._pop(3))))
                self._push(*[_NULL] * (effect + 2))
            case "IMPORT_NAME":
                self._apply("import", argument, 2)
            case "IMPORT_FROM":
                [module] = self._pop(1)
                self._push(module, self._add("attribute", argument, module))
            case "PUSH_NULL":
                self._push(_NULL)
            case "LOAD_CLOSURE":
                self._push(OPAQUE)
            case "STORE_DEREF" if argument not in self._code.co_freevars:
                self._bind(argument, *self._pop(1))
            case "STORE_DEREF":
                self._store(self._add("free", argument))
            case "STORE_GLOBAL":
                self._store(self._add("global", argument))
            case "STORE_ATTR":
                self._store(self._add("attribute", argument, *self._pop(1)))
            case "STORE_SUBSCR":
                self._store(self._add("item", None, *self._pop(2)))
            case "POP_TOP":
                self._pop(1)
            case "RETURN_CONST" | "RETURN_VALUE":
                returned = self._pop(name == "RETURN_VALUE")
                # Python repeats the end of a function in each branch that leads there.
                if not (self._branches and self._only_ends_follow()):
                    self._add("return", None, *returned)
            case "RAISE_VARARGS" if not self._catches:
                self._add("raise", None, *self._pop(argument))
                self._add("use")
            case "COPY":
                steps = self._pop(argument)
                self._push(*steps, steps[0])
            case "SWAP":
                first, *middle, last = self._pop(argument)
                self._push(last, *middle, first)
            case "BINARY_SUBSCR" | "BINARY_OP" if symbol in ("", "[]"):
                self._apply("item", None, 2)
            case "BINARY_OP":
                self._apply("augment" if symbol.endswith("=") else "operator", symbol, 2)
            case "BUILD_SLICE":
                self._apply("operator", ":", argument)
            case "BINARY_SLICE":
                self._apply("operator", ":", 2)
                self._apply("item", None, 2)
            case "CONTAINS_OP":
                self._apply("contains", None, 2)
            case "IS_OP":
                self._apply("identical", None, 2)
            case "UNPACK_SEQUENCE":
                [whole] = self._pop(1)
                self._push(*(self._add("unpack", n, whole) for n in reversed(range(argument))))
            case "CALL" | "CALL_KW" | "CALL_FUNCTION_EX":
                self._call(name, self._pop(argument + 2 if name == "CALL" else 1 - effect))
            case "COMPARE_OP":
                self._apply("operator", argument, 2)
            case _ if name in _OPERATORS:
                self._apply("operator", name, 1 - effect)
            case _ if name in _BUILDERS or symbol == "INTRINSIC_LIST_TO_TUPLE":
                self._apply("build", name, 1 - effect)
            case _ if name in _EXTENDERS:
                added, (container, *above) = self._pop(-effect), self._pop(argument)
                self._push(self._add("build", name, container, *added), *above)
            case "GET_ITER" | "YIELD_VALUE":
                self._use(1, effect)
            case _:  # None looks more than two places deeper than it pops.
                popped = max(-effect, 0)
                self._use(max(popped, min(popped + 2, len(self._state.stack))), effect)

    def _only_ends_follow(self) -> bool:
        """Whether this is a bare `return`, and so is all the code after it."""
        start = self.instructions.index(self._now) - (self._now.opname == "RETURN_VALUE")
        return all(
            i.opname in ("LOAD_CONST", "RETURN_CONST", "RETURN_VALUE") and i.argval is None
            for i in self.instructions[start:]
        )

    def _call(self, name: str, steps: list[Step]) -> None:
        callee, *arguments = [x for x in steps if x is not _NULL] or [OPAQUE]
        if name == "CALL_FUNCTION_EX":
            arguments = [self._add("build", name, *arguments)]
        first = self._code.co_varnames[:1] if self._code.co_argcount else ()
        if callee.kind == "global" and callee.detail == "super" and first:
            arguments.append(self._variable(*first))
        self._push(self._add("call", None, callee, *arguments))


def _selectors(steps: list[Step]) -> frozenset[str]:
    chosen: set[Step] = set()
    for step in reversed(steps):
        callee = step.operands[0].detail if step.kind == "call" else None
        if step in chosen or step.kind == "contains":
            chosen.update(step.operands)
        elif step.kind == "item" or callee in ("get", "getattr", "hasattr", "setdefault"):
            chosen.update(step.operands[1:])
    return frozenset(step.detail for step in chosen if step.kind in ("argument", "free"))


@functools.lru_cache(maxsize=4096)
def dataflow(code: CodeType) -> Dataflow:
    """The graph of what `code` does with its arguments, free variables and globals."""
    interpreter = _Interpreter(code)
    interpreter.run()
    spells = not {"attrgetter", "format", "methodcaller"}.isdisjoint(code.co_names) or any(
        instruction.opname == "MATCH_CLASS" for instruction in interpreter.instructions
    )
    spelled = frozenset(_strings(code.co_consts) if spells else ())
    steps = interpreter.steps
    unused = frozenset(steps).difference(*(step.operands for step in steps))
    return Dataflow(
        steps, interpreter.paths, spelled, _selectors(steps), interpreter.starred, unused
    )
