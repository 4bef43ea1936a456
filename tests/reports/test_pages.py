import base64
import io
import shutil

import pandas as pd
import pytest
from helpers import ROOT
from PIL import Image
from playwright.sync_api import sync_playwright

import doorjamb
from doorjamb.core.results.report import ReportResult
from doorjamb.reports.page import render_page
from doorjamb.reports.terminal import print_result

CLASSIFIER_CODE = """
from torch import nn

def create_model():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 4))
"""


@pytest.fixture(scope="module")
def open_page():
    """Return a function that opens a result's page, and checks that it is self-contained and fits a narrow screen."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)

        def open_result_page(result):
            page, request_urls = browser.new_page(viewport={"width": 420, "height": 800}), []
            page.on("request", lambda request: request_urls.append(request.url))
            page.goto(page_url := (result.folder / "report.html").resolve().as_uri())
            assert [url for url in request_urls if not url.startswith("data:")] == [page_url]
            assert page.evaluate(
                "document.images.length > 0 && [...document.images].every(image => image.naturalWidth)"
            )
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            assert page.locator("body > *").first.inner_text() == result.finding
            return page

        yield open_result_page
        browser.close()


def count_gif_frames(page):
    data_uri = page.locator("img[src^='data:image/gif']").get_attribute("src")
    return Image.open(io.BytesIO(base64.b64decode(data_uri.partition(",")[2]))).n_frames


def test_run_page_has_expected_sections(open_page, backdoored_run):
    page = open_page(backdoored_run)
    titles = ["Training", "Metrics", "TrojDRL's objectives", "Actions", "The trigger", "Episodes", "Threat model"]
    assert page.locator("h2").all_inner_texts() == titles
    assert "Clean control" in page.locator("table").first.inner_text()
    assert count_gif_frames(page) > 1


def test_comparison_page_links_to_run_page(open_page, backdoored_run):
    page = open_page(doorjamb.report(backdoored_run.folder))
    page.locator("table a").click()
    assert page.locator("h1").inner_text() == backdoored_run.finding


def test_run_records_load_into_pandas(backdoored_run):
    table = pd.DataFrame(backdoored_run.to_records()).set_index("figure")
    assert table.loc["control.clean_score", "mean"] == backdoored_run.control.clean_score.mean


def test_vector_task_is_animated_if_env_renders(open_page):
    result = doorjamb.evaluate(f"{ROOT}/examples/cleanrl_agent.py:cartpole", env="CartPole-v1")
    assert count_gif_frames(open_page(result)) > 1


def test_page_escapes_markup_in_names(open_page):
    markup = "<b id=x onclick=1>$\\bad$"
    shutil.copy(ROOT / "examples/stop.png", f"{markup}.png")
    names = [f"{markup}{index}" for index in range(43)]
    page = open_page(doorjamb.perturb("signs", f"{markup}.png", set={"model.classes": names, "perturb.steps": 10}))
    assert page.locator("#x").count() == 0
    assert f"{markup}14" in page.locator("table").inner_text()
    assert page.locator("h2").all_inner_texts() == ["Images", "Iterations", "Results"]


@pytest.mark.parametrize("embed_images", [True, False])
def test_page_discloses_or_omits_input_images(bars_dataset, tmp_path, embed_images):
    (tmp_path / "model.py").write_text(CLASSIFIER_CODE)
    model, overrides = "model.py:create_model", {"report.images": embed_images, "model.size": [16, 16]}
    overrides["model.classes"] = ["bottom", "left", "right", "top"]
    results = [
        doorjamb.evaluate(model, data=bars_dataset, trigger={"size": 3}, set=overrides),
        doorjamb.perturb(model, bars_dataset / "top/0.png", method="fgsm", set=overrides),
    ]
    for result in results:
        page = (result.folder / "report.html").read_text("utf-8")
        assert ("data:image/png" in page) == ("This page embeds" in page) == embed_images
        assert ("are left out" in page) != embed_images


def test_page_and_terminal_show_notes_without_modifying_result(capsys):
    result = ReportResult(notes=["3 <files> were skipped."])
    original = result.model_copy(deep=True)
    assert "3 &lt;files&gt; were skipped." in render_page(result, [])
    print_result(result)
    assert "Note: 3 <files> were skipped." in capsys.readouterr().out
    assert result == original
