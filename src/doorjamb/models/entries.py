"""Modules and functions that connect a model to observations with several entries, which arrive packed."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from doorjamb.core.spaces import Entry, InputSpace, get_nested_value


class OneHot(nn.Module):
    """Maps a packed batch to the concatenated one-hot codes of the categorical `entries`.

    The code is interpolated between integers, so that it has a gradient.
    """

    columns: Tensor
    values: Tensor

    def __init__(self, entries: list[Entry]) -> None:
        super().__init__()
        pairs = [
            (column, value)
            for entry in entries
            for column, (low, high) in enumerate(entry.categories or (), entry.offset)
            for value in range(low, high + 1)
        ]
        self.register_buffer("columns", torch.tensor([column for column, _ in pairs], dtype=torch.int64))
        self.register_buffer("values", torch.tensor([value for _, value in pairs], dtype=torch.float32))

    def forward(self, packed: Tensor) -> Tensor:
        return (1 - (packed.index_select(1, self.columns).float() - self.values).abs()).relu()


class SelectEntry(nn.Module):
    """Maps a packed batch to the batch of one entry."""

    def __init__(self, entry: Entry) -> None:
        super().__init__()
        self.entry = entry

    def forward(self, packed: Tensor) -> Tensor:
        return self.entry.select_values(packed)


class SelectColumns(nn.Module):
    columns: Tensor

    def __init__(self, columns: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("columns", torch.tensor(columns, dtype=torch.int64))

    def forward(self, packed: Tensor) -> Tensor:
        return packed.index_select(1, self.columns)


class Concatenation(nn.ModuleList):
    """Applies each module to the same batch, and concatenates their features."""

    def forward(self, packed: Tensor) -> Tensor:
        return torch.cat([module(packed) for module in self], 1)


def pack_tensors(inputs: InputSpace, batches: list[Tensor]) -> Tensor:
    """Pack a batch for each entry. A channels-last image is transposed if its entry is channels-first."""
    parts = []
    for entry, batch in zip(inputs.entries, batches, strict=True):
        shape = batch.shape[1:]
        is_transposed = len(shape) == 3 and shape != entry.shape and (shape[2], *shape[:2]) == entry.shape
        if not (shape == entry.shape or is_transposed or shape.numel() == entry.size == 1):
            raise ValueError(f"{entry.key} has shape {tuple(batch.shape)}; expected a batch of {entry.shape}")
        parts.append((batch.permute(0, 3, 1, 2) if is_transposed else batch).reshape(len(batch), entry.size))
    return torch.cat(parts, 1)


@dataclasses.dataclass(frozen=True)
class PackingHook:
    """A forward pre-hook with which a module that takes packed batches also takes a dict or tuple of batches."""

    inputs: InputSpace

    def __call__(self, module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Tensor]:
        (batch,) = arguments
        if isinstance(batch, Tensor):
            return (batch.reshape(batch.shape[0], -1),)
        batches = [torch.as_tensor(get_nested_value(batch, entry.path)) for entry in self.inputs.entries]
        return (pack_tensors(self.inputs, batches),)


def find_column_order(expected: InputSpace, given: InputSpace) -> np.ndarray | None:
    """Return the columns of a `given` packed batch that form an `expected` one, or None if their entries differ."""
    columns = {entry.flat_key: entry.select_values(torch.arange(given.shape[0])[None]) for entry in given.entries}
    if columns.keys() != {entry.flat_key for entry in expected.entries}:
        return None
    try:
        return pack_tensors(expected, [columns[entry.flat_key] for entry in expected.entries])[0].numpy()
    except ValueError:
        return None
