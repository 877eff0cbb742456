"""The thread-local context, and the rule that only its scoped managers change it."""

import ast
import threading
from pathlib import Path

import pytest

from xpgrad.core.context import Context, context, fresh_context, scoped

ROOT = Path(__file__).parents[2]


def writes_to_context(source):
    """The lines that assign to a field of `context`, or hand it to a built-in that can."""

    def is_context(node):
        return getattr(node, "id", None) == "context" or getattr(node, "attr", None) == "context"

    def writes(node):
        if isinstance(node, ast.Attribute) and is_context(node.value):
            is_field = node.attr in Context.__annotations__
            return node.attr == "__dict__" or (is_field and not isinstance(node.ctx, ast.Load))
        callee = getattr(node.func, "id", None) if isinstance(node, ast.Call) else None
        return callee in ("vars", "setattr", "delattr") and any(map(is_context, node.args[:1]))

    return [node.lineno for node in ast.walk(ast.parse(source)) if writes(node)]


@pytest.mark.parametrize(
    "line",
    [
        "context.level = 1",
        "outer, context.device = context.device, None",
        "context.level += 1",
        "del context.hook",
        "vars(context).clear()",
        "setattr(context, name, value)",
    ],
)
def test_the_search_finds_a_write(line):
    assert writes_to_context(line) == [1]


def test_only_its_own_module_assigns_to_the_context():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("backends/**/*.py")]
    writers = [x for x in files if writes_to_context(x.read_text(encoding="utf-8"))]
    assert writers == [ROOT / "src/xpgrad/core/context.py"]


def test_a_scope_restores_its_own_fields_after_an_error():
    with scoped(level=3, precision="tf32"):
        with pytest.raises(KeyError), scoped(level=4):
            assert (context.level, context.precision) == (4, "tf32")
            raise KeyError
        assert (context.level, context.precision) == (3, "tf32")
    assert (context.level, context.precision) == (0, "float32")


def test_a_misspelt_field_raises():
    with pytest.raises(AttributeError):
        scoped(precison="tf32")


def test_a_scope_is_invisible_to_other_threads():
    seen = []
    with scoped(precision="tf32"):
        thread = threading.Thread(target=lambda: seen.append(context.precision))
        thread.start()
        thread.join()
    assert seen == ["float32"]


def test_a_fresh_context_resets_every_field():
    fields = [name for name in vars(Context) if not name.startswith("_")]
    with scoped(**dict.fromkeys(fields, "changed")):
        with fresh_context():
            inside = [getattr(context, name) for name in fields]
        after = {getattr(context, name) for name in fields}
    assert inside == [getattr(Context, name) for name in fields]
    assert after == {"changed"}
