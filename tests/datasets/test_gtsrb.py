import functools
import hashlib
import http.server
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import doorjamb
from doorjamb import InputError
from doorjamb.datasets import gtsrb
from doorjamb.datasets.images import FileImageSet
from doorjamb.datasets.indexing import index_dataset
from doorjamb.datasets.records import split_records

HEADER = "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId"


def write_sign(path, label):
    """Write an image whose ROI has the pixel value `label` inside a white margin, and return its annotation."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("RGB", (20, 24), "white")
    image.paste((label,) * 3, (4, 5, 16, 19))
    image.save(path)
    return f"{path.name};20;24;4;5;16;19;{label}"


def write_official_layout(root, training_directory="GTSRB/Final_Training/Images"):
    for label in (3, 14):
        directory = root / training_directory / f"{label:05}"
        names = [f"{track:05}_{frame:05}.ppm" for track in range(4) for frame in range(3)]
        rows = [write_sign(directory / name, label) for name in names]
        (directory / f"GT-{label:05}.csv").write_text("\n".join([HEADER, *rows]))
    test_row = write_sign(root / "GTSRB/Final_Test/Images/00000.ppm", 14)
    (root / "GT-final_test.csv").write_text(f"{HEADER}\n{test_row}\n")
    return root


def write_kaggle_layout(root):
    for split, name in (("Train", "14/00014_00000_00000.png"), ("Test", "00000.png")):
        write_sign(root / split / name, 14)
        header = "Width,Height,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,ClassId,Path"
        (root / f"{split}.csv").write_text(f"{header}\n20,24,4,5,16,19,14,{split}/{name}\n")
    return root


def count_cropped_images(directory):
    """Assert that each image is cropped to its ROI, and return the sizes of the splits."""
    index = index_dataset(str(directory))
    images = FileImageSet(index.records, index.size, np.arange(43))
    assert (images.get_batch(np.arange(len(images.labels))) == images.labels[:, None, None, None]).all()
    return len(index.train), len(index.test or [])


def test_index_crops_every_layout_to_roi(tmp_path):
    root = write_official_layout(tmp_path / "official")
    assert count_cropped_images(root) == count_cropped_images(root / "GTSRB") == (24, 1)
    assert count_cropped_images(root / "GTSRB/Final_Training/Images") == (24, 0)
    assert count_cropped_images(root / "GTSRB/Final_Test/Images") == (0, 1)
    assert count_cropped_images(write_official_layout(tmp_path / "vision/gtsrb", "GTSRB/Training").parent) == (24, 1)
    assert count_cropped_images(write_kaggle_layout(tmp_path / "kaggle")) == (1, 1)


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace(";", ", ").replace("ClassId", "CLASS ID").replace("Roi.", "roi_"),
        lambda text: "Signs\n" + text.replace(";", "\t") + "\t\t\n",
    ],
)
def test_index_reads_annotation_dialects(tmp_path, transform):
    table = write_official_layout(tmp_path / "é signs [1]") / "GT-final_test.csv"
    table.write_text(transform(table.read_text()), newline="")
    assert count_cropped_images(table.parent) == (24, 1)


@pytest.mark.parametrize(
    ("old", "new"),
    [(";14", ";43"), (";16;", ";x;"), ("00000.ppm", "../00000.ppm"), (";19;14", ""), (";20;", ";2;0;")],
)
def test_invalid_annotation_error_names_line(tmp_path, old, new):
    table = write_official_layout(tmp_path) / "GT-final_test.csv"
    table.write_text(table.read_text().replace(old, new))
    with pytest.raises(InputError, match=r"GT-final_test\.csv, line 2"):
        index_dataset(str(tmp_path))


def test_index_counts_images_without_annotations(tmp_path):
    assert not index_dataset(str(write_official_layout(tmp_path))).notes
    write_sign(tmp_path / "GTSRB/Final_Test/Images/00001.ppm", 14)
    assert index_dataset(str(tmp_path)).notes == ("Skipped 1 image(s) that the annotations do not list.",)


def test_split_keeps_each_track_together(tmp_path):
    remaining, held_out = split_records(index_dataset(str(write_official_layout(tmp_path))).train, 0.25)
    assert (len(remaining), len(held_out)) == (18, 6)
    assert not {record[1:3] for record in remaining} & {record[1:3] for record in held_out}


def test_download_verifies_checksum_and_uses_cache(tmp_path, monkeypatch):
    archive = Path(shutil.make_archive("served/signs", "zip", write_official_layout(tmp_path / "source")))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("DOORJAMB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(gtsrb, "URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(gtsrb, "ARCHIVES", {"signs.zip": "md5:" + "0" * 32})
        with pytest.raises(doorjamb.RunError, match="hash"):
            index_dataset("gtsrb")
        gtsrb.ARCHIVES["signs.zip"] = f"md5:{hashlib.md5(archive.read_bytes()).hexdigest()}"
        assert count_cropped_images("gtsrb") == (24, 1)
        server.shutdown()
    assert count_cropped_images("gtsrb") == (24, 1)


def test_bundled_classifier_is_accurate_on_real_sample(shared_directory):
    assert doorjamb.evaluate("signs", data=shared_directory / "gtsrb/sample").model.clean_accuracy.mean >= 0.97
