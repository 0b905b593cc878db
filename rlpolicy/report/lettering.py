"""Making matplotlib draw a name as it is written."""

from collections.abc import Iterable
from contextlib import suppress

from matplotlib import font_manager

FONT = "DejaVu Sans"  # comes with matplotlib


def literal(text: str) -> str:
    """`text` such that `$x$` is no formula, and a legend does not skip it for its leading underscore."""
    return "\N{ZERO WIDTH SPACE}" * text.startswith("_") + text.replace("$", r"\$")


def fonts_for(texts: Iterable[str]) -> tuple[list[str], dict[int, str]]:
    """The installed families that cover `texts`, and a table for `str.translate` that spells out what none does."""
    missing, families = {ord(letter) for text in texts for letter in text}, []
    installed = {f.name: f.fname for f in font_manager.fontManager.ttflist if (f.style, f.weight) == ("normal", 400)}
    # The last resort has a box for everything, and TeX's fonts have other signs than their tables say.
    others = sorted(name for name in installed if not name.startswith(("Last Resort", "cm", "STIX")))
    for family in (FONT, *others):
        with suppress(OSError, RuntimeError):  # a font that is gone, or has bitmaps only
            covered = missing & font_manager.get_font(installed[family]).get_charmap().keys()
            families += [family] * bool(covered or family == FONT)
            missing -= covered
        if not missing:
            break
    return families, {code: ascii(chr(code))[1:-1] for code in missing}
