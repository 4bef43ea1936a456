"""The fields that every `result.json` has."""

import html
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from doorjamb import __version__
from doorjamb.core.results.records import build_records


class ResultModel(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, protected_namespaces=())


class Result(ResultModel):
    format: Literal[1] = 1
    """The version of this file format."""
    version: str = __version__
    """The doorjamb version that wrote the result."""
    verb: str
    """The command that wrote the result."""
    settings: dict[str, Any] = {}
    """The recipe, with the learner's defaults and the model's spec filled in, and credentials redacted."""
    seconds: float = 0.0
    """The duration of the whole call."""
    model_sha256: str | None = None
    """The digest of the model file, or of the tensors of a module."""
    input_digests: dict[str, str] = {}
    """SHA-256 digests of the data set, the trigger and the files in `settings`, which omits absolute paths."""
    finding: str = ""
    """A one-sentence summary."""
    notes: list[str] = []
    """Facts about the inputs that affect how to read the result, such as skipped files."""
    folder: Path = Field(default=Path(), exclude=True)
    """The output directory. Python only."""

    def to_records(self) -> list[dict[str, Any]]:
        """Return a dict for each estimate, with the keys figure, mean, low, high, n and lower_bound, for pandas."""
        return build_records(self)

    def __str__(self) -> str:
        return f"{self.finding} Report: {self.folder / 'report.html'}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        """Display the report in a notebook, in a sandboxed frame."""
        page = html.escape((self.folder / "report.html").read_text(encoding="utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:640px;border:0"></iframe>'
