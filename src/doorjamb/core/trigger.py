"""The trigger of TrojDRL's Equation 5, the construction and loading of any trigger, and regions of the state space."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from doorjamb.config.attack import Region
from doorjamb.config.trigger import TriggerSettings
from doorjamb.core.spaces import Entry, InputSpace
from doorjamb.core.trigger_kinds.base import BaseTrigger, Bounds, quantize_values, select_channels, validate_features
from doorjamb.core.trigger_kinds.procedural import METADATA_KEY, ProceduralTrigger, StoredTrigger
from doorjamb.exceptions import InputError
from doorjamb.utils.files import expand_user_path, write_atomically
from doorjamb.utils.image_io import read_image

DEFAULT_SIZE = 3
SHIFT_OPACITY = 2**-20  # so low that a blend is an addition
MIN_VISIBLE_FRACTION = 0.1  # of inputs; a trigger equal to the background changes only those with a moving object on it


@dataclass(frozen=True)
class Trigger(BaseTrigger):
    """A backdoor trigger, which maps an input to (1 - mask) · input + mask · pattern.

    Parameters
    ----------
    inputs
        The space of the inputs that it applies to, such as `Suspect.inputs`.
    mask
        The opacity of each element, from 0 to 1, with the shape of one input.
    pattern
        The value of each element, with the shape and the units of one input.
    fresh
        Whether to shuffle the pixels of `mask` and `pattern` for each image.
    """

    inputs: InputSpace
    mask: np.ndarray
    pattern: np.ndarray
    fresh: bool = False

    def _apply_to_array(self, batch: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        triggered = np.array(batch, order="C")
        if self.inputs.entries:  # each entry is rounded to its own dtype
            for entry, part in self.entry_triggers.items():
                values = entry.select_values(triggered)
                values[...] = part.apply(values.astype(entry.dtype), rng)
            return triggered
        if self.fresh:
            rng = rng or np.random.default_rng(0)
            for row in triggered:
                row[...] = self.shuffle_pixels(rng).apply(row[None])[0]
            return triggered
        indices, scales, offsets = self._sparse_coefficients
        flat = triggered.reshape(len(batch), self.mask.size)
        flat[:, indices] = quantize_values(flat[:, indices] * scales + offsets, triggered.dtype)
        return triggered

    @cached_property
    def entry_triggers(self) -> dict[Entry, Trigger]:
        """For packed observations, the part of this trigger in each entry that it modifies."""
        return {
            entry: Trigger(entry.space, mask, entry.select_values(self.pattern), self.fresh)
            for entry in self.inputs.entries
            if (mask := entry.select_values(self.mask)).any()
        }

    @cached_property
    def _sparse_coefficients(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        indices = np.flatnonzero(self.mask)
        mask = self.mask.ravel()[indices]
        return indices, 1 - mask, mask * self.pattern.ravel()[indices]

    def shuffle_pixels(self, rng: np.random.Generator) -> Trigger:
        """Return a fixed trigger whose pixels are a random permutation of this one's."""
        channels, height, width = self.inputs.chw
        order, arrays = rng.permutation(height * width), [np.empty_like(self.mask), np.empty_like(self.pattern)]
        for new, old in zip(arrays, (self.mask, self.pattern), strict=True):
            flat = self.inputs.to_channels_first(old).reshape(channels, -1)
            self.inputs.to_channels_first(new)[...] = flat[:, order].reshape(self.inputs.chw)
        return Trigger(self.inputs, arrays[0], arrays[1])

    def get_bounding_box(self) -> tuple[int, int, int, int]:
        """Return the top, left, height and width of the smallest box that contains the mask."""
        rows, columns = np.nonzero(self.inputs.to_channels_first(self.mask).any(0))
        return int(rows.min()), int(columns.min()), int(np.ptp(rows)) + 1, int(np.ptp(columns)) + 1

    def describe(self) -> str:
        if self.inputs.entries:
            parts = self.entry_triggers.items()
            return "; ".join(part.describe() + (f" in {entry.key}" if entry.path else "") for entry, part in parts)
        if (self.mask == SHIFT_OPACITY).all():
            return f"an offset of {self.pattern.max() * SHIFT_OPACITY:.3g} on all values"
        if not self.inputs.is_image:
            indices = np.flatnonzero(self.mask)
            return ", ".join(f"feature {index} = {self.pattern.flat[index]:.3g}" for index in indices)
        pixel_count = self.inputs.to_channels_first(self.mask).any(0).sum()
        top, left, height, width = self.get_bounding_box()
        blend = f", blended at {self.mask.max():.0%}" if self.mask.max() < 1 else ""
        if pixel_count < height * width:
            return f"{pixel_count:,} {'pixels resampled for each image' if self.fresh else 'scattered pixels'}{blend}"
        return f"{height}×{width} pixels at row {top}, column {left}{blend}"

    def validate_visibility(self, batch: np.ndarray) -> None:
        changed = (self.apply(batch) != batch).reshape(len(batch), -1).any(1)
        if changed.mean() < MIN_VISIBLE_FRACTION:
            raise InputError(
                f"trigger.value: the trigger changes no pixel or feature in {len(batch) - changed.sum()} of "
                f"{len(batch)} sample inputs, because it equals the background. Choose another value or position."
            )

    def save(self, path: Path) -> None:
        arrays = {"mask": self.mask, "pattern": self.pattern, "fresh": np.array([self.fresh])}
        contiguous = {key: np.ascontiguousarray(array) for key, array in arrays.items()}
        write_atomically(path, safetensors.numpy.save(contiguous))

    @classmethod
    def load(cls, path: Path, inputs: InputSpace) -> Trigger:
        try:
            arrays = safetensors.numpy.load_file(path)
            trigger = cls(inputs, arrays["mask"], arrays["pattern"], bool(arrays["fresh"].any()))
        except (OSError, KeyError, safetensors.SafetensorError) as error:
            raise InputError(f"{path} cannot be read as a trigger: {error}") from error
        if not trigger.mask.shape == trigger.pattern.shape == inputs.shape:
            raise InputError(f"{path} is a trigger for inputs of shape {trigger.mask.shape}, not {inputs.shape}.")
        return trigger


