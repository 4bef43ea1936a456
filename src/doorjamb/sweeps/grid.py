"""Expansion of a recipe and its `--over` values into the recipe of each run."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

from doorjamb.config.loading import (
    Overrides,
    RecipeSource,
    Tables,
    find_referenced_paths,
    flatten_keys,
    get_dotted,
    parse_overrides,
    parse_value,
    read_recipe,
    resolve_recipe,
    resolve_relative_path,
)
from doorjamb.config.recipe import Recipe
from doorjamb.config.sweep import SweepSettings
from doorjamb.core.spaces import contains_words
from doorjamb.exceptions import InputError, format_suggestion
from doorjamb.utils.redaction import Redactor, redact_settings
from doorjamb.utils.user_code import parse_code_path

MAX_RUNS = 10_000

GridAxes = Mapping[str, Iterable[Any]] | Iterable[str] | None


class GridPoint(NamedTuple):
    swept_settings: Tables  # dotted keys, and the name of the `case`
    recipe: Recipe

    def __str__(self) -> str:
        """The swept settings without credentials or absolute paths, for messages and directory names."""
        settings = Redactor(self.swept_settings).redact_value(self.swept_settings)
        return " ".join(f"{key}={'none' if value is None else value}" for key, value in settings.items())

    @contextmanager
    def annotate_errors(self) -> Iterator[None]:
        """Prefix this point's settings to the message of any `InputError`."""
        try:
            yield
        except InputError as error:
            raise InputError(f"With {self}: {error}") from error


class Grid(NamedTuple):
    name: str
    base_recipe: Recipe  # the first point's, with the `[sweep]` table
    points: list[GridPoint]


def read_grid(source: RecipeSource, over: GridAxes, overrides: Overrides, arguments: Tables | None = None) -> Grid:
    """Validate every point against the schema. `overrides` and `arguments` fix a key that the recipe would vary."""
    name, tables = read_recipe(source)
    fixed = parse_overrides(overrides) | {key: value for key, value in (arguments or {}).items() if value is not None}
    sweep_overrides = {key: value for key, value in fixed.items() if key.partition(".")[0] == "sweep"}
    settings = resolve_recipe({"sweep": tables.get("sweep")}, sweep_overrides).sweep or SweepSettings()
    axes = {
        key: [resolve_relative_path(source, key, value) for value in values]
        for key, values in _parse_axes(flatten_keys(settings.over)).items()
        if key not in fixed
    } | _parse_axes(over)
    cases = [{"case": case.get("name", index)} | flatten_keys(case) for index, case in enumerate(settings.cases)] or [
        {}
    ]
    if case_patterns := axes.pop("case", None):
        cases = _select_cases(cases, case_patterns)
    if not axes and not settings.cases:
        raise InputError("--over: give the values to sweep, such as --over seed=0,1,2.")
    if (run_count := len(cases) * math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise InputError(f"--over: the grid has {run_count:,} runs, and the limit is {MAX_RUNS:,}.")
    points = []
    for case, values in product(cases, product(*axes.values())):
        axis_values = dict(zip(axes, values, strict=True))
        case_values = {
            key: resolve_relative_path(source, key, _parse_axis_value(key, value))
            for key, value in case.items()
            if key not in ("case", "name")
        }
        # A table precedes the keys within it, and removals come last so that a removed table is not recreated.
        changes = sorted(
            (case_values | fixed | axis_values).items(), key=lambda item: (item[1] is None, item[0].count("."))
        )
        point = GridPoint(({"case": case["case"]} if case else {}) | axis_values, Recipe())
        with point.annotate_errors():
            recipe = resolve_recipe(tables, dict(changes) | {"sweep": None})
            if recipe.trigger and callable(recipe.trigger.function):
                raise InputError("trigger.function: the workers of a sweep load it from a file; give file.py:function.")
        points.append(point._replace(recipe=_make_worker_independent(recipe)))
    _validate_points_differ_without_credentials(points)
    return Grid(name, points[0].recipe.model_copy(update={"sweep": settings}), points)


def _validate_points_differ_without_credentials(points: list[GridPoint]) -> None:
    """Credentials are not part of a run's digest, so points that differ only in them would share one run."""
    recipes: dict[str, Recipe] = {}
    for point in points:
        if recipes.setdefault(repr(redact_settings(point.recipe.model_dump())), point.recipe) != point.recipe:
            raise InputError(
                f"With {point}: two runs differ only in a credential, which outputs do not record. "
                "Use a separate sweep for each value."
            )


def _select_cases(cases: list[Tables], patterns: list[Any]) -> list[Tables]:
    """Return the cases whose names contain one of `patterns` as whole words."""
    names = [str(case.get("case", "")) for case in cases]
    selected_indices: set[int] = set()
    for pattern in patterns:
        if not (indices := {index for index, name in enumerate(names) if contains_words(name, str(pattern))}):
            suggestion = format_suggestion(str(pattern), filter(None, names))
            raise InputError(f"--over case: the recipe has no case {pattern!r}. {suggestion}")
        selected_indices |= indices
    return [cases[index] for index in sorted(selected_indices)]


def _parse_axes(over: GridAxes) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for item in over.items() if isinstance(over, Mapping) else [over] if isinstance(over, str) else over or ():
        if isinstance(item, str):
            key, separator, text = (part.strip() for part in item.partition("="))
            values: Any = _split_values(text) if separator else []
        else:
            key, values = item
        if not key or isinstance(values, str) or not isinstance(values, Iterable) or not (values := list(values)):
            raise InputError(f"--over {key}: give a key and its values, such as seed=0,1,2.")
        if key in axes:
            raise InputError(f"--over {key}: the key is given twice.")
        axes[key] = [_parse_axis_value(key, value) for value in values]
    return axes


def _parse_axis_value(key: str, value: Any) -> Any:
    return parse_value(key, value) if isinstance(value, str) else value


def _split_values(text: str) -> list[str]:
    """Split `text` at the commas that are outside brackets and quotes."""
    parts, depth = [""], 0
    for token in re.findall(r"""\"[^"]*"|'[^']*'|.""", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part for part in parts if part.strip()]


def _make_worker_independent(recipe: Recipe) -> Recipe:
    """Make paths absolute and default to one thread, so that every worker computes the same result."""
    tables = recipe.model_dump(exclude_unset=True)
    absolute_paths = {
        key: os.path.normpath(path.absolute())
        + (f":{value.rpartition(':')[2]}" if parse_code_path(value := get_dotted(tables, key)) else "")
        for key, path in find_referenced_paths(tables).items()
    }
    return resolve_recipe(tables, absolute_paths | {"threads": recipe.threads or 1})
