"""Builds the manual as a site: `sphinx-build --fail-on-warning docs build/site`.

The pages are plain Markdown, so that they read well on a git host. Three of them are expanded for the site.
"""

import inspect
import re
from functools import cached_property
from pathlib import Path

import rlpolicy

project = "rlpolicy"
release = rlpolicy.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3  # the same anchors as a git host makes
highlight_language = "text"

default_role = "literal"  # docstrings put code in single backticks
autodoc_typehints = "none"
autodoc_inherit_docstrings = False  # Lightning's use roles that only its own site defines
napoleon_use_ivar = True
strip_signature_backslash = True  # keeps the underscore of `lambda_`
smartquotes = False  # docstrings show YAML
maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"


def with_sidebar(page: str) -> str:
    """The index, with a table of contents for each of its sections. Sphinx warns of a page that none lists."""
    for section in page.split("\n## ")[1:]:
        caption = section.partition("\n")[0]
        files = "\n".join(re.findall(r"\]\((\S+\.md)\)", section))
        page += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{files}\n```\n"
    return page


def kind_of(value: object, otherwise: str) -> str:
    """The word that autodoc's directive has for it."""
    if isinstance(value, type):
        return "class"
    if isinstance(value, bool):
        return "attribute"
    return "property" if isinstance(value, property | cached_property) else otherwise


def with_docstrings(page: str) -> str:
    """The API page, with each item "- `rp.Name`: `member`, ..." replaced by those objects' docstrings."""

    def directive(item: re.Match[str]) -> str:
        name, *members = re.findall(r"`(?:rp\.)?(\w+)`", item[0])
        owner = getattr(rlpolicy, name)
        lines = [f".. auto{kind_of(owner, 'function')}:: rlpolicy.{name}"]
        lines += [f"   .. auto{kind_of(getattr(owner, member), 'method')}:: {member}" for member in members]
        return "```{eval-rst}\n" + "\n\n".join(lines) + "\n```\n"

    return re.sub(r"^- `rp\..*\n(?:  .*\n)*", directive, page, flags=re.MULTILINE)


def changelog(page: str) -> str:
    """The repository's changelog, in place of the page that points to it."""
    return (Path(__file__).parent.parent / "CHANGELOG.md").read_text("utf-8").replace("](docs/", "](../")


EXPANSIONS = {"index": with_sidebar, "reference/api": with_docstrings, "migrating/changelog": changelog}


def expand(app, name: str, source: list[str]) -> None:
    if name in EXPANSIONS:
        source[0] = EXPANSIONS[name](source[0])


def constructor_signature(app, kind: str, name: str, value, *_) -> tuple[str, None] | None:
    """A class's arguments and defaults from its `__init__`. Autodoc would show those of `__new__`, which takes any."""
    if kind != "class" or not inspect.isfunction(value.__init__):
        return None
    _self, *parameters = inspect.signature(value.__init__).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters])), None


def setup(app) -> None:
    app.connect("source-read", expand)
    app.connect("autodoc-process-signature", constructor_signature)
