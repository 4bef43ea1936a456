"""Reading and validating recipes and their overrides."""

import copy
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args, overload

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from doorjamb import bundled
from doorjamb.config.recipe import Recipe
from doorjamb.config.trigger import PATCH_KEYS
from doorjamb.exceptions import InputError, format_suggestion
from doorjamb.utils.files import expand_user_path, validate_utf8
from doorjamb.utils.redaction import redact_settings, redact_text
from doorjamb.utils.user_code import parse_code_path

MAX_RECIPE_BYTES = 2**20
# The keys that may be file.py:function, and that the value `none` removes.
FUNCTION_KEYS = ("trigger.function", "learner.net", "pretrain.net", "perturb.method")
# The keys that may name a file, each with the keywords that are never file names.
PATH_KEYS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(
        ("task.env", "task.data", "attack.name", "trigger.mask", "model.weights", "model.control_weights"), ()
    ),
    **dict.fromkeys(("audit.method", "audit.samples", "repair.method", *FUNCTION_KEYS), ()),
    **dict.fromkeys(("model.normalize", "model.control_normalize"), ("imagenet", "none")),
    "control": ("twin", "none", *bundled.MODELS),
    "learner.init": tuple(bundled.MODELS),
    "trigger.pattern": ("random",),
    "model.classes": ("gtsrb",),
}
# These name a file only as file.py:function.
CODE_KEYS = ("task.env", "attack.name", "audit.method", "repair.method", *FUNCTION_KEYS)
IN_MEMORY_KEYS = (*CODE_KEYS, "learner.init", "control")  # the Python API also takes objects for these
# Setting a key removes its alternatives, so that `--set attack.count=200` works on a recipe that has a rate.
MUTUALLY_EXCLUSIVE_KEYS = {
    "attack.rate": ("count",),
    "attack.count": ("rate",),
    "task.env": ("data",),
    "task.data": ("env",),
    "trigger.kind": PATCH_KEYS,
    "trigger.function": PATCH_KEYS,
}
TEXT_KEYS = {*PATH_KEYS, "task.failure"} - {*FUNCTION_KEYS}  # where "none" is a value

Tables = dict[str, Any]
RecipeSource = str | Path | Mapping[str, Any] | Recipe
Overrides = Mapping[str, Any] | Iterable[str] | None


@overload
def recipes() -> dict[str, str]: ...
@overload
def recipes(name: str) -> str: ...
def recipes(name: str | None = None) -> dict[str, str] | str:
    """List the bundled recipes, or return the text of one.

    Parameters
    ----------
    name
        The name of a bundled recipe.

    Returns
    -------
    dict or str
        A one-line summary for each name or, if `name` is given, that recipe's TOML.
    """
    if name is None:
        return {key: recipes(key).partition("\n")[0].lstrip("# ") for key in bundled.RECIPES}
    if name not in bundled.RECIPES:
        raise InputError(f"There is no bundled recipe {name!r}. {format_suggestion(name, bundled.RECIPES)}")
    return bundled.RECIPES[name].read_text(encoding="utf-8")


