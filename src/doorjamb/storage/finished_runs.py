"""Reuse of a finished run."""

import logging
from pathlib import Path

from doorjamb.config.loading import flatten_keys
from doorjamb.core.results.run import RunResult
from doorjamb.exceptions import InputError
from doorjamb.models.loading import MODEL_FILE
from doorjamb.storage.output_directory import RESULT_FILE, OutputDirectory, read_result
from doorjamb.utils.files import compute_file_sha256
from doorjamb.utils.redaction import REDACTED

logger = logging.getLogger(__name__)


def load_finished_run(output: OutputDirectory[RunResult]) -> RunResult | None:
    """Return the stored result, or None if the run is unfinished. Raise if a model no longer matches the result."""
    if not output.is_finished():
        return None
    result = read_result(output.path, RunResult)
    _validate_model_file(output.path, result.model_sha256)
    if result.repair:
        _validate_model_file(result.repair.folder, result.repair.repaired_sha256)
    if redacted_keys := [key for key, value in flatten_keys(result.settings).items() if REDACTED in repr(value)]:
        logger.warning("Credentials are not stored, so a change of %s is not detected.", ", ".join(redacted_keys))
    return result


def _validate_model_file(directory: Path, expected_sha256: str | None) -> None:
    path = directory / MODEL_FILE
    if not path.is_file() or compute_file_sha256(path) != expected_sha256:
        raise InputError(
            f"{path} is missing or was replaced: it is not the model that {RESULT_FILE} describes. "
            "Measure it with `doorjamb evaluate`, or delete the run directory to train again."
        )
