"""The manual's code runs, what it names exists, and its API reference is current."""

import functools
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import xpgrad as xg
from xpgrad.compiler import pipeline
from xpgrad.core.values import PRIMITIVES

ROOT = Path(__file__).resolve().parents[2]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *MANUAL]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


def prose_of(page):
    return FENCED.sub("", read(page))


def code_of(page):
    """A page's Python blocks as one program, each on its own lines for the sake of tracebacks."""
    text, code = read(page), ""
    for block in FENCED.finditer(text):
        if block[1] == "python":
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """The file and the anchor of each link within the project."""
    prose = re.sub(r"`[^`]*`", "", prose_of(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.fixture(scope="module")
def generator():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs/make_reference.py")))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        exec(compile(code_of(page), page, "exec"), {"__name__": "__main__"})
    finally:
        PRIMITIVES.pop("hyperbola", None)  # The page on architecture adds it, with no record.


def test_the_page_on_architecture_quotes_the_real_stages(monkeypatch, capsys):
    blocks = FENCED.findall(read(ROOT / "docs/architecture.md"))
    step, new_pass, *_ = (text for kind, text in blocks if kind == "python")
    quoted = [text for kind, text in blocks if kind == "text"]
    monkeypatch.setenv("XPGRAD_DUMP", "1")
    exec(step, names := {"__name__": "__main__"})
    dump = capsys.readouterr().err
    assert len(quoted) == 5 and [text for text in quoted if f"{text}\n" not in dump] == []

    exec(new_pass, names)
    monkeypatch.setattr(pipeline, "PASSES", (names["double_by_adding"], *pipeline.PASSES))
    exec(step, names)
    assert re.search(r"=== double_by_adding ===\n[^\0]*= add (%\d+) \1\n", capsys.readouterr().err)


def test_links_and_anchors_resolve():
    broken = [
        f"{page.name} links to {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    assert not set(MANUAL) - {target for target, _ in links_of(ROOT / "README.md")}


def test_the_names_that_pages_mention_exist():
    modules = SimpleNamespace(xg=xg, xp=xg.xp, nn=xg.nn, optim=xg.optim)
    missing = []
    for page in PAGES:
        for name in re.findall(r"`(?:with )?((?:xg|xp|nn|optim)(?:\.\w+)+)", prose_of(page)):
            try:
                functools.reduce(getattr, name.split("."), modules)
            except AttributeError:
                missing.append(f"{name} in {page.name}")
    assert not missing


def test_the_files_that_pages_mention_exist():
    folders = ("src", "backends", "conformance", "tests", "benchmarks", "examples", "docs")
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.py")]
    missing = [
        f"{name} in {page.name}"
        for page in PAGES
        for name in re.findall(r"\b\w+/[\w/]+\.py\b", read(page))
        if not any(file.endswith(f"/{name}") for file in files)
    ]
    assert not missing


def test_every_public_name_has_a_docstring(generator):
    bare = [
        f"{module.__name__}: {entry.name}, {part.name}"
        for module in generator.modules()
        for entry in generator.entries(module)
        for part in (entry, *entry.members)
        if not part.summary
    ]
    assert not bare


def test_the_reference_is_current(generator):
    assert read(generator.PAGE) == generator.reference(), "Run: python docs/make_reference.py"
