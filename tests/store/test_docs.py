"""The README and the guides: their programs run, their links lead somewhere, and the API page
lists the whole public surface."""

import re
from pathlib import Path

import pytest

import meshstore.sync as ts
from support.forked import Script

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = [
    pytest.param(program, id=f"{page.name}-{number}")
    for page in PAGES
    for number, program in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_each_program_runs(program, tmp_path):
    (tmp_path / "program.py").write_text(program)
    script = Script("program.py", log=tmp_path / "log", cwd=tmp_path)
    assert script.wait() == 0, script.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in ts.__all__ if not re.search(rf"[`.]{name}\b", page)] == []
