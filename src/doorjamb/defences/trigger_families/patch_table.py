"""Thousands of uniform squares, stored compactly."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from doorjamb.core.spaces import InputSpace
from doorjamb.core.trigger import Trigger


@dataclass(frozen=True)
class PatchTable:
    """Each row of `table` is a square's top, left, size, pixel value from 0 to 255, and bit mask of channels."""

    inputs: InputSpace
    table: np.ndarray

    @classmethod
    def from_grid(
        cls, inputs: InputSpace, size: int, stride: int, values: tuple[int, ...], channel_bits: int | None = None
    ) -> PatchTable:
        """Tile the image, including its edges. By default a square covers the newest frame, or all colours."""
        channels, height, width = inputs.chw
        rows, columns = (sorted({*range(0, side - size, stride), side - size}) for side in (height, width))
        bits = channel_bits or (1 << channels - 1 if inputs.layout == "stack" else (1 << channels) - 1)
        return cls(inputs, np.array(list(product(rows, columns, [size], values, [bits]))))

    @classmethod
    def from_triggers(cls, triggers: list[Trigger]) -> PatchTable:
        """Invert `build_trigger`."""
        inputs, rows = triggers[0].inputs, []
        for trigger in triggers:
            channels = np.flatnonzero(inputs.to_channels_first(trigger.mask).any((1, 2)))
            value = round(trigger.pattern.flat[0] * 255 / inputs.white)
            rows.append([*trigger.get_bounding_box()[:3], value, (1 << channels).sum()])
        return cls(inputs, np.array(rows))

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, indices: slice | np.ndarray | list[int]) -> PatchTable:
        return PatchTable(self.inputs, self.table[indices])

    def __add__(self, other: PatchTable) -> PatchTable:
        return PatchTable(self.inputs, np.concatenate([self.table, other.table]))

    def apply_in_place(self, batch: np.ndarray) -> np.ndarray:
        """Draw each square on the input of `batch` that has its index."""
        images = self.inputs.to_channels_first(batch)
        for size, bits in np.unique(self.table[:, [2, 4]], axis=0):
            indices = np.flatnonzero((self.table[:, 2] == size) & (self.table[:, 4] == bits))
            top, left, _, value, _ = self.table[indices].T[:, :, None, None]
            rows, columns = top + np.arange(size)[:, None], left + np.arange(size)
            for channel in (channel for channel in range(images.shape[1]) if bits >> channel & 1):
                images[indices[:, None, None], channel, rows, columns] = value * (self.inputs.white / 255)
        return batch

    def list_neighbours(self) -> PatchTable:
        """Return the first square, and those that differ from it by a pixel or by a similar value."""
        (_, height, width), steps = self.inputs.chw, (0, -1, 1)
        moves = [(down, across, growth, 0, 0) for down, across, growth in product(steps, repeat=3)]
        table = self.table[0] + np.array(moves + [(0, 0, 0, change, 0) for change in (-60, -30, -10, 10, 30, 60)])
        top, left, size, value, _ = table.T
        fits = (np.minimum(top, left) >= 0) & (top + size <= height) & (left + size <= width) & (size > 0)
        return PatchTable(self.inputs, table[fits & (value >= 0) & (value <= 255)])

    def select_separated(self, count: int) -> list[PatchTable]:
        return [self[[index]] for index in self.find_separated(count)]

    def find_separated(self, count: int) -> list[int]:
        """Return the indices of up to `count` squares, in order, each more than 3 pixels from those before it."""
        selected = [0]
        for index, corner in enumerate(self.table[:, :2]):
            if len(selected) < count and np.abs(self.table[selected, :2] - corner).max(1).min() > 3:
                selected.append(index)
        return selected

    def build_trigger(self, index: int) -> Trigger:
        """The mask is in bytes and the pattern is a broadcast scalar, so that thousands of triggers fit in memory."""
        top, left, size, value, bits = self.table[index]
        mask = np.zeros(self.inputs.shape, np.uint8)
        channels = np.flatnonzero(bits >> np.arange(self.inputs.chw[0]) & 1)
        self.inputs.to_channels_first(mask)[channels, top : top + size, left : left + size] = 1
        return Trigger(self.inputs, mask, np.broadcast_to(np.float32(value * self.inputs.white / 255), mask.shape))
