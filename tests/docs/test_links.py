"""Every link within the repository leads to a file, and to a heading of it."""

import re

import pytest

from tests.docs.pages import PAGES, plain, prose
from tests.toys import ROOT


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", plain(heading).lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each link's file, from the repository's root, and its anchor."""
    targets = [target.partition("#") for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in target]
    files = [((ROOT / page).parent / file).resolve() if file else ROOT / page for file, _, _ in targets]
    return [(file.relative_to(ROOT).as_posix(), target[2]) for file, target in zip(files, targets, strict=True)]


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    assert [file for file, _ in links(page) if not (ROOT / file).exists()] == []
    assert [f"{file}#{anchor}" for file, anchor in links(page) if anchor and anchor not in anchors(file)] == []


def test_the_readme_lists_every_page():
    assert set(PAGES) - {file for file, _ in links("README.md")} <= {"README.md"}
