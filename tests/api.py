"""The public API as text, one fact a line. Run this file to bring api.txt up to date.

It takes additions, and refuses a change that could break a caller.
"""

import ast
import importlib
import inspect
import re
import sys
from pathlib import Path

import numpy as np

import xpgrad as xg
from xpgrad import cli, nn, optim
from xpgrad.debug.check import Comparison, Culprit
from xpgrad.debug.doctor import command as doctor
from xpgrad_conformance import command as conformance

SNAPSHOT = Path(__file__).with_suffix(".txt")
HEADER = "# Written by `python tests/api.py`. Cells have all the members of xpgrad.Array too."
MODULES = [
    "xpgrad",
    *(f"xpgrad.{name}" for name in ["debug", "distributed", "nn", "nn.init"]),
    *(f"xpgrad.{name}" for name in ["optim", "random", "tree"]),
    *(f"xpgrad.xp{part}" for part in ["", ".fft", ".linalg", ".special"]),
]
#: Types that have no public name, by how a user comes to hold one.
RETURNED = {
    "xpgrad.jit(f)": type(xg.jit(abs)),
    "xpgrad.Report.culprit": Culprit,
    "xpgrad.Report.comparisons[i]": Comparison,
}
NEVER_CONSTRUCTED = (xg.Array, xg.Report, optim.Rule)
PROVISIONAL = {"xpgrad.Device.backend", "xpgrad.Report.culprit.primitive"}
#: Special methods that serve Python's machinery, some of which only some versions generate.
PLUMBING = re.compile(
    r"__(init|new|init_subclass|subclasshook|.etattr|getattribute|delattr|.etstate|reduce"
    r"|repr|str|get|hash|replace|annotate|annotate_func|dir)__"
)


def _default(value):
    """As an expression, which no version of Python or NumPy spells differently."""
    if isinstance(value, np.dtype):
        return value.name
    text = getattr(value, "__name__", None) or repr(value)
    return "..." if text.startswith("<") else text


class _Verbatim(str):
    __repr__ = str.__str__


def _signature(f, skip=0):
    if inspect.isclass(f) and issubclass(f, nn.Module) and f.__init__ is object.__init__:
        return "()"
    parameters = [
        p.replace(
            annotation=p.empty,
            default=p.empty if p.default is p.empty else _Verbatim(_default(p.default)),
        )
        for p in inspect.signature(f).parameters.values()
    ]
    return str(inspect.Signature(parameters[skip:]))


def members(cls):
    """The signature of each method, and "" for each other attribute."""
    found = {}
    for base in reversed([x for x in cls.__mro__ if x.__module__.startswith("xpgrad")]):
        found |= {name: "" for name in inspect.get_annotations(base) if name[0] != "_"}
        for name, member in vars(base).items():
            if not hasattr(base, name):  # It is there to say what to write instead.
                continue
            is_method = inspect.isfunction(member)
            if name[0] != "_" or (name == "__call__" and is_method):
                has_signature = is_method or isinstance(member, (staticmethod, classmethod))
                found[name] = _signature(getattr(cls, name), is_method) if has_signature else ""
            elif name.endswith("__") and is_method and not PLUMBING.fullmatch(name):
                found[name] = ""
    return found


def _attributes():
    """Those that only an instance has. The layers' own are PyTorch's, and are compared with it."""
    model = nn.Linear(1, 1)
    samples = nn.Module(), xg.DataLoader(np.ones(1)), optim.Optimizer(model, optim.sgd())
    return {type(x): [name for name in vars(x) if name[0] != "_"] for x in samples}


def _class_lines(name, cls, public):
    bases = [x for x in cls.__mro__[1:-1] if x in public or x.__module__ == "builtins"]
    yield from (f"{name} is a {base.__name__}" for base in bases[:1])
    known = members(xg.Array) if cls in (nn.Param, nn.State) else {}
    known |= members(bases[0]) if bases else {}
    own = members(cls) | dict.fromkeys(_attributes().get(cls, ()), "")
    for member, signature in sorted(own.items()):
        if known.get(member) != signature and f"{name}.{member}" not in PROVISIONAL:
            yield f"{name}.{member}{signature}"


