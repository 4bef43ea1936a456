"""Matching the entries that a policy takes to those of an environment's observations."""

import dataclasses

import numpy as np
from gymnasium.spaces import Box

from doorjamb.core.spaces import InputSpace
from doorjamb.exceptions import InputError
from doorjamb.models.adapter import add_normalization
from doorjamb.models.entries import SelectColumns, find_column_order
from doorjamb.models.model import Model, RecordedObservations
from doorjamb.models.probing import copy_with_convention


def match_entries(model: Model, inputs: InputSpace, env_name: str) -> Model:
    """Return `model` with a module that takes observations packed as `inputs` specifies.

    A module from code gets a dict or tuple. A stored model gets its entries in its own order and channel layout.
    """
    expected = model.spec.inputs
    if not (inputs.entries or (expected and expected.entries)):
        return model
    if expected is None and model.path is None:
        return copy_with_convention(model, unpacked_inputs=inputs)
    if expected is None or (not expected.entries and expected.shape == inputs.shape):
        note = f"The model takes one array, which holds these entries in sequence: {inputs.describe_entries()}."
        return model.copy_with_note(note) if len(inputs.entries) > 1 else model
    if (columns := find_column_order(expected, inputs)) is None:
        raise InputError(
            f"{model.name} takes {_describe_inputs(expected)}, but {env_name} gives {_describe_inputs(inputs)}. "
            "Wrap the environment as in training."
        )
    if np.array_equal(columns, np.arange(len(columns))):
        return model
    recorded = model.recorded_observations and _reorder_columns(model.recorded_observations, columns.argsort())
    module = add_normalization(model.module, SelectColumns(columns))
    return dataclasses.replace(model.copy_with_spec(net=None), module=module, recorded_observations=recorded)


def _describe_inputs(inputs: InputSpace) -> str:
    if inputs.entries:
        return f"the entries {inputs.describe_entries():.300}"
    return f"one array of shape {inputs.shape}"


def _reorder_columns(recorded: RecordedObservations, columns: np.ndarray) -> RecordedObservations:
    low, high, pair = recorded.space.low[columns], recorded.space.high[columns], recorded.last_pair
    last_pair = (pair[0][:, columns], pair[1][:, columns]) if pair else None
    return dataclasses.replace(recorded, space=Box(low, high, dtype=low.dtype.type), last_pair=last_pair)