def read_recipe(source: RecipeSource) -> tuple[str, Tables]:
    """Return a recipe's name and tables. Paths are relative to the recipe's directory if they exist there."""
    if isinstance(source, Recipe):
        return "run", source.model_dump(exclude_unset=True)
    if isinstance(source, Mapping):
        return "run", copy.deepcopy(dict(source))
    if isinstance(source, str) and source in bundled.RECIPES:
        return source, tomllib.loads(recipes(source))
    path = expand_user_path(source)
    if not path.is_file():
        raise InputError(
            f"There is no file or bundled recipe {str(source)!r}. {format_suggestion(path.name, bundled.RECIPES)}"
        )
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise InputError(f"{path} exceeds the limit of {MAX_RECIPE_BYTES >> 20} MiB for a recipe.")
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:  # the character may be invisible, such as a no-break space
        raise InputError(f"{path} is not valid TOML: {error}; found {error.doc[error.pos :][:1]!a}.") from error
    except (OSError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    for key in PATH_KEYS:
        if (resolved := resolve_relative_path(path, key, value := get_dotted(tables, key))) != value:
            set_dotted(tables, key, resolved, keep_alternatives=True)
    return path.stem, tables


def resolve_relative_path(source: RecipeSource, key: str, value: Any) -> Any:
    """Return `value` as a path in the directory of the recipe file `source`, if that path exists."""
    if not isinstance(source, str | Path) or source in bundled.RECIPES or key not in PATH_KEYS:
        return value
    if not isinstance(value, str) or value in ("", *PATH_KEYS[key]):
        return value
    directory = expand_user_path(source).resolve().parent
    file = parse_code_path(value) or (None if key in CODE_KEYS else value)
    exists = file and os.path.exists(directory / file)  # noqa: PTH110 (it never raises)
    return str(directory / value) if exists else value


def find_referenced_paths(tables: Tables) -> dict[str, Path]:
    """Return the existing files and directories that a recipe names, by key."""
    values = {key: value for key in PATH_KEYS if isinstance(value := get_dotted(tables, key), str)}
    paths = {
        key: parse_code_path(value) or expand_user_path(value)
        for key, value in values.items()
        if value not in PATH_KEYS[key] and (parse_code_path(value) or key not in CODE_KEYS)
    }
    return {key: path for key, path in paths.items() if path.exists()}


def flatten_keys(tables: Mapping[str, Any], prefix: str = "") -> Tables:
    """Convert nested tables to dotted keys."""
    dotted: Tables = {}
    for key, value in tables.items():
        dotted |= (
            flatten_keys(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
        )
    return dotted


def get_dotted(tables: Tables, key: str) -> Any:
    value: Any = tables
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def set_dotted(tables: Tables, key: str, value: Any, *, keep_alternatives: bool = False) -> None:
    """Set a dotted key; None removes it."""
    *parents, name = key.split(".")
    for depth, part in enumerate(parents):
        if tables.get(part) is None:
            if value is None:
                return
            tables[part] = {}
        tables = tables[part]
        if not isinstance(tables, dict):
            raise InputError(f"{key}: {'.'.join(parents[: depth + 1])} is a value, not a table.")
    if value is None:
        tables.pop(name, None)
    else:
        tables[name] = str(value) if isinstance(value, Path) else copy.deepcopy(value)
        for alternative in () if keep_alternatives else MUTUALLY_EXCLUSIVE_KEYS.get(key, ()):
            tables.pop(alternative, None)


def parse_value(key: str, text: str) -> Any:
    """Parse `text` as a TOML value, or return it unchanged if it is not one. `none` removes the key."""
    text = validate_utf8(text.strip())
    if text.lower() == "none" and key not in TEXT_KEYS:
        return None
    try:
        value = tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
    except ValueError, RecursionError:
        return text or None
    return text if key in TEXT_KEYS and not isinstance(value, str | list | dict) else value


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return dict(overrides)
    parsed = {}
    for item in [overrides] if isinstance(overrides, str) else overrides or ():
        key, equals, text = item.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {redact_text(item)}: expected KEY=VALUE, such as trigger.size=3.")
        parsed[key.strip()] = parse_value(key.strip(), text)
    return parsed


def resolve_recipe(tables: Tables, overrides: Overrides = None, arguments: Mapping[str, Any] | None = None) -> Recipe:
    """Apply `overrides` and then a command's `arguments` to `tables`, and validate the recipe.

    An argument that is None is ignored. An in-memory object, such as an environment, removes its key.
    """
    changes = {
        key: None if key in IN_MEMORY_KEYS and not isinstance(value, str | Path) else value
        for key, value in (arguments or {}).items()
        if value is not None
    }
    try:
        return Recipe.model_validate(_apply_changes(tables, parse_overrides(overrides) | changes))
    except ValidationError as error:
        raise InputError(_format_validation_errors(error.errors())) from None


def validate_overrides(overrides: Overrides) -> None:
    """Reject the overrides that are invalid for every recipe."""
    try:
        Recipe.model_validate(_apply_changes({}, parse_overrides(overrides)))
    except ValidationError as error:
        if not any(problem["type"] in ("missing", "value_error") for problem in error.errors()):
            raise InputError(_format_validation_errors(error.errors())) from None


def _apply_changes(tables: Tables, changes: Mapping[str, Any]) -> Tables:
    tables = copy.deepcopy(tables)
    for key, value in changes.items():
        set_dotted(tables, key, value)
    return tables


def _format_validation_errors(problems: list[ErrorDetails]) -> str:
    """Describe the problem with the longest dotted key."""
    path, message = max(map(_describe_problem, problems), key=lambda description: len(description[0]))
    return f"{'.'.join(path) or 'recipe'}: {message}"


def _describe_problem(problem: ErrorDetails) -> tuple[list[str], str]:
    """Return the parts of the key, without the union members that pydantic adds, and a message."""
    table: type[BaseModel] | None = Recipe
    path: list[str] = []
    message = problem["msg"].removeprefix("Value error, ")
    if not isinstance(problem["input"], dict):
        message += f", not {redact_settings(problem['input'], '.'.join(map(str, problem['loc'])))!r:.60}"
    for part in map(str, problem["loc"]):
        if table and part in table.model_fields:
            path.append(part)
            annotation = table.model_fields[part].annotation
            members = [member for member in (annotation, *get_args(annotation)) if isinstance(member, type)]
            table = next((member for member in members if issubclass(member, BaseModel)), None)
        elif table and problem["type"] == "extra_forbidden" and part == problem["loc"][-1]:
            path.append(part)
            message = f"there is no such key. {format_suggestion(part, table.model_fields)}"
    return path, message
