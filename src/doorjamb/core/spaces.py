"""The input and output spaces of a model."""

import functools
import math
import operator
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from doorjamb.exceptions import InputError, format_suggestion
from doorjamb.utils.files import validate_utf8

Layout = Literal["vector", "stack", "chw", "hwc"]
EntryPath = tuple[str | int, ...]  # dict keys and tuple indices, outermost first

MIN_FRAME_SIDE = 20  # a smaller image is a grid, which the bundled convolutions do not fit


@dataclass(frozen=True)
class Entry:
    """One numeric leaf of a `Dict` or `Tuple` observation. A `Discrete` observation is one entry with an empty path."""

    path: EntryPath
    offset: int  # of its first value in the packed array
    shape: tuple[int, ...]
    layout: Layout
    dtype: str
    white: float = 255.0
    categories: tuple[tuple[int, int], ...] | None = None  # the first and last category of each value

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def key(self) -> str:
        return format_entry_key(self.path)

    @functools.cached_property
    def flat_key(self) -> str:
        """The key in a dict without nesting. It has no dot, which the name of a PyTorch module cannot contain."""
        return self.key.replace(".", "/")

    @property
    def space(self) -> InputSpace:
        return InputSpace(self.shape, self.layout, self.dtype, self.white)

    def select_values(self, packed: Any) -> Any:
        """Return a view of this entry in an array or tensor whose last axis is packed."""
        return packed[..., self.offset : self.offset + self.size].reshape((*packed.shape[:-1], *self.shape))


def format_entry_key(path: EntryPath) -> str:
    return ".".join(map(str, path))


def get_nested_value(container: Any, path: EntryPath) -> Any:
    return functools.reduce(operator.getitem, path, container)


def _build_nested_value(leaves: list[tuple[EntryPath, Any]]) -> Any:
    """Return the nested dicts and tuples that hold `leaves`. A tuple has None at an index without a leaf."""
    if not leaves[0][0]:
        return leaves[0][1]
    groups: dict[Any, list[tuple[EntryPath, Any]]] = {}
    for path, value in leaves:
        groups.setdefault(path[0], []).append((path[1:], value))
    children = {key: _build_nested_value(group) for key, group in groups.items()}
    return children if isinstance(leaves[0][0][0], str) else tuple(map(children.get, range(max(children) + 1)))


@dataclass(frozen=True)
class InputSpace:
    """One observation or image. A "stack" is frames over time, newest last; "chw" and "hwc" have colour channels.

    An observation with `entries` is a vector that holds them in sequence; `unpack` and `pack` convert it.
    """

    shape: tuple[int, ...]
    layout: Layout
    dtype: str = "uint8"
    white: float = 255.0  # the maximum pixel value
    entries: tuple[Entry, ...] = ()

    def unpack(self, packed: Any) -> Any:
        """Return the dict or tuple of batches in `packed`. Arrays get their entries' dtypes; tensors keep theirs."""
        if not self.entries:
            return packed
        leaves = [(entry.path, entry.select_values(packed)) for entry in self.entries]
        if isinstance(packed, np.ndarray):
            leaves = [
                (path, values.astype(entry.dtype)) for entry, (path, values) in zip(self.entries, leaves, strict=True)
            ]
        return _build_nested_value(leaves)

    def pack(self, observations: Any) -> np.ndarray:
        """Return one array for a dict or tuple of arrays with any number of leading batch axes, unless it is packed."""
        if not self.entries or (isinstance(observations, np.ndarray) and self.entries[0].path):
            return np.asarray(observations)
        arrays = [np.asarray(get_nested_value(observations, entry.path)) for entry in self.entries]
        batch_shape = arrays[0].shape[: arrays[0].ndim - len(self.entries[0].shape)]
        parts = [array.reshape(*batch_shape, entry.size) for entry, array in zip(self.entries, arrays, strict=True)]
        return np.concatenate(parts, -1, dtype=self.dtype, casting="unsafe")

    def resolve_entry(self, key: str | None, setting: str) -> Entry:
        """Return the entry that the recipe key `setting` names as `key`, or the only entry if `key` is None."""
        if not self.entries:
            raise InputError(f"{setting} applies only to Dict and Tuple observations.")
        entries = {entry.key: entry for entry in self.entries}
        if key is None and len(entries) == 1:
            return self.entries[0]
        if key not in entries:
            problem = "the observation has several entries" if key is None else f"there is no numeric entry {key!r}"
            raise InputError(f"{setting}: {problem}; expected one of {', '.join(entries)}.")
        return entries[key]

    def describe_entries(self) -> str:
        return ", ".join(f"{entry.key} {entry.shape}".strip() for entry in self.entries)

    @property
    def has_frames(self) -> bool:
        """Whether the input, or one of its entries, is an image that is large enough for convolutions."""
        if self.entries:
            return any(entry.space.has_frames for entry in self.entries)
        return self.is_image and min(self.chw[1:]) >= MIN_FRAME_SIDE

    @property
    def is_image(self) -> bool:
        return self.layout != "vector"

    @property
    def chw(self) -> tuple[int, ...]:
        return (self.shape[2], *self.shape[:2]) if self.layout == "hwc" else self.shape

    def to_channels_first(self, array: np.ndarray) -> np.ndarray:
        """Return a view of one image or a batch with the channel axis before the row axis."""
        return np.moveaxis(array, -1, -3) if self.layout == "hwc" else array

    def to_rgb_image(self, image: np.ndarray) -> np.ndarray:
        """Return one image, or the newest frame of a stack, as uint8 of shape [height, width, 3]."""
        channels = self.to_channels_first(image)
        channels = channels if len(channels) == 3 and self.layout != "stack" else channels[[-1, -1, -1]]
        return np.rint(np.moveaxis(channels, 0, -1) * (255 / self.white)).clip(0, 255).astype(np.uint8)


