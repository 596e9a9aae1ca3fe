"""The manual's Python examples run, and its links resolve."""

import re
import sys

import pytest

from tests.support import ROOT, read_code_blocks, run_command

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if read_code_blocks(page, "python")])
def test_page_examples_run_in_order(page, group, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(read_code_blocks(page, "python")))
    run_command(group, sys.executable, "example.py", cwd=tmp_path)


def read_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve_to_files_and_headings(page):
    text = re.sub(r"```.*?```|`[^`]*`", "", (ROOT / page).read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        assert not anchor or anchor in read_anchors(path), f"{target}#{anchor}"
