"""Data sets with a directory for each class, optionally combined with a directory for each split."""

from collections import defaultdict
from pathlib import Path

from doorjamb.core.spaces import normalize_name
from doorjamb.datasets.file_scan import DirectoryScan, describe_multi_frame_files
from doorjamb.datasets.records import DatasetIndex, ImageRecord
from doorjamb.exceptions import InputError

SPLIT_WORDS = {
    "train": {"train", "training", "trainset", "trainingset", "traindata", "trainingdata", "trainval"},
    "test": {"test", "testing", "testset", "testingset", "testdata", "testingdata", "holdout", "heldout"},
    "validation": {"val", "valid", "validation", "valset", "validationset", "dev", "eval", "evaluation"},
}

type ClassFiles = dict[str, list[Path]]


def index_class_directories(root: Path) -> DatasetIndex:
    """Index `root/class`, `root/split/class` or `root/class/split`. Without a test split, validation replaces it."""
    scan = DirectoryScan(root)
    relative_parts = {path: path.relative_to(root).parts for path in scan.paths}
    split_level = _find_split_level(root, {parts[:-1] for parts in relative_parts.values()})
    splits: dict[str | None, ClassFiles] = defaultdict(lambda: defaultdict(list))
    for path, parts in relative_parts.items():
        if split_level is None and len(parts) > 1:
            splits["train"][parts[0]].append(path)
        elif split_level is not None and len(parts) > 2 and (split := _identify_split(parts[split_level])):
            splits[split][parts[1 - split_level]].append(path)
        else:
            scan.record_skipped("image(s) outside the class directories", [path])
    used_splits = [splits[split] for split in SPLIT_WORDS if split in splits]
    if not used_splits:
        raise InputError(
            f"task.data: {root} is not GTSRB and has no directory of images for each class. "
            + " ".join(scan.describe_skipped())
        )
    if "train" not in splits or len(used_splits) == 3:
        kept_count = 2 if "train" in splits else 1
        for files in used_splits[kept_count:]:
            for paths in files.values():
                scan.record_skipped("validation image(s), because there is a test split", paths)
        used_splits = used_splits[:kept_count]
    names = sorted({name for files in used_splits for name in files})
    train, *test = (
        [ImageRecord(path, label) for label, name in enumerate(names) for path in files.get(name, [])]
        for files in used_splits
    )
    frame_notes = describe_multi_frame_files(record.path for records in (train, *test) for record in records)
    return DatasetIndex(
        [(int(name), None) if name.isdecimal() else (None, name) for name in names],
        train,
        test[0] if test else None,
        notes=scan.describe_skipped() + frame_notes,
    )


def _identify_split(directory_name: str) -> str | None:
    words = set(normalize_name(directory_name).split())
    return next((split for split, split_words in SPLIT_WORDS.items() if words & split_words), None)


def _find_split_level(root: Path, directories: set[tuple[str, ...]]) -> int | None:
    """Return the level, 0 or 1, at which the relative `directories` of the images name splits, or None."""
    top_names = {parts[0] for parts in directories if parts}
    nested = {parts[:2] for parts in directories if len(parts) > 1}
    other_names = sorted(name for name in top_names if not _identify_split(name))
    split_names = sorted({name for name, _ in nested if _identify_split(name)})
    if len(set(map(_identify_split, split_names))) > 1 or (split_names and not other_names):
        return 0
    if other_names and (name := next((name for name in split_names if name.lower() in SPLIT_WORDS["train"]), None)):
        raise InputError(
            f"task.data: {root / name} could be a split or a class like {other_names[0]!r}. For a split, set task.data "
            "to it or name the test split 'test'; for a class, move its images out of its subdirectories."
        )
    if not other_names and len(set(map(_identify_split, top_names))) > 1:
        raise InputError(
            f"task.data: {' and '.join(sorted(top_names))} in {root} are splits, but have no directory for each class."
        )
    has_only_splits = nested and all(len(parts) != 1 for parts in directories)
    return 1 if has_only_splits and all(_identify_split(name) for _, name in nested) else None
