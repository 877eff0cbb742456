"""A leading underscore marks a module or a top-level name that only its own package uses."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = {
    ".".join(path.relative_to(ROOT / folder).with_suffix("").parts): path
    for folder in ("src", "backends", "conformance")
    for path in (ROOT / folder).rglob("*.py")
}


def _references(tree):
    """The dotted names that are imported, or read as attributes of what is imported."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            imported |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}
        elif isinstance(node, ast.Import):
            imported |= {x.asname or x.name: x.name for x in node.names}
    yield from imported.values()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imported:
            yield f"{imported[node.value.id]}.{node.attr}"


def trespasses(module, source):
    """The private names of other packages that `module` uses. Members of classes do not count."""
    for name in _references(ast.parse(source)):
        parts = name.split(".")
        for n, part in enumerate(parts):
            holder = ".".join(parts[:n])
            package = holder if f"{holder}.__init__" in SOURCES else holder.rpartition(".")[0]
            is_ours = holder in SOURCES or f"{holder}.__init__" in SOURCES
            is_private = part.startswith("_") and not part.startswith("__")
            if is_ours and is_private and not module.startswith(f"{package}."):
                yield name


def test_no_package_uses_the_private_names_of_another():
    found = {name: [*trespasses(name, path.read_text("utf-8"))] for name, path in SOURCES.items()}
    assert len(found) > 100
    assert {module: names for module, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from xpgrad.xp._creation import asarray",
        "from xpgrad.xp import _creation",
        "import xpgrad.xp._creation",
        "from xpgrad.xp.operands import _number",
        "from xpgrad.xp import operands as o\no._number",
    ],
)
def test_a_private_name_is_seen_only_from_outside(source):
    assert [*trespasses("xpgrad.nn.module", source)]
    assert not [*trespasses("xpgrad.xp.linalg._norms", source)]
