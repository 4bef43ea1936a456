"""Font fallback for plot text in scripts that Matplotlib's default font does not cover."""

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

DEFAULT_FAMILY = "DejaVu Sans"
# These map characters to placeholders or to unrelated symbols.
EXCLUDED_FAMILY_PREFIXES = ("Last Resort", "LastResort", ".", "cm", "STIXNonUnicode")


def apply_fallback_fonts(figure: Figure) -> tuple[list[str], set[str]]:
    """Add installed fonts to the text of `figure`. Return their families, and the characters that no font has."""
    texts = figure.findobj(Text)
    characters = {character for text in texts for character in text.get_text()} - {"\n"}
    unprintable = {character for character in characters if not character.isprintable()}
    missing = _find_missing_characters(DEFAULT_FAMILY, characters)
    escape_characters(figure, missing & unprintable)  # control characters are not valid in SVG text
    missing -= unprintable
    families: list[str] = []
    for family in _list_installed_families() if missing else ():
        if missing and (remaining := _find_missing_characters(family, missing)) != missing:
            families, missing = [*families, family], remaining
    if families or missing:
        for text in texts:
            text.set_fontfamily([DEFAULT_FAMILY, *families, "sans-serif"])
    return families, missing


def escape_characters(figure: Figure, characters: set[str]) -> None:
    """Replace each of `characters` in the text of `figure` by its Python escape sequence."""
    escapes = {ord(character): character.encode("unicode_escape").decode() for character in characters}
    for axis in [axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)] if escapes else ():
        labels = [label.get_text() for label in axis.get_ticklabels()]
        if not characters.isdisjoint("".join(labels)):  # an axis regenerates its tick labels whenever it is drawn
            axis.set_ticks(axis.get_ticklocs(), [label.translate(escapes) for label in labels])
    for text in figure.findobj(Text) if escapes else ():
        text.set_text(text.get_text().translate(escapes))


def _list_installed_families() -> list[str]:
    """Return the families that have a regular style, sans-serif ones first."""
    fonts = [
        font for font in font_manager.fontManager.ttflist if font.style == "normal" and font.weight in (400, "normal")
    ]
    families = {font.name for font in fonts if not font.name.startswith(EXCLUDED_FAMILY_PREFIXES)}
    return sorted(families, key=lambda family: ("Sans" not in family, family))


def _find_missing_characters(family: str, characters: set[str]) -> set[str]:
    try:
        font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
    except OSError, RuntimeError:  # the file is unreadable or damaged
        return characters
    return {character for character in characters if not font.get_char_index(ord(character))}
