"""The task and trigger that a run directory records. The directory is untrusted."""

import os
from pathlib import Path
from shlex import quote

from doorjamb.config.loading import Overrides, Tables, get_dotted, parse_overrides, resolve_recipe, set_dotted
from doorjamb.config.recipe import Recipe
from doorjamb.core.results.audit import AuditResult
from doorjamb.datasets.indexing import index_dataset, resolve_data_directory
from doorjamb.envs.factory import get_canonical_env_name
from doorjamb.exceptions import InputError
from doorjamb.storage.job_record import JobRecord
from doorjamb.storage.output_directory import TRIGGER_FILE, read_result
from doorjamb.utils.files import JOB_FILE, expand_user_path
from doorjamb.utils.redaction import REDACTED, redact_settings
from doorjamb.utils.user_code import parse_code_path

ATARI_RAM_SETTING = ("task.kwargs.obs_type", "ram")  # a keyword that `EnvFactory` interprets, not a file name


def find_run_directory(model: object) -> Path | None:
    """Return `model` as a path if it is a directory that a command wrote."""
    if isinstance(model, str | Path) and (expand_user_path(model) / JOB_FILE).is_file():
        return expand_user_path(model)
    return None


def resolve_recipe_for_model(
    model: object, trigger: str | Path | dict | None, overrides: Overrides, arguments: Tables, *, blind: bool = False
) -> tuple[Recipe, Path | None]:
    """Return the recipe of a command that takes a model, and the path of the stored trigger to use, if any.

    A run directory provides its task and, unless `blind` is true, its trigger, seed and `[measure]` table.
    """
    task_arguments = {key: arguments[key] for key in ("task.env", "task.data") if arguments[key] is not None}
    if len(task_arguments) > 1:
        raise InputError("Give --env or --data, not both.")
    user_settings = parse_overrides(overrides) | ({"trigger": trigger} if isinstance(trigger, dict) else {})
    run_directory = find_run_directory(model)
    tables = _load_recorded_task(run_directory, user_settings | task_arguments, blind) if run_directory else {}
    trigger_directory = expand_user_path(trigger) if isinstance(trigger, str | Path) else run_directory
    trigger_path = None
    is_trigger_removed = user_settings.get("trigger", {}) is None and trigger is None
    if trigger_directory and not (blind or is_trigger_removed) and (trigger_directory / TRIGGER_FILE).is_file():
        tables["attack"] = _load_recorded_objective(trigger_directory)
        is_function = get_dotted(_load_recorded_tables(trigger_directory), "trigger.function") is not None
        if is_function or any(key.partition(".")[0] == "trigger" for key in user_settings):
            tables["trigger"] = _load_recorded_trigger(trigger_directory, user_settings)
        else:
            trigger_path = trigger_directory / TRIGGER_FILE
    elif isinstance(trigger, str | Path):
        raise InputError(f"--trigger {trigger}: the directory contains no {TRIGGER_FILE}.")
    return resolve_recipe(tables, user_settings, arguments), trigger_path


def _load_recorded_task(directory: Path, user_settings: Tables, blind: bool) -> Tables:
    """Return the recorded task, unless the dotted keys in `user_settings` select another.

    A value that may name code or a file is used only if the user repeats it. The exception is a data set whose
    digest matches the recorded one.
    """
    recorded = _load_recorded_tables(directory)
    tables: Tables = {key: recorded[key] for key in ("seed", "measure") if key in recorded and not blind}
    task, requested = recorded.get("task", {}), user_settings.get("task.env") or user_settings.get("task.data")
    if blind and user_settings.get("task.env"):  # the suspect must not influence the auditor's environment
        return tables
    if task.get("data"):
        data_paths = _list_data_paths(directory, task["data"])
        if not requested:
            task["data"] = _find_training_data(directory, data_paths)
        elif not isinstance(requested, str | Path) or _resolve_path(requested) not in map(_resolve_path, data_paths):
            return tables
        set_dotted(tables, "measure.held_out", True)
    elif not requested:
        if ":" in (env := task.get("env") or ""):
            raise InputError(
                f"{directory} was trained on {env}, which names code. If you trust it, add --env {quote(env)}"
            )
    elif not isinstance(requested, str | Path):  # an in-memory environment is already configured
        task.pop("kwargs", None)
    elif get_canonical_env_name(str(requested)) != get_canonical_env_name(task.get("env") or ""):
        return tables
    _validate_recorded_kwargs(directory, "task.kwargs", task.get("kwargs", {}), user_settings)
    return tables | {"task": task}


