"""The manual's code samples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples_in(text):
    """A block with a title needs a live service, and has a test of its own."""
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def samples_of(page):
    return samples_in(page.read_text(encoding="utf-8"))


def run_samples(samples, folder, environment):
    """In a process of their own, because samples register policies."""
    script = folder / "samples.py"
    script.write_text("\n".join(samples), encoding="utf-8")
    command = [sys.executable, "-W", "error::ResourceWarning", script]
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    assert "Exception ignored" not in run.stderr


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if samples_of(page)], ids=lambda page: page.name)
def test_the_samples_of_a_page_run_in_order(page, tmp_path, child_environment):
    run_samples(samples_of(page), tmp_path, child_environment)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), anchor