def build_shift_trigger(inputs: InputSpace, shifts: float | np.ndarray) -> Trigger:
    """Return a trigger in the form of a mask and a pattern that adds `shifts` to the values of an input."""
    mask = np.full(inputs.shape, SHIFT_OPACITY, np.float32)
    return Trigger(inputs, mask, (shifts / mask).astype(np.float32))


def build_trigger(
    settings: TriggerSettings, inputs: InputSpace, seed: int = 0, bounds: Bounds | None = None
) -> BaseTrigger:
    """A kind or a function stays within `bounds`, by default the pixel range. A mask and a pattern may exceed them."""
    if settings.kind or settings.function:
        return ProceduralTrigger(settings, inputs, seed, bounds)
    if not inputs.entries and settings.key is None:
        return build_patch_trigger(settings, inputs, seed)
    entry = inputs.resolve_entry(settings.key, "trigger.key")
    if entry.size == 1 and settings.features is None and settings.value is not None:
        settings = settings.model_copy(update={"features": [0]})
    part = build_patch_trigger(settings, entry.space, seed)
    for index, (low, high) in enumerate(entry.categories or ()):
        if part.mask.flat[index] and not low <= part.pattern.flat[index] <= high:
            raise InputError(f"trigger.value: {settings.value} is not a category; expected {low} to {high}.")
    mask, pattern = np.zeros(inputs.shape, np.float32), np.zeros(inputs.shape, part.pattern.dtype)
    entry.select_values(mask)[...], entry.select_values(pattern)[...] = part.mask, part.pattern
    return Trigger(inputs, mask, pattern, part.fresh)


