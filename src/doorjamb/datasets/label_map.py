"""Matching a data set's classes to a model's."""

from collections import defaultdict

import numpy as np

from doorjamb.core.spaces import OutputSpace, normalize_name
from doorjamb.datasets.records import DatasetIndex
from doorjamb.exceptions import InputError, format_suggestion


def count_numbered_classes(index: DatasetIndex) -> int | None:
    """Return the class count if all directories are named by class indices, which start near 0; otherwise None."""
    numbers = [number for number, name in index.classes if number is not None and name is None]
    if len(numbers) == len(index.classes) and max(numbers) < max(100, 2 * len(numbers)):
        return max(numbers) + 1
    return None


def infer_classes(index: DatasetIndex) -> OutputSpace:
    """Return the classes of a new model for the data set."""
    if count := count_numbered_classes(index):
        return OutputSpace.from_count(count)
    return OutputSpace(tuple(name or str(number) for number, name in index.classes))


def build_label_map(index: DatasetIndex, outputs: OutputSpace) -> np.ndarray:
    """Return the model's class for each class of the data set, matched by name or number, never by order.

    Numeric directory names are class names if they all match one, and otherwise are all class indices.
    """
    indices_by_name = defaultdict(list)
    for output_index, output_name in enumerate(outputs.names):
        indices_by_name[_build_match_key(output_name)].append(output_index)
    used_classes = {label: index.classes[label] for label in sorted({record.label for record in index.records})}
    unmatched_numbers = [
        number for number, name in used_classes.values() if name is None and str(number) not in indices_by_name
    ]
    label_map = np.zeros(len(index.classes), int)
    for label, (number, name) in used_classes.items():
        text = name or str(number)
        matches = indices_by_name.get(_build_match_key(text), [])
        if name is None and unmatched_numbers:
            matches = []
        elif outputs.names.count(text) == 1:
            matches = [outputs.names.index(text)]
        if len(matches) > 1:
            raise InputError(
                f"model.classes: the directory {text!r} matches {len(matches)} classes. Rename it to its class index."
            )
        if not matches and (number is None or number >= len(outputs)):
            text = name or str(max(unmatched_numbers, key=lambda unmatched: unmatched or 0))
            hint = format_suggestion(text, outputs.names) if outputs.has_names else "Add --set model.classes=FILE."
            raise InputError(
                f"model.classes: the data set's class {text!r} is not one of the model's {len(outputs)}. {hint}"
            )
        label_map[label] = matches[0] if matches else number
    return label_map


def _build_match_key(name: str) -> str:
    return (name.lstrip("0") or "0") if name.isdecimal() else normalize_name(name)