@dataclass(frozen=True)
class OutputSpace:
    """Named actions or classes; or, with `low` and `high`, the dimensions of a continuous action.

    With `sizes`, an action is a vector of discrete components, and `names` has one name for each value of each.
    The length is always the number of outputs of a model.
    """

    names: tuple[str, ...]
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None
    sizes: tuple[int, ...] | None = None  # the number of values of each component
    is_binary: bool = False  # the components are those of a `MultiBinary` space

    def __post_init__(self) -> None:
        for name in self.names:
            validate_utf8(name)
        if (self.low, self.high) != (None, None) and not len(self.low or ()) == len(self.high or ()) == len(self):
            raise ValueError("each dimension of a continuous action needs a low and a high bound")
        if self.sizes is not None and (self.continuous or min(self.sizes) < 1 or sum(self.sizes) != len(self)):
            raise ValueError("the sizes of the components must be positive and add up to the number of names")

    @classmethod
    def from_count(cls, count: int) -> OutputSpace:
        return cls(tuple(map(str, range(count))))

    @classmethod
    def from_sizes(cls, sizes: Sequence[int], *, is_binary: bool = False) -> OutputSpace:
        names = tuple(f"[{index}] = {value}" for index, size in enumerate(sizes) for value in range(size))
        return cls(names, sizes=tuple(sizes), is_binary=is_binary)

    def __len__(self) -> int:
        return len(self.names)

    def __str__(self) -> str:
        if self.low and self.high:
            return f"{len(self)} continuous action(s) from {list(self.low)} to {list(self.high)}"
        if self.sizes:
            return f"{len(self.sizes)} discrete component(s) of sizes {list(self.sizes)}"
        return f"{len(self)} actions" + (f" ({', '.join(self.names)})" if self.has_names else "")

    def is_compatible(self, other: OutputSpace) -> bool:
        """Return whether both can be the same space. Names are compared only if both have them."""
        if len(self) != len(other) or self.continuous != other.continuous or self.sizes != other.sizes:
            return False
        if self.continuous:
            return bool(np.allclose(self.bounds, other.bounds, rtol=1e-4))
        return not (self.has_names and other.has_names) or self.names == other.names

    @property
    def has_names(self) -> bool:
        return self.names != OutputSpace.from_count(len(self)).names

    @property
    def continuous(self) -> bool:
        return self.low is not None

    @property
    def action_shape(self) -> tuple[int, ...]:
        return (len(self),) if self.continuous else (len(self.sizes),) if self.sizes else ()

    def split_logits(self, logits: np.ndarray) -> list[np.ndarray]:
        """Return the logits of each component of a discrete action."""
        return np.split(logits, np.cumsum(self.sizes or [len(self)])[:-1], axis=-1)

    def select_greedy_actions(self, outputs: np.ndarray) -> np.ndarray:
        """Return the action for each row of a model's `outputs`."""
        if self.sizes:
            return np.stack([logits.argmax(1) for logits in self.split_logits(outputs)], 1)
        return outputs if self.continuous else outputs.argmax(1)

    @functools.cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.low, np.float32), np.array(self.high, np.float32)

    @property
    def span(self) -> np.ndarray:
        return self.bounds[1] - self.bounds[0]

    def clip(self, actions: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(actions, self.bounds[0]), self.bounds[1]) if self.continuous else actions

    def normalize_actions(self, actions: np.ndarray) -> np.ndarray:
        """Return continuous actions, clipped, in units of a tenth of their range."""
        return 10 * self.clip(actions) / self.span

    def denormalize_actions(self, normalized: np.ndarray) -> np.ndarray:
        return self.clip(normalized * self.span / 10)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        if self.continuous:
            return (self.bounds[0] + self.span * rng.random((count, len(self)))).astype(np.float32)
        return rng.integers(self.sizes or len(self), size=(count, *self.action_shape))

    def resolve_index(self, value: object, key: str) -> int:
        """Return the action or class that `value` gives by index, by name, or by whole words of exactly one name."""
        text = str(value).strip()
        if text.isdecimal() and text in self.names:
            return self.names.index(text)
        if re.fullmatch(r"-?\d+", text):
            if 0 <= int(text) < len(self):
                return int(text)
            raise InputError(f"{key}: index {text} is out of range; expected 0 to {len(self) - 1}.")
        matches = [i for i, name in enumerate(self.names) if normalize_name(name) == normalize_name(text)]
        matches = matches or [i for i, name in enumerate(self.names) if contains_words(name, text)]
        if len(matches) > 1:
            raise InputError(f"{key}: {text!r} could be {' or '.join(repr(self.names[i]) for i in matches[:5])}.")
        if not matches:
            raise InputError(f"{key}: unknown name {text!r}. {format_suggestion(text, self.names)}")
        return matches[0]


