"""The Python in the README and the manual runs, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = {
    page.name: blocks
    for page in MANUAL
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


def prose(page):
    return re.sub(r"^( *)```.*?^\1```", "", page.read_text("utf-8"), flags=re.M | re.S)


def anchors(page):
    """The headings, as GitHub spells them in a link."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in [*MANUAL, ROOT / "CHANGELOG.md"]
        for link in re.findall(r"\]\((?!\w+:)(.*?)\)", re.sub(r"`[^`]*`", "", prose(page)))
    ]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert links and not broken
