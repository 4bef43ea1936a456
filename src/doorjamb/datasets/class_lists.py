"""Reading the class names that `model.classes` gives."""

import re
from pathlib import Path

from doorjamb.datasets import gtsrb
from doorjamb.datasets.tables import DELIMITERS, Row, normalize_heading, parse_rows, read_table_text
from doorjamb.exceptions import InputError
from doorjamb.utils.files import expand_user_path

MAX_TITLE_ROWS = 3
# Normalised headings, in order of preference.
NUMBER_HEADINGS = (
    *("classid", "classindex", "classidx", "classnumber", "labelid", "labelindex", "categoryid"),
    *("id", "index", "idx", "number", "no", "class", "label"),
)
NAME_HEADINGS = (
    *("name", "names", "classname", "classnames", "signname", "labelname", "labelnames", "categoryname"),
    *("displayname", "label", "labels", "class", "classes", "category", "categories", "description"),
)


def load_class_names(setting: list[str] | str, expected_count: int | None = None) -> tuple[str, ...]:
    """Resolve `model.classes`: a list, `gtsrb`, or a file with a name, or a number and a name, on each line.

    A file without numbers must have `expected_count` names, if given, because an unrecognised header would shift them.
    """
    if isinstance(setting, list):
        return tuple(setting)
    if setting == "gtsrb":
        return gtsrb.CLASS_NAMES
    try:
        return _read_class_list(expand_user_path(setting), expected_count)
    except InputError as error:
        raise InputError(f"model.classes: {error}") from error


def _read_class_list(path: Path, expected_count: int | None) -> tuple[str, ...]:
    if path.suffix.lower() in (".json", ".yaml", ".yml", ".toml"):
        raise InputError(f"{path} is not a text or CSV file. Give a file with one class name on each line.")
    text = read_table_text(path)
    tables = {delimiter: _parse_class_rows(path, text, delimiter) for delimiter in DELIMITERS + ": "}
    for delimiter in sorted(tables, key=lambda key: (key == " ", -sum(map(_has_number, tables[key])))):
        if names := _parse_numbered_table(path, tables[delimiter], delimiter):
            return names
    rows = _parse_unnumbered_list(path, text, tables)
    if not rows:
        raise InputError(f"{path} has no class names.")
    if expected_count and len(rows) != expected_count:
        raise InputError(
            f"{path} has {len(rows)} names, but the class directories are numbered for {expected_count} classes. "
            f"Check that line {rows[0].line_number}, {rows[0].cells[0]!r}, is class 0 and not a header, "
            "or number the lines, as in `0,stop`."
        )
    return tuple(row.cells[0] for row in rows)


def _parse_class_rows(path: Path, text: str, delimiter: str) -> list[Row]:
    """Parse rows without their trailing empty cells, omitting comments, code fences and spreadsheets' `sep=` line."""
    lines = ("" if line.startswith(("# ", "```", "sep=")) else line for line in text.split("\n"))
    rows = parse_rows(path, "\n".join(lines), delimiter)
    for row in rows:
        while not row.cells[-1]:
            row.cells.pop()
    return rows


def _parse_number(cell: str) -> int | None:
    """Parse an integer as spreadsheets write it: `7`, `7.0`, `7,0` or `7E+00`."""
    if not re.fullmatch(r"\d{1,9}([.,]\d*)?([eE]\+?0?\d)?", cell):
        return None
    value = float(cell.replace(",", "."))
    return int(value) if value.is_integer() else None


def _has_number(row: Row) -> bool:
    return len(row.cells) > 1 and any(_parse_number(cell) is not None for cell in row.cells)


def _get_cell(row: Row, column: int) -> str:
    return row.cells[column] if column < len(row.cells) else ""


def _find_columns(header: Row | None, headings: tuple[str, ...]) -> list[int]:
    keys = [normalize_heading(cell) for cell in header.cells] if header else []
    return [keys.index(heading) for heading in headings if heading in keys]


def _split_header(rows: list[Row]) -> tuple[Row | None, list[Row]]:
    """Return the header, if any, and the rows after it. Rows before the header are titles."""
    for index, row in enumerate(rows):
        if len(row.cells) > 1 and _parse_number(row.cells[0]) is not None:
            break
        if len(row.cells) > 1 and not _has_number(row) and _find_columns(row, NUMBER_HEADINGS + NAME_HEADINGS):
            return row, rows[index + 1 :]
    start = next((index for index, row in enumerate(rows) if _has_number(row)), len(rows))
    return (rows[start - 1] if start else None), rows[start:]


