"""The registry of trigger kinds, and the trigger that applies one."""

from pathlib import Path
from typing import Literal, Self

import numpy as np
import safetensors.numpy
from pydantic import BaseModel

from doorjamb.config.trigger import TriggerSettings
from doorjamb.config.types import NonNegativeInt
from doorjamb.core.spaces import InputSpace
from doorjamb.core.trigger_kinds.base import BaseTrigger, Bounds, KindContext, TriggerKind, quantize_values
from doorjamb.exceptions import InputError, format_suggestion
from doorjamb.utils.files import write_atomically
from doorjamb.utils.registry import Registry
from doorjamb.utils.user_code import validate_options

TRIGGER_KINDS = Registry[type[TriggerKind]](
    "trigger.kind",
    "doorjamb.core.trigger_kinds",
    {
        "additive": "additive:Additive",
        "sinusoid": "sinusoid:Sinusoid",
        "warp": "warp:Warp",
        "sequence": "sequence:Sequence",
        "condition": "condition:Condition",
        "function": "function:UserFunction",
    },
)
METADATA_KEY = "doorjamb"


class StoredTrigger(BaseModel):
    """The metadata of a trigger file. `settings` is None for a user's function, which no file may name."""

    format: Literal[1] = 1
    shape: tuple[int, ...]
    seed: NonNegativeInt
    settings: TriggerSettings | None


class ProceduralTrigger(BaseTrigger):
    """Applies `settings.kind` to the inputs, or to their entry `settings.key`. `bounds` default to the pixel range."""

    def __init__(self, settings: TriggerSettings, inputs: InputSpace, seed: int, bounds: Bounds | None) -> None:
        self.settings, self.inputs, self._seed = settings, inputs, seed
        name = settings.kind or "function"
        if name not in TRIGGER_KINDS:  # the registry would load file.py:function, which a stored trigger could name
            raise InputError(f"trigger.kind: unknown kind {name!r}. {format_suggestion(name, TRIGGER_KINDS)}")
        kind_class = TRIGGER_KINDS.resolve_name(name)
        if settings.function and name not in ("function", "condition"):
            raise InputError(f"trigger.function cannot be combined with trigger.kind={name}.")
        needs_entry = settings.key is not None or (kind_class.requires_single_entry and bool(inputs.entries))
        self._entry = inputs.resolve_entry(settings.key, "trigger.key") if needs_entry else None
        limits = (0, inputs.white) if inputs.is_image else (-np.inf, np.inf)
        low, high = self._select_entry(np.array(bounds or [np.full(inputs.shape, limit) for limit in limits]), False)
        kind_inputs = self._entry.space if self._entry else inputs
        context = KindContext(settings, kind_inputs, (low, high), np.random.default_rng([seed, *b"trigger"]))
        self._kind = kind_class(context, **validate_options(kind_class, settings.options, "trigger"))

    def _select_entry(self, batch: np.ndarray, cast: bool = True) -> np.ndarray:
        if not self._entry:
            return batch
        values = self._entry.select_values(batch)
        return values.astype(self._entry.dtype) if cast else values

    def _apply_to_array(self, batch: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        triggered = np.array(batch, order="C")
        if len(triggered):
            clean = self._select_entry(triggered)
            values = quantize_values(self._kind.transform_batch(clean, rng or np.random.default_rng(0)), clean.dtype)
            self._select_entry(triggered, False)[...] = values
        return triggered

    @property
    def is_condition(self) -> bool:
        return self._kind.is_condition

    def find_eligible_inputs(self, batch: np.ndarray) -> np.ndarray:
        return self._kind.find_eligible_inputs(self._select_entry(batch))

    def describe(self) -> str:
        return self._kind.describe() + (f" in {self.settings.key}" if self.settings.key is not None else "")

    def validate_visibility(self, batch: np.ndarray) -> None:
        for rows in (batch[:1], batch):  # training mostly triggers single rows
            self.find_eligible_inputs(rows)
            is_visible = (self.apply(rows) != rows).any()
        if not (is_visible or self.is_condition):
            raise InputError(
                f"trigger: {self.describe()} changes none of {len(batch)} sample inputs, within the dtype and the "
                "bounds of their space."
            )

    def save(self, path: Path) -> None:
        settings = None if self.settings.function else self.settings
        stored = StoredTrigger(shape=self.inputs.shape, seed=self._seed, settings=settings)
        write_atomically(path, safetensors.numpy.save({}, {METADATA_KEY: stored.model_dump_json()}))

    @classmethod
    def from_stored(cls, stored: StoredTrigger, path: Path, inputs: InputSpace, bounds: Bounds | None) -> Self:
        """Rebuild a bundled kind. This never loads code or reads another file."""
        if stored.settings is None or stored.settings.function:
            raise InputError(
                f"{path}: the trigger is a function, which a directory does not store. "
                "If you have its code, add --set trigger.function=FILE.py:NAME"
            )
        if stored.shape != inputs.shape:
            raise InputError(f"{path} is a trigger for inputs of shape {stored.shape}, not {inputs.shape}.")
        return cls(stored.settings, inputs, stored.seed, bounds)
