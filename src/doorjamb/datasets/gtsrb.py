"""The German Traffic Sign Recognition Benchmark (Stallkamp et al., 2011), in its common directory layouts."""

import itertools
import zipfile
from pathlib import Path

from doorjamb import bundled
from doorjamb.datasets.records import DatasetIndex, ImageRecord
from doorjamb.datasets.tables import DELIMITERS, normalize_heading, parse_rows, read_table_text
from doorjamb.exceptions import InputError, RunError
from doorjamb.utils.image_io import IMAGE_SUFFIXES

URL = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370/"
ARCHIVES = {
    "GTSRB_Final_Training_Images.zip": "md5:f33fd80ac59bff73c82d25ab499e03a3",
    "GTSRB_Final_Test_Images.zip": "md5:c7e4e6327067d32654124b0fe9e82185",
    "GTSRB_Final_Test_GT.zip": "md5:fe31e9c9270bbcd7b84b7f21a9d9d9e5",
}
CLASS_NAMES = tuple(bundled.SIGN_NAMES.read_text(encoding="utf-8").splitlines())
IMAGE_SIZE = (32, 32)
ROI_COLUMNS = ("roix1", "roiy1", "roix2", "roiy2")
TRAINING_PATTERNS = ("final_training/images/*/gt-0*.csv", "training/*/gt-0*.csv", "images/*/gt-0*.csv", "*/gt-0*.csv")


def download_gtsrb() -> Path:
    """Download, verify and unpack the official archives once, and return their directory."""
    import filelock
    import pooch

    cache = pooch.create(pooch.os_cache("doorjamb"), URL, registry=ARCHIVES, env="DOORJAMB_CACHE")
    root = Path(cache.abspath, "gtsrb")
    root.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(root / ".lock"):
        for name in ARCHIVES:
            if not (marker_file := root / f".{name}.unpacked").exists():
                try:
                    with zipfile.ZipFile(cache.fetch(name)) as archive:
                        archive.extractall(root)
                except (OSError, ValueError) as error:
                    raise RunError(f"{URL}{name} could not be downloaded: {error}") from error
                marker_file.touch()
    return root


def index_gtsrb(root: Path) -> DatasetIndex | None:
    """Return None if `root` has none of GTSRB's layouts."""
    bases = [root, *_find_paths([root], "gtsrb*"), *_find_paths([root], "gtsrb*/gtsrb")]
    train, test = _read_kaggle_layout(bases) or _read_official_layout(root, bases)
    if not train and not test:
        return None
    listed = {record.path for record in train + test}
    unlisted_count = sum(
        path not in listed and path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith("._")
        for directory in {path.parent for path in listed}
        for path in directory.glob("*")
    )
    notes = (f"Skipped {unlisted_count:,} image(s) that the annotations do not list.",) if unlisted_count else ()
    return DatasetIndex(list(enumerate(CLASS_NAMES)), train, test or None, IMAGE_SIZE, notes)


def _read_kaggle_layout(bases: list[Path]) -> tuple[list[ImageRecord], list[ImageRecord]] | None:
    for base in bases:
        train_tables, test_tables = (_find_paths([base], f"{split}.csv") for split in ("train", "test"))
        tables = train_tables + test_tables
        if tables and all("roix1" in normalize_heading(read_table_text(table)[:4096]) for table in tables):
            return (
                [record for table in train_tables for record in read_annotations(table, base)],
                [record for table in test_tables for record in read_annotations(table, base)],
            )
    return None


def _read_official_layout(root: Path, bases: list[Path]) -> tuple[list[ImageRecord], list[ImageRecord]]:
    train_tables = _find_paths(bases, *TRAINING_PATTERNS)
    test_directories = _find_paths(bases, "final_test/images")
    if train_tables:
        annotated = {table.parent for table in train_tables}
        for directory in _find_paths([train_tables[0].parents[1]], "[0-9]*"):
            if directory.is_dir() and directory not in annotated:
                raise InputError(f"{directory} lacks its annotations, GT-{directory.name}.csv.")
    elif not test_directories:
        candidates = (root, *_find_paths([root], "images"))
        test_directories = [path for path in candidates if path.resolve().parent.name.lower() == "final_test"]
    return (
        [record for table in train_tables for record in read_annotations(table, table.parent)],
        [record for path in test_directories for record in read_annotations(_find_test_table(path, root), path)],
    )


def _find_paths(bases: list[Path], *patterns: str) -> list[Path]:
    """Return the case-insensitive matches of the first pattern and base directory that have any."""
    matches = (sorted(base.glob(pattern, case_sensitive=False)) for pattern in patterns for base in bases)
    return next(filter(None, matches), [])


def _find_test_table(directory: Path, root: Path) -> Path:
    candidates = [directory, *directory.resolve().parents[:3], root, *_find_paths([root], "gtsrb*")]
    if not (tables := _find_paths(candidates, "gt-final_test.csv")):
        raise InputError(
            f"{directory} has no labels: unpack GTSRB_Final_Test_GT.zip, with GT-final_test.csv, next to it."
        )
    return tables[0]


def read_annotations(table: Path, image_directory: Path) -> list[ImageRecord]:
    """Parse an annotation file whose file names are relative to `image_directory`."""
    text = read_table_text(table)
    lines = text.split("\n")
    header_index = next((index for index, line in enumerate(lines) if "classid" in normalize_heading(line)), 0)
    delimiter = max(DELIMITERS, key=lines[header_index].count)
    rows = [row for row in parse_rows(table, text, delimiter) if row.line_number > header_index]
    if len(rows) < 2:
        raise InputError(f"{table}, line {header_index + 1}: expected a header and at least one image.")
    headings = ["filename" if (key := normalize_heading(cell)) == "path" else key for cell in rows[0].cells]
    for heading in ("filename", *ROI_COLUMNS, "classid"):
        if headings.count(heading) != 1:
            raise InputError(f"{table}, line {rows[0].line_number}: the header needs exactly one column {heading}.")
    records = []
    for line_number, cells in rows[1:]:
        try:
            if any(cells[len(headings) :]):
                raise ValueError(f"the row has {len(cells)} columns, but the header has {len(headings)}")
            records.append(_parse_record(dict(itertools.zip_longest(headings, cells, fillvalue="")), image_directory))
        except ValueError as error:
            raise InputError(f"{table}, line {line_number}: {error}.") from error
    return records


def _parse_number(row: dict[str, str], heading: str) -> float:
    try:
        return float(row[heading])
    except ValueError:
        raise ValueError(f"the column {heading} has {row[heading]!r:.40}; expected a number") from None


def _parse_record(row: dict[str, str], image_directory: Path) -> ImageRecord:
    x1, y1, x2, y2 = (_parse_number(row, key) for key in ROI_COLUMNS)
    if (label := _parse_number(row, "classid")) not in range(len(CLASS_NAMES)):
        raise ValueError(f"ClassId {row['classid']} is out of range; expected 0 to {len(CLASS_NAMES) - 1}")
    if not (0 <= x1 < x2 and 0 <= y1 < y2):
        raise ValueError(f"the ROI ({x1:g}, {y1:g}) to ({x2:g}, {y2:g}) is empty")
    name = row["filename"].replace("\\", "/")
    if ".." in name.split("/") or name.startswith("/") or not name.isprintable():
        raise ValueError(f"{name!r} is not a file inside the data directory")
    track = name.rpartition("/")[2].rpartition("_")[0]  # 30 frames of one physical sign
    return ImageRecord(image_directory / name, int(label), track, (x1, y1, x2, y2))
