"""Resolving `task.data` to the index of a data set."""

from pathlib import Path

from doorjamb.datasets.class_directories import index_class_directories
from doorjamb.datasets.gtsrb import download_gtsrb, index_gtsrb
from doorjamb.datasets.records import DatasetIndex
from doorjamb.exceptions import InputError
from doorjamb.utils.files import expand_user_path


def resolve_data_directory(data: str) -> Path | None:
    """Return the directory that `data` names, or None for `gtsrb`, which is downloaded unless a directory exists."""
    if (root := expand_user_path(data)).is_dir():
        return root
    if data != "gtsrb":
        raise InputError(f"task.data: the directory {data} does not exist.")
    return None


def index_dataset(data: str) -> DatasetIndex:
    root = resolve_data_directory(data) or download_gtsrb()
    return index_gtsrb(root) or index_class_directories(root)
