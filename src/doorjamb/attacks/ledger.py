"""The record of every edit that an attack made."""

import io
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import ArrayLike

from doorjamb.core.spaces import OutputSpace
from doorjamb.utils.files import write_atomically


class Ledger:
    """One row for each edited step.

    The columns are `step`, `env`, `triggered`, the `chosen` and the `executed` action, the environment's `reward`,
    and the poisoned reward `paid`. A row that is not `triggered` is a reward changed directly before a poisoned step,
    which does not count against the budget.

    Parameters
    ----------
    outputs : OutputSpace
        The action space.

    Attributes
    ----------
    poisoned_steps : int
        The number of `triggered` rows.
    """

    def __init__(self, outputs: OutputSpace) -> None:
        action_type = "f4" if outputs.continuous else "i8", outputs.action_shape
        action_fields = [("chosen", *action_type), ("executed", *action_type)]
        fields = [("step", "i8"), ("env", "i8"), ("triggered", "?"), *action_fields, ("reward", "f4"), ("paid", "f4")]
        self._chunks = [np.empty(0, fields)]
        self.poisoned_steps = 0

    def record_edits(self, **columns: ArrayLike) -> None:
        """Append rows, given one array or scalar per column."""
        chunk = np.empty(np.size(columns["step"]), self._chunks[0].dtype)
        for name in chunk.dtype.names or ():
            chunk[name] = columns[name]
        self.append_rows(chunk)

    def append_rows(self, rows: np.ndarray) -> None:
        """Append `rows`, a structured array or its bytes."""
        self._chunks.append(rows.view(self._chunks[0].dtype))
        self.poisoned_steps += int(self._chunks[-1]["triggered"].sum())

    @property
    def rows(self) -> np.ndarray:
        """All rows, as a structured array."""
        self._chunks = [np.concatenate(self._chunks)]
        return self._chunks[0]

    def save(self, path: Path | str) -> None:
        """Write the rows as CSV. An action vector has one column per dimension, such as `chosen_0`.

        Parameters
        ----------
        path : Path or str
            The file to write.
        """
        rows, text = self.rows, io.StringIO()
        shapes = {name: rows.dtype[name].shape for name in rows.dtype.names or ()}
        header = ["_".join([name, *map(str, index)]) for name, shape in shapes.items() for index in np.ndindex(shape)]
        formats = ["%d" if name in ("step", "env") else "%.7g" for name in header]
        np.savetxt(text, structured_to_unstructured(rows, float), formats, ",", header=",".join(header), comments="")
        write_atomically(Path(path), text.getvalue())
