"""The code in the README and the manual runs, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    """A page's examples, if the first is a whole program. Others are excerpts of the source."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return "\n".join(blocks) if blocks and blocks[0].startswith("import") else ""


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_examples_run(page):
    exec(compile(code_of(page), page.name, "exec"), {"__name__": "__main__"})


def test_links():
    for page in PAGES:
        for target in re.findall(r"\]\(([\w/.]+)[#)]", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
