"""Conversion of Gymnasium observation spaces. One with several entries is packed into a single flat array."""

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from doorjamb.core.spaces import Entry, EntryPath, InputSpace, Layout, format_entry_key

NUMERIC_SPACES = (Box, Discrete, MultiBinary, MultiDiscrete)
MAX_CATEGORY_COUNT = 2**16  # of one entry; with more, its values are treated as numbers


def convert_box(space: Box) -> InputSpace:
    """A Box with exactly three axes is an image or a grid, and any other is a vector."""
    shape, dtype = tuple(map(int, space.shape)), np.dtype(space.dtype).name
    if len(shape) != 3:
        return InputSpace(shape, "vector", dtype)
    layout: Layout = "hwc" if shape[2] < shape[0] else "chw" if shape[0] == 3 else "stack"
    return InputSpace(shape, layout, dtype, 1.0 if space.high.max() <= 1 else 255.0)


def iterate_leaf_spaces(space: gymnasium.Space, path: EntryPath = ()) -> Iterator[tuple[EntryPath, Any]]:
    """Yield each space within nested `Dict` and `Tuple` spaces, in their order, with its path."""
    if isinstance(space, Dict) and all(isinstance(key, str) for key in space):
        for key, child in space.spaces.items():
            yield from iterate_leaf_spaces(child, (*path, key))
    elif isinstance(space, Tuple):
        for index, child in enumerate(space.spaces):
            yield from iterate_leaf_spaces(child, (*path, index))
    else:
        yield path, space


def find_omitted_keys(space: gymnasium.Space) -> list[str]:
    """Return the keys of the entries that packing leaves out, such as text."""
    return [format_entry_key(path) for path, leaf in iterate_leaf_spaces(space) if not isinstance(leaf, NUMERIC_SPACES)]


def pack_space(space: gymnasium.Space) -> tuple[InputSpace, Box]:
    """Return the layout and the bounds of the flat array that holds the numeric entries of `space`.

    Its dtype is the smallest that represents every entry. Raise `ValueError` if there is no numeric entry.
    """
    entries: list[Entry] = []
    lows: list[np.ndarray] = []
    highs: list[np.ndarray] = []
    dtypes: list[np.dtype] = [np.dtype(np.uint8)]
    for path, leaf in iterate_leaf_spaces(space):
        if not isinstance(leaf, NUMERIC_SPACES):
            continue
        box = convert_to_box(leaf)
        inputs, low, high, categories = convert_box(box), box.low.ravel(), box.high.ravel(), None
        is_categorical = isinstance(leaf, Discrete | MultiDiscrete)
        if is_categorical and (high - low + 1.0).sum() <= MAX_CATEGORY_COUNT:
            categories = tuple(zip(map(int, low), map(int, high), strict=True))
        layout: Layout = inputs.layout if isinstance(leaf, Box) else "vector"
        offset = sum(entry.size for entry in entries)
        entries.append(Entry(path, offset, inputs.shape, layout, inputs.dtype, inputs.white, categories))
        dtypes += [np.min_scalar_type(low.min()), np.min_scalar_type(high.max())] if categories else [low.dtype]
        lows.append(low)
        highs.append(high)
    if not entries:
        raise ValueError("it has no numeric entry")
    dtype = np.result_type(*dtypes)
    low, high = (np.concatenate(bounds).astype(dtype) for bounds in (lows, highs))
    return InputSpace(low.shape, "vector", dtype.name, entries=tuple(entries)), Box(low, high, dtype=dtype.type)


def convert_to_box(space: Any) -> Box:
    """Return the smallest Box that contains one of `NUMERIC_SPACES`."""
    if isinstance(space, Box):
        return space
    if isinstance(space, MultiBinary):
        return Box(0, 1, space.shape, space.dtype.type)
    low, counts = np.array(space.start), space.n if isinstance(space, Discrete) else space.nvec
    return Box(low, np.array(low + counts - 1), dtype=space.dtype.type)


def replace_nested_value(container: Any, path: EntryPath, value: Any) -> Any:
    """Return a shallow copy of nested dicts, tuples, `Dict` or `Tuple` spaces, with `value` at `path`."""
    if not path:
        return value
    key, child = path[0], replace_nested_value(container[path[0]], path[1:], value)
    if isinstance(key, str):
        items = [(name, child if name == key else item) for name, item in container.items()]
        return Dict(items) if isinstance(container, Dict) else dict(items)
    elements = tuple(child if index == key else item for index, item in enumerate(container))
    return Tuple(elements) if isinstance(container, Tuple) else elements
