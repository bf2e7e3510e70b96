"""The manual's code samples run, and its links lead somewhere."""

import re

import pytest

from tests.support.manual import ROOT, run_samples, samples_of

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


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


def test_the_manual_stays_short_enough_to_read_once():
    manual = [page for page in PAGES if page.name != "CHANGELOG.md"]
    assert len(manual) <= 20
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in manual) <= 36_000


def test_the_modules_that_make_and_the_manual_run_exist():
    text = "".join(path.read_text(encoding="utf-8") for path in [*PAGES, *ROOT.glob("make/*.mk")])
    modules = set(re.findall(r"-m ((?:benchmarks|tests|docs)\.[\w.]+)", text))
    assert len(modules) > 15
    for path in (ROOT / module.replace(".", "/") for module in modules):
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists()
