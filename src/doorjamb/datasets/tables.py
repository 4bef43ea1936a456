"""Reading delimited text files, with line numbers for error messages."""

import csv
import io
from pathlib import Path
from typing import NamedTuple

from doorjamb.exceptions import InputError

DELIMITERS = ",;\t|"
MAX_TABLE_BYTES = 2**25


class Row(NamedTuple):
    line_number: int
    cells: list[str]


def read_table_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_TABLE_BYTES:,} bytes for a table.")
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read as UTF-8 text: {error}") from error


def parse_rows(path: Path, text: str, delimiter: str) -> list[Row]:
    """Split the `text` of `path` into rows of stripped cells, omitting blank rows."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from error
    return [row for row in rows if "".join(row.cells).strip(DELIMITERS + " ")]


def normalize_heading(heading: str) -> str:
    """Return the same key for `Roi.X1`, `roi_x1` and `ROI X1`."""
    return "".join(filter(str.isalnum, heading)).lower()
