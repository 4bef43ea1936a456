"""Output directories. Each belongs to the command that its `job.json` records."""

import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import filelock

from doorjamb.config.loading import find_referenced_paths
from doorjamb.config.recipe import Recipe
from doorjamb.core.results.base import Result
from doorjamb.exceptions import InputError
from doorjamb.storage.job_record import JobRecord
from doorjamb.utils.files import JOB_FILE, expand_user_path, read_json, write_atomically

RESULT_FILE, REPORT_FILE, LOCK_FILE = "result.json", "report.html", ".lock"
TRIGGER_FILE, CONTROL_FILE, LEDGER_FILE = "trigger.safetensors", "control.safetensors", "ledger.csv"
SAMPLES_FILE = "samples.npz"
# A directory that contains only these has no work to lose.
BOOKKEEPING_FILES = {LOCK_FILE, f".{JOB_FILE}.partial", ".DS_Store"}
REFUSAL_ADVICE = "Nothing was changed; choose another --out."


class OutputDirectory[R: Result]:
    """The directory that one command writes to.

    `run` and `sweep` resume in it if their settings and input digests are unchanged. Every other command replaces
    its earlier outputs if its settings and `sources` are unchanged.

    Parameters
    ----------
    result_type
        The class of the command's result.
    name
        The prefix of the default directory name.
    recipe
        The command's settings.
    inputs
        Content digests by name; None for an in-memory object.
    out
        The directory, or None for `runs/<name>-<digest>`.
    sources
        The names or paths of the inputs that are not in `recipe`.
    """

    def __init__(
        self,
        result_type: type[R],
        name: str,
        recipe: Recipe,
        inputs: Mapping[str, str | None],
        out: str | Path | None,
        sources: Mapping[str, str] | None = None,
    ) -> None:
        self._result_type = result_type
        self._job = JobRecord.from_recipe(result_type.model_fields["verb"].default, recipe, inputs, sources or {})
        self._referenced_paths = find_referenced_paths(self._job.settings)
        self._has_in_memory_input = None in inputs.values() or bool(
            recipe.trigger and callable(recipe.trigger.function)
        )
        self.digest = self._job.compute_digest()
        self.path = self._get_default_path(name) if out is None else expand_user_path(out)

    def is_finished(self) -> bool:
        """Return whether the directory contains a result. Raise if it belongs to another command."""
        self._validate_owner()
        return all((self.path / name).exists() for name in (RESULT_FILE, REPORT_FILE))

    @contextmanager
    def acquire_directory(self, outputs: Iterable[str] = (), input_paths: Iterable[Path] = ()) -> Iterator[Path]:
        """Create and lock the directory, record the job, and delete earlier outputs unless the command resumes.

        `outputs` names the files and subdirectories that the command may write besides its result and report.
        No path in `input_paths` or in the recipe is replaced.
        """
        self._validate_owner()  # before the lock file is created in a directory that is not ours
        with self._lock_directory():
            stored_job, outputs = self._validate_owner(), list(outputs)
            if not self._job.is_resumable:
                self._delete_outputs(stored_job, outputs, [*input_paths, *self._referenced_paths.values()])
            job = self._job.create_redacted_copy().model_copy(update={"outputs": outputs})
            if data_directory := self._referenced_paths.get("task.data"):
                job.data_path = os.path.relpath(data_directory.resolve(), self.path.resolve())
            write_atomically(self.path / JOB_FILE, job.model_dump_json(indent=2, exclude_defaults=True))
            yield self.path

    def get_input_digests(self) -> dict[str, str]:
        digests = self._job.inputs | self._job.create_redacted_copy().path_digests
        return {name: digest for name, digest in digests.items() if digest}

    def save_result(self, result: R, page: str, start_time: float) -> R:
        """Write the report and then `result.json`, which marks the directory as finished."""
        write_atomically(self.path / REPORT_FILE, page)
        result.folder, result.seconds = self.path, time.perf_counter() - start_time
        write_atomically(self.path / RESULT_FILE, result.model_dump_json(indent=1))
        return result

    def _get_default_path(self, name: str) -> Path:
        prefix = f"runs/{sanitize_file_name(name)}"
        if self._has_in_memory_input:
            return Path(f"{prefix}-{self.digest}-{time.time_ns():x}")
        legacy_path = Path(f"{prefix}-{self._job.compute_digest(include_credentials=True)}")
        return legacy_path if legacy_path.exists() else Path(f"{prefix}-{self.digest}")

    def _lock_directory(self) -> filelock.AcquireReturnProxy:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            return filelock.FileLock(self.path / LOCK_FILE).acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(
                f"Another command is writing to {self.path}. Wait for it, or choose another --out."
            ) from None
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"--out {self.path}: {error.strerror}.") from error

    def _validate_owner(self) -> JobRecord | None:
        """Return the stored job, or None if the directory has no content."""
        file_names = {path.name for path in self.path.glob("*")} - BOOKKEEPING_FILES
        if not file_names:
            return None
        if JOB_FILE not in file_names:
            raise InputError(
                f"{self.path} is not empty and has no {JOB_FILE}: it contains {min(file_names)}. {REFUSAL_ADVICE}"
            )
        try:
            stored_job = JobRecord.read_from(self.path)
        except InputError as error:
            raise InputError(f"{error} {REFUSAL_ADVICE}") from None
        if file_names == {JOB_FILE}:  # an earlier call failed before it wrote any output
            return None
        if stored_job.verb != self._job.verb:
            raise InputError(f"{self.path} contains the output of `{stored_job.verb}`. {REFUSAL_ADVICE}")
        if keys := self._job.find_differences(stored_job):
            raise InputError(
                f"{self.path} contains the output of a different recipe ({', '.join(keys[:4])}). {REFUSAL_ADVICE}"
            )
        if self._job.is_resumable and self._has_in_memory_input:
            raise InputError(
                f"{self.path} contains an earlier run, which cannot be matched to an in-memory object. {REFUSAL_ADVICE}"
            )
        return stored_job

    def _delete_outputs(self, stored_job: JobRecord | None, outputs: list[str], input_paths: list[Path]) -> None:
        if not stored_job:
            return
        # Version 0.4 did not record its outputs.
        owned_names = {RESULT_FILE, REPORT_FILE, *(stored_job.outputs if stored_job.sources else outputs)}
        existing_paths = {path.name: path for path in self.path.iterdir() if path.name not in (JOB_FILE, LOCK_FILE)}
        resolved_inputs = [path.resolve() for path in input_paths]
        protected_paths = {*resolved_inputs, *(parent for path in resolved_inputs for parent in path.parents)}
        for name in sorted(existing_paths.keys() & {*owned_names, *outputs}):
            if name not in owned_names or existing_paths[name].resolve() in protected_paths:
                raise InputError(f"The command would overwrite {existing_paths[name]}. {REFUSAL_ADVICE}")
        for name in sorted(existing_paths.keys() & owned_names, key=lambda name: name != RESULT_FILE):
            if (path := existing_paths[name]).is_dir(follow_symlinks=False) and name in outputs:
                shutil.rmtree(path)
            elif not path.is_dir(follow_symlinks=False):
                path.unlink()


def sanitize_file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text).strip("-.")[:60]


def read_result[R: Result](directory: Path, result_type: type[R]) -> R:
    content = read_json(directory / RESULT_FILE)
    for subdirectory in ("audit", "repair"):
        if isinstance(content.get(subdirectory), dict):
            content[subdirectory]["folder"] = directory / subdirectory
    try:
        return result_type.model_validate(content | {"folder": directory})
    except ValueError as error:
        raise InputError(f"{directory / RESULT_FILE} is damaged, or from a newer doorjamb: {error!s:.200}") from error