def _command_lines():
    parsers = cli._parser([]), conformance._parser(), doctor._parser()
    for parser in parsers:
        for action in parser._actions:
            takes = {0: "", None: " VALUE", "?": " [VALUE]", "+": " VALUE..."}.get(action.nargs)
            yield from (f"$ {parser.prog} {flag}{takes}" for flag in action.option_strings)


def current():
    things = {
        f"{path}.{name}": getattr(module, name)
        for path, module in zip(MODULES, map(importlib.import_module, MODULES))
        for name in sorted(module.__all__)
    }
    public = [thing for thing in things.values() if inspect.isclass(thing)]
    lines = []
    for name, thing in things.items():
        is_class = inspect.isclass(thing)
        is_error = is_class and issubclass(thing, Exception)
        is_called = callable(thing) and not is_error and thing not in NEVER_CONSTRUCTED
        lines.append(name + (_signature(thing) if is_called else ""))
        lines += _class_lines(name, thing, public) if is_class else ()
    for name, cls in RETURNED.items():
        lines += _class_lines(name, cls, public)
    return [*lines, *_command_lines()]


def recorded():
    return SNAPSHOT.read_text(encoding="utf-8").splitlines()[1:]


def _parameters(signature):
    """The parameters of a signature in text, with their defaults as text."""
    given, kinds = ast.parse(f"def f{signature}: pass").body[0].args, inspect.Parameter
    ordered = [*given.posonlyargs, *given.args]
    defaults = dict(zip(ordered[::-1], given.defaults[::-1]))
    defaults |= zip(given.kwonlyargs, given.kw_defaults)
    groups = {
        kinds.POSITIONAL_ONLY: given.posonlyargs,
        kinds.POSITIONAL_OR_KEYWORD: given.args,
        kinds.VAR_POSITIONAL: [given.vararg],
        kinds.KEYWORD_ONLY: given.kwonlyargs,
        kinds.VAR_KEYWORD: [given.kwarg],
    }
    return [
        kinds(x.arg, kind, default=ast.unparse(defaults[x]) if defaults.get(x) else kinds.empty)
        for kind, group in groups.items()
        for x in filter(None, group)
    ]


def _heir(old, position, parameters):
    """The parameter that now takes all that `old` took, if one does."""
    for place, new in enumerate(parameters):
        if old.kind in (old.VAR_KEYWORD, old.VAR_POSITIONAL):
            fits = new.kind is old.kind and (place == position or old.kind is old.VAR_KEYWORD)
        else:
            by_place = place == position and new.kind <= new.POSITIONAL_OR_KEYWORD
            has_name = new.kind in (new.POSITIONAL_OR_KEYWORD, new.KEYWORD_ONLY)
            by_name = has_name and new.name == old.name
            needed = {old.POSITIONAL_ONLY: by_place, old.KEYWORD_ONLY: by_name}
            fits = needed.get(old.kind, by_place and by_name)
        if fits and old.default in (old.empty, new.default):
            return new
    return None


def _takes_every_call(old, new):
    old, new = _parameters(old), _parameters(new)
    heirs = [_heir(parameter, position, new) for position, parameter in enumerate(old)]
    required = [p for p in new if p.default is p.empty and not str(p).startswith("*")]
    return None not in heirs and all(parameter in heirs for parameter in required)


def _split(line):
    """A line's subject, and its signature if it ends in one."""
    match = re.fullmatch(r"(.*?\w)(\((?!f\)\.).*\))", line)
    return match.groups() if match else (line, "")


def broken(old_lines, new_lines):
    """The old lines that the new ones no longer make good."""
    now = dict(map(_split, new_lines))

    def holds(subject, signature):
        if signature and now.get(subject):
            return _takes_every_call(signature, now[subject])
        return now.get(subject) == signature

    return [line for line in old_lines if not holds(*_split(line))]


def main():
    lines = current()
    if lost := broken(recorded(), lines):
        sys.exit("\n  ".join(["Callers may rely on these, which no longer hold:", *lost]))
    SNAPSHOT.write_text("\n".join([HEADER, *lines, ""]), encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