def _parse_numbered_table(path: Path, rows: list[Row], delimiter: str) -> tuple[str, ...] | None:
    """Return the names in the order of their numbers, or None if the rows are not such a table."""
    header, body = _split_header(rows)
    if 2 * sum(map(_has_number, body)) <= max(len(rows) - MAX_TITLE_ROWS, len(body), 2):
        return None
    width = len(body[0].cells)
    numbers = {column: [_parse_number(_get_cell(row, column)) for row in body] for column in range(width)}
    numeric_columns = [column for column in numbers if 2 * numbers[column].count(None) < len(body)]
    named_columns = [column for column in _find_columns(header, NUMBER_HEADINGS) if column in numeric_columns]
    complete_columns = [column for column in numeric_columns if set(numbers[column]) == set(range(len(body)))]
    number_column = next(iter(named_columns + complete_columns + numeric_columns), None)
    if number_column is None:
        return None
    # Names such as "30 km/h", "class 0" and "limit: 30" only look like tables.
    if delimiter == " " and (number_column != 0 or 0 not in numbers[0]):
        return None
    if number_column != 0 and not named_columns and not {0, 1} & set(numbers[number_column]):
        return None
    name_columns = [column for column in _find_columns(header, NAME_HEADINGS) if column != number_column]
    name_columns += [column for column in range(width) if column not in numeric_columns and body[0].cells[column]]
    name_column = next(iter(name_columns), int(number_column == 0))
    is_name_last = name_column > number_column and (not header or len(header.cells) <= name_column + 1)
    names: dict[int, str] = {}
    for row, number in zip(body, numbers[number_column], strict=True):
        # An unquoted delimiter in the last column is part of the name.
        cells = row.cells[name_column : None if is_name_last else name_column + 1]
        name = f"{delimiter.strip()} ".join(cells)
        location = f"{path}, line {row.line_number}"
        if number is None or not name or "\n" in name:
            raise InputError(f"{location}: expected a class number and a name, not {delimiter.join(row.cells)!r:.80}.")
        if number in names or (number >= len(body) and None not in numbers[number_column]):
            raise InputError(
                f"{location}: class number {number} is repeated or out of range; "
                f"number the {len(body)} classes, which start on line {body[0].line_number}, from 0 to {len(body) - 1}."
            )
        names[number] = name
    return tuple(names[number] for number in sorted(names))


def _parse_unnumbered_list(path: Path, text: str, tables: dict[str, list[Row]]) -> list[Row]:
    """Return a row with one cell for each name: a column under a recognised heading, or else whole lines."""
    for delimiter in DELIMITERS:
        rows = tables[delimiter]
        if len(rows) == 1 and len(rows[0].cells) > 1:
            is_header = _find_columns(rows[0], NUMBER_HEADINGS) and _find_columns(rows[0], NAME_HEADINGS)
            return [] if is_header else [Row(rows[0].line_number, [cell]) for cell in rows[0].cells]
        if rows and len(rows[0].cells) > 1 and (columns := _find_columns(rows[0], NAME_HEADINGS)):
            if unnamed := next((row for row in rows if not _get_cell(row, columns[0])), None):
                raise InputError(f"{path}, line {unnamed.line_number}: the class name is empty.")
            return [Row(row.line_number, [row.cells[columns[0]]]) for row in rows[1:]]
    lines = text.split("\n")
    rows = [
        Row(number, cells if len(cells) == 1 else [lines[number - 1].strip(", \t")]) for number, cells in tables[","]
    ]
    if unclosed := next((row for row in rows if "\n" in row.cells[0]), None):
        raise InputError(f"{path}, line {unclosed.line_number}: a quoted name spans several lines.")
    if rows and normalize_heading(rows[0].cells[0]) in ("classid", "id", "index"):
        raise InputError(f"{path}, line {rows[0].line_number}: expected a column of names after the numbers.")
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        if _find_columns(row, NAME_HEADINGS) and (not index or row.line_number > index + 1 or _is_name_heading(row)):
            return rows[index + 1 :]
    return rows


def _is_name_heading(row: Row) -> bool:
    """Unlike "label" or "class", a heading such as "class name" is not a plausible class."""
    return "name" in normalize_heading(row.cells[0])
