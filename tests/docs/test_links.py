"""Links, file names and method names in the manual must refer to things that exist."""

import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

import doorjamb
from doorjamb.attacks.dataset import DATASET_ATTACKS
from doorjamb.attacks.perturbations.registry import PERTURBATIONS
from doorjamb.attacks.registry import ATTACKS
from doorjamb.config.recipe import Recipe
from doorjamb.defences.registry import DETECTORS, REPAIRERS

DOCS_DIRECTORY = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS_DIRECTORY.rglob("*.md"))]


def read_prose(page):
    """Return the text of `page` without its fenced code blocks."""
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def find_in_pages(pattern):
    return [(page.name, match) for page in PAGES for match in re.findall(pattern, page.read_text("utf-8"))]


def list_github_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve_on_github(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_github_anchors(target), f"{path}#{anchor}"


def test_mentioned_repository_paths_exist():
    mentions = find_in_pages(r"(?<![\w/])((?:benchmarks|examples|scripts|src|tests)/[\w/.-]*\w)")
    assert mentions
    assert [(page, path) for page, path in mentions if not (ROOT / path).exists()] == []


def test_mentioned_recipe_keys_exist():
    reference = (DOCS_DIRECTORY / "reference.md").read_text("utf-8")
    sections = dict(re.findall(r"^### `(\w+)`\n(.*?)(?=^#)", reference, re.MULTILINE | re.DOTALL))
    file_extensions = "py|safetensors|zip|onnx|html|json|npz"
    mentions = find_in_pages(rf"`({'|'.join(Recipe.model_fields)})\.(?!(?:{file_extensions})\b)(\w+)")
    assert mentions
    # The generated reference also names result fields in this form.
    keys = {(page, table, key) for page, (table, key) in mentions if page != "reference.md"}
    assert [(page, table, key) for page, table, key in keys if f"| `{key}` |" not in sections[table]] == []


def test_every_method_has_page():
    titles = " ".join(page.read_text("utf-8").partition("\n")[0] for page in (DOCS_DIRECTORY / "methods").iterdir())
    names = (*ATTACKS, *DATASET_ATTACKS, *PERTURBATIONS, *DETECTORS, *REPAIRERS)
    assert [name for name in names if f"`{name}`" not in titles] == []


def test_api_page_lists_every_public_name():
    names = re.findall(r"^::: doorjamb\.(\w+)", (DOCS_DIRECTORY / "api.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(names) == sorted(doorjamb.__all__)


def test_site_navigation_lists_every_page():
    listed_paths = re.findall(r'"([\w/-]+\.md)"', (ROOT / "zensical.toml").read_text("utf-8"))
    assert {DOCS_DIRECTORY / path for path in listed_paths} == set(DOCS_DIRECTORY.rglob("*.md"))


def test_site_builds_in_strict_mode(tmp_path):
    shutil.copytree(DOCS_DIRECTORY, tmp_path / "docs")
    shutil.copy(ROOT / "zensical.toml", tmp_path)
    (tmp_path / "src").symlink_to(ROOT / "src")
    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, re.sub(r"\x1b\[[\d;]*m", "", process.stdout + process.stderr)
    assert 'id="doorjamb.evaluate"' in (tmp_path / "site/api/index.html").read_text("utf-8")
