"""Tables as CSV, Markdown and LaTeX. The text of a cell is never interpreted as a formula or as markup."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from doorjamb.exceptions import replace_control_characters
from doorjamb.reports.run_records import format_setting

BYTE_ORDER_MARK = "\ufeff"  # makes spreadsheets decode the file as UTF-8
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # a preceding \\ would take these as arguments
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    | {"≥": r"$\geq$", "–": "--"}
)


def format_csv(rows: Iterable[Iterable[Any]]) -> str:
    """None becomes an empty cell."""
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_STRINGS).writerows(map(_escape_csv_cell, row) for row in rows)
    return BYTE_ORDER_MARK + buffer.getvalue()


def _escape_csv_cell(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would parse as a formula, a number or a date."""
    if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
        return value
    text = format_setting(value)
    return text if text[:1].isalpha() or text[:1] in ("/", "[", "{") else f"'{text}"


def format_markdown(table: Sequence[Sequence[str]], caption: str) -> str:
    header, *rows = (f"| {' | '.join(map(_escape_markdown, row))} |" for row in table)
    return "\n".join([header, "|" + " --- |" * len(table[0]), *rows, "", _escape_markdown(caption), ""])


def _escape_markdown(text: str) -> str:
    """Use character references where Markdown dialects disagree on backslash escapes."""
    text = re.sub(r"[<>&~$:@{}^|]|(?<=www)\.", lambda match: f"&#{ord(match[0])};", _join_lines(text))
    return re.sub(r"[\\`*_\[\]]", r"\\\g<0>", text)


def format_latex(table: Sequence[Sequence[str]], caption: str, text_column_count: int) -> str:
    """Return a `tabular` for booktabs, whose first `text_column_count` columns are left-aligned."""
    header, *rows = (" & ".join(map(_escape_latex, row)) + r" \\" for row in table)
    alignment = "l" * text_column_count + "r" * (len(table[0]) - text_column_count)
    comments = [r"% Requires \usepackage{booktabs}.", f"% {_join_lines(caption)}"]
    body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*comments, rf"\begin{{tabular}}{{{alignment}}}", *body, r"\end{tabular}", ""])


def _escape_latex(text: str) -> str:
    return "-{}".join(part.translate(LATEX_ESCAPES) for part in re.split(r"-(?=-)", _join_lines(text)))


def _join_lines(text: str) -> str:
    return replace_control_characters(" ".join(text.split()))