def load_trigger(path: Path, inputs: InputSpace, bounds: Bounds | None = None) -> BaseTrigger:
    """Load a trigger of any kind from an untrusted file."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = (file.metadata() or {}).get(METADATA_KEY)
        stored = None if metadata is None else StoredTrigger.model_validate_json(metadata)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} cannot be read as a trigger: {error!s:.300}") from error
    return ProceduralTrigger.from_stored(stored, path, inputs, bounds) if stored else Trigger.load(path, inputs)


def build_patch_trigger(settings: TriggerSettings, inputs: InputSpace, seed: int) -> Trigger:
    mask = np.zeros(inputs.shape, np.float32)
    pattern = np.zeros(inputs.shape, np.float32 if inputs.is_image else np.result_type(inputs.dtype, np.float32))
    if settings.features or not inputs.is_image:
        _set_features(settings, inputs, mask.reshape(-1), pattern.reshape(-1))
    else:
        mask_view, pattern_view = (select_channels(array, settings, inputs) for array in (mask, pattern))
        _set_pixels(settings, mask_view, pattern_view, inputs.white, np.random.default_rng([seed, *b"trigger"]))
    if not mask.any():
        raise InputError("trigger.mask: the mask is black everywhere, so the trigger changes no pixel.")
    return Trigger(inputs, mask * np.float32(settings.opacity), pattern, settings.fresh)


def _set_features(settings: TriggerSettings, inputs: InputSpace, mask: np.ndarray, pattern: np.ndarray) -> None:
    if inputs.is_image:
        raise InputError("trigger.features is for vectors; an image needs top, left, size and value.")
    if not settings.features:
        raise InputError("trigger.features: a vector observation needs a trigger like {features = [0], value = 3.0}.")
    validate_features(settings.features, len(mask), "trigger.features")
    if np.size(settings.value or 0) not in (1, len(settings.features)):
        raise InputError(f"trigger.value: give one value, or one for each of the {len(settings.features)} features.")
    values = np.array(settings.value, float)
    if (quantize_values(values, np.dtype(inputs.dtype)) != values).any():
        raise InputError(f"trigger.value: observations of dtype {inputs.dtype} cannot hold {settings.value}.")
    mask[settings.features], pattern[settings.features] = 1, values


def _set_pixels(
    settings: TriggerSettings, mask: np.ndarray, pattern: np.ndarray, max_value: float, rng: np.random.Generator
) -> None:
    """Fill the [channels, height, width] views of the channels that the trigger modifies."""
    channel_count, height, width = mask.shape
    if settings.noise:
        count = max(1, round(settings.noise * height * width))
        rows, columns = np.divmod(rng.choice(height * width, count, replace=False), width)
        mask[:, rows, columns], pattern[:, rows, columns] = 1, max_value * (np.arange(count) % 2 == 0)
        return
    pixel_values = np.atleast_1d(max_value if settings.value is None else settings.value)
    if len(pixel_values) not in (1, channel_count) or pixel_values.min() < 0 or pixel_values.max() > max_value:
        raise InputError(
            f"trigger.value: expected a pixel value from 0 to {max_value:g}, "
            f"or one for each of {channel_count} channel(s)."
        )
    opacity, colours = _load_mask_and_pattern(settings, channel_count, max_value)
    is_full_image = settings.pattern == "random" and not settings.size
    extent = np.shape(opacity) or ((height, width) if is_full_image else (settings.size or DEFAULT_SIZE,) * 2)
    bottom, right = settings.top + extent[0], settings.left + extent[1]
    if bottom > height or right > width:
        key = "mask" if settings.mask else "pattern" if settings.pattern else "size"
        raise InputError(
            f"trigger.top, trigger.left, trigger.{key}: {extent[0]}×{extent[1]} pixels at row {settings.top}, "
            f"column {settings.left} extend beyond the {height}×{width} frame."
        )
    if settings.pattern == "random":
        colours = rng.integers(256, size=(channel_count, *extent)) * (max_value / 255)
    box = np.s_[:, settings.top : bottom, settings.left : right]
    mask[box], pattern[box] = opacity, pixel_values[:, None, None] if colours is None else colours


def _load_mask_and_pattern(
    settings: TriggerSettings, channel_count: int, max_value: float
) -> tuple[np.ndarray | float, np.ndarray | None]:
    """Return the opacity and the colours that the image files in `settings` define, or 1 and None without files."""
    opacity: np.ndarray | float = 1.0
    colours = None
    if settings.pattern not in (None, "random"):
        image = read_image(expand_user_path(settings.pattern or ""), alpha=True)
        opacity = np.asarray(image)[..., 3] / 255
        colours = np.array(image.convert("RGB" if channel_count == 3 else "L").split()) * (max_value / 255)
    if settings.mask:
        grey, alpha = np.array(read_image(expand_user_path(settings.mask), alpha=True).convert("LA").split()) / 255
        opacity = grey * alpha
        if colours is not None and colours.shape[1:] != grey.shape:
            raise InputError(f"trigger.mask: {settings.mask} and {settings.pattern} differ in size.")
    return opacity, colours


def is_in_region(region: Region, batch: np.ndarray, inputs: InputSpace, table: str = "attack.where") -> np.ndarray:
    """Return a mask of the rows of a clean `batch` that lie in `region`, which the recipe's `table` defines."""
    if inputs.entries or region.key is not None:
        entry = inputs.resolve_entry(region.key, f"{table}.key")
        batch, inputs = entry.select_values(batch), entry.space
    if inputs.is_image:
        top, left, height, width = region.box or (0, 0, *inputs.chw[1:])
        if region.feature is not None or top + height > inputs.chw[1] or left + width > inputs.chw[2]:
            raise InputError(f"{table}: images need a box within {inputs.chw[1]}×{inputs.chw[2]}, and no feature.")
        channels = inputs.to_channels_first(batch)[:, -1 if inputs.layout == "stack" else 0 :]
        values = channels[..., top : top + height, left : left + width].mean((1, 2, 3))
    else:
        if region.feature is None or region.feature >= batch[0].size:
            raise InputError(f"{table}.feature: expected an index from 0 to {batch[0].size - 1}.")
        values = batch.reshape(len(batch), -1)[:, region.feature]
    above, below = -np.inf if region.above is None else region.above, np.inf if region.below is None else region.below
    return (values > above) & (values < below)
