"""A trigger that the user's function computes."""

import dataclasses
from typing import Any

import numpy as np

from doorjamb.core.spaces import InputSpace, get_nested_value
from doorjamb.core.trigger_kinds.base import KindContext, TriggerKind
from doorjamb.exceptions import InputError
from doorjamb.utils.user_code import get_callable_name, load_function, parse_code_path, translate_user_errors


class CheckedFunction:
    """Calls `trigger.function` on an unpacked copy of a batch, and verifies that it does not modify it."""

    def __init__(self, context: KindContext, options: dict[str, Any]) -> None:
        function = context.settings.function
        if not (callable(function) or parse_code_path(function)):
            raise InputError(f"trigger.function: expected file.py:function, not {function!r}.")
        self._function = function if callable(function) else load_function(str(function))
        self._inputs, self._options = context.inputs, options
        self.name = get_callable_name(function) if callable(function) else str(function).rpartition(":")[2]

    def __call__(self, batch: np.ndarray, *arguments: Any) -> Any:
        observations = self._inputs.unpack(batch.copy())
        with translate_user_errors(f"trigger.function {self.name}"):
            result = self._function(observations, *arguments, **self._options)
        try:
            is_unchanged = np.array_equal(self._inputs.pack(observations), batch)
        except LookupError, ValueError:  # it removed or reshaped an entry
            is_unchanged = False
        if not is_unchanged:
            raise self.build_error("modified its input; copy each array before assigning to it")
        return result

    def build_error(self, problem: str) -> InputError:
        return InputError(f"trigger.function: {self.name} {problem}.")

    def validate_array(self, value: Any, shape: tuple[int, ...], dtype: Any, location: str = "") -> np.ndarray:
        if not isinstance(value, np.ndarray):
            raise self.build_error(f"returned {type(value).__name__}{location}; expected a NumPy array")
        if value.shape != shape:
            raise self.build_error(f"returned shape {value.shape}{location}; expected {shape}")
        if value.dtype != dtype:
            raise self.build_error(f"returned dtype {value.dtype}{location}; expected {np.dtype(dtype)}")
        return value


class UserFunction(TriggerKind):
    """Calls `trigger.function(observations, rng, **options)`, and validates every result."""

    requires_single_entry = False

    def __init__(self, context: KindContext, /, **options: Any) -> None:
        super().__init__(context)
        self._function = CheckedFunction(context, options)

    def transform_batch(self, batch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        inputs, result = self.context.inputs, self._function(batch, rng)
        if inputs.entries:
            self._validate_entries(result, len(batch))
        else:
            self._function.validate_array(result, batch.shape, batch.dtype)
        # The packed dtype may be narrower than an entry's, and would wrap a value that is out of bounds.
        dtype = np.result_type(batch.dtype, *(entry.dtype for entry in inputs.entries))
        triggered = dataclasses.replace(inputs, dtype=dtype.name).pack(result)
        self._validate_bounds(triggered, batch)
        return triggered

    def _validate_entries(self, result: Any, row_count: int) -> None:
        for entry in self.context.inputs.entries:
            try:
                value = get_nested_value(result, entry.path)
            except LookupError, TypeError:
                raise self._function.build_error(
                    f"returned {type(result).__name__} without the entry {entry.key!r}; return all entries, or set "
                    "trigger.key to transform a single one"
                ) from None
            location = f" for {entry.key!r}" if entry.path else ""
            self._function.validate_array(value, (row_count, *entry.shape), entry.dtype, location)

    def _validate_bounds(self, triggered: np.ndarray, clean: np.ndarray) -> None:
        """Unchanged values are exempt, because many environments exceed the bounds that they declare."""
        low, high = self.context.bounds
        is_invalid = (triggered != clean) & ~((triggered >= low) & (triggered <= high) & np.isfinite(triggered))
        if is_invalid.any():
            row, *position = np.argwhere(is_invalid)[0].tolist()
            index = tuple(position)
            raise self._function.build_error(
                f"returned {triggered[row][index]:g} at {_format_position(self.context.inputs, index)}, outside the "
                f"space's bounds [{low[index]:g}, {high[index]:g}]"
            )

    def describe(self) -> str:
        return f"the function {self._function.name}"


def _format_position(inputs: InputSpace, index: tuple[int, ...]) -> str:
    for entry in inputs.entries:
        if entry.offset <= index[0] < entry.offset + entry.size:
            return f"{entry.key}{list(map(int, np.unravel_index(index[0] - entry.offset, entry.shape))) or ''}"
    return f"index {list(index)}"
