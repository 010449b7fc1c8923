"""The Python in the README and the manual runs."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^( *)```python\n(.*?)^\1```", page.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.host
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's blocks share their variables, and carry their own assertions."""
    monkeypatch.chdir(tmp_path)
    variables = {}
    for indent, code in PAGES[page]:
        exec(re.sub(f"^{indent}", "", code, flags=re.M), variables)
    assert len(variables) > 1
