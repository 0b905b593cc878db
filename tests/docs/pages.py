"""The manual's pages, taken apart."""

import re
from dataclasses import dataclass

from tests.toys import ROOT

PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md"))]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    """A fenced block, and the line of the page on which its text begins."""

    language: str
    text: str
    line: int


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    text = read(page)
    return [Block(found[1], found[2], text.count("\n", 0, found.start(2)) + 1) for found in _FENCED.finditer(text)]


def prose(page):
    """The page without its fenced blocks."""
    return _FENCED.sub("", read(page))


def tables(page):
    """Each table as rows of cells, the header first."""
    found = re.findall(r"(?:^\|.*\n)+", prose(page), re.MULTILINE)
    split = [[re.split(r"(?<!\\)\|", line)[1:-1] for line in table.splitlines()] for table in found]
    return [[[cell.strip() for cell in row] for row in (header, *rows)] for header, _, *rows in split]


def plain(text):
    """Markdown without its links, emphasis and backticks."""
    return re.sub(r"\*\*|`", "", re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", text))
