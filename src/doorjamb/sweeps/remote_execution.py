"""Execution of a work item on a machine that shares no file system with the driver.

Inputs and outputs are transferred as tar archives. The worker recreates the driver's paths under a temporary root,
including its working directory, so the relative paths that a run records are the same on both machines.
"""

import contextlib
import dataclasses
import io
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path

from doorjamb import __version__
from doorjamb.config.loading import PATH_KEYS, get_dotted, resolve_recipe
from doorjamb.datasets.training_record import RECORD_FILE
from doorjamb.models.formats.onnx.external_data import find_external_data_files
from doorjamb.models.formats.sb3.zoo import CONFIG_FILE, STATISTICS_FILE
from doorjamb.models.loading import find_model_file
from doorjamb.storage.output_directory import LOCK_FILE, RESULT_FILE, SAMPLES_FILE
from doorjamb.sweeps.work_item import TRAINED_MARKER_FILE, WorkItem, execute_work_item
from doorjamb.utils.files import JOB_FILE, write_atomically
from doorjamb.utils.memory import tune_allocator
from doorjamb.utils.redaction import shorten_paths
from doorjamb.utils.user_code import find_imported_files


def pack_input(key: str, path: Path) -> bytes:
    """Archive the files that a run reads from `path`, the absolute value of the recipe key `key`."""
    if path.suffix == ".py":
        files = find_imported_files(path)
    elif key in ("learner.init", "control"):
        files = _list_model_files(find_model_file(path) if path.is_dir() else path)
    else:
        files = [path / SAMPLES_FILE if key == "audit.samples" else path]
    return _pack_files({file.relative_to(file.anchor): file for file in files})


def _list_model_files(path: Path) -> list[Path]:
    """Return the model file `path` with its ONNX weights, RL Zoo settings and record of training images."""
    zoo_files = [path.with_suffix("") / name for name in (CONFIG_FILE, STATISTICS_FILE)]
    return [path, *find_external_data_files(path), *filter(Path.is_file, [*zoo_files, path.with_name(RECORD_FILE)])]


def pack_directory(directory: Path) -> bytes:
    files = [path for path in directory.rglob("*") if path.is_file() and path.name != LOCK_FILE]
    return _pack_files({file.relative_to(directory): file for file in files})


def execute_remotely(
    driver_version: str, driver_directory: Path, item: WorkItem, output_archive: bytes, *input_archives: bytes
) -> tuple[str | None, bytes]:
    """Execute `item` on a worker. Return its error message, if any, and an archive of its directory."""
    if driver_version != __version__:
        return f"the worker has doorjamb {__version__}, not {driver_version}", output_archive
    tune_allocator()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory).resolve()
        working_directory, output_directory = (
            _relocate_path(path, root) for path in (driver_directory, item.directory)
        )
        for directory in (working_directory, output_directory):
            directory.mkdir(parents=True, exist_ok=True)
        for archive in input_archives:
            _unpack_archive(archive, root)
        _unpack_archive(output_archive, output_directory)
        tables = item.recipe.model_dump(exclude_unset=True)
        relocated_paths = {
            key: str(_relocate_path(Path(value), root))
            for key in PATH_KEYS
            if isinstance(value := get_dotted(tables, key), str) and Path(value).is_absolute()
        }
        with contextlib.chdir(working_directory):
            recipe = resolve_recipe(tables, relocated_paths)
            error = execute_work_item(dataclasses.replace(item, recipe=recipe, directory=output_directory))
            return error and shorten_paths(error), pack_directory(output_directory)


def receive_outputs(archive: bytes, directory: Path) -> None:
    """Copy a worker's files to `directory`, completion markers last, and delete the checkpoints that it deleted."""
    with tempfile.TemporaryDirectory() as staging_directory:
        _unpack_archive(archive, staging := Path(staging_directory))
        names = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
        for name in sorted(names, key=lambda name: (name.name in (RESULT_FILE, TRAINED_MARKER_FILE), -len(name.parts))):
            if name != Path(JOB_FILE):  # the driver's record has its symbolic links resolved
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(directory / name, (staging / name).read_bytes())
    for checkpoint in directory.glob("*checkpoint.safetensors"):
        if Path(checkpoint.name) not in names:
            checkpoint.unlink()


def _relocate_path(path: Path, root: Path) -> Path:
    return root / path.relative_to(path.anchor)


def _pack_files(files_by_name: Mapping[Path, Path]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        for name, path in files_by_name.items():
            archive.add(path, str(name))
    return buffer.getvalue()


def _unpack_archive(content: bytes, directory: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extractall(directory, filter="data")
