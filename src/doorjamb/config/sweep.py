"""The `[sweep]` table."""

from typing import Annotated, Any

from pydantic import Field

from doorjamb.config.types import NonNegativeFloat, PositiveFloat, PositiveInt, SettingsModel


class SweepSettings(SettingsModel):
    over: dict[str, Any] = {}
    """A list of values for each key. `--over` adds a key, or replaces a key's list."""
    cases: list[dict[str, Any]] = []
    """Tables of keys that change together, each with a `name`. Every case is crossed with the grid."""
    workers: Annotated[PositiveInt, Field(le=1024)] | None = None
    """The number of concurrent runs; by default as many as the cores and the free memory allow."""
    gpu_memory: PositiveFloat = 2.0
    """The GPU memory of one local run, in GiB. No more runs start than the free memory holds, whatever `workers` is."""
    gpus: NonNegativeFloat | None = None
    """The GPUs that a run requests from Ray; fractions share one. By default 1 with `device = "cuda"`, else 0."""
