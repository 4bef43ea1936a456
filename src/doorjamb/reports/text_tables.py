"""Tables as plain text for the terminal."""

import io
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Table
from rich.text import Text

COLUMN_GAP = 3


def align_columns(table: Sequence[Sequence[str]]) -> list[str]:
    """Return one line per row of `table`, padded by terminal cells so that wide characters align."""
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    return [(" " * COLUMN_GAP).join(map(set_cell_size, row, widths, strict=True)).rstrip() for row in table]


def fit_table(table: Sequence[Sequence[str]], width: int) -> list[str]:
    """Return lines of at most `width` cells. Columns that do not fit continue below, beside the first column again."""
    columns = list(zip(*table, strict=True))
    widths = [
        max(map(cell_len, [*header.split(), *"\n".join(cells).split("\n")])) for header, *cells in columns
    ]  # a header wraps at spaces
    widths[0] = min(widths[0], max(1, width * 2 // 5))
    blocks: list[list[int]] = []
    for index in range(1, len(columns)):
        widths[index] = max(1, min(widths[index], width - widths[0] - COLUMN_GAP))
        if not blocks or sum(widths[column] + COLUMN_GAP for column in blocks[-1]) + widths[index] > width:
            blocks.append([0])
        blocks[-1].append(index)
    console = Console(file=(buffer := io.StringIO()), width=width, color_system=None, force_jupyter=False)
    for block in blocks:
        grid = Table.grid(padding=(0, COLUMN_GAP, 0, 0))
        for index in block:
            grid.add_column(width=widths[index], overflow="fold")
        for row_index, row in enumerate(table):
            grid.add_row(*(Text(row[index]) for index in block))
            if row_index == 0:
                grid.add_row(*("-" * widths[index] for index in block))
        console.print(grid, "")
    return [line.rstrip() for line in buffer.getvalue().rstrip().split("\n")]