def _validate_recorded_kwargs(directory: Path, table: str, kwargs: Tables, user_settings: Tables) -> None:
    """Refuse the recorded keyword arguments in `table` that are not numbers, unless the user has replaced them."""
    receiver = "environment" if table == "task.kwargs" else "trigger function"
    for name, value in kwargs.items():
        key = f"{table}.{name}"
        is_safe = _is_numeric(value) or (key, value) == ATARI_RAM_SETTING
        if is_safe or {table.partition(".")[0], table, key} & user_settings.keys():
            continue
        if REDACTED in repr(redact_settings(value, name)):
            raise InputError(f"{directory} does not store the credential in {key}. Add --set {quote(f'{key}=VALUE')}")
        raise InputError(
            f"{directory} passes a string to its {receiver}, which could name a file. "
            f"If you trust it, add --set {quote(f'{key}={value!r}')}"
        )


def _list_data_paths(directory: Path, recorded_data: str) -> list[str]:
    """Return the recorded data set as a path relative to the working directory and to the run directory."""
    relative_path = JobRecord.read_from(directory).data_path
    return [recorded_data, *([os.path.normpath(directory.resolve() / relative_path)] if relative_path else [])]


def _find_training_data(directory: Path, data_paths: list[str]) -> str:
    """Return the path whose digest matches. A supplier cannot know the digest of the user's private images."""
    expected_digest = JobRecord.read_from(directory).inputs.get("task")
    for data in data_paths:
        try:
            if not resolve_data_directory(data):  # `gtsrb`, which is also the shortened path of a local directory
                if len(data_paths) == 1:
                    return data
            elif index_dataset(data).select_splits(training=True, held_out=True).compute_digest() == expected_digest:
                return data
        except InputError, OSError:
            continue
    raise InputError(
        f"{directory} was trained on {data_paths[0]}, which is missing or has changed. "
        f"To use it or a copy of it, add --data {quote(data_paths[0])}"
    )


def _load_recorded_objective(directory: Path) -> Tables:
    """Return the `[attack]` keys that define the success of the directory's trigger."""
    recorded = _load_recorded_tables(directory)
    objective = {key: get_dotted(recorded, f"attack.{key}") for key in ("target", "tolerance", "source", "where")}
    if JobRecord.read_from(directory).verb == "audit":
        result = read_result(directory, AuditResult)
        objective = {"target": _get_label(result.target, result.target_name)}
        if result.source:
            objective["source"] = list(map(_get_label, result.source, result.source_names or (), strict=False))
    return {key: value for key, value in objective.items() if value is not None}


def _load_recorded_trigger(directory: Path, user_settings: Tables) -> Tables:
    """Return the recorded `[trigger]` table, for the user to modify."""
    table = _load_recorded_tables(directory).get("trigger") or {}
    for key in ("mask", "pattern"):
        if table.get(key) not in (None, "random") and not {"trigger", f"trigger.{key}"} & user_settings.keys():
            raise InputError(f"trigger.{key}: to modify a trigger that was built from image files, specify them again.")
    if (function := table.get("function")) and not {"trigger", "trigger.function"} & user_settings.keys():
        reference = function if parse_code_path(function) else "FILE.py:NAME"
        raise InputError(
            f"{directory} has the trigger function {function}, which is code. If you trust it, add "
            f"--set {quote(f'trigger.function={reference}')}; to omit the trigger, add --set trigger=none"
        )
    if function or user_settings.get("trigger.function"):
        _validate_recorded_kwargs(directory, "trigger.options", table.get("options", {}), user_settings)
    return table


def _load_recorded_tables(directory: Path) -> Tables:
    return resolve_recipe(JobRecord.read_from(directory).settings).model_dump(exclude_unset=True)


def _get_label(index: object, name: str | None) -> object:
    """A class with a numeric name is selected by that name, not by its index."""
    return name if name and name.isdecimal() else index


def _resolve_path(path: str | Path) -> Path:
    return expand_user_path(path).resolve()


def _is_numeric(value: object) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list) else isinstance(value, int | float)