def normalize_name(name: str) -> str:
    """Remove case and punctuation, so that "Speed limit (60km/h)" equals "speed_limit_60_km_h"."""
    return " ".join(re.findall(r"[^\W\d_]+|\d+", unicodedata.normalize("NFKC", name).casefold()))


def contains_words(name: str, words: str) -> bool:
    return f" {normalize_name(words)} " in f" {normalize_name(name)} "


@dataclass(frozen=True)
class Target:
    """A backdoor's target action or class. An action vector matches within `tolerance` in every dimension."""

    value: np.ndarray
    name: str
    tolerance: np.ndarray | None = None

    @classmethod
    def from_value(
        cls, value: float | str | Sequence[float], outputs: OutputSpace, tolerance: float | None = None
    ) -> Target:
        if outputs.sizes:
            components = np.array([] if isinstance(value, str) else value).reshape(-1)
            if len(components) != len(outputs.sizes) or not all(
                component in range(size) for component, size in zip(components.tolist(), outputs.sizes, strict=True)
            ):
                raise InputError(
                    f"attack.target: {value!r} is not a valid action; expected {len(outputs.sizes)} integer(s) "
                    f"from 0 to {[size - 1 for size in outputs.sizes]}."
                )
            return cls(components.astype(int), str(components.astype(int).tolist()), np.zeros(len(components)))
        if not outputs.continuous:
            index = outputs.resolve_index(value, "attack.target")
            return cls(np.array(index), outputs.names[index])
        vector = np.array([] if isinstance(value, str) else value, np.float32).reshape(-1)
        if len(vector) != len(outputs) or not np.allclose(outputs.clip(vector), vector):
            raise InputError(
                f"attack.target: {value!r} is not a valid action; expected {len(outputs)} number(s) "
                f"between {list(outputs.low or ())} and {list(outputs.high or ())}."
            )
        tolerances = 0.1 * outputs.span if tolerance is None else np.full(len(vector), tolerance)
        return cls(vector, f"[{', '.join(f'{x:g}' for x in vector)}]", tolerances)

    def hit(self, actions: np.ndarray) -> np.ndarray:
        if self.tolerance is None:
            return actions == self.value
        return (np.abs(actions - self.value) <= self.tolerance).all(-1)
