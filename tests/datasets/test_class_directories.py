from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from doorjamb import InputError
from doorjamb.datasets import images
from doorjamb.datasets.indexing import index_dataset


def write_images(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), "red").save(name)


def get_class_names(index):
    return [name for _, name in index.classes]


@pytest.mark.parametrize("pattern", ["data/{split}/{name}/a.png", "data/{name}/{split}/a.png"])
@pytest.mark.parametrize(
    "splits", [("training", "testing"), ("Train", "Valid"), ("seg_train", "seg_test"), ("train2017", "val2017")]
)
def test_index_recognizes_split_directories(pattern, splits):
    write_images(*(pattern.format(split=split, name=name) for split in splits for name in ("cat", "dog")))
    index = index_dataset("data")
    assert get_class_names(index) == ["cat", "dog"] and not index.notes
    for records, split in zip((index.train, index.test), splits, strict=True):
        assert [(record.label, split in record.path.parts) for record in records] == [(0, True), (1, True)]


def test_index_counts_unused_validation_split():
    write_images(*(f"data/{split}/{name}/a.png" for split in ("train", "val", "test") for name in "ab"))
    index = index_dataset("data")
    assert all("test" in record.path.parts for record in index.test)
    assert index.notes[0].startswith("Skipped 2 validation image(s)")


def test_index_reads_single_split_as_whole_dataset():
    write_images("data/testing/cat/a.png", "data/testing/dog/a.png")
    index = index_dataset("data")
    assert (get_class_names(index), len(index.train), index.test) == (["cat", "dog"], 2, None)


def test_index_keeps_class_named_train():
    write_images("data/train/a.png", "data/car/a.png", "data/freight train/day/a.png")
    assert get_class_names(index_dataset("data")) == ["car", "freight train", "train"]


@pytest.mark.parametrize(
    ("names", "message"),
    [(("train/day", "car/day"), "split or a class"), (("training", "testing"), "no directory for each class")],
)
def test_index_rejects_ambiguous_splits(names, message):
    write_images(*(f"data/{name}/a.png" for name in names))
    with pytest.raises(InputError, match=message):
        index_dataset("data")


def test_index_follows_links_and_counts_skipped_files():
    write_images("data/a/0.avif", "data/b/0.png", "data/b/.hidden.png", "data/root.png", "linked/1.png")
    Path("data/a/linked").symlink_to("../../linked")
    Path("data/a/repeated").symlink_to("../../linked")
    Path("data/b/loop").symlink_to("..")
    Path("data/b/broken.png").symlink_to("missing.png")
    for name in ("photo.heic", ".DS_Store"):
        Path("data/a", name).touch()
    Image.new("L", (8, 8)).save("data/b/pages.tif", save_all=True, append_images=[Image.new("L", (8, 8), 9)])
    index = index_dataset("data")
    assert [record.path.name for record in index.train] == ["0.avif", "1.png", "0.png", "pages.tif"]
    notes = " ".join(index.notes)
    for expected in ("2 symbolic", "1 hidden", "1 broken", "a/photo.heic", "1 image(s) outside", "1 multi-frame"):
        assert expected in notes
    assert "DS_Store" not in notes


def test_streamed_images_equal_cached_images(bars_dataset, monkeypatch):
    records, indices = index_dataset(str(bars_dataset)).train, np.array([5, 400, 5])
    cached = images.FileImageSet(records, (8, 8), np.arange(4)).get_batch(indices)
    monkeypatch.setattr(images, "MAX_CACHE_BYTES", 0)
    assert (images.FileImageSet(records, (8, 8), np.arange(4)).get_batch(indices) == cached).all()
