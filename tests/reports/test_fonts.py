import xml.etree.ElementTree as ElementTree

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from doorjamb.reports.plots import create_plot

LABEL = "停止"
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def _use_only_default_font(monkeypatch, caplog):
    fonts = [font for font in font_manager.fontManager.ttflist if font.name == "DejaVu Sans"]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", fonts)
    yield
    assert not [record for record in caplog.get_records("call") if record.levelname == "WARNING"]


def install_font(path, characters):
    """Register a font in which each of `characters` is a triangle."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((500, 700))
    pen.lineTo((1000, 0))
    pen.closePath()
    glyphs = dict.fromkeys([".notdef", "triangle"], pen.glyph())
    builder = FontBuilder(1000, isTTF=True)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "triangle"))
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Triangles", "styleName": "Regular", "psName": "Triangles"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    font_manager.fontManager.addfont(path)


def plot_label(label):
    images = []
    with create_plot(images, "", pdf=True) as axes:
        axes.plot([0, 1], label=label)
        axes.set_yticks([0], [label])
        axes.legend()
    return images[0], axes


def test_plot_uses_installed_fallback_font(tmp_path):
    install_font(tmp_path / "triangles.ttf", LABEL)
    image, _ = plot_label(LABEL)
    assert b'href="#Triangles' in image.content and b"Triangles" in image.pdf
    assert b"<text" not in image.content


def test_plot_without_font_keeps_svg_text_and_escapes_pdf_text():
    image, axes = plot_label(f"{LABEL}\x01")
    assert [text.text for text in ElementTree.fromstring(image.content).iterfind(".//{*}text")].count(
        rf"{LABEL}\x01"
    ) == 2
    assert b"LastResort" not in image.pdf
    assert axes.get_yticklabels()[0].get_text() == r"\u505c\u6b62\x01"
