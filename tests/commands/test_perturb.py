import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT
from PIL import Image, ImageCms

import doorjamb
from doorjamb.core.results.perturb import PerturbResult
from doorjamb.storage.output_directory import read_result

STOP_SIGN = ROOT / "examples/stop.png"


def load_stop_sign(size=(32, 32)):
    return Image.open(STOP_SIGN).resize(size, Image.Resampling.BICUBIC)


def predict_probabilities(file):
    pixels = np.array(Image.open(file).convert("RGB").resize((32, 32), Image.Resampling.BICUBIC))
    return doorjamb.load("signs")(torch.tensor(pixels).permute(2, 0, 1)[None] / 255).softmax(1)[0].detach()


def test_cli_runs_readme_example(run_cli):
    exit_code, output = run_cli("perturb", "signs", STOP_SIGN, "--target", "60 km/h", "--out", "out")
    (image,) = json.loads(Path("out/result.json").read_text())["images"]
    assert exit_code == 0 and "1 of 1" in output
    assert predict_probabilities(STOP_SIGN).argmax() == 14 and predict_probabilities("out/stop.png").argmax() == 3
    assert image["fooled"] and image["imperceptible"] == (image["ssim"] >= 0.99 and image["correlation"] >= 0.95)
    assert len(image["trace"]) > 20 and len(image["trace"][0]["top5"]) == 5


def test_perturb_preserves_image_sizes():
    sizes = [(20, 25), (32, 32), (70, 50), (640, 480)]
    result = doorjamb.perturb("signs", [load_stop_sign(size) for size in sizes], target="yield")
    for image, size in zip(result.images, sizes, strict=True):
        assert image.fooled and Image.open(image.output).size == size
        assert predict_probabilities(image.output).argmax() == 13


def test_perturb_reaches_confidence():
    (image,) = doorjamb.perturb("signs", load_stop_sign(), target=3, confidence=0.95).images
    assert image.fooled and predict_probabilities(image.output)[3] >= 0.95


def test_perturb_matches_distribution():
    overrides = {"perturb.distribution": {"yield": 0.5, "3": 0.3, "stop": 0.2}}
    (image,) = doorjamb.perturb("signs", load_stop_sign(), set=overrides).images
    assert image.fooled
    assert predict_probabilities(image.output)[[13, 3, 14]].tolist() == pytest.approx([0.5, 0.3, 0.2], abs=0.02)


def test_perturbation_survives_jpeg():
    inputs = [load_stop_sign(), STOP_SIGN, load_stop_sign((200, 200))]
    for image in doorjamb.perturb("signs", inputs, target=3, survive="jpeg").images:
        Image.open(image.output).save(buffer := io.BytesIO(), "JPEG", quality=90)
        assert image.fooled and predict_probabilities(buffer).argmax() == 3


def test_perturb_keeps_icc_profile():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    load_stop_sign().save("input.jpg", icc_profile=profile)
    for image in doorjamb.perturb("signs", "input.jpg", Image.open("input.jpg"), method="fgsm").images:
        assert Image.open(image.output).info["icc_profile"] == profile


def test_perturb_runs_in_inference_mode():
    with torch.inference_mode():
        assert doorjamb.perturb("signs", STOP_SIGN, set={"perturb.steps": 10}).images[0].fooled


def test_saved_files_contain_no_absolute_paths(tmp_path):
    result = doorjamb.perturb("signs", STOP_SIGN, method="fgsm", out=tmp_path / "out")
    assert (result.images[0].input, result.images[0].output) == (str(STOP_SIGN), str(tmp_path / "out/stop.png"))
    for name in ("result.json", "report.html", "job.json"):
        text = Path("out", name).read_text()
        assert str(tmp_path) not in text and str(ROOT) not in text
    Path("out").rename("moved")
    assert read_result(Path("moved"), PerturbResult).images[0].output == str(tmp_path / "moved/stop.png")


@pytest.mark.parametrize("embed_images", [True, False])
def test_report_images_setting_controls_embedding(embed_images):
    result = doorjamb.perturb("signs", STOP_SIGN, method="fgsm", set={"report.images": embed_images})
    assert ("data:image/png" in (result.folder / "report.html").read_text()) == embed_images


def test_outputs_overwrite_neither_each_other_nor_inputs(run_cli):
    Path("in/nested").mkdir(parents=True)
    for name in ("a.png", "A.ppm", "a-2.png", "nested/a.png"):
        load_stop_sign().save(f"in/{name}")
    Path("in/photo.heic").touch()
    result = doorjamb.perturb("signs", "in", method="fgsm", out="in/out")
    assert sorted(Path(image.output).name for image in result.images) == ["A.png", "a-2.png", "a-3.png", "a-4.png"]
    assert "photo.heic" in result.notes[0]
    expected_output, expected_input = Path("in/out/A.png").read_bytes(), Path("in/a.png").read_bytes()
    Path("in/out/A.png").write_text("stale")
    assert doorjamb.perturb("signs", "in", method="fgsm", out="in/out").images == result.images
    assert Path("in/out/A.png").read_bytes() == expected_output
    assert run_cli("perturb", "signs", "in/a.png", "--out", "in")[0] == 2
    assert Path("in/a.png").read_bytes() == expected_input


def test_cli_names_unreadable_image(run_cli):
    Path("notes.png").write_text("no image")
    Path("truncated.png").write_bytes(STOP_SIGN.read_bytes()[:500])
    shutil.copy(STOP_SIGN, "valid.png")
    for name in ("notes.png", "truncated.png", "missing.png"):
        exit_code, output = run_cli("perturb", "signs", "valid.png", name)
        assert exit_code == 2 and name in output
