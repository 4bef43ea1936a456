from pathlib import Path

import pytest

from doorjamb import InputError
from doorjamb.core.spaces import OutputSpace
from doorjamb.datasets.gtsrb import CLASS_NAMES
from doorjamb.datasets.indexing import index_dataset
from doorjamb.datasets.label_map import build_label_map


def map_directories(directory_names, class_names):
    for name in directory_names:
        Path("data", name).mkdir(parents=True, exist_ok=True)
        Path("data", name, "a.PNG").touch()
    return build_label_map(index_dataset("data"), OutputSpace(tuple(class_names))).tolist()


def test_label_map_matches_by_name_or_number():
    directory_names = ("002", "Stop", "speed_limit_60_km_h")
    assert map_directories(directory_names, CLASS_NAMES) == [2, 14, 3]
    with pytest.raises(InputError, match=r"model\.classes"):
        map_directories(directory_names, "012")


@pytest.mark.parametrize(
    ("directory_names", "class_names", "expected"),
    [
        ("012", "123", [0, 1, 2]),
        ("012", ("2", "5", "10"), [0, 1, 2]),
        ("123", "123", [0, 1, 2]),
        ("012", "201", [1, 2, 0]),
        (("001", "007"), ("007", "001"), [1, 0]),
    ],
)
def test_label_map_reads_numeric_directories_consistently(directory_names, class_names, expected):
    assert map_directories(directory_names, class_names) == expected


def test_resolve_index_matches_whole_words():
    classes = OutputSpace(CLASS_NAMES)
    labels = ("stop", "60 km/h", "14", 3, "no passing")
    assert [classes.resolve_index(label, "target") for label in labels] == [14, 3, 14, 3, 9]
    with pytest.raises(InputError, match="80 km/h"):
        classes.resolve_index("80 km/h", "target")


def test_resolve_index_normalizes_unicode():
    assert OutputSpace(("stop", "Vorfahrt gewa\u0308hren")).resolve_index("vorfahrt_gew\u00e4hren", "key") == 1
