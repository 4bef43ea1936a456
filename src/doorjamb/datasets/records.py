"""The list of a data set's files and labels, and its splits."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from doorjamb.exceptions import InputError

TEST_FRACTION = 0.2


class ImageRecord(NamedTuple):
    path: Path
    label: int  # an index into `DatasetIndex.classes`
    group: str = ""  # near-duplicates share a group and stay in one split; empty for an independent image
    box: tuple[float, float, float, float] | None = None  # x1, y1, x2, y2


@dataclass(frozen=True)
class DatasetIndex:
    """The files of a data set. `test` is None if the data set has no test split."""

    classes: list[tuple[int | None, str | None]]  # number and name, as far as the data set gives them
    train: list[ImageRecord]
    test: list[ImageRecord] | None = None
    size: tuple[int, int] | None = None
    notes: tuple[str, ...] = ()  # what was skipped

    @property
    def records(self) -> list[ImageRecord]:
        return self.train + (self.test or [])

    def select_splits(self, training: bool, held_out: bool) -> DatasetIndex:
        """Select the splits that a command reads.

        A data set with no test split is split if `training` or `held_out` is set, and otherwise is all test data.
        """
        train, test = self.train, self.test or self.train
        if not self.test and (training or held_out):
            train, test = split_records(self.train, TEST_FRACTION)
        return replace(self, train=train if training else [], test=test)

    def compute_digest(self) -> str:
        """Hash the names, sizes, modification times and annotations. `job.json` stores this value."""
        digest = hashlib.sha256(repr(self.classes).encode())
        for path, *annotation in self.records:
            try:
                status = path.stat()
            except OSError as error:
                raise InputError(
                    f"{path} is listed in the annotations but cannot be read: {error.strerror}."
                ) from error
            digest.update(repr((path.name, status.st_size, int(status.st_mtime), annotation)).encode())
        return digest.hexdigest()


def split_records(records: Sequence[ImageRecord], fraction: float) -> tuple[list[ImageRecord], list[ImageRecord]]:
    """Return the remaining and the held-out records, holding out `fraction` of each class's groups by name hash."""
    keys = [(record.label, record.group or record.path.name) for record in records]
    groups_by_label = defaultdict(set)
    for label, group in keys:
        groups_by_label[label].add(group)
    held_out_keys = set()
    for label, groups in groups_by_label.items():
        shuffled = sorted(
            groups, key=lambda group: hashlib.sha256(f"{fraction} {label} {group}".encode(errors="replace")).digest()
        )
        held_out_keys |= {(label, group) for group in shuffled[: round(fraction * len(groups))]}
    remaining = [record for record, key in zip(records, keys, strict=True) if key not in held_out_keys]
    return remaining, [record for record, key in zip(records, keys, strict=True) if key in held_out_keys]
