"""Every link within the repository leads to a file and its heading, and so does a path that the code names."""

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


def test_the_index_lists_every_page():
    assert set(PAGES) - {file for file, _ in links("docs/index.md")} == {"README.md", "docs/index.md"}


def test_the_readme_leads_to_the_index():
    assert ("docs/index.md", "") in links("README.md")


def test_the_changelog_has_no_broken_link():
    test_links_resolve("CHANGELOG.md")


@pytest.mark.parametrize("folder", ["rlpolicy", "scripts", "configs", "examples"])
def test_every_page_that_the_code_names_exists(folder):
    sources = [file for file in (ROOT / folder).rglob("*") if file.is_file() and "__pycache__" not in file.parts]
    broken = []
    for source in sources:
        for path, anchor in re.findall(r"(?<![\w/])(docs/[\w/-]+\.\w+)(?:#([\w-]+))?", source.read_text("utf-8")):
            if not (ROOT / path).exists() or (anchor and anchor not in anchors(path)):
                broken.append(f"{source.relative_to(ROOT)}: {path} {anchor}")
    assert broken == []


def test_every_source_file_that_the_contributing_page_names_exists():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", prose("docs/contributing/index.md"))
    assert len(paths) > 30
    assert [path for path in paths if not (ROOT / "rlpolicy" / path).exists() and not (ROOT / path).exists()] == []
